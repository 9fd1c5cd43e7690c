//! Data from the Hub, from buckets and from a project's roots.

use std::fs;
use std::os::unix::fs::symlink;

use luthier_client::Client;
use luthier_spec::preview::Preview;
use luthier_spec::{JobSpec, Status};
use serde_json::{Value, json};

use crate::support::hub::{Fault, StandIn};
use crate::support::process::Run;
use crate::support::service::Service;
use crate::support::workspace::{Workspace, rows};
use crate::support::{assert_mentions, repository, s3, tiny_model};

impl Service {
    /// The client of a new project.
    pub async fn project(&self, name: &str, roots: Value, hub_token: Option<&str>) -> Client {
        let (_, project) =
            self.post("/v1/projects", json!({"name": name, "roots": roots, "hub_token": hub_token})).await;
        let (_, key) = self.post("/v1/keys", json!({"name": name, "project": project["id"]})).await;
        Client::new(&self.url, key["secret"].as_str().unwrap()).unwrap()
    }
}

async fn tokens(workspace: &Workspace, source: &str) -> Vec<Value> {
    workspace.spec(json!({"training_file": source, "data": {"chat_template": "plain"}}));
    let sequences: Vec<Value> = workspace.luthier("preview job.json --json").succeeds().await.json_lines();
    sequences.iter().map(|sequence| sequence["input_ids"].clone()).collect()
}

async fn refusal(workspace: &Workspace, source: &str) -> String {
    workspace.spec(json!({"training_file": source}));
    workspace.luthier("preview job.json").fails().await
}

/// The first error's code, whether the request or the preflight gives it.
async fn code(client: &Client, spec: &JobSpec) -> String {
    match client.preview(spec).await {
        Ok(preview) => preview.errors().next().map_or("accepted".into(), |error| error.code.clone()),
        Err(error) if error.to_string().contains("project's roots") => "source_not_allowed".into(),
        Err(error) => error.to_string(),
    }
}

