use luthier_db::{Ending, Lease};
use luthier_server::Config;
use luthier_spec::Metrics;
use reqwest::Method;
use serde_json::{Value, json};

use crate::{JOBS, Service, python, refusal, step};

/// Steps 1, 2 and 4 of a job that went back once. The second overflowed, and the last was evaluated.
async fn history(service: &Service) -> Lease {
    let lease = service.train().await;
    lease.metrics(&[step(1), Metrics { train_loss: 9.0, ..step(2) }]).await.unwrap();
    lease.started(1, &lease.spec, "Resuming", json!({})).await.unwrap();
    let steps = [Metrics { grad_norm: f64::INFINITY, ..step(2) }, Metrics { valid_loss: Some(1.5), ..step(4) }];
    lease.metrics(&steps).await.unwrap();
    lease
}

#[tokio::test]
async fn columns_hold_each_step_once_and_the_stream_goes_on_from_them() {
    let service = Service::start(Config::default()).await;
    let lease = history(&service).await;
    let job = format!("{JOBS}/{}", lease.job_id);
    let columns = service.get(&format!("{job}/metrics?fields=train_loss,grad_norm,valid_loss,reward_margin")).await;
    let last_event_id = columns["last_event_id"].as_str().unwrap();
    let expected = json!({
        "object": "fine_tuning.job.metrics", "last_event_id": last_event_id, "step": [1, 2, 4],
        "train_loss": [1.0, 0.5, 0.25], "grad_norm": [0.0, null, 0.0], "valid_loss": [null, null, 1.5],
    });
    assert_eq!(columns, expected);
    assert_eq!(
        refusal(service.request(Method::GET, &format!("{job}/metrics?fields=los"))).await,
        "400 invalid_request"
    );

    // More than is read at once.
    lease.metrics(&(5..5000).map(step).collect::<Vec<_>>()).await.unwrap();
    lease.end(&Ending::Succeeded).await.unwrap();
    let rest = service.request(Method::GET, &format!("{job}/events/stream")).header("last-event-id", last_event_id);
    let rest = rest.send().await.unwrap().text().await.unwrap();
    assert!(rest.lines().nth(1).unwrap().contains("Step 5/") && rest.matches("\ndata: ").count() == 4996);
    let all = service.client.metrics(&lease.job_id).await.unwrap();
    assert!(all.step.iter().copied().eq([1, 2].into_iter().chain(4..5000)));
    assert!(all.columns.len() == 10 && all.columns.values().all(|column| column.len() == all.step.len()));
}

#[tokio::test]
async fn the_csv_is_the_result_file_and_tensorboard_reads_the_events() {
    let service = Service::start(Config::default()).await;
    let lease = history(&service).await;
    assert!(service.client.job(&lease.job_id).await.unwrap().result_files.is_empty());
    lease.end(&Ending::Succeeded).await.unwrap();
    let csv = String::from_utf8(service.client.metrics_file(&lease.job_id, "csv").await.unwrap()).unwrap();
    let cells = csv.lines().map(|line| line.split(',').take(2).collect::<Vec<_>>().join(" "));
    assert_eq!(cells.collect::<Vec<_>>(), ["step train_loss", "1 1", "2 0.5", "4 0.25"]);

    let file = format!("/v1/files/{}", service.client.job(&lease.job_id).await.unwrap().result_files[0]);
    let described = service.get(&file).await;
    assert_eq!((&described["bytes"], &described["purpose"]), (&json!(csv.len()), &json!("fine-tune-results")));
    let content = service.request(Method::GET, &format!("{file}/content")).send().await.unwrap();
    assert_eq!(content.text().await.unwrap(), csv);
    assert_eq!(refusal(service.request(Method::DELETE, &file)).await, "400 file_belongs_to_job");

    let events = service.client.metrics_file(&lease.job_id, "tensorboard").await.unwrap();
    std::fs::write(service.dir.path().join("events.out.tfevents.test"), events).unwrap();
    let read = "
import json
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
run = EventAccumulator('events.out.tfevents.test').Reload()
print(json.dumps({tag: [(e.step, e.value) for e in run.Scalars(tag)] for tag in run.Tags()['scalars']}))";
    let Some(scalars) = python(service.dir.path(), &["-c", read]).await else { return };
    let scalars: Value = serde_json::from_str(&scalars).unwrap();
    assert_eq!(scalars["train/loss"], json!([[1, 1.0], [2, 0.5], [4, 0.25]]));
    assert_eq!(scalars["train/grad_norm"], json!([[1, 0.0], [4, 0.0]]));
    assert_eq!(scalars["eval/loss"], json!([[4, 1.5]]));
}
