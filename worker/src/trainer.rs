//! The engine's loop, with its checkpoints written to a folder while it goes on.

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread::{self, ScopedJoinHandle};
use std::{fs, io, panic};

use luthier_engine::{Checkpoint, Error, Outcome, Prepared, Sink, Start, TrainOptions};
use luthier_spec::{Finding, Metrics, Sample};
use serde::{Deserialize, Serialize};

use crate::retention::Merit;

pub(crate) const STEP_FOLDER_PREFIX: &str = "step-";

/// What a running job has to tell.
#[derive(Serialize, Deserialize)]
pub enum Report {
    Started(Start),
    Metrics(Metrics),
    Warning(Finding),
    Samples { step: u64, samples: Vec<Sample> },
}

/// A checkpoint whose files are all on disk.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Saved {
    pub metrics: Metrics,
    pub milestone: bool,
    pub best: bool,
}

impl Saved {
    pub fn merit(&self) -> Merit {
        Merit { milestone: self.milestone, best: self.best }
    }

    pub fn folder(&self, checkpoints: &Path) -> PathBuf {
        checkpoints.join(format!("{STEP_FOLDER_PREFIX}{}", self.metrics.step))
    }
}

/// Trains, writing checkpoints into `checkpoints`. `saved` hears of each on another thread, after its step's metrics.
pub(crate) fn train(
    prepared: &Prepared,
    options: &TrainOptions,
    checkpoints: &Path,
    should_stop: impl FnMut() -> bool,
    report: impl FnMut(Report),
    mut saved: impl FnMut(Saved) -> io::Result<()> + Send,
) -> Result<Outcome, Error> {
    // No queue: a disk that falls behind slows training down, instead of filling memory with snapshots.
    let (snapshots, unwritten) = mpsc::sync_channel(0);
    thread::scope(|scope| {
        let writer =
            scope.spawn(move || unwritten.iter().try_for_each(|snapshot| saved(write(snapshot, checkpoints)?)));
        let outcome =
            luthier_engine::train(prepared, options, &mut Relay { snapshots, writer: &writer, should_stop, report });
        writer.join().unwrap_or_else(|payload| panic::resume_unwind(payload)).map_err(|error| {
            let message = format!("a checkpoint cannot be written to {}: {error}", checkpoints.display());
            Error::Io(io::Error::new(error.kind(), message))
        })?;
        outcome
    })
}

fn write(checkpoint: Checkpoint, checkpoints: &Path) -> io::Result<Saved> {
    let saved = Saved { metrics: checkpoint.metrics.clone(), milestone: checkpoint.milestone, best: checkpoint.best };
    let folder = saved.folder(checkpoints);
    create_empty(&folder)?;
    checkpoint.write(&folder)?;
    fs::File::open(&folder)?.sync_all()?;
    Ok(saved)
}

/// Creates a folder, in place of whatever an interrupted run left there.
pub(crate) fn create_empty(folder: &Path) -> io::Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    fs::create_dir_all(folder)
}

pub fn describe_start(start: &Start) -> String {
    let Start { device, precision, finished_steps, total_steps, trainable_parameters, .. } = start;
    let steps = match finished_steps {
        0 => format!("Training {total_steps} steps"),
        _ => format!("Resuming after step {finished_steps} of {total_steps}"),
    };
    let memory = start.planned_bytes.div_ceil(1 << 20);
    format!(
        "{steps} on {device} in {precision}: {trainable_parameters} trainable parameters, about {memory} MiB of memory"
    )
}

/// The warning for a checkpoint that is passed over.
pub(crate) fn damaged(step: u64, cause: &str) -> Finding {
    Finding::warning(
        "damaged_checkpoint",
        format!("The checkpoint of step {step} cannot be used: {cause}."),
        "None is needed: training goes back to the checkpoint before it, or to the start.",
    )
}

struct Relay<'a, 'scope, S, R> {
    snapshots: mpsc::SyncSender<Checkpoint>,
    writer: &'a ScopedJoinHandle<'scope, io::Result<()>>,
    should_stop: S,
    report: R,
}

impl<S: FnMut() -> bool, R: FnMut(Report)> Sink for Relay<'_, '_, S, R> {
    fn started(&mut self, start: &Start) -> io::Result<()> {
        (self.report)(Report::Started(start.clone()));
        Ok(())
    }

    fn metrics(&mut self, metrics: &Metrics) -> io::Result<()> {
        (self.report)(Report::Metrics(metrics.clone()));
        Ok(())
    }

    fn samples(&mut self, step: u64, samples: &[Sample]) -> io::Result<()> {
        (self.report)(Report::Samples { step, samples: samples.to_vec() });
        Ok(())
    }

    fn notice(&mut self, finding: &Finding) -> io::Result<()> {
        (self.report)(Report::Warning(finding.clone()));
        Ok(())
    }

    fn checkpoint(&mut self, checkpoint: Checkpoint) -> io::Result<()> {
        self.snapshots.send(checkpoint).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn should_stop(&mut self) -> bool {
        // The writer ends early only by failing, and steps that cannot be saved are not worth training.
        self.writer.is_finished() || (self.should_stop)()
    }
}
