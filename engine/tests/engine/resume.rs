use luthier_engine::{Error, Job, TrainOptions};
use luthier_kernels::Precision;
use luthier_spec::Optimizer;

use crate::parity::{assert_close, difference};
use crate::support::{Recording, copy_of, cpu, edit_json, edit_tensor, fixture, job, job_in};

/// Three shuffled epochs of three steps from a fresh adapter, evaluated every other step.
pub fn long_job() -> Job {
    let mut job = Job { init_adapter: None, ..job("llama") };
    job.spec.hyperparameters.max_steps = None;
    job.spec.hyperparameters.warmup_steps = Some(2);
    job.spec.hyperparameters.learning_rate = 0.02;
    job.spec.data.shuffle = true;
    job.spec.checkpoint.every_steps = None;
    job.spec.evaluation.holdout = Some(0.15);
    job.spec.evaluation.every_steps = Some(2);
    job
}

/// Stops `job` at every `stride`th poll, and resumes it.
pub fn assert_resumes_exactly(job: &Job, stride: usize) -> Recording {
    let unbroken = Recording::of(job, cpu(Precision::Bf16), &TrainOptions::default());
    for poll in (1..=unbroken.polls).step_by(stride).chain([unbroken.polls]) {
        let mut first = Recording { stop_at_poll: Some(poll), ..Recording::default() };
        assert!(!first.run(job, cpu(Precision::Bf16), &TrainOptions::default()).unwrap().finished);
        let second = Recording::of(job, cpu(Precision::Bf16), &first.resuming());
        assert_eq!([first.metrics, second.metrics.clone()].concat(), unbroken.metrics, "stopped at poll {poll}");
        assert!(second.adapter() == unbroken.adapter(), "stopped at poll {poll}");
        let mut samples = [first.samples, second.samples].concat();
        // With no checkpoint to go on from, a run begins again with the samples of step 0.
        samples.dedup();
        assert_eq!(samples, unbroken.samples, "stopped at poll {poll}");
    }
    unbroken
}

#[test]
fn a_run_stopped_anywhere_ends_in_the_same_adapter() {
    // Prime to a step's polls, so stops fall in forward, the head, backward and evaluation.
    assert_eq!(assert_resumes_exactly(&long_job(), 3).metrics.len(), 9);
}

#[test]
fn so_does_one_with_8_bit_moments_and_dropout() {
    let mut job = long_job();
    job.spec.hyperparameters.optimizer = Optimizer::Adamw8bit;
    job.spec.lora.dropout = 0.2;
    assert_resumes_exactly(&job, 23);
}

#[test]
fn epochs_and_improvements_are_checkpointed() {
    let run = Recording::of(&long_job(), cpu(Precision::F32), &TrainOptions::default());
    let evaluated: Vec<_> =
        run.metrics.iter().filter_map(|metrics| Some((metrics.step, metrics.valid_loss?))).collect();
    assert!(evaluated.iter().map(|&(step, _)| step).eq([2, 4, 6, 8, 9]));
    let is_best = |&&(step, loss): &&(u64, f64)| evaluated.iter().all(|&(other, rival)| other >= step || rival > loss);
    assert!(evaluated.iter().filter(is_best).map(|(step, _)| step).eq(&run.best));
    assert!([3, 6, 9].iter().chain(&run.best).all(|step| run.checkpoints.contains_key(step)));
}

#[test]
fn the_validation_loss_is_the_training_loss_of_the_same_rows() {
    let mut job = job("qwen3");
    job.validation_files = job.training_files.clone();
    job.spec.hyperparameters.batch_size = 15;
    let run = Recording::of(&job, cpu(Precision::F32), &TrainOptions::default());
    assert!((run.metrics[0].valid_loss.unwrap() - run.metrics[1].train_loss).abs() < 1e-6);
}

#[test]
fn a_finished_run_trains_no_more() {
    let first = Recording::of(&job("llama"), cpu(Precision::F32), &TrainOptions::default());
    let second = Recording::of(&job("llama"), cpu(Precision::F32), &first.resuming());
    assert!(second.metrics.is_empty() && second.checkpoints.is_empty());
}

#[test]
fn a_run_goes_on_within_rounding_on_another_kind_of_device() {
    for (optimizer, dropout) in [(Optimizer::Adamw, 0.0), (Optimizer::Adamw8bit, 0.3)] {
        let copy = copy_of("qwen3");
        edit_json(&copy.path().join("start/adapter_config.json"), |config| config["lora_dropout"] = dropout.into());
        let mut job = job_in(copy.path());
        (job.spec.hyperparameters.optimizer, job.spec.hyperparameters.batch_size) = (optimizer, 1);
        let from = |run: &Recording, step| TrainOptions { resume: Some(run.checkpoint(step).into()), ..<_>::default() };
        let on_cpu = Recording::of(&job, cpu(Precision::F32), &TrainOptions::default());
        let on_card = Recording::of(&job, luthier_emulator::backend(75, Precision::F16), &from(&on_cpu, 1));
        let back = Recording::of(&job, cpu(Precision::F32), &from(&on_card, 2));
        assert_eq!((on_card.metrics.len(), back.metrics.len()), (2, 1));
        let update = |run: &Recording| difference(&run.weights(3), &on_cpu.weights(1), 1.0);
        for moved in [&on_card, &back] {
            assert!((moved.metrics.last().unwrap().train_loss - on_cpu.metrics[2].train_loss).abs() < 5e-3);
            assert_close(&format!("{optimizer}"), &update(moved), 1.0, &update(&on_cpu), 5e-2);
        }
    }
}

