use std::fs;

use luthier_spec::Metrics;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::process::{Process, Run};
use crate::support::workspace::{WEIGHTS, Workspace, rows, unbroken_long_job};
use crate::support::{assert_mentions, damage};

const TRAIN: &str = "train job.json --json --output out";

/// Signals `run` once it has printed `step`. Gives the last step that it printed.
async fn interrupt(run: &mut Process, step: u64, signal: Signal) -> u64 {
    let mut last = 0;
    while let Some(line) = run.line().await {
        last = serde_json::from_str::<Metrics>(&line).unwrap().step;
        if last == step {
            run.signal(signal);
        }
    }
    last
}

fn checkpoint_steps(workspace: &Workspace) -> Vec<u64> {
    let names = fs::read_dir(workspace.path("out/checkpoints")).unwrap().map(|entry| entry.unwrap().file_name());
    let mut steps: Vec<u64> = names.map(|name| name.to_str().unwrap()["step-".len()..].parse().unwrap()).collect();
    steps.sort();
    steps
}

#[tokio::test]
async fn a_run_that_is_stopped_and_then_killed_ends_like_an_unbroken_one() {
    let workspace = Workspace::long();
    let unbroken = unbroken_long_job().await;

    let mut first = workspace.luthier(TRAIN).start();
    let stopped_after = interrupt(&mut first, 7, Signal::SIGINT).await;
    assert_eq!(first.wait().await.code(), Some(130));
    assert!(!workspace.path("out/adapter").exists());

    let mut second = workspace.luthier(TRAIN).start();
    let resumed: Metrics = serde_json::from_str(&second.line().await.unwrap()).unwrap();
    assert_eq!(resumed.step, stopped_after + 1);
    interrupt(&mut second, stopped_after + 70, Signal::SIGKILL).await;
    second.wait().await;

    let third = workspace.train("out").await;
    assert!(third.losses[0].0 > resumed.step && unbroken.losses.ends_with(&third.losses));
    assert!(third.adapter == unbroken.adapter);

    // The steps that the kill lost were trained twice, and are recorded once.
    let csv = String::from_utf8(workspace.read("out/metrics.csv")).unwrap();
    let mut rows = csv.lines().map(|line| line.split(',').collect::<Vec<_>>());
    let loss = rows.next().unwrap().iter().position(|&name| name == "train_loss").unwrap();
    let recorded: Vec<(u64, f64)> = rows.map(|row| (row[0].parse().unwrap(), row[loss].parse().unwrap())).collect();
    assert_eq!(recorded, unbroken.losses);
}

#[tokio::test]
async fn a_run_that_stops_early_says_so_and_gives_its_best_adapter() {
    let workspace = Workspace::new();
    // The more the model learns to answer with numbers, the worse it does at this.
    let messages = json!([{"role": "user", "content": "Say 1 again."}, {"role": "assistant", "content": "Xq;Zw"}]);
    workspace.write("validation.jsonl", json!({"messages": messages}).to_string());
    workspace.spec(json!({
        "validation_file": "validation.jsonl",
        "hyperparameters": {"n_epochs": 40, "learning_rate": 0.01},
        "evaluation": {"early_stopping_patience": 2, "sample_prompts": ["Say 3 again."], "sample_max_tokens": 4},
    }));
    let told = workspace.luthier("train job.json --output out").succeeds().await.stderr;
    assert_mentions(&told, &["Answers before training:\n  > Say 3 again.", "validation loss", "Stopped early"]);
    let best = checkpoint_steps(&workspace).last().unwrap() - 2 * 3;
    assert_mentions(&told, &[&format!("the adapter of step {best}.")]);
    let weights = |folder: &str| workspace.read(&format!("out/{folder}/{WEIGHTS}"));
    assert!(weights("adapter") == weights(&format!("checkpoints/step-{best}")));
}

