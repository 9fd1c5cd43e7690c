use std::sync::atomic::Ordering;

use luthier_spec::{JobSpec, Status};
use serde_json::{Value, json};

use crate::support::hub::{COMMIT, Fault, StandIn, TOKEN};
use crate::support::process::Run;
use crate::support::service::Service;
use crate::support::workspace::{Workspace, rows};
use crate::support::{assert_mentions, eventually, repository};

#[tokio::test]
async fn a_sharded_model_is_downloaded_once_and_then_works_offline() {
    let mut workspace = Workspace::new();
    let from_folder = workspace.train("folder").await;
    let hub = StandIn::serve(&mut workspace).await;
    let shards_sent = || hub.downloads.lock().unwrap().iter().filter(|file| file.ends_with(".safetensors")).count();
    workspace.spec(json!({"model": "test/tiny"}));

    assert_mentions(&workspace.luthier("preview job.json").succeeds().await.stdout, &[COMMIT]);
    assert_eq!(shards_sent(), 0);
    workspace.train("first").await.assert_same(&from_folder);
    let config: Value = serde_json::from_slice(&workspace.read("first/adapter/adapter_config.json")).unwrap();
    assert_eq!(config["base_model_name_or_path"], "test/tiny");
    workspace.train("second").await.assert_same(&from_folder);
    assert_eq!(shards_sent(), 2);

    *hub.fault.lock().unwrap() = Some(Fault::Down);
    workspace.train("outage").await.assert_same(&from_folder);
    workspace.set("HF_HUB_OFFLINE", "1");
    workspace.train("offline").await.assert_same(&from_folder);
    workspace.spec(json!({"model": "test/gated"}));
    assert_mentions(&workspace.luthier("preview job.json").fails().await, &["test/gated", "HF_HUB_OFFLINE"]);
}

#[tokio::test]
async fn a_model_that_cannot_be_had_is_explained() {
    let mut workspace = Workspace::new();
    StandIn::serve(&mut workspace).await;
    for (model, explanation) in [
        ("test/unknown", ["test/unknown", "not found"]),
        ("test/tiny@v9", ["v9", "not found"]),
        ("test/gated", ["is gated", "HF_TOKEN"]),
        ("test/weightless", ["test/weightless", "safetensors"]),
        ("test/../tiny", ["test/../tiny", "OWNER/NAME"]),
        ("./nowhere", ["nowhere", "config.json"]),
    ] {
        workspace.spec(json!({"model": model}));
        assert_mentions(&workspace.luthier("preview job.json").fails().await, &explanation);
    }
    workspace.spec(json!({"model": "test/gated"}));
    workspace.luthier("preview job.json").env("HF_TOKEN", TOKEN).succeeds().await;
    assert_mentions(&workspace.luthier("preview job.json").fails().await, &["is gated"]);
}

#[tokio::test]
async fn an_error_page_is_not_cached_as_weights() {
    let mut workspace = Workspace::new();
    let hub = StandIn::serve(&mut workspace).await;
    workspace.spec(json!({"model": "test/tiny"}));
    *hub.fault.lock().unwrap() = Some(Fault::NoWeights);
    assert_mentions(&workspace.luthier("train job.json --output out").fails().await, &["Hub failed", ".safetensors"]);
    *hub.fault.lock().unwrap() = None;
    assert_eq!(workspace.train("out").await.losses.len(), 6);
}

#[tokio::test]
async fn a_submitted_job_asks_the_hub_once_about_a_cached_model() {
    let mut workspace = Workspace::new();
    let hub = StandIn::serve(&mut workspace).await;
    workspace.spec(json!({"model": "test/tiny"}));
    let local = workspace.train("local").await;
    let service = Service::start(&workspace, &mut workspace.luthier("serve")).await;

    hub.branch_requests.store(0, Ordering::Relaxed);
    service.result(&service.submit(&workspace).await).await.assert_same(&local);
    assert_eq!(hub.branch_requests.load(Ordering::Relaxed), 1);
}

