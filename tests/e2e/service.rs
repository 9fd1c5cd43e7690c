use std::fs;
use std::os::unix::fs::{MetadataExt, chown};

use luthier_spec::Status;
use luthier_spec::wire::{Event, Job};
use nix::sys::signal::Signal;
use nix::unistd::{Uid, User};
use serde_json::json;

use crate::support::hub::{COMMIT, StandIn};
use crate::support::process::Run;
use crate::support::service::{Service, download};
use crate::support::workspace::{BINARY, TAUGHT_ANSWER, WEIGHTS, Workspace, rows};
use crate::support::{assert_mentions, tiny_model, tools};

#[tokio::test]
async fn a_submitted_job_gives_the_adapter_that_train_gives_and_outlives_the_service() {
    let mut workspace = Workspace::new();
    StandIn::serve(&mut workspace).await;
    workspace.write("held.jsonl", rows(30..35));
    workspace.spec(json!({"model": "test/tiny", "validation_file": "held.jsonl", "suffix": "first"}));
    let service = Service::start(&workspace, &mut workspace.luthier("serve")).await;

    let followed = workspace.luthier("submit job.json --follow").succeeds().await;
    assert_mentions(&followed.stderr, &["Downloading model-00002", "step 6/6", "validation loss"]);
    let archive = download(followed.stdout.trim()).await;
    for name in [WEIGHTS, "adapter_config.json", "tokenizer.json", "tokenizer_config.json"] {
        assert!(archive.index_for_name(name).is_some(), "{name}");
    }
    let [job]: [Job; 1] = workspace.luthier("jobs list --json").succeeds().await.json_lines().try_into().unwrap();
    assert_eq!(job.model_revision.as_deref(), Some(COMMIT));
    let local = workspace.train("local").await;
    service.result(&job.id).await.assert_same(&local);

    service.process.signal(Signal::SIGTERM);
    assert!(service.process.wait().await.success());
    let _service = Service::start(&workspace, &mut workspace.luthier("serve")).await;
    let jobs = async |arguments: &str| workspace.luthier(&format!("jobs {arguments}")).succeeds().await;
    assert_mentions(&jobs("list").await.stdout, &[&job.id, "succeeded", "6/6", "first"]);
    assert_mentions(&jobs(&format!("show {}", job.id)).await.stdout, &["succeeded", COMMIT, "batch_size: 8"]);
    assert_mentions(&jobs(&format!("logs {}", job.id)).await.stdout, &["step 1/6", "checkpoint at step 6"]);
    let events: Vec<Event> = jobs(&format!("logs {} --follow --json", job.id)).await.json_lines();
    assert_eq!(events.last().unwrap().status(), Some(Status::Succeeded));

    let saved = jobs(&format!("download {}", job.id)).await.stdout;
    let mut archive = zip::ZipArchive::new(fs::File::open(workspace.path(saved.trim())).unwrap()).unwrap();
    archive.extract(workspace.path("unpacked")).unwrap();
    assert!(workspace.read(&format!("unpacked/{WEIGHTS}")) == local.adapter);
    assert_mentions(&workspace.luthier(&format!("jobs download {} --step 4", job.id)).fails().await, &["[3, 6]"]);
}

#[tokio::test]
async fn a_glob_and_a_starting_adapter_reach_the_worker() {
    let workspace = Workspace::new();
    let service = Service::start(&workspace, &mut workspace.luthier("serve")).await;
    let first = service.submit(&workspace).await;
    service.result(&first).await.assert_same(&workspace.train("first").await);

    workspace.write("parts/a.jsonl", rows(40..50));
    workspace.write("parts/b.jsonl", rows(50..55));
    workspace.spec(json!({"training_file": "parts/*.jsonl", "init_adapter": "first/adapter"}));
    let local = workspace.train("second").await;
    service.result(&service.submit(&workspace).await).await.assert_same(&local);

    let checkpoint = &service.client.checkpoints(&first).await.unwrap()[0].id;
    workspace.spec(json!({"training_file": "parts", "init_adapter": checkpoint}));
    service.result(&service.submit(&workspace).await).await.assert_same(&local);
}

