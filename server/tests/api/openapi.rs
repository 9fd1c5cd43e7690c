use std::collections::HashSet;
use std::time::Duration;

use luthier_db::Ending;
use luthier_db::tasks::{CallKind, Capacity, End, Reply};
use luthier_server::Config;
use luthier_spec::Finding;
use reqwest::Method;
use serde_json::{Value, json};

use crate::{JOBS, KEY, LEASE, Service, cpu, python, step, success};

fn values_of<'a>(name: &str, value: &'a Value) -> Vec<&'a str> {
    match value {
        Value::Object(fields) => {
            fields.values().flat_map(|field| values_of(name, field)).chain(value[name].as_str()).collect()
        }
        Value::Array(items) => items.iter().flat_map(|item| values_of(name, item)).collect(),
        _ => Vec::new(),
    }
}

/// The dashboard's types are generated from the snapshot.
#[tokio::test]
async fn the_openapi_snapshot_is_current() {
    let service = Service::start(Config::default()).await;
    let api = success(service.anonymous(Method::GET, "/openapi.json")).await;
    for reference in values_of("$ref", &api) {
        assert!(api.pointer(&reference[1..]).is_some(), "{reference} is not described");
    }
    let operations = values_of("operationId", &api);
    assert_eq!(operations.len(), HashSet::<_>::from_iter(&operations).len(), "two handlers have one name");

    let (snapshot, current) = (concat!(env!("CARGO_MANIFEST_DIR"), "/openapi.json"), format!("{api:#}\n"));
    if std::env::var_os("UPDATE_OPENAPI").is_some() {
        std::fs::write(snapshot, &current).unwrap();
    }
    let rewrite = "UPDATE_OPENAPI=1 cargo test -p luthier-server openapi_snapshot";
    assert!(std::fs::read_to_string(snapshot).unwrap() == current, "server/openapi.json is stale: run `{rewrite}`");
}

/// Refuses every preview and chat, which would otherwise be answered with 503 for want of a worker.
async fn play_a_worker(service: &Service) {
    let capacity = Capacity { warm: Vec::new(), room: true };
    let refusal = Reply { text: String::new(), end: Some(End::Refused(Finding::error("refused", "No", "").into())) };
    loop {
        service.db.register_worker("test", &[cpu()], LEASE).await.unwrap();
        for kind in [CallKind::Preview, CallKind::Chat] {
            if let Some(call) = service.db.claim_call(kind, &capacity, "test", LEASE).await.unwrap() {
                call.reply(&refusal).await.unwrap();
            }
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

/// `FUZZ_EXAMPLES`, `FUZZ_PHASES` and `FUZZ_SEED` make a longer run. Nothing that the requests name is ever fetched:
/// the server does not ask the Hub, and no real worker runs.
#[tokio::test(flavor = "multi_thread")]
async fn schemathesis_finds_no_server_error_and_no_reply_that_breaks_the_description() {
    let service = Service::start(Config::default()).await;
    let lease = service.train().await;
    lease.metrics(&[step(1), luthier_spec::Metrics { grad_norm: f64::NAN, ..step(2) }]).await.unwrap();
    lease.record_checkpoint(&step(2), true, true, &json!({ "adapter": [], "training_state": [] })).await.unwrap();
    lease.end(&Ending::Succeeded).await.unwrap();
    let (job, file) = (&lease.job_id, &lease.spec.training_file);
    let upload =
        success(service.post("/v1/uploads", json!({ "bytes": 1, "filename": "a", "purpose": "fine-tune" }))).await;
    // Real ids take the requests past the first lookup. The stream of a job that never ends would never end either.
    let config = format!(
        r#"
        [checks]
        enabled = false
        not_a_server_error.enabled = true
        response_schema_conformance.enabled = true
        [dictionaries.files]
        values = ["{file}"]
        [parameters]
        "body.training_file" = {{ dictionary = "files", probability = 0.8 }}
        [[operations]]
        include-path-regex = '/stream$'
        # The description is of each event's data, and schemathesis takes it for the frame's.
        checks.response_schema_conformance.enabled = false
        phases.stateful.enabled = false
        [[operations]]
        include-path-regex = '^{JOBS}/.+/'
        parameters = {{ id = "{job}" }}
        [[operations]]
        include-path-regex = '^/v1/uploads/.+/(parts|complete)'
        parameters = {{ id = {upload} }}
        [[operations]]
        include-path = '/v1/projects/{{id}}'
        parameters = {{ id = "default" }}
        "#,
        upload = upload["id"],
    );
    std::fs::write(service.dir.path().join("schemathesis.toml"), config).unwrap();
    let setting = |name, usual: &str| std::env::var(name).unwrap_or(usual.into());
    let (examples, seed) = (setting("FUZZ_EXAMPLES", "12"), setting("FUZZ_SEED", "1"));
    let phases = setting("FUZZ_PHASES", "fuzzing");
    let command = format!(
        "-m schemathesis.cli run http://{}/openapi.json \
         --phases={phases} --max-examples={examples} --seed={seed} --generation-database=none \
         --suppress-health-check=all --warnings=off --request-timeout=60",
        service.address,
    );
    let key = format!("--header=Authorization: Bearer {KEY}");
    let arguments: Vec<_> = command.split_whitespace().chain([&*key]).collect();
    tokio::select! {
        report = python(service.dir.path(), &arguments) => print!("{}", report.unwrap_or_default()),
        () = play_a_worker(&service) => {}
    }
}