#[test]
fn a_checkpoint_of_format_1_resumes() {
    let options = TrainOptions { resume: Some(fixture("checkpoint-1")), ..TrainOptions::default() };
    let resumed = Recording::of(&job("qwen3"), cpu(Precision::F32), &options);
    let unbroken = Recording::of(&job("qwen3"), cpu(Precision::F32), &TrainOptions::default());
    assert_eq!(resumed.metrics.len(), 2);
    assert!((resumed.metrics[1].train_loss - unbroken.metrics[2].train_loss).abs() < 1e-5);
}

#[test]
fn a_changed_spec_data_or_model_is_refused_by_name() {
    let first = Recording::of(&job("llama"), cpu(Precision::F32), &TrainOptions::default());
    let assert_refused = |job: &Job, name: &str| {
        let error = Recording::default().run(job, cpu(Precision::F32), &first.resuming()).unwrap_err();
        assert!(matches!(error, Error::Refused(_)) && error.to_string().contains(name), "{error}");
    };
    let mut faster = job("llama");
    faster.spec.hyperparameters.learning_rate *= 2.0;
    assert_refused(&faster, "hyperparameters.learning_rate changed");

    let copy = copy_of("llama");
    let rows = std::fs::read_to_string(copy.path().join("rows.jsonl")).unwrap();
    std::fs::write(copy.path().join("rows.jsonl"), rows.split_once('\n').unwrap().1).unwrap();
    assert_refused(&job_in(copy.path()), "the training data changed");

    let copy = copy_of("llama");
    edit_json(&copy.path().join("config.json"), |config| config["rope_parameters"]["rope_theta"] = 10_000.into());
    assert_refused(&job_in(copy.path()), "the model's config changed");

    let copy = copy_of("llama");
    let mut weights = std::fs::read(copy.path().join("model.safetensors")).unwrap();
    weights[100_000] ^= 1;
    std::fs::write(copy.path().join("model.safetensors"), weights).unwrap();
    assert_refused(&job_in(copy.path()), "the model's weights changed");
}

#[test]
fn damage_to_any_file_of_a_checkpoint_is_noticed() {
    let first = Recording::of(&job("llama"), cpu(Precision::F32), &TrainOptions::default());
    for entry in std::fs::read_dir(first.checkpoint(3)).unwrap() {
        let path = entry.unwrap().path();
        let whole = std::fs::read(&path).unwrap();
        // Changing one digit for another leaves every format well formed.
        let digit = (whole.len() / 4..).find(|&at| matches!(whole[at], b'2'..=b'9')).unwrap();
        let mut altered = whole.clone();
        altered[digit] ^= 1;
        for damaged in [&altered[..], &whole[..whole.len() / 2]] {
            std::fs::write(&path, damaged).unwrap();
            let error = Recording::default().run(&job("llama"), cpu(Precision::F32), &first.resuming()).unwrap_err();
            assert!(matches!(error, Error::DamagedCheckpoint(_)), "{}: {error}", path.display());
        }
        std::fs::write(&path, whole).unwrap();
    }
}

#[test]
fn a_diverging_run_stops_and_keeps_its_last_good_step() {
    let mut job = job("llama");
    job.spec.checkpoint.every_steps = None;
    job.spec.hyperparameters.learning_rate = 1e30;
    let mut run = Recording::default();
    let error = run.run(&job, cpu(Precision::F32), &TrainOptions::default()).unwrap_err();
    assert!(error.to_string().contains("not finite at step 2"), "{error}");
    assert!(run.checkpoints.keys().eq(&[1]) && run.metrics.len() == 1);
}

#[test]
fn an_f16_step_that_overflows_is_redone_at_a_lower_scale() {
    let copy = copy_of("qwen3");
    // One target, and a final norm 64 times as strong, make large gradients.
    std::fs::write(copy.path().join("rows.jsonl"), r#"{"input_ids":[5,6,7],"labels":[-100,-100,7]}"#).unwrap();
    edit_tensor(copy.path(), "model.norm.weight", |bytes| bytes.chunks_mut(2).for_each(|bf16| bf16[1] += 3));
    let job = job_in(copy.path());
    let half = Recording::of(&job, luthier_emulator::backend(75, Precision::F16), &TrainOptions::default());
    let full = Recording::of(&job, cpu(Precision::F32), &TrainOptions::default());
    assert!(half.state()["progress"]["loss_scale"]["value"].as_f64().unwrap() < 16_384.0);
    assert_eq!(half.metrics.len(), 3);
    assert!((half.metrics[0].grad_norm / full.metrics[0].grad_norm - 1.0).abs() < 5e-2);
}