#[tokio::test]
async fn a_bad_spec_row_model_or_key_is_named() {
    let mut workspace = Workspace::new();
    StandIn::serve(&mut workspace).await;
    let service = Service::start(&workspace, &mut workspace.luthier("serve")).await;
    let submit = || workspace.luthier("submit job.json --follow");

    assert_mentions(&submit().env("LUTHIER_API_KEY", "wrong").fails().await, &["key"]);
    let keyless = submit().args(["--url", &service.url, "--data-dir", "elsewhere"]).fails().await;
    assert_mentions(&keyless, &["no API key", "LUTHIER_API_KEY"]);
    let reply = reqwest::get(format!("{}/v1/fine_tuning/jobs", service.url)).await.unwrap();
    assert_eq!(reply.status(), 401);
    assert_mentions(&reply.text().await.unwrap(), &["Authorization"]);

    workspace.spec(json!({"lora": {"rank": 4}}));
    assert_mentions(&submit().fails().await, &["lora.rank"]);
    workspace.spec(json!({"model": "test/unknown"}));
    assert_mentions(&submit().fails().await, &["test/unknown", "not found"]);
    workspace.spec(json!({"model": "test/weightless"}));
    assert_mentions(&submit().fails().await, &["test/weightless", "safetensors"]);

    workspace.spec(json!({}));
    workspace.write("train.jsonl", rows(0..4) + r#"{"messages": [{"role": "user", "content": "No answer."}]}"#);
    assert_mentions(&submit().fails().await, &["train.jsonl:5"]);
    let job = &service.client.jobs(&Default::default(), 1).await.unwrap()[0];
    assert_eq!((job.status, job.error.as_ref().unwrap().findings[0].line), (Status::Failed, Some(5)));
}

/// The other tests serve as whoever runs them, so as root this one completes the pair.
#[tokio::test]
async fn an_ordinary_user_can_serve_as_root_can() {
    if !Uid::effective().is_root() {
        return tools::announce_skip("only root can try both root and an ordinary user");
    }
    let user = User::from_name("nobody").unwrap().unwrap();
    let workspace = Workspace::new();
    workspace.copy_model();
    workspace.spec(json!({"model": "model"}));
    fs::copy(BINARY, workspace.path("luthier")).unwrap();
    chown(workspace.path(""), Some(user.uid.as_raw()), None).unwrap();

    let mut serve = workspace.command(workspace.path("luthier"));
    serve.arg("serve").uid(user.uid.as_raw()).gid(user.gid.as_raw()).env("HOME", workspace.path(""));
    let service = Service::start(&workspace, &mut serve).await;
    assert_eq!(service.result(&service.submit(&workspace).await).await.losses.len(), 6);
    let folder = fs::metadata(workspace.path("data")).unwrap();
    assert_eq!((folder.uid(), folder.mode() & 0o777), (user.uid.as_raw(), 0o700));
}

#[tokio::test]
async fn openais_sdk_drives_the_service() {
    let Some(mut script) = tools::python("openai_sdk.py") else { return };
    let workspace = Workspace::new();
    let service = Service::start(&workspace, &mut workspace.luthier("serve")).await;
    script.env("OPENAI_BASE_URL", format!("{}/v1", service.url)).env("OPENAI_API_KEY", &service.key);
    script.arg(tiny_model()).arg(workspace.path("train.jsonl")).succeeds().await;
}

#[tokio::test]
async fn a_script_for_openais_guide_runs_through_to_the_chat() {
    let Some(mut script) = tools::python("openai_guide.py") else { return };
    let mut workspace = Workspace::teaching();
    StandIn::serve(&mut workspace).await;
    let service = Service::start(&workspace, &mut workspace.luthier("serve")).await;
    script.env("OPENAI_BASE_URL", format!("{}/v1", service.url)).env("OPENAI_API_KEY", &service.key);
    script.arg("test/tiny").arg(workspace.path("train.jsonl")).arg(TAUGHT_ANSWER).succeeds().await;
}
