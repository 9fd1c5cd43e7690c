use luthier_db::{Directive, Ending};
use luthier_server::Config;
use luthier_spec::Status;
use reqwest::Method;
use serde_json::json;

use crate::{JOBS, Service, refusal, success};

#[tokio::test]
async fn jobs_show_resolved_values_and_list_by_metadata_in_pages() {
    let service = Service::start(Config::default()).await;
    let file = service.spec().await.training_file;
    let method = json!({ "type": "supervised", "supervised": { "hyperparameters": { "n_epochs": 2 } } });
    let mut ids = Vec::new();
    for metadata in [json!({ "team": "a b", "n": "1" }), json!({ "team": "a b", "n": "" }), json!(null)] {
        let body = json!({ "model": "a/b", "training_file": file, "method": method, "metadata": metadata });
        let job = success(service.request(Method::POST, JOBS).json(&body)).await;
        assert_eq!((&job["status"], &job["metadata"]), (&json!("validating_files"), &metadata));
        for shown in [&job["hyperparameters"], &job["method"]["supervised"]["hyperparameters"]] {
            assert_eq!(
                json!([shown["n_epochs"], shown["batch_size"], shown["learning_rate_multiplier"]]),
                json!([2, 8, 1.0])
            );
        }
        ids.insert(0, job["id"].as_str().unwrap().to_owned());
    }
    service.client.cancel(&ids[1]).await.unwrap();
    for (query, expected, more) in [
        ("limit=2".to_owned(), &ids[..2], true),
        (format!("limit=2&after={}", ids[0]), &ids[1..], false),
        ("metadata[team]=a+b".to_owned(), &ids[1..], false),
        ("metadata%5Bteam%5D=a%20b&metadata[n]=".to_owned(), &ids[1..2], false),
        ("metadata=null".to_owned(), &ids[..1], false),
        ("status=cancelled".to_owned(), &ids[1..2], false),
        ("search=A/B&limit=2".to_owned(), &ids[..2], true),
        ("search=team%3DA+b&status=cancelled".to_owned(), &ids[1..2], false),
        (format!("search={}", &ids[2][10..]), &ids[2..], false),
        ("search=%25".to_owned(), &[], false),
        ("search=a_b".to_owned(), &[], false),
        ("search=%5C".to_owned(), &[], false),
    ] {
        assert_eq!(service.list(&format!("{JOBS}?{query}")).await, (expected.to_vec(), more), "{query}");
    }
}

#[tokio::test]
async fn a_repeated_create_makes_one_job_and_a_deliberate_one_makes_another() {
    let service = Service::start(Config::default()).await;
    let mut spec = service.spec().await;
    let post = |spec: &_, header, value| service.request(Method::POST, JOBS).header(header, value).json(spec);
    let id = async |request| success(request).await["id"].clone();
    let (tries, key) = ("x-stainless-retry-count", "idempotency-key");

    let first = id(post(&spec, tries, "0")).await;
    assert_eq!(id(post(&spec, tries, "1")).await, first);
    assert_ne!(id(post(&spec, tries, "0")).await, first);
    let keyed = id(post(&spec, key, "k")).await;
    assert_ne!(id(post(&spec, key, "another")).await, keyed);
    service.client.delete_file(&spec.training_file).await.unwrap();
    assert_eq!(id(post(&spec, key, "k")).await, keyed);

    spec = service.spec().await;
    assert_eq!(refusal(post(&spec, key, "k")).await, "400 idempotency_key_reused");
    id(post(&spec, tries, "1")).await;
    assert_eq!(service.list(JOBS).await.0.len(), 5);
}

#[tokio::test]
async fn bad_requests_get_the_error_body_and_make_no_job() {
    let service = Service::start(Config::default()).await;
    let file = service.spec().await.training_file;
    let path = service.dir.path().join("upload");
    for (field, value, expected) in [
        ("sede", json!(1), "400 unknown_field"),
        ("seed", json!("x"), "400 invalid_value"),
        ("training_file", json!(format!("{file},file-none")), "400 file_not_found"),
        ("training_file", json!(path), "400 source_not_allowed"),
        ("validation_file", json!(format!("file://{}", path.display())), "400 invalid_source"),
        ("init_adapter", json!("adapter"), "400 source_not_allowed"),
        ("resume_from", json!("ftckpt-none"), "400 checkpoint_not_found"),
        ("validation_file", json!("ftckpt-none"), "400 invalid_value"),
        ("suffix", json!("x".repeat(1 << 20)), "413 request_too_large"),
    ] {
        let mut body = json!({ "model": "a/b", "training_file": file });
        body[field] = value;
        assert_eq!(refusal(service.request(Method::POST, JOBS).json(&body)).await, expected, "{field}");
    }
    for (method, rest, expected) in [
        (Method::POST, "", "400 malformed_spec"),
        (Method::PUT, "", "405 unknown_route"),
        (Method::GET, "/a/b", "404 unknown_route"),
        (Method::GET, "/a%00", "400 invalid_request"),
        (Method::GET, "/%ff", "400 invalid_request"),
        (Method::GET, "?limit=0", "400 invalid_request"),
        (Method::GET, "?status=done", "400 invalid_request"),
        (Method::GET, "?metadata=x", "400 invalid_request"),
    ] {
        assert_eq!(refusal(service.request(method, &format!("{JOBS}{rest}"))).await, expected, "{rest}");
    }
    assert_eq!(service.list(JOBS).await, (vec![], false));
}

#[tokio::test]
async fn the_reply_to_a_pause_waits_for_the_worker() {
    let service = Service::start(Config::default()).await;
    let (client, lease) = (&service.client, service.train().await);
    let worker = async {
        while lease.heartbeat().await.unwrap() == Directive::Continue {}
        lease.end(&Ending::Stopped).await.unwrap();
    };
    let (paused, ()) = tokio::join!(client.pause(&lease.job_id), worker);
    assert_eq!(paused.unwrap().status, Status::Paused);
    assert_eq!(client.resume(&lease.job_id).await.unwrap().status, Status::Queued);
    for _ in 0..2 {
        assert_eq!(client.cancel(&lease.job_id).await.unwrap().status, Status::Cancelled);
    }
    assert_eq!(
        refusal(service.request(Method::POST, &format!("{JOBS}/{}/pause", lease.job_id))).await,
        "400 job_ended"
    );
}
