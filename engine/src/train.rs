//! The training loop, the same for `luthier train` and for workers.

use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use luthier_kernels::KernelTime;
use luthier_spec::{Finding, Metrics, Precision, Sample};
use serde::{Deserialize, Serialize};

use crate::run::{Interruption, Run, Running, Stepped};
use crate::{Checkpoint, Device, OpenDevice, Prepared, Result};

const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(120);
/// The first steps compile kernels and touch memory for the first time.
const UNPROFILED_STEPS: u64 = 2;

#[derive(Clone, Debug, Default)]
pub struct TrainOptions {
    pub device: Device,
    /// A checkpoint folder of this job.
    pub resume: Option<PathBuf>,
    pub profile: bool,
    /// Bytes of the device's memory that the job may plan with, if fewer than are free.
    pub memory_limit: Option<usize>,
}

/// Where a run's events and checkpoints go.
pub trait Sink {
    fn started(&mut self, start: &Start) -> io::Result<()>;
    fn metrics(&mut self, metrics: &Metrics) -> io::Result<()>;
    /// The answers to `evaluation.sample_prompts`: before training as step 0, and after an evaluated step's metrics.
    fn samples(&mut self, step: u64, samples: &[Sample]) -> io::Result<()>;
    fn notice(&mut self, finding: &Finding) -> io::Result<()>;
    fn checkpoint(&mut self, checkpoint: Checkpoint) -> io::Result<()>;
    /// Polled between layers. On true, the step in progress is dropped and the one before it is checkpointed.
    fn should_stop(&mut self) -> bool;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    pub device: String,
    pub precision: Precision,
    pub finished_steps: u64,
    pub total_steps: u64,
    pub trainable_parameters: u64,
    pub planned_bytes: u64,
    pub tokens_per_pass: usize,
}

#[derive(Debug, Default)]
pub struct Outcome {
    /// False if the sink stopped the run.
    pub finished: bool,
    /// Set if early stopping ended the run: the step of the best checkpoint, which is then the job's result.
    pub stopped_early: Option<u64>,
    pub profile: Vec<KernelTime>,
}

pub fn train(prepared: &Prepared, options: &TrainOptions, sink: &mut dyn Sink) -> Result<Outcome> {
    train_on(options.device.open_for(&prepared.model, prepared.job.spec.precision)?, prepared, options, sink)
}

/// [`train`] on a device that is already open.
pub fn train_on(
    device: OpenDevice,
    prepared: &Prepared,
    options: &TrainOptions,
    sink: &mut dyn Sink,
) -> Result<Outcome> {
    let outcome = Run::set_up(device, prepared, options, sink).and_then(|run| finish(run, prepared, options, sink));
    match outcome {
        Ok(outcome) => Ok(outcome),
        Err(Interruption::Stopped) => Ok(Outcome::default()),
        Err(Interruption::Diverged(finding)) => Err(finding.into()),
        Err(Interruption::Failed(error)) => Err(error),
    }
}

/// Takes the steps that are left. If it is stopped or diverges, it checkpoints the last whole step.
fn finish(mut run: Run, prepared: &Prepared, options: &TrainOptions, sink: &mut dyn Sink) -> Running<Outcome> {
    if !prepared.sample_prompts.is_empty() && options.resume.is_none() {
        let samples = run.samples(sink)?;
        sink.samples(run.finished_steps(), &samples)?;
    }
    let first_step = run.finished_steps() + 1;
    let (mut saved_step, mut saved_at) = (run.finished_steps(), Instant::now());
    let mut batch = run.batch(first_step);

    for step in first_step..=prepared.schedule.total_steps() {
        if run.out_of_patience().is_some() {
            break;
        }
        if options.profile && step == first_step + UNPROFILED_STEPS {
            run.backend().start_profile();
        }
        let unsaved = saved_step + 1 < step;
        // An evaluation may be interrupted after the update, when the step before it is gone from the device.
        let before = (unsaved && prepared.evaluates(step)).then(|| run.checkpoint()).transpose()?;
        let Stepped { metrics, samples } = match run.step(step, &mut batch, sink) {
            Err(interruption @ (Interruption::Stopped | Interruption::Diverged(_))) if unsaved => {
                sink.checkpoint(before.map_or_else(|| run.checkpoint(), Ok)?)?;
                return Err(interruption);
            }
            stepped => stepped?,
        };
        sink.metrics(&metrics)?;
        if !samples.is_empty() {
            sink.samples(step, &samples)?;
        }
        let scheduled = match prepared.job.spec.checkpoint.every_steps {
            Some(every) => step.is_multiple_of(every),
            None => saved_at.elapsed() >= CHECKPOINT_INTERVAL,
        };
        if scheduled || prepared.is_milestone(step) || run.is_best() || run.out_of_patience().is_some() {
            sink.checkpoint(run.checkpoint()?)?;
            (saved_step, saved_at) = (step, Instant::now());
        }
    }
    let stopped_early = run.out_of_patience();
    if let Some(best) = stopped_early {
        let last = run.finished_steps();
        let message = format!("training ended after step {last}: the validation loss has not fallen since step {best}");
        sink.notice(&Finding::warning("early_stopped", message, format!("The result is the adapter of step {best}.")))?;
    }
    let profiled = options.profile && run.finished_steps() >= first_step + UNPROFILED_STEPS;
    let profile = if profiled { run.backend().finish_profile()?.slowest_first() } else { Vec::new() };
    Ok(Outcome { finished: true, stopped_early, profile })
}
