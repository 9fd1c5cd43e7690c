//! 8-bit AdamW and LoRA dropout in whole runs.

use luthier_engine::{Job, TrainOptions};
use luthier_kernels::Precision;
use luthier_spec::Optimizer;

use crate::parity::{assert_close, difference};
use crate::support::{Recording, copy_of, cpu, edit_json, fixture, job, job_in, tensors};

fn run(job: &Job) -> Recording {
    Recording::of(job, cpu(Precision::F32), &TrainOptions::default())
}

#[test]
fn moments_in_8_bits_take_less_memory_and_learn_alike() {
    let mut small = job("llama");
    small.spec.hyperparameters.optimizer = Optimizer::Adamw8bit;
    let (full, small) = (run(&job("llama")), run(&small));
    // The first step uses the moments before they are rounded.
    assert_eq!(small.weights(1), full.weights(1));
    assert!(small.adapter() != full.adapter());
    let start = tensors(&fixture("llama").join("start/adapter_model.safetensors"), "");
    let update = |run: &Recording| difference(&run.weights(3), &start, 1.0);
    assert_close("the update", &update(&small), 1.0, &update(&full), 5e-2);
    let (full, small) = (full.start.unwrap(), small.start.unwrap());
    assert!(full.planned_bytes - small.planned_bytes >= 5 * full.trainable_parameters);
}

#[test]
fn a_starting_adapters_dropout_applies_to_training_alone_however_a_step_is_split() {
    let copy = copy_of("llama");
    edit_json(&copy.path().join("start/adapter_config.json"), |config| config["lora_dropout"] = 0.5.into());
    let [plain, dropping] = [job("llama"), job_in(copy.path())].map(|mut job| {
        job.validation_files = job.training_files.clone();
        job.spec.hyperparameters.batch_size = 15;
        job.spec.hyperparameters.learning_rate = 0.0;
        job
    });
    let (plain, whole) = (run(&plain), run(&dropping));
    assert!((whole.metrics[0].valid_loss.unwrap() - plain.metrics[0].train_loss).abs() < 1e-6);
    // The adapter and the rows stay the same, so only the masks can move the loss.
    for other in [&plain.metrics[0], &whole.metrics[1]] {
        assert!((whole.metrics[0].train_loss - other.train_loss).abs() > 1e-4);
    }
    let config = std::fs::read_to_string(whole.checkpoint(3).join("adapter_config.json")).unwrap();
    assert!(config.contains(r#""lora_dropout": 0.5"#), "{config}");

    let start = whole.start.as_ref().unwrap();
    let options = TrainOptions { memory_limit: Some(start.planned_bytes as usize / 2), ..TrainOptions::default() };
    let split = Recording::of(&dropping, cpu(Precision::F32), &options);
    assert!(split.start.as_ref().unwrap().tokens_per_pass < start.tokens_per_pass);
    let gradient = |run: &Recording| tensors(&run.checkpoint(1).join("optimizer.safetensors"), "exp_avg.");
    assert_close("the gradient", &gradient(&split), 1.0, &gradient(&whole), 1e-4);
}
