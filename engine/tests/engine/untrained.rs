//! A base model with the template of its instruction-tuned version.

use luthier_engine::{Job, TrainOptions};
use luthier_kernels::Precision;
use luthier_spec::JobSpec;
use tempfile::TempDir;

use crate::support::{Recording, copy_of, cpu, edit_json, edit_tensor, job_in};

/// A row of the tiny llama's embedding, in bf16.
const ROW_BYTES: usize = 2 * 56;

/// `<|im_start|>` and `<|im_end|>` are tokens 1 and 2.
fn base_model(spoil: fn(&mut [u8])) -> TempDir {
    let copy = copy_of("llama");
    edit_tensor(copy.path(), "model.embed_tokens.weight", spoil);
    edit_json(&copy.path().join("tokenizer_config.json"), |config| config["eos_token"] = "<|endoftext|>".into());
    std::fs::write(copy.path().join("rows.jsonl"), r#"{"prompt": "Hello", "completion": "Hi"}"#).unwrap();
    copy
}

fn chat_job(model: &TempDir, settings: &str) -> Job {
    let spec = JobSpec::from_yaml(&format!("model: m\ntraining_file: rows.jsonl\n{settings}")).unwrap();
    Job { spec, init_adapter: None, ..job_in(model.path()) }
}

#[test]
fn untrained_chat_tokens_are_found_before_step_1_with_a_template_that_works() {
    let zeros: fn(&mut [u8]) = |table| table[ROW_BYTES..3 * ROW_BYTES].fill(0);
    let like_unused_rows: fn(&mut [u8]) = |table| table.copy_within(290 * ROW_BYTES..292 * ROW_BYTES, ROW_BYTES);
    for spoil in [zeros, like_unused_rows] {
        let (model, mut run) = (base_model(spoil), Recording::default());
        let error = run.run(&chat_job(&model, ""), cpu(Precision::F32), &TrainOptions::default()).unwrap_err();
        assert!(error.to_string().contains("<|im_start|> and <|im_end|>") && run.start.is_none(), "{error}");

        let remedy = error.to_string().split('`').nth(1).unwrap().to_owned();
        let run = Recording::of(&chat_job(&model, &remedy), cpu(Precision::F32), &TrainOptions::default());
        assert_eq!((run.metrics.len(), run.notices), (3, Vec::new()));
    }
}

#[test]
fn a_model_that_has_learned_to_end_its_turn_is_not_refused() {
    let sound = base_model(|_| ());
    let settings = "hyperparameters: {max_steps: 60, learning_rate: 0.01}";
    let taught = Recording::of(&chat_job(&sound, settings), cpu(Precision::F32), &TrainOptions::default());
    let model = base_model(|table| table.copy_within(ROW_BYTES..2 * ROW_BYTES, 290 * ROW_BYTES));
    let mut job = chat_job(&model, "");
    assert!(Recording::default().run(&job, cpu(Precision::F32), &TrainOptions::default()).is_err());
    job.init_adapter = taught.last_checkpoint();
    assert_eq!(Recording::of(&job, cpu(Precision::F32), &TrainOptions::default()).notices, []);
}
