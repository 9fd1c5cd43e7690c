use serde_json::{Value, json};

use crate::support::assert_mentions;
use crate::support::process::Run;
use crate::support::workspace::{Workspace, rows};

#[tokio::test]
async fn preview_marks_the_answer_and_its_end_as_trained() {
    let workspace = Workspace::new();
    let text = workspace.luthier("preview job.json").succeeds().await.stdout;
    assert_mentions(&text, &["24 to train on", "Say 1 again.", "⟦1 1 <|im_end|>⟧", "█", "6 of up to 8", "Memory"]);

    workspace.write("train.jsonl", r#"{"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]}"#);
    let printed: Vec<Value> = workspace.luthier("preview job.json --json").succeeds().await.json_lines();
    assert_eq!(printed.len(), 1);
    assert_eq!((&printed[0]["input_ids"], &printed[0]["labels"]), (&json!([5, 6, 7, 8]), &json!([-100, -100, 7, 8])));
}

#[tokio::test]
async fn a_folder_or_glob_beside_the_spec_gives_the_rows_of_one_file() {
    let workspace = Workspace::new();
    let tokens = async |spec: &str| {
        let printed = workspace.luthier(&format!("preview {spec} --json")).succeeds().await;
        printed.json_lines::<Value>().iter().map(|sequence| sequence["input_ids"].clone()).collect::<Vec<_>>()
    };
    let whole = tokens("job.json").await;
    assert_eq!(whole.len(), 24);
    workspace.write("elsewhere/parts/a.jsonl", rows(0..10));
    workspace.write("elsewhere/parts/b.jsonl", rows(10..24));
    for source in ["parts", "parts/*.jsonl"] {
        workspace.spec(json!({"training_file": source}));
        workspace.write("elsewhere/job.json", workspace.read("job.json"));
        assert_eq!(tokens("elsewhere/job.json").await, whole);
    }
}

#[tokio::test]
async fn a_bad_spec_a_missing_file_and_a_bad_row_are_named() {
    let workspace = Workspace::new();
    let error = async || workspace.luthier("preview job.json").fails().await;
    workspace.spec(json!({"hyperparameters": {"learning_rat": 0.1}}));
    assert_mentions(&error().await, &["job.json", "learning_rat", "learning_rate"]);
    workspace.spec(json!({"training_file": "absent.jsonl"}));
    assert_mentions(&error().await, &["no file", "absent.jsonl"]);
    workspace.spec(json!({}));
    workspace.write("train.jsonl", rows(0..2) + "{\"messages\": [\n" + &rows(2..4));
    assert_mentions(&error().await, &["train.jsonl:3"]);
}
