//! A job with no server: its inputs are local files, and its checkpoints and adapter go to a folder.

mod history;
mod output;
mod spec_file;

use std::io;
use std::path::{Path, PathBuf};

use history::History;
pub use history::TENSORBOARD_FILE;
use luthier_engine::{Device, Error, Outcome, Prepared, TrainOptions};
use luthier_spec::Finding;
use luthier_storage::{Access, OnDownload};
use output::Output;
pub use output::adapter_in;
pub use spec_file::SpecFile;

use crate::trainer::{self, Report};

pub struct RunOptions {
    pub device: Device,
    pub profile: bool,
    pub memory_limit: Option<usize>,
}

/// A job that has passed preflight, with its weights at hand and its output folder locked.
pub struct Run {
    pub prepared: Prepared,
    output: Output,
}

impl Run {
    /// `on_rows` hears how many rows of the data have been read, and is dropped when all have.
    pub async fn prepare(
        spec: &SpecFile,
        output: &Path,
        on_download: &OnDownload,
        mut on_rows: impl FnMut(u64) + Send + 'static,
    ) -> anyhow::Result<Self> {
        let model = spec.model()?;
        let mut output = Output::open(output)?;
        let (job, pins) = spec.job(output.pins(&model), &output.cache()).await?;
        let prepared =
            tokio::task::spawn_blocking(move || luthier_engine::preflight_showing(job, &mut on_rows)).await??;
        pins.model.fetch_weights(&Access::unrestricted(), on_download).await?;
        output.begin(model, pins)?;
        Ok(Self { prepared, output })
    }

    /// Trains on from the newest sound checkpoint, until the adapter is written or it should stop. Blocks.
    pub fn train(
        &mut self,
        RunOptions { device, profile, memory_limit }: RunOptions,
        should_stop: impl Fn() -> bool,
        mut report: impl FnMut(Report),
    ) -> Result<Outcome, Error> {
        let Self { prepared, output } = self;
        let (checkpoints, folder, mut history) = (output.checkpoints(), output.path().to_owned(), None);
        let mut report = |told: Report| {
            let failure = keep_history(&mut history, &folder, &told).err();
            report(told);
            if let Some(error) = failure {
                history = None;
                let message = format!("the metrics cannot be written to {}: {error}", folder.display());
                report(Report::Warning(Finding::warning(
                    "metrics_not_saved",
                    message,
                    "Training goes on without them.",
                )));
            }
        };
        let outcome = loop {
            let newest = output.resume_point()?;
            let resume = newest.as_ref().map(|saved| saved.folder(&checkpoints));
            let options = TrainOptions { device, resume, profile, memory_limit };
            let record = |saved| output.record(saved, prepared.job.spec.checkpoint.keep, &prepared.encoder);
            match (trainer::train(prepared, &options, &checkpoints, &should_stop, &mut report, record), newest) {
                (Err(Error::DamagedCheckpoint(cause)), Some(saved)) => {
                    report(Report::Warning(trainer::damaged(saved.metrics.step, &cause)));
                    output.forget_newest();
                }
                (outcome, _) => break outcome?,
            }
        };
        if outcome.finished {
            output.write_adapter(outcome.stopped_early, &prepared.encoder).map_err(Error::Io)?;
        }
        Ok(outcome)
    }

    pub fn adapter(&self) -> PathBuf {
        self.output.adapter()
    }

    /// The step that another run would carry on from.
    pub fn saved_step(&self) -> Option<u64> {
        self.output.newest().map(|saved| saved.metrics.step)
    }
}

fn keep_history(history: &mut Option<History>, output: &Path, report: &Report) -> io::Result<()> {
    match (report, history) {
        (Report::Started(start), history) => {
            History::open(output, start.finished_steps).map(|open| *history = Some(open))
        }
        (Report::Metrics(metrics), Some(history)) => history.append(metrics),
        _ => Ok(()),
    }
}