#[tokio::test]
async fn a_template_that_was_never_downloaded_does_not_count_as_absent() {
    let mut workspace = Workspace::new();
    let hub = StandIn::serve(&mut workspace).await;
    hub.add_model("templated", |files| {
        let mut config: Value = serde_json::from_slice(&files["tokenizer_config.json"]).unwrap();
        config.as_object_mut().unwrap().remove("chat_template");
        files.insert("tokenizer_config.json".into(), config.to_string().into());
        files.insert("chat_template.jinja".into(), b"{% for m in messages %}Own {{ m.content }}{% endfor %}".into());
    });
    workspace.spec(json!({"model": "test/templated"}));
    workspace.train("out").await;
    *hub.fault.lock().unwrap() = Some(Fault::Down);
    assert_mentions(&workspace.luthier("preview job.json").succeeds().await.stdout, &["Own Say 1 again."]);

    let snapshot = format!("hf/hub/models--test--templated/snapshots/{COMMIT}");
    std::fs::remove_file(workspace.path(&snapshot).join("chat_template.jinja")).unwrap();
    for offline in ["0", "1"] {
        let error = workspace.luthier("preview job.json").env("HF_HUB_OFFLINE", offline).fails().await;
        assert_mentions(&error, &["chat_template.jinja"]);
        assert!(!error.contains("token-for-nothing"), "{error}");
    }
}

#[tokio::test]
async fn pickled_weights_and_a_sentencepiece_tokenizer_are_downloaded() {
    let mut workspace = Workspace::new();
    let hub = StandIn::serve(&mut workspace).await;
    hub.add_model("older", |files| {
        files.retain(|name, _| name == "config.json");
        let tokenizer = repository("data/tests/fixtures/sentencepiece/unigram.model");
        files.insert("tokenizer.model".into(), std::fs::read(tokenizer).unwrap());
        files.insert("pytorch_model.bin".into(), b"no pickle".into());
    });
    workspace.spec(json!({"model": "test/older"}));
    workspace.luthier("preview job.json").succeeds().await;
    assert_mentions(&workspace.luthier("train job.json --output out").fails().await, &["pytorch_model.bin"]);
    assert_mentions(&hub.downloads.lock().unwrap().join(" "), &["tokenizer.model", "pytorch_model.bin"]);
}

#[tokio::test]
async fn a_project_reads_a_gated_repository_only_with_its_own_token_even_from_the_cache() {
    let mut workspace = Workspace::new();
    let hub = StandIn::serve(&mut workspace).await;
    hub.push("gated", "main", json!({}), &[("train.jsonl", rows(0..8).as_bytes())]);
    workspace.set("HF_TOKEN", TOKEN);
    let service = Service::start(&workspace, &mut workspace.luthier("serve")).await;
    let with = service.project("with", json!([]), Some(TOKEN)).await;
    let without = service.project("without", json!([]), None).await;
    let spec = JobSpec::new("test/gated", "hf://datasets/test/gated");
    let job = with.create_job(&spec).await.unwrap().id;
    eventually("it succeeds", async || (with.job(&job).await.unwrap().status == Status::Succeeded).then_some(())).await;

    hub.authorizations.lock().unwrap().clear();
    assert_mentions(&without.create_job(&spec).await.unwrap_err().to_string(), &["is gated", "hub_token"]);
    let public_model = JobSpec { model: "test/tiny".into(), ..spec.clone() };
    assert_eq!(without.preview(&public_model).await.unwrap().findings[0].code, "dataset_gated");
    assert!(hub.authorizations.lock().unwrap().iter().all(Option::is_none), "the process's token was sent");

    *hub.fault.lock().unwrap() = Some(Fault::Down);
    assert!(with.preview(&spec).await.unwrap().training.is_some());
    for spec in [public_model, JobSpec { training_file: "hf://datasets/test/absent".into(), ..spec.clone() }, spec] {
        assert_mentions(&without.preview(&spec).await.unwrap_err().to_string(), &["Hub failed"]);
    }
    let error = with.preview(&JobSpec::new("test/tiny", "hf://datasets/test/absent")).await.unwrap_err().to_string();
    assert!(error.contains("Bearer ***") && !error.contains(TOKEN), "{error}");
}
