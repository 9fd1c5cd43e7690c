//! Previews and exports over the API, and what a worker carries besides steps.

use std::net::TcpListener;
use std::time::Duration;
use std::{fs, io};

use luthier_db::{Db, PrivatePostgres};
use luthier_spec::Status;
use luthier_spec::preview::Preview;
use nix::sys::signal::Signal;
use reqwest::Method;
use reqwest::multipart::{Form, Part};
use serde_json::{Value, json};

use crate::support::process::Run;
use crate::support::service::{Service, download, reply};
use crate::support::workspace::{WEIGHTS, Workspace, rows};
use crate::support::{assert_mentions, eventually, tiny_model};

const PREVIEW: &str = "/v1/fine_tuning/preview";

async fn spec_for(service: &Service, data: String) -> Value {
    let form = Form::new().text("purpose", "fine-tune").part("file", Part::text(data).file_name("rows.jsonl"));
    let (_, file) = reply(service.request(Method::POST, "/v1/files").multipart(form)).await;
    json!({"model": tiny_model(), "training_file": file["id"]})
}

#[tokio::test]
async fn a_preview_says_when_there_is_no_worker_and_does_not_wait_for_training() {
    let workspace = Workspace::new();
    let service = Service::start(&workspace, &mut workspace.luthier("serve --no-worker")).await;
    let spec = spec_for(&service, rows(0..24)).await;
    let (status, refused) = service.post(PREVIEW, spec.clone()).await;
    assert_eq!((status, &refused["error"]["code"]), (503, &json!("no_worker")));

    let _worker = workspace.luthier("worker").start();
    workspace.spec(json!({"hyperparameters": {"max_steps": 1_000_000}}));
    service.progress(&service.submit(&workspace).await, 1).await;
    let preview = async |spec| serde_json::from_value::<Preview>(service.post(PREVIEW, spec).await.1).unwrap();
    let sound = preview(spec).await;
    assert_eq!((sound.training.unwrap().rows, sound.total_steps), (24, Some(9)));
    assert!(sound.estimate.unwrap().memory_bytes > 0);
    let faulty = preview(spec_for(&service, rows(0..4) + "{\"messages\": 1}").await).await;
    assert_eq!((faulty.findings[0].file.as_deref(), faulty.findings[0].line), (Some("rows.jsonl"), Some(5)));
}

#[tokio::test]
async fn an_export_waits_for_a_worker_outlives_a_silent_one_and_goes_with_its_job() {
    let mut workspace = Workspace::new();
    let postgres = PrivatePostgres::start(&workspace.path("postgres")).await.unwrap();
    workspace.set("DATABASE_URL", postgres.url());
    let service = Service::start(&workspace, &mut workspace.luthier("serve --no-worker")).await;
    let worker = workspace.luthier("worker").start();
    let id = service.submit(&workspace).await;
    let adapter = service.result(&id).await.adapter;
    worker.signal(Signal::SIGTERM);
    worker.wait().await;

    let question = json!({"model": format!("{id}:base"), "messages": [{"role": "user", "content": "Hi"}]});
    assert_eq!(service.post("/v1/chat/completions", question).await.1["error"]["code"], "no_worker");
    let exports = format!("/v1/fine_tuning/jobs/{id}/exports");
    let request = async |format: &str| service.post(&exports, json!({"format": format})).await.1;
    let queued = request("adapter").await;
    assert_mentions(&queued.to_string(), &["queued", "No worker"]);
    let db = Db::connect(postgres.url()).await.unwrap();
    let silent = db.claim_export(Duration::from_millis(100)).await.unwrap().unwrap();

    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let _worker = workspace.luthier(&format!("worker --no-training --health-listen {address}")).start();
    let probe = async |path| reqwest::get(format!("http://{address}/{path}")).await.ok()?.error_for_status().ok();
    eventually("the worker is ready", async || probe("healthz").await.and(probe("readyz").await)).await;
    assert_eq!(service.get("/v1/workers").await.1["data"][0]["devices"], json!([]));
    let files = async |format| {
        let path = format!("{exports}/{}", request(format).await["id"].as_str().unwrap());
        let url = eventually("the export succeeds", async || {
            let (_, export) = service.get(&path).await;
            assert_eq!(export["error"], Value::Null);
            export["download_url"].as_str().map(str::to_owned)
        })
        .await;
        assert_eq!(reqwest::get(format!("{url}0")).await.unwrap().status(), 403);
        download(&url).await
    };
    let mut exported = Vec::new();
    io::copy(&mut files("adapter").await.by_name(WEIGHTS).unwrap(), &mut exported).unwrap();
    assert!(exported == adapter);
    assert!(matches!(silent.succeed(&json!([])).await, Err(luthier_db::Error::LeaseLost)));
    assert!(files("merged").await.index_for_name("config.json").is_some());
    let (_, listed) = service.get(&exports).await;
    assert_eq!((listed["data"].as_array().unwrap().len(), &listed["last_id"]), (2, &queued["id"]));
    assert_eq!(service.post(&exports, json!({"format": "merged", "checkpoint": "ftckpt-0"})).await.0, 400);

    let project = service.client.job(&id).await.unwrap().organization_id;
    let stored = workspace.path(&format!("data/storage/projects/{project}/jobs/{id}/exports"));
    assert_eq!(fs::read_dir(&stored).unwrap().count(), 2);
    assert_eq!(reply(service.request(Method::DELETE, &format!("/v1/fine_tuning/jobs/{id}"))).await.0, 200);
    eventually("the exports are freed", async || (!stored.exists()).then_some(())).await;
}

#[tokio::test]
async fn samples_reach_the_events_and_a_job_that_stops_early_gives_its_best_checkpoint() {
    let workspace = Workspace::teaching();
    // What the job teaches makes these answers less and less likely.
    workspace.write("held.jsonl", rows(30..35));
    workspace.spec(json!({
        "validation_file": "held.jsonl",
        "hyperparameters": {"max_steps": 500, "learning_rate": 0.02},
        "evaluation": {"every_steps": 5, "early_stopping_patience": 2, "sample_prompts": ["Hi"], "sample_max_tokens": 4},
    }));
    let service = Service::start(&workspace, &mut workspace.luthier("serve")).await;
    let id = service.submit(&workspace).await;
    let last_step = service.until(&id, Status::Succeeded).await.metrics.unwrap().step;

    let events = service.client.events(&id).await.unwrap();
    let sampled = events.iter().filter(|event| event.data["samples"][0]["prompt"] == "Hi");
    let steps: Vec<u64> = sampled.map(|event| event.data["step"].as_u64().unwrap()).collect();
    assert_eq!(steps, (0..=last_step).step_by(5).collect::<Vec<_>>());
    let checkpoints = service.client.checkpoints(&id).await.unwrap();
    let result = checkpoints.iter().find(|checkpoint| checkpoint.result).unwrap();
    assert!(result.best && result.step_number == last_step - 10 && last_step < 500);
    let (_, export) = service.post(&format!("/v1/fine_tuning/jobs/{id}/exports"), json!({"format": "adapter"})).await;
    assert_eq!(export["checkpoint_id"], result.id);
    assert!(fs::read_dir(workspace.path("data/tokens")).unwrap().count() > 0, "no tokens are cached");
}
