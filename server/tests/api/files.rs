use std::time::Duration;

use luthier_server::Config;
use luthier_spec::JobSpec;
use reqwest::Method;
use reqwest::multipart::{Form, Part};

use crate::{Service, refusal};

#[tokio::test]
async fn a_file_comes_back_as_it_went_up_and_lists_page_past_a_deleted_one() {
    let service = Service::start(Config::default()).await;
    // Larger than the limit of other requests, and than one part in storage.
    let bytes: Vec<u8> = (0..11u32 << 20).map(|n| (n % 251) as u8).collect();
    let name = "my data/naïve; 100% \"rows\".jsonl";
    let file = service.upload(name, &bytes).await.unwrap();
    assert_eq!((&*file.filename, file.bytes), (name, bytes.len() as u64));
    let content = service.request(Method::GET, &format!("/v1/files/{}/content", file.id)).send().await.unwrap();
    assert_eq!(content.headers()["content-type"], "application/octet-stream");
    assert!(content.bytes().await.unwrap() == bytes);

    let (a, b, c) = (file.id, service.spec().await.training_file, service.upload("empty", b"").await.unwrap().id);
    assert_eq!(service.list("/v1/files?limit=2").await, (vec![c.clone(), b.clone()], true));
    assert_eq!(service.list("/v1/files?purpose=batch").await, (vec![], false));
    service.client.delete_file(&b).await.unwrap();
    assert_eq!(service.list(&format!("/v1/files?after={b}")).await, (vec![a], false));
    assert_eq!(service.list(&format!("/v1/files?after={b}&order=asc")).await, (vec![c], false));
    assert_eq!(refusal(service.request(Method::GET, &format!("/v1/files/{b}"))).await, "404 file_not_found");
    assert_eq!(service.stored().len(), 2);
}

#[tokio::test]
async fn a_refused_upload_says_why_and_leaves_nothing() {
    let service = Service::start(Config { max_upload_bytes: 1000, ..Config::default() }).await;
    let file = |bytes: usize| Form::new().part("file", Part::bytes(vec![0; bytes]).file_name("a"));
    for (form, expected) in [
        (file(1001).text("purpose", "fine-tune"), "413 file_too_large"),
        (file(10), "400 invalid_upload"),
        (file(10).text("purpose", "finetune"), "400 invalid_upload"),
        (file(10).text("purpose", "fine-tune").text("expires_after[seconds]", "1"), "400 invalid_upload"),
        (Form::new().text("purpose", "fine-tune").text("file", "no name"), "400 invalid_upload"),
    ] {
        assert_eq!(refusal(service.request(Method::POST, "/v1/files").multipart(form)).await, expected);
    }
    assert_eq!(refusal(service.request(Method::POST, "/v1/files").body("{}")).await, "400 invalid_upload");
    let error = service.upload("huge", &vec![0; 32 << 20]).await.unwrap_err().to_string();
    assert!(error.contains("limit of 1000 bytes"), "{error}");
    assert_eq!(service.stored().len(), 0);
    service.upload("fits", &[0; 1000]).await.unwrap();
}

#[tokio::test]
async fn a_deleted_file_stays_until_the_job_made_with_it_has_its_copy() {
    let service = Service::start(Config::default()).await;
    let spec: JobSpec = service.spec().await;
    let job = service.client.create_job(&spec).await.unwrap();
    service.client.delete_file(&spec.training_file).await.unwrap();
    assert!(service.client.create_job(&spec).await.is_err());
    assert!(service.db.upload(&job.organization_id, &spec.training_file).await.unwrap().is_some());
    assert_eq!(service.stored().len(), 1);

    service.accept().await;
    let purged = async {
        while !service.stored().is_empty() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), purged).await.unwrap();
}
