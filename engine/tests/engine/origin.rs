//! `resume_from` with a checkpoint of Luthier's own.

use luthier_engine::{Error, Job, TrainOptions, preflight};
use luthier_kernels::Precision;
use luthier_spec::Optimizer;

use crate::parity::{assert_close, difference};
use crate::resume::{assert_resumes_exactly, long_job};
use crate::support::{Recording, cpu, fixture, job};

fn run(job: &Job) -> Recording {
    Recording::of(job, cpu(Precision::Bf16), &TrainOptions::default())
}

#[test]
fn the_same_job_goes_on_bit_for_bit() {
    let mut job = long_job();
    (job.spec.hyperparameters.optimizer, job.spec.lora.dropout) = (Optimizer::Adamw8bit, 0.1);
    let first = run(&job);
    job.resume_from = Some(first.checkpoint(3).into());
    job.spec.lora = <_>::default();
    assert_eq!(preflight(job.clone()).unwrap().warnings(), preflight(long_job()).unwrap().warnings());

    let second = assert_resumes_exactly(&job, 17);
    assert_eq!(second.start.as_ref().unwrap().finished_steps, 3);
    assert_eq!(second.metrics, first.metrics[3..]);
    assert!(second.adapter() == first.adapter());
}

#[test]
fn other_settings_are_named_and_the_moments_still_carry_over() {
    let first = run(&job("llama"));
    let mut job = Job { resume_from: Some(first.checkpoint(2).into()), init_adapter: None, ..job("llama") };
    job.spec.hyperparameters.optimizer = Optimizer::Adamw8bit;
    let warning = preflight(job.clone()).unwrap().warnings().pop().unwrap();
    assert!(warning.message.starts_with("hyperparameters.optimizer changed"), "{warning}");
    let update = |run: &Recording| difference(&run.weights(3), &first.weights(2), 1.0);
    assert_close("the update", &update(&run(&job)), 1.0, &update(&first), 5e-2);
}

#[test]
fn a_checkpoint_that_cannot_serve_is_refused() {
    let first = run(&job("llama"));
    let code = |job: Job| match preflight(job).err().unwrap() {
        Error::Refused(findings) => findings.0[0].code.clone(),
        error => panic!("{error}"),
    };
    let from = |step| Job { resume_from: Some(first.checkpoint(step).into()), ..job("llama") };
    assert_eq!(code(from(3)), "nothing_to_resume");
    assert_eq!(code(Job { resume_from: Some(fixture("llama").join("start")), ..job("llama") }), "invalid_checkpoint");
    std::fs::write(first.checkpoint(1).join("optimizer.safetensors"), "cut").unwrap();
    assert_eq!(code(from(1)), "invalid_checkpoint");

    let other = run(&Job { init_adapter: None, ..job("llama") });
    assert_eq!(code(Job { init_adapter: Some(other.checkpoint(1).into()), ..from(2) }), "conflicting_fields");
}
