//! Real models: the quick start, and parity on published weights.

use std::fs;
use std::path::Path;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::support::process::{Run, finish, has_ended};
use crate::support::service::download;
use crate::support::workspace::{BINARY, Workspace};
use crate::support::{eventually, repository, tools};

#[derive(Debug, Deserialize)]
struct Reply {
    taught: String,
    answer: String,
}

/// The service that the script leaves up.
struct LeftRunning(Pid);

impl Drop for LeftRunning {
    fn drop(&mut self) {
        kill(self.0, Signal::SIGTERM).ok();
    }
}

#[tokio::test]
async fn the_quick_start_gives_an_adapter_that_answers_as_taught_in_peft_and_in_llama_cpp() {
    let Some(mut ask) = tools::python("ask_adapter.py") else { return };
    let workspace = Workspace::new();
    let mut script = workspace.command(repository("examples/quickstart.sh"));
    script.env_remove("LUTHIER_THREADS");
    let (status, printed) = finish(script.env("LUTHIER_BIN", BINARY).env("TMPDIR", workspace.path(""))).await;
    let (_, pid) = printed.stderr.rsplit_once("To stop it: kill ").expect(&printed.stderr);
    let pid = Pid::from_raw(pid.trim().parse().unwrap());
    let service = LeftRunning(pid);
    assert!(status.success(), "{}", printed.stderr);

    download(printed.stdout.trim()).await.extract(workspace.path("adapter")).unwrap();
    drop(service);
    eventually("the service stops", async || has_ended(pid).then_some(())).await;

    // Training saw none of these questions.
    ask.arg(workspace.path("adapter")).arg(repository("examples/validation.jsonl"));
    let replies: Vec<Reply> = ask.succeeds().await.json_lines();
    assert_eq!(replies.len(), 10);
    assert!(replies.iter().all(|reply| reply.answer == reply.taught), "{replies:#?}");

    let Some(server) = tools::program("llama-server") else { return };
    for format in ["gguf_f16", "gguf_q8_0"] {
        workspace.luthier(&format!("export adapter --format {format} --output {format}")).succeeds().await;
        assert_taught_in_llama_cpp(&workspace, &server, &format!("{format}/model.gguf")).await;
    }
}

#[tokio::test]
async fn distilgpt2_trains_as_in_peft_in_f32_and_bf16() {
    let Some(script) = tools::python("../../bench/parity.py") else { return };
    let (workspace, script) = (Workspace::new(), script.as_std());
    let mut parity = workspace.command(script.get_program());
    parity.args(script.get_args()).arg("distilbert/distilgpt2").env("PYTHONDONTWRITEBYTECODE", "1");
    print!("{}", parity.env("LUTHIER_BINARY", BINARY).succeeds().await.stdout);
}

/// Through the chat template and the stop token that the file itself holds.
async fn assert_taught_in_llama_cpp(workspace: &Workspace, server: &Path, gguf: &str) {
    let socket = workspace.path(&format!("{gguf}.sock"));
    let mut serve = workspace.command(server);
    let _server = serve
        .args(["--model", gguf, "--threads", "1", "--ctx-size", "512", "--log-disable", "--host"])
        .arg(&socket)
        .start();
    let client = reqwest::Client::builder().unix_socket(socket).build().unwrap();
    let is_ready = async || client.get("http://localhost/health").send().await.ok()?.error_for_status().ok();
    eventually("llama.cpp has loaded the model", is_ready).await;

    for line in fs::read_to_string(repository("examples/validation.jsonl")).unwrap().lines() {
        let turns = &serde_json::from_str::<Value>(line).unwrap()["messages"];
        let question = json!({"messages": [turns[0]], "temperature": 0, "max_tokens": 40});
        let reply = client.post("http://localhost/v1/chat/completions").json(&question).send().await.unwrap();
        let choice = &reply.json::<Value>().await.unwrap()["choices"][0];
        assert_eq!((&choice["message"]["content"], &choice["finish_reason"]), (&turns[1]["content"], &json!("stop")));
    }
}