#[tokio::test]
async fn old_checkpoints_are_pruned_and_a_damaged_one_is_passed_over() {
    let workspace = Workspace::new();
    workspace.spec(json!({"checkpoint": {"every_steps": 1, "keep": 2}}));
    let whole = workspace.train("out").await;
    assert_eq!(checkpoint_steps(&workspace), [3, 5, 6]);
    assert!(workspace.train("out").await.losses.is_empty());

    damage(&workspace.path("out/checkpoints/step-6").join(WEIGHTS));
    fs::remove_file(workspace.path("out/checkpoints/step-5/optimizer.safetensors")).unwrap();
    let again = workspace.train("out").await;
    assert_eq!(again.losses, whole.losses[3..]);
    assert!(again.adapter == whole.adapter);

    fs::remove_dir_all(workspace.path("out/checkpoints")).unwrap();
    workspace.spec(json!({"seed": 1}));
    assert_mentions(&workspace.luthier(TRAIN).fails().await, &["out/adapter", "overwritten"]);
}

#[tokio::test]
async fn a_rerun_is_refused_if_the_spec_the_data_or_the_model_changed() {
    let workspace = Workspace::new();
    workspace.copy_model();
    let spec = json!({"model": "model"});
    workspace.spec(spec.clone());
    let first = workspace.train("out").await;

    workspace.spec(json!({"model": "model", "seed": 1}));
    assert_mentions(&workspace.luthier(TRAIN).fails().await, &["seed changed"]);
    workspace.spec(spec);

    workspace.write("train.jsonl", rows((0..24).rev()));
    assert_mentions(&workspace.luthier(TRAIN).fails().await, &["data", "changed"]);
    workspace.write("train.jsonl", rows(0..24));

    damage(&workspace.path("model/model.safetensors"));
    assert_mentions(&workspace.luthier(TRAIN).fails().await, &["model", "changed"]);
    damage(&workspace.path("model/model.safetensors"));

    let last = workspace.train("out").await;
    assert!(last.losses.is_empty() && last.adapter == first.adapter);
}

#[tokio::test]
async fn an_output_that_is_in_use_or_holds_another_adapter_is_left_alone() {
    let workspace = Workspace::new();
    workspace.write("out/adapter/mine", "kept");
    assert_mentions(&workspace.luthier(TRAIN).fails().await, &["out/adapter", "overwritten"]);

    workspace.spec(json!({"hyperparameters": {"max_steps": 1_000_000}}));
    let mut running = workspace.luthier("train job.json --json --output busy").start();
    running.line().await.unwrap();
    assert_mentions(&workspace.luthier("train job.json --output busy").fails().await, &["Another run"]);
}

#[tokio::test]
async fn the_profile_comes_last_and_a_memory_limit_is_obeyed() {
    let workspace = Workspace::new();
    let printed: Vec<Value> = workspace.luthier(TRAIN).arg("--profile").succeeds().await.json_lines();
    assert_eq!(printed.len(), 7);
    assert!(printed[6]["profile"][0]["seconds"].as_f64().unwrap() > 0.0);

    let error = workspace.luthier("train job.json --output small --memory-limit 1KiB").fails().await;
    assert_mentions(&error, &["needs", "MiB"]);
}

#[tokio::test]
async fn a_gpu_that_is_not_there_is_not_replaced_by_the_cpu() {
    let workspace = Workspace::new();
    assert_mentions(&workspace.luthier("train job.json --output out --device cuda:99").fails().await, &["cuda:99"]);
    assert!(!workspace.path("out/adapter").exists());
}

#[tokio::test]
async fn a_rerun_gives_templates_the_date_that_the_run_began_with() {
    let workspace = Workspace::new();
    let template = "{{ strftime_now('%Y') }}{% for m in messages %} {{ m.role }}: {{ m.content }}{% endfor %}\
                    {% if add_generation_prompt %} assistant:{% endif %}";
    workspace.spec(json!({"data": {"chat_template": template}}));
    workspace.train("out").await;
    workspace.luthier(TRAIN).succeeds().await;

    // Only if the stored date is the one that is read do the tokens change with it.
    let mut record: Value = serde_json::from_slice(&workspace.read("out/run.json")).unwrap();
    record["pins"]["date"] = "2001-02-03".into();
    workspace.write("out/run.json", record.to_string());
    assert_mentions(&workspace.luthier(TRAIN).fails().await, &["the training data changed"]);
}