#[tokio::test]
async fn a_hub_dataset_follows_its_layout_subset_split_and_slice() {
    let mut workspace = Workspace::new();
    let hub = StandIn::serve(&mut workspace).await;
    let all = tokens(&workspace, "train.jsonl").await;
    let (first, second, third) = (rows(0..10), rows(10..20), rows(20..24));
    let files = [
        ("en/train-0.jsonl", first.as_bytes()),
        ("en/train-1.jsonl", second.as_bytes()),
        ("en/dev.jsonl", third.as_bytes()),
    ];
    let splits = json!([{"split": "train", "path": "en/train-*"}, {"split": "extra", "path": "en/dev.jsonl"}]);
    let configs = json!([{"config_name": "en", "data_files": splits}, {"config_name": "de", "data_dir": "de"}]);
    hub.push("carded", "main", json!({"configs": configs}), &files);
    hub.push("bare", "main", Value::Null, &files);
    for (source, expected) in [
        ("bare", &all[..20]),
        ("bare?split=validation", &all[20..]),
        ("bare/en", &all[..20]),
        ("bare/en/*.jsonl?split=validation", &all[20..]),
        ("bare/en/*-1.jsonl?split=train[2:]", &all[12..20]),
        ("carded?subset=en&split=train[45%:]+extra[:1]", &all[9..21]),
    ] {
        assert_eq!(tokens(&workspace, &format!("hf://datasets/test/{source}")).await, expected, "{source}");
    }

    let parquet = repository("data/tests/fixtures/calls.parquet");
    hub.push("scripted", "main", Value::Null, &[("scripted.py", b"raise"), ("notes.txt", b"No data")]);
    assert_mentions(&refusal(&workspace, "hf://datasets/test/scripted").await, &["no converted Parquet"]);
    hub.push(
        "scripted",
        "refs/convert/parquet",
        Value::Null,
        &[("all/train/0000.parquet", &fs::read(&parquet).unwrap())],
    );
    assert_eq!(
        tokens(&workspace, "hf://datasets/test/scripted").await,
        tokens(&workspace, parquet.to_str().unwrap()).await
    );

    for (source, explanation) in [
        ("carded", [r#""en", "de""#, "?subset=en"]),
        ("bare?split=test", [r#""train", "validation""#, "?split=train"]),
        ("bare?split=train[:1.5%]", ["not a slice", "train[:1000]"]),
        ("bare/de", ["no file at de", "training_file"]),
        ("absent", ["test/absent", "not found"]),
    ] {
        assert_mentions(&refusal(&workspace, &format!("hf://datasets/test/{source}")).await, &explanation);
    }
}

#[tokio::test]
async fn a_run_keeps_its_datasets_commit_and_the_service_trains_the_same_slice() {
    let mut workspace = Workspace::new();
    let expected = workspace.train("file").await;
    let hub = StandIn::serve(&mut workspace).await;
    let commit = hub.push("rows", "main", Value::Null, &[("train.jsonl", rows(0..48).as_bytes())]);
    workspace.spec(json!({"training_file": "hf://datasets/test/rows?split=train[:50%]"}));
    workspace.train("out").await.assert_same(&expected);

    let service = Service::start(&workspace, &mut workspace.luthier("serve")).await;
    let job = service.submit(&workspace).await;
    service.result(&job).await.assert_same(&expected);
    // Training found the tokens that the check of the files had made.
    assert_eq!(fs::read_dir(workspace.path("data/tokens")).unwrap().count(), 1);
    let (_, shown) = service.get(&format!("/v1/fine_tuning/jobs/{job}")).await;
    let local: Value = workspace.luthier("preview job.json --report").succeeds().await.json_lines().remove(0);
    let (_, routed) = service.post("/v1/fine_tuning/preview", local["spec"].clone()).await;
    for part in ["findings", "spec", "training", "total_steps", "trainable_parameters", "first_rows"] {
        assert!(!local[part].is_null(), "{part}");
        assert_eq!([&shown["preflight"][part], &routed[part]], [&local[part]; 2], "{part}");
    }
    assert_eq!(
        shown["preflight"]["spec"]["training_file"],
        format!("hf://datasets/test/rows@{commit}?split=train[:50%]")
    );

    // Other rows would make the rerun refuse.
    hub.push("rows", "main", Value::Null, &[("train.jsonl", rows(1..49).as_bytes())]);
    workspace.luthier("train job.json --output out").succeeds().await;
    *hub.fault.lock().unwrap() = Some(Fault::Down);
    workspace.train("outage").await.assert_same(&expected);
}

#[tokio::test]
async fn a_bucket_gives_objects_folders_and_globs_under_a_projects_roots() {
    let mut workspace = Workspace::new();
    let Some(s3) = s3::serve(&mut workspace).await else { return };
    for (key, text) in [("a.jsonl", rows(0..10)), ("more/b 1.jsonl", rows(10..24)), ("README.md", "No data".into())] {
        let url = format!("{}/luthier/sets/{key}", s3.buckets);
        reqwest::Client::new().put(url).body(text).send().await.unwrap().error_for_status().unwrap();
    }
    let all = tokens(&workspace, "train.jsonl").await;
    for (key, expected) in
        [("sets", &all[..]), ("sets/a.jsonl", &all[..10]), ("sets/*/*.jsonl", &all[10..]), ("se*/**/*.jsonl", &all[..])]
    {
        assert_eq!(tokens(&workspace, &format!("s3://luthier/{key}")).await, expected, "{key}");
    }
    assert_mentions(&refusal(&workspace, "s3://luthier/set").await, &["no file at s3://luthier/set"]);
    workspace.spec(json!({"training_file": "s3://luthier/sets"}));
    let error = workspace.luthier("preview job.json").env("AWS_SECRET_ACCESS_KEY", "wrong").fails().await;
    assert_mentions(&error, &["403", "AWS_"]);

    let service = Service::start(&workspace, &mut workspace.luthier("serve")).await;
    service.client.upload(&workspace.path("train.jsonl"), "private.jsonl").await.unwrap();
    let narrow = service.project("narrow", json!([tiny_model(), "s3://luthier/sets/more"]), None).await;
    let wide = service.project("wide", json!([tiny_model(), "s3://luthier"]), None).await;
    for (client, key, expected) in [
        (&narrow, "sets/more", "accepted"),
        (&narrow, "sets", "source_not_allowed"),
        (&wide, "sets", "accepted"),
        (&wide, "some/prefix/projects", "source_not_allowed"),
        (&wide, "some", "source_not_allowed"),
        (&wide, "s*/**/*", "source_not_allowed"),
    ] {
        let spec = JobSpec::new(tiny_model().to_str().unwrap(), format!("s3://luthier/{key}"));
        assert_eq!(code(client, &spec).await, expected, "{key}");
    }
}

#[tokio::test]
async fn paths_work_only_under_a_projects_roots_and_never_in_luthiers_own_places() {
    let mut workspace = Workspace::new();
    StandIn::serve(&mut workspace).await;
    workspace.copy_model();
    for name in ["shared/rows.jsonl", "data/own.jsonl", "hf/hub/cached.jsonl"] {
        workspace.write(name, rows(0..8));
    }
    let at = |name: &str| workspace.path(name).display().to_string();
    for (folder, outside) in [("linked", "train.jsonl"), ("linked-model", "model/tokenizer.json")] {
        fs::create_dir(at(&format!("shared/{folder}"))).unwrap();
        symlink(at(outside), at(&format!("shared/{folder}/{}", outside.rsplit('/').next().unwrap()))).unwrap();
    }
    let service = Service::start(&workspace, &mut workspace.luthier("serve")).await;
    let narrow = service.project("narrow", json!([at("shared"), tiny_model()]), None).await;
    let wide = service.project("wide", json!([at("")]), None).await;
    let (tiny, refused) = (tiny_model().display().to_string(), "source_not_allowed");
    for (client, model, source, expected) in [
        (&narrow, tiny.clone(), "shared/*.jsonl", "accepted"),
        (&narrow, tiny.clone(), "train.jsonl", refused),
        (&narrow, tiny.clone(), "shared/linked", refused),
        (&narrow, at("model"), "shared/rows.jsonl", refused),
        (&narrow, at("shared/linked-model"), "shared/rows.jsonl", refused),
        (&wide, at("model"), "shared/linked", "accepted"),
        (&wide, at("model"), "data/own.jsonl", refused),
        (&wide, at("model"), "d*/*.jsonl", refused),
        (&wide, at("model"), "hf/hub/cached.jsonl", refused),
    ] {
        assert_eq!(code(client, &JobSpec::new(&model, at(source))).await, expected, "{model} {source}");
    }
}

#[tokio::test]
async fn a_model_folder_that_changes_while_its_job_waits_is_refused() {
    let workspace = Workspace::long();
    workspace.copy_model();
    let service = Service::start(&workspace, &mut workspace.luthier("serve")).await;
    workspace.spec(json!({"hyperparameters": {"max_steps": 1_000_000}}));
    let ahead = service.submit(&workspace).await;
    service.until(&ahead, Status::Running).await;
    workspace.spec(json!({"model": "model", "hyperparameters": {"max_steps": 1}}));
    let waiting = service.submit(&workspace).await;
    service.until(&waiting, Status::Queued).await;

    crate::support::damage(&workspace.path("model/model.safetensors"));
    service.client.cancel(&ahead).await.unwrap();
    service.until(&waiting, Status::Failed).await;
    assert_mentions(&service.messages(&waiting).await, &["has changed since the job was accepted"]);
}

#[tokio::test]
async fn an_adapter_is_the_same_from_a_folder_a_zip_and_their_uploads() {
    let workspace = Workspace::new();
    let mut zip = zip::ZipWriter::new(fs::File::create(workspace.path("start.zip")).unwrap());
    for name in luthier_engine::ADAPTER_FILES {
        zip.start_file(format!("run/{name}"), zip::write::SimpleFileOptions::DEFAULT).unwrap();
        std::io::copy(&mut fs::File::open(tiny_model().join("start").join(name)).unwrap(), &mut zip).unwrap();
    }
    zip.finish().unwrap();
    workspace.spec(json!({"init_adapter": tiny_model().join("start")}));
    let expected = workspace.train("folder").await;
    let service = Service::start(&workspace, &mut workspace.luthier("serve")).await;
    service.result(&service.submit(&workspace).await).await.assert_same(&expected);
    workspace.spec(json!({"init_adapter": "start.zip"}));
    workspace.train("zip").await.assert_same(&expected);
    service.result(&service.submit(&workspace).await).await.assert_same(&expected);
}

#[tokio::test]
async fn faults_of_the_model_and_of_both_files_come_at_once() {
    let workspace = Workspace::new();
    workspace.write("train.csv", "text,category\nMy string broke,repair\n");
    workspace.copy_model();
    workspace.write("model/config.json", r#"{"model_type": "mamba"}"#);
    for model in ["./absent", "model"] {
        workspace.spec(json!({"model": model, "training_file": "train.csv", "validation_file": "absent.jsonl"}));
        let printed = workspace.luthier("preview job.json --report").output().await.unwrap();
        let report: Preview = serde_json::from_slice(&printed.stdout).unwrap();
        let mut about: Vec<_> = report.errors().map(|error| error.param.as_deref().unwrap()).collect();
        about.sort_unstable();
        assert_eq!((about, printed.status.success()), (vec!["data.columns", "model", "validation_file"], false));
        assert_eq!(report.first_rows.unwrap().columns, ["text", "category"]);
    }
}
