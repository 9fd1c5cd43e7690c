//! Trying a model over the API.

use std::fs;
use std::time::Duration;

use futures::future::select_all;
use luthier_spec::Status;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use reqwest::{Method, Response};
use serde_json::{Value, json};

use crate::support::process::{Run, has_ended};
use crate::support::service::{Service, reply};
use crate::support::workspace::{TAUGHT_ANSWER, Workspace};
use crate::support::{assert_mentions, eventually};

const CHAT: &str = "/v1/chat/completions";

fn question(model: &str, fields: Value) -> Value {
    let mut body = json!({"model": model, "messages": [{"role": "user", "content": "Say 3 again."}], "temperature": 0});
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

async fn answer(service: &Service, model: &str, fields: Value) -> String {
    let (status, completion) = service.post(CHAT, question(model, fields)).await;
    assert_eq!(status, 200, "{completion}");
    completion["choices"][0]["message"]["content"].as_str().unwrap().to_owned()
}

async fn refusal(service: &Service, model: &str, fields: Value) -> (u16, String) {
    let (status, body) = service.post(CHAT, question(model, fields)).await;
    (status, body["error"]["code"].as_str().unwrap().to_owned())
}

async fn stream(service: &Service, model: &str, fields: Value) -> Response {
    let mut body = question(model, fields);
    body["stream"] = json!(true);
    service.request(Method::POST, CHAT).json(&body).send().await.unwrap().error_for_status().unwrap()
}

async fn until_no_chat_is_kept(service: &Service) {
    let metrics = async || service.request(Method::GET, "/metrics").send().await.unwrap().text().await.unwrap();
    eventually("no chat is kept", async || metrics().await.contains("luthier_tasks{kind=\"chat\"} 0").then_some(()))
        .await;
}

/// In clock ticks.
fn processor_time(pid: Pid) -> u64 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

#[tokio::test]
async fn a_job_answers_under_each_of_its_names_and_only_to_its_project() {
    let workspace = Workspace::teaching();
    let service = Service::start(&workspace, &mut workspace.luthier("serve --chat-context 200")).await;
    let id = service.submit(&workspace).await;
    let job = service.until(&id, Status::Succeeded).await;
    let (tuned, checkpoints) = (job.fine_tuned_model.unwrap(), service.client.checkpoints(&id).await.unwrap());
    let (last, first) = (&checkpoints[0], checkpoints.last().unwrap());

    let short = || json!({"max_tokens": 20});
    for name in [&tuned, &last.fine_tuned_model_checkpoint, &last.id] {
        assert_eq!(answer(&service, name, short()).await, TAUGHT_ANSWER);
    }
    let base = answer(&service, &job.spec.model, short()).await;
    assert_eq!(answer(&service, &format!("{id}:base"), short()).await, base);
    let early = answer(&service, &first.fine_tuned_model_checkpoint, short()).await;
    assert!(base != TAUGHT_ANSWER && early != TAUGHT_ANSWER && early != base, "{base:?} {early:?}");
    let sampled = async |seed| answer(&service, &job.spec.model, json!({"temperature": 2, "seed": seed})).await;
    assert!(sampled(1).await == sampled(1).await && sampled(1).await != sampled(2).await);
    assert_eq!(answer(&service, &tuned, json!({"stop": &TAUGHT_ANSWER[2..]})).await, TAUGHT_ANSWER[..2]);

    let (_, models) = service.get("/v1/models").await;
    assert_eq!(models["data"].as_array().unwrap().len(), checkpoints.len() + 2);
    assert_mentions(&models.to_string(), &[&tuned, &first.fine_tuned_model_checkpoint, &job.spec.model]);

    let too_long = json!({"messages": [{"role": "user", "content": "word ".repeat(200)}], "stream": true});
    assert_eq!(refusal(&service, &tuned, too_long).await, (400, "context_length_exceeded".into()));
    assert_eq!(refusal(&service, &tuned, json!({"n": 2})).await, (400, "unsupported_parameter".into()));
    assert_eq!(refusal(&service, &tuned, json!({"messages": [{"role": "nobody"}]})).await.0, 400);
    for name in ["gpt-4o", "\0", &format!("{tuned}:ckpt-step-99999"), &tuned.replace(":luthier:", ":other:")] {
        assert_eq!(refusal(&service, name, json!({})).await, (404, "model_not_found".into()));
    }

    service.post("/v1/projects", json!({"name": "other"})).await;
    let (_, key) = service.post("/v1/keys", json!({"name": "theirs", "project": "other"})).await;
    let stranger = Service { key: key["secret"].as_str().unwrap().into(), ..service };
    assert_eq!(stranger.get("/v1/models").await.1["data"], json!([]));
    for name in [&tuned, &last.fine_tuned_model_checkpoint, &last.id, &job.spec.model, &format!("{id}:base")] {
        assert_eq!(refusal(&stranger, name, json!({})).await, (404, "model_not_found".into()));
    }
}

#[tokio::test]
async fn chats_share_a_warm_model_beside_a_training_job_and_are_bounded() {
    let workspace = Workspace::teaching();
    // The base model has no end-of-turn to say, so with this context its answer goes on for minutes.
    let mut config: Value = serde_json::from_slice(&workspace.read("model/config.json")).unwrap();
    config["max_position_embeddings"] = json!(200_000);
    workspace.write("model/config.json", config.to_string());
    let service = Service::start(&workspace, &mut workspace.luthier("serve --no-worker")).await;
    let worker = workspace.luthier("worker --chat-context 200000 --chat-idle-seconds 2").start();
    let id = service.submit(&workspace).await;
    let (tuned, base) = (service.until(&id, Status::Succeeded).await.fine_tuned_model.unwrap(), format!("{id}:base"));
    workspace.spec(json!({"hyperparameters": {"max_steps": 1_000_000}}));
    let endless = service.submit(&workspace).await;
    service.progress(&endless, 1).await;
    let trainer = worker.only_child();
    let model = || {
        let [model] =
            worker.children().into_iter().filter(|&pid| pid != trainer).collect::<Vec<_>>().try_into().unwrap();
        model
    };

    let mut rambling = stream(&service, &base, json!({})).await;
    let warm = model();
    assert_eq!(answer(&service, &tuned, json!({})).await, TAUGHT_ANSWER);
    assert_eq!(model(), warm);
    service.progress(&endless, 5).await;
    for _ in 0..10 {
        assert!(!String::from_utf8_lossy(&rambling.chunk().await.unwrap().unwrap()).contains("[DONE]"));
    }
    service.client.cancel(&endless).await.unwrap();
    drop(rambling);
    until_no_chat_is_kept(&service).await;
    eventually("the generation stops", async || {
        let before = processor_time(warm);
        tokio::time::sleep(Duration::from_millis(200)).await;
        (processor_time(warm) == before).then_some(())
    })
    .await;
    eventually("the idle model is unloaded", async || has_ended(warm).then_some(())).await;

    let broken = stream(&service, &base, json!({})).await;
    kill(model(), Signal::SIGKILL).unwrap();
    let events = broken.text().await.unwrap();
    assert_mentions(events.trim_end().lines().last().unwrap(), &["\"error\"", "was killed"]);
    assert_eq!(answer(&service, &tuned, json!({})).await, TAUGHT_ANSWER);

    // With the worker held still, sixteen requests wait, and the next is turned away.
    worker.signal(Signal::SIGSTOP);
    let ask = |_| Box::pin(reply(service.request(Method::POST, CHAT).json(&question(&tuned, json!({})))));
    let ((status, body), _, waiting) = select_all((0..17).map(ask)).await;
    worker.signal(Signal::SIGCONT);
    assert_eq!((status, &body["error"]["code"]), (429, &json!("overloaded")));
    for (_, completion) in futures::future::join_all(waiting).await {
        assert_eq!(completion["choices"][0]["message"]["content"], TAUGHT_ANSWER, "{completion}");
    }
    until_no_chat_is_kept(&service).await;
}
