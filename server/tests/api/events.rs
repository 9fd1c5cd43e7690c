use std::time::Duration;

use futures::future::join_all;
use futures::{StreamExt, TryStreamExt};
use luthier_db::Ending;
use luthier_server::Config;
use luthier_spec::Status;
use luthier_spec::wire::Event;
use reqwest::Method;
use serde_json::json;
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::StreamReader;

use crate::{JOBS, Service, refusal, step};

#[tokio::test]
async fn a_stream_resumes_after_any_event_with_no_gap_or_repeat() {
    let service = Service::start(Config::default()).await;
    let lease = service.train().await;
    lease.metrics(&[1, 2, 3].map(step)).await.unwrap();
    lease.message("one\n\ndata: two", json!({})).await.unwrap();
    lease.end(&Ending::Succeeded).await.unwrap();
    let all = service.client.events(&lease.job_id).await.unwrap();
    let statuses: Vec<_> = all.iter().filter_map(Event::status).collect();
    assert_eq!(statuses, [Status::ValidatingFiles, Status::Queued, Status::Running, Status::Succeeded]);

    let path = format!("{JOBS}/{}/events", lease.job_id);
    let stream = |last: &str| service.request(Method::GET, &format!("{path}/stream")).header("last-event-id", last);
    for (cut, last) in all.iter().enumerate() {
        let frames = all[cut + 1..].iter().map(|event| format!("id: {}\ndata: {}\n\n", event.id, json!(event)));
        assert_eq!(stream(&last.id).send().await.unwrap().text().await.unwrap(), frames.collect::<String>());
    }
    assert_eq!(refusal(stream("ftevent-other-1")).await, "400 invalid_cursor");
    let page = service.list(&format!("{path}?type=metrics&limit=1&after={}", all[5].id)).await;
    assert_eq!(page, (vec![all[4].id.clone()], true));
}

#[tokio::test]
async fn a_follower_gets_every_event_once_across_a_restart_of_the_server() {
    let mut service = Service::start(Config::default()).await;
    let lease = service.train().await;
    // More than the stream reads at once.
    lease.metrics(&(1..=1200).map(step).collect::<Vec<_>>()).await.unwrap();
    let mut stream = service.client.follow(&lease.job_id);
    let mut seen: Vec<_> = stream.by_ref().take(1203).try_collect().await.unwrap();

    lease.metrics(&[step(1201)]).await.unwrap();
    seen.extend(stream.try_next().await.unwrap());
    assert_eq!(seen.last().unwrap().metrics(), Some(step(1201)));

    service.restart(Config::default()).await;
    lease.metrics(&[step(1202)]).await.unwrap();
    lease.end(&Ending::Succeeded).await.unwrap();
    seen.extend(stream.try_collect::<Vec<_>>().await.unwrap());
    assert!(seen == service.client.events(&lease.job_id).await.unwrap());
    assert!(service.client.follow("ftjob-none").try_next().await.unwrap_err().to_string().contains("ftjob-none"));
}

/// Followers join at different times, and bursts outgrow what the server shares among them at once.
#[tokio::test(flavor = "multi_thread")]
async fn streams_that_are_cut_at_any_event_of_a_live_job_add_up_to_its_history() {
    let service = Service::start(Config::default()).await;
    let lease = service.train().await;
    let path = format!("{JOBS}/{}/events/stream", lease.job_id);
    let follow = async |cut_after: usize| {
        let mut seen: Vec<Event> = Vec::new();
        while seen.last().and_then(Event::status) != Some(Status::Succeeded) {
            let request =
                service.request(Method::GET, &path).header("last-event-id", seen.last().map_or("", |e| &e.id));
            let body = request.send().await.unwrap().bytes_stream().map_err(std::io::Error::other);
            let lines = FramedRead::new(StreamReader::new(body), LinesCodec::new()).map(Result::unwrap);
            let events = lines
                .filter_map(async |line| Some(serde_json::from_str::<Event>(line.strip_prefix("data: ")?).unwrap()));
            seen.extend(events.take(cut_after).collect::<Vec<_>>().await);
        }
        seen
    };
    let train = async {
        let mut steps = (1..).map(step);
        for burst in [1, 1, 2, 130, 1, 1, 3, 1, 7, 1, 1, 1] {
            lease.metrics(&steps.by_ref().take(burst).collect::<Vec<_>>()).await.unwrap();
            tokio::time::sleep(Duration::from_millis(30)).await;
        }
        lease.end(&Ending::Succeeded).await.unwrap();
    };
    let (followers, ()) = tokio::join!(join_all([1, 7, 100, usize::MAX, usize::MAX].map(follow)), train);
    let history = service.client.events(&lease.job_id).await.unwrap();
    assert!(history.len() == 154 && followers.iter().all(|seen| *seen == history));
}

#[tokio::test]
async fn a_cursor_from_the_future_starves_nobody_and_deleting_a_paused_job_ends_its_streams() {
    let service = Service::start(Config::default()).await;
    let lease = service.train().await;
    let path = format!("{JOBS}/{}/events/stream", lease.job_id);
    let future = service.client.events(&lease.job_id).await.unwrap()[0].id.clone() + "000";
    let ahead = service.request(Method::GET, &path).header("last-event-id", future).send().await.unwrap();
    let whole = service.request(Method::GET, &path).send().await.unwrap();
    lease.end(&Ending::Stopped).await.unwrap();
    service.client.pause(&lease.job_id).await.unwrap();
    let mut chunks = whole.bytes_stream();
    while !String::from_utf8_lossy(&chunks.try_next().await.unwrap().unwrap()).contains("paused") {}
    service.client.delete_job(&lease.job_id).await.unwrap();
    assert!(chunks.try_next().await.unwrap().is_none() && ahead.text().await.is_ok());
}
