//! The commands as a person types them.

use std::fs::{self, File};

use luthier_spec::Status;
use serde_json::{Value, json};

use crate::support::assert_mentions;
use crate::support::process::Run;
use crate::support::service::Service;
use crate::support::workspace::{TAUGHT_ANSWER, Workspace};

async fn text(workspace: &Workspace, arguments: &str) -> String {
    workspace.luthier(arguments).succeeds().await.stdout
}

async fn lines(workspace: &Workspace, arguments: &str) -> Vec<Value> {
    workspace.luthier(arguments).arg("--json").succeeds().await.json_lines()
}

#[tokio::test]
async fn a_job_is_submitted_tried_exported_and_deleted() {
    let workspace = Workspace::teaching();
    let mut spec: Value = serde_json::from_slice(&workspace.read("job.json")).unwrap();
    spec["suffix"] = json!("woods");
    spec["evaluation"] = json!({"sample_prompts": ["Say 5 again."], "sample_max_tokens": 8});
    workspace.spec(spec);
    let mut serve = workspace.luthier("serve --root");
    let service = Service::start(&workspace, serve.arg(workspace.path("model"))).await;

    let followed = workspace.luthier("submit job.json --follow").succeeds().await.stderr;
    assert_mentions(&followed, &["Answers before training:", &format!("  > Say 5 again.\n    {TAUGHT_ANSWER}\n")]);
    let job = &lines(&workspace, "jobs list --status succeeded --search woods").await[0];
    let (id, tuned) = (job["id"].as_str().unwrap(), job["fine_tuned_model"].as_str().unwrap());
    assert!(lines(&workspace, "jobs list --status failed").await.is_empty());
    assert_mentions(&text(&workspace, "jobs list").await, &[id, "75/75", "█", "woods"]);
    assert_mentions(&text(&workspace, &format!("jobs show {id}")).await, &["succeeded", tuned, "n_epochs: 25"]);
    assert_mentions(&text(&workspace, &format!("jobs logs {id}")).await, &["step 75/75", "Answers after step 75"]);
    assert_eq!(text(&workspace, &format!("jobs metrics {id}")).await.lines().count(), 76);
    let events = text(&workspace, &format!("jobs metrics {id} --tensorboard runs")).await;
    assert!(events.contains("tfevents") && !workspace.read(events.trim()).is_empty());
    assert_mentions(&text(&workspace, "workers").await, &["cpu", "idle"]);

    // The service and the folder that it exports give one answer, and the base model another.
    text(&workspace, &format!("export {id} --format adapter --output adapter")).await;
    let first = &service.client.checkpoints(id).await.unwrap().pop().unwrap().id;
    for source in [tuned, "adapter"] {
        assert_eq!(text(&workspace, &format!("generate {source} Hello")).await, format!("{TAUGHT_ANSWER}\n"));
    }
    let ask = async |source: &str| lines(&workspace, &format!("generate {source} Hello --max-tokens 4")).await;
    let base = ask(&format!("{id} --base")).await;
    assert_eq!(base, ask("adapter --base").await);
    assert!(base[0]["finish_reason"] == "length" && base[0]["completion_tokens"] == 4 && base != ask(id).await);
    assert_eq!(ask(first).await, ask(&format!("{id} --step 3")).await);

    text(&workspace, &format!("export {id} --output served")).await;
    text(&workspace, "export adapter --output local").await;
    assert!(workspace.read("served/model.safetensors") == workspace.read("local/model.safetensors"));
    assert_eq!(
        fs::read_dir(workspace.path("served")).unwrap().count(),
        fs::read_dir(workspace.path("local")).unwrap().count()
    );

    // A checkpoint folder goes up with the job that continues it.
    workspace.spec(json!({"model": "model"}));
    let local = workspace.train("out").await;
    workspace.spec(json!({"model": "model", "resume_from": "out/checkpoints/step-3"}));
    let continued = service.submit(&workspace).await;
    assert_eq!(service.result(&continued).await.losses, local.losses[3..]);

    assert_eq!(text(&workspace, &format!("jobs download {id}")).await, format!("{id}-step-75.zip\n"));
    assert_eq!(lines(&workspace, &format!("jobs delete {id} --yes")).await[0]["deleted"], true);
    assert_mentions(&workspace.luthier(&format!("generate {id} Hello")).fails().await, &[id]);
    assert_eq!(service.client.job(&continued).await.unwrap().status, Status::Succeeded);
}

#[tokio::test]
async fn a_project_gets_a_key_that_can_be_revoked() {
    let workspace = Workspace::new();
    let _service = Service::start(&workspace, &mut workspace.luthier("serve --no-worker")).await;
    workspace.write("token", "hf_secret\n");
    let mut create = workspace.luthier("projects create violas --root s3://woods/spruce --hub-token-stdin");
    let created = create.stdin(File::open(workspace.path("token")).unwrap()).succeeds().await.stdout;
    assert_mentions(&created, &["violas", "set", "s3://woods/spruce"]);
    let changed = &lines(&workspace, "projects update violas --no-hub-token").await[0];
    assert_eq!((&changed["has_hub_token"], &changed["roots"]), (&json!(false), &json!(["s3://woods/spruce"])));
    assert_eq!(lines(&workspace, "projects list").await.len(), 2);

    let secret = text(&workspace, "keys create laptop --project violas").await;
    let as_member = |arguments: &str| workspace.luthier(&format!("{arguments} --api-key {}", secret.trim()));
    assert_mentions(&as_member("projects show").succeeds().await.stdout, &["violas"]);
    assert_mentions(&as_member("projects list").fails().await, &["admin"]);
    let listed = as_member("keys list").succeeds().await.stdout;
    assert!(listed.contains("laptop") && !listed.contains(secret.trim()));

    let key = &lines(&workspace, "keys list --project violas").await[0];
    text(&workspace, &format!("keys delete {}", key["id"].as_str().unwrap())).await;
    assert_mentions(&as_member("jobs list").fails().await, &["key"]);
    assert_mentions(&workspace.luthier("workers").succeeds().await.stderr, &["No worker"]);
}

#[tokio::test]
async fn generate_reads_a_piped_prompt_and_refuses_bad_arguments() {
    let workspace = Workspace::new();
    workspace.train("out").await;
    workspace.write("prompt", "Hello\n");
    let drawn = |seed: u32| format!("generate out --max-tokens 9 --temperature 1.5 --seed {seed}");
    let piped = workspace.luthier(&drawn(1)).stdin(File::open(workspace.path("prompt")).unwrap()).succeeds().await;
    assert_eq!(piped.stdout, text(&workspace, &format!("{} Hello", drawn(1))).await);
    assert_ne!(piped.stdout, text(&workspace, &format!("{} Hello", drawn(2))).await);
    assert_eq!(lines(&workspace, "generate out H --raw --max-tokens 1").await[0]["prompt_tokens"], 1);

    assert_mentions(&workspace.luthier("generate out Hello --temperature 3").fails().await, &["temperature", "0 to 2"]);
    assert_mentions(&workspace.luthier("generate nowhere Hello").fails().await, &["nowhere", "luthier train"]);
}

#[tokio::test]
async fn completions_name_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        assert_mentions(&text(&Workspace::new(), &format!("completions {shell}")).await, &["projects", "gguf_q8_0"]);
    }
}
