use std::fs;
use std::time::Duration;

use luthier_db::Ending;
use luthier_server::Config;
use luthier_spec::Status;
use luthier_storage::CheckpointFiles;
use reqwest::Method;
use serde_json::json;

use crate::{JOBS, Service, refusal, step, success};

#[tokio::test]
async fn a_link_gives_the_adapter_without_a_key_until_it_expires() {
    let mut service = Service::start(Config::default()).await;
    let lease = service.train().await;
    let adapter = vec![service.store("adapter_config.json").await, service.store("tokenizer.json").await];
    let files = json!(CheckpointFiles { adapter, training_state: vec![service.store("optimizer").await] });
    for (number, best) in [(8, true), (9, true), (10, false)] {
        lease.record_checkpoint(&step(number), false, best, &files).await.unwrap();
    }
    let listed = service.client.checkpoints(&lease.job_id).await.unwrap();
    let steps: Vec<_> = listed.iter().map(|checkpoint| (checkpoint.step_number, checkpoint.best)).collect();
    assert_eq!(steps, [(10, false), (9, true), (8, false)]);
    assert!(!listed.iter().any(|checkpoint| checkpoint.result));
    let path = format!("{JOBS}/{}/checkpoints", lease.job_id);
    assert_eq!(
        service.list(&format!("{path}?limit=1&after={}", listed[0].id)).await,
        (vec![listed[1].id.clone()], true)
    );

    // A link outlives the server that signed it, and lasts as long as that one promised.
    service.restart(Config { link_lifetime: Duration::ZERO, ..Config::default() }).await;
    let saved = service.dir.path().join("adapter.zip");
    service.client.download(&listed[0].download_url, &saved, |_, _| {}).await.unwrap();
    let mut zip = zip::ZipArchive::new(fs::File::open(&saved).unwrap()).unwrap();
    assert_eq!(zip.len(), 2);
    assert_eq!(std::io::read_to_string(zip.by_name("tokenizer.json").unwrap()).unwrap(), "bytes of tokenizer.json");

    let link = &listed[0].download_url;
    let expired = service.client.checkpoints(&lease.job_id).await.unwrap().remove(0).download_url;
    assert_eq!(refusal(service.http.get(&expired)).await, "403 link_expired");
    let (claim, _) = link.rsplit_once('.').unwrap();
    for altered in [
        link.replace(&listed[0].id, &listed[1].id),
        format!("{claim}.{}", expired.rsplit_once('.').unwrap().1),
        link.split('?').next().unwrap().to_owned(),
        link[..link.len() - 2].to_owned(),
    ] {
        assert_eq!(refusal(service.http.get(&altered)).await, "403 invalid_link", "{altered}");
    }
    lease.remove_checkpoint(&listed[1].id).await.unwrap();
    assert_eq!(refusal(service.http.get(&listed[1].download_url)).await, "404 checkpoint_not_found");

    fs::remove_file(&saved).unwrap();
    fs::write(service.dir.path().join("storage/tokenizer.json"), "BYTES of tokenizer.json").unwrap();
    assert!(service.client.download(&listed[0].download_url, &saved, |_, _| {}).await.is_err());
    assert!(!saved.exists() && !saved.with_added_extension("part").exists());

    let link_for = async |request| success(request).await["data"][0]["download_url"].as_str().unwrap().to_owned();
    let proxied = service.request(Method::GET, &path).header("host", "a.test").header("x-forwarded-proto", "https");
    assert!(link_for(proxied).await.starts_with("https://a.test/downloads/"));
    service.restart(Config { public_url: Some("https://b.test/tune/".into()), ..Config::default() }).await;
    assert!(link_for(service.request(Method::GET, &path)).await.starts_with("https://b.test/tune/downloads/"));
}

#[tokio::test]
async fn the_result_is_the_last_checkpoint_or_after_an_early_stop_the_best() {
    let service = Service::start(Config::default()).await;
    for (last, expected) in [(2000, 2000), (10, 9)] {
        let lease = service.train().await;
        for (number, best) in [(8, true), (9, true), (last, false)] {
            lease.record_checkpoint(&step(number), false, best, &json!({})).await.unwrap();
        }
        lease.end(&Ending::Succeeded).await.unwrap();
        let mut listed = service.client.checkpoints(&lease.job_id).await.unwrap();
        listed.retain(|checkpoint| checkpoint.result);
        assert_eq!(listed.iter().map(|checkpoint| checkpoint.step_number).collect::<Vec<_>>(), [expected]);
        assert_eq!(
            service.db.result_checkpoint(&lease.job_id, Status::Succeeded).await.unwrap().unwrap().id,
            listed[0].id
        );
    }
}
