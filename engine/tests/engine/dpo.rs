//! DPO against TRL's trainer. `bench/recipe_reference.py` makes the expected values.

use std::f64::consts::LN_2;

use luthier_engine::{Job, TrainOptions, preflight};
use luthier_kernels::{Backend, Precision};
use luthier_spec::{JobSpec, Metrics};

use crate::parity::{assert_close, difference};
use crate::resume::assert_resumes_exactly;
use crate::support::{Recording, copy_of, cpu, edit_json, input, job, recipe_file, tensors};

/// Three steps of four pairs from the fixture's adapter. The third meets the first's pairs again.
pub fn dpo_job() -> Job {
    let spec = JobSpec::from_yaml(&std::fs::read_to_string(recipe_file("dpo.json")).unwrap()).unwrap();
    Job { training_files: vec![input(&recipe_file(&spec.training_file))], spec, ..job("llama") }
}

fn assert_matches_trl(backend: impl Backend + 'static, options: &TrainOptions, steps: u64) -> Recording {
    let (limit, gradient_limit) = if backend.precision() == Precision::F32 { (1e-4, 1e-4) } else { (2e-2, 5e-2) };
    let mut job = dpo_job();
    job.spec.hyperparameters.max_steps = Some(steps);
    let run = Recording::of(&job, backend, options);
    let expected = |prefix: &str| tensors(&recipe_file("dpo.safetensors"), prefix);
    let theirs = expected("metrics.");
    assert_eq!(run.metrics.len() as u64, steps);
    for (index, metrics) in run.metrics.iter().enumerate() {
        for (name, ours) in [
            ("loss", Some(metrics.train_loss)),
            ("mean_token_accuracy", Some(metrics.train_mean_token_accuracy)),
            ("rewards/chosen", metrics.reward_chosen),
            ("rewards/rejected", metrics.reward_rejected),
            ("rewards/margins", metrics.reward_margin),
            ("rewards/accuracies", metrics.reward_accuracy),
        ] {
            let theirs = f64::from(theirs[name][index]);
            assert!((ours.unwrap() - theirs).abs() <= limit, "{name} is {theirs} in TRL: {metrics:?}");
        }
    }
    // AdamW's first moment gains a tenth of the gradient.
    let moment = |step| tensors(&run.checkpoint(step).join("optimizer.safetensors"), "exp_avg.");
    assert_close("step 1", &moment(1), 10.0, &expected("gradient.1."), gradient_limit);
    if steps == 3 {
        assert_close(
            "step 3",
            &difference(&moment(3), &moment(2), 0.9),
            10.0,
            &expected("gradient.3."),
            gradient_limit,
        );
    }
    run
}

#[test]
fn loss_rewards_and_gradients_are_trls_however_a_step_is_split() {
    let pairs = preflight(dpo_job()).unwrap().training;
    let both_sides = (0..pairs.len()).map(|pair| pairs.item(pair).map(|side| side.tokens.len()).sum()).max().unwrap();
    let mut options = TrainOptions::default();
    // Down to passes that hold the longest pair only because they read its prompt once.
    loop {
        let start = assert_matches_trl(cpu(Precision::F32), &options, 3).start.unwrap();
        if start.tokens_per_pass < both_sides {
            break;
        }
        options.memory_limit = Some(start.planned_bytes as usize - 1);
    }
}

#[test]
fn the_first_step_is_trls_on_an_emulated_card_in_f16() {
    assert_matches_trl(luthier_emulator::backend(75, Precision::F16), &TrainOptions::default(), 1);
}

#[test]
fn the_starting_adapter_is_the_reference_so_the_first_loss_is_ln_2() {
    let copy = copy_of("llama");
    edit_json(&copy.path().join("start/adapter_config.json"), |config| config["lora_dropout"] = 0.1.into());
    let trained = Job { init_adapter: Some(copy.path().join("start")), ..dpo_job() };
    assert_eq!(preflight(trained.clone()).unwrap().warnings()[0].code, "dropout_not_applied");
    for job in [trained, Job { init_adapter: None, ..dpo_job() }] {
        let run = Recording::of(&job, cpu(Precision::Bf16), &TrainOptions::default());
        let Metrics { train_loss, reward_chosen, reward_rejected, .. } = run.metrics[0];
        assert!((train_loss - LN_2).abs() < 1e-12, "{train_loss}");
        assert_eq!((reward_chosen, reward_rejected), (Some(0.0), Some(0.0)));
        assert!(run.metrics[2].train_loss < LN_2 - 0.01, "{:?}", run.metrics[2]);
    }
}

#[test]
fn validation_pairs_are_scored_as_training_pairs_are() {
    let mut job = dpo_job();
    job.validation_files = job.training_files.clone();
    job.spec.hyperparameters.batch_size = 8;
    let run = Recording::of(&job, cpu(Precision::F32), &TrainOptions::default());
    assert!((run.metrics[0].valid_loss.unwrap() - run.metrics[1].train_loss).abs() < 1e-6);
    assert_eq!(run.metrics[0].valid_reward_accuracy, run.metrics[1].reward_accuracy);
}

#[test]
fn a_run_stopped_in_any_epoch_ends_in_the_same_adapter() {
    let mut job = dpo_job();
    job.spec.hyperparameters.max_steps = Some(6);
    job.spec.data.shuffle = true;
    job.spec.evaluation.holdout = Some(0.2);
    job.spec.checkpoint.every_steps = None;
    assert_resumes_exactly(&job, 7);
}

#[test]
fn a_checkpoint_goes_on_only_against_its_own_reference() {
    let run = |job: &Job| Recording::of(job, cpu(Precision::F32), &TrainOptions::default());
    let from = |run: &Recording, job: Job| Job { resume_from: Some(run.checkpoint(1).into()), ..job };
    let from_base = || Job { init_adapter: None, ..dpo_job() };
    for job in [dpo_job(), from_base()] {
        let first = run(&job);
        assert_eq!(run(&from(&first, job)).metrics, first.metrics[1..]);
    }
    for (first, cause) in [(dpo_job(), "against a starting adapter"), (job("llama"), "of a supervised run")] {
        let error = preflight(from(&run(&first), from_base())).err().unwrap().to_string();
        assert!(error.contains(cause) && error.contains("init_adapter"), "{error}");
    }
}
