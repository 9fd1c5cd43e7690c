//! The folder that a local job writes.
//!
//! ```text
//! run.json              the pins and the checkpoints that count; replaced in one step
//! checkpoints/step-N/   each with the tokenizer, so that it can be tried and exported
//! adapter/              appears whole, after the last step
//! .luthier-cache/       downloads and tokens, until then
//! ```

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use luthier_data::Encoder;
use luthier_engine::ADAPTER_FILES;
use luthier_spec::Finding;
use serde::{Deserialize, Serialize};

use super::history;
use crate::pins::Pins;
use crate::retention::take_expired;
use crate::trainer::{STEP_FOLDER_PREFIX, Saved, create_empty};

const RECORD: &str = "run.json";
const CHECKPOINTS: &str = "checkpoints";
const ADAPTER: &str = "adapter";
const CACHE: &str = ".luthier-cache";
const FORMAT: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
struct Record {
    format: u32,
    /// The model as the spec named it when `pins` were made.
    model: String,
    pins: Option<Pins>,
    /// Oldest first.
    checkpoints: Vec<Saved>,
}

pub(super) struct Output {
    path: PathBuf,
    /// The open folder, which holds the lock.
    folder: File,
    record: Record,
    /// Whether this process has put the tokenizer's files in the cache. That takes far longer than copying them.
    wrote_tokenizer: bool,
}

impl Output {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let shown = path.display();
        fs::create_dir_all(path).with_context(|| format!("The output folder {shown} cannot be created"))?;
        let folder = File::open(path)?;
        match folder.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("Another run is writing to {shown}. Stop it, or use another --output.")
            }
            locked => locked.with_context(|| format!("{shown} cannot be locked"))?,
        }
        let record = if path.join(RECORD).exists() {
            let record = serde_json::from_slice::<Record>(&fs::read(path.join(RECORD))?);
            record.ok().filter(|record| record.format == FORMAT).with_context(|| {
                format!("{shown}/{RECORD} was not written by this version of Luthier. Use another --output.")
            })?
        } else {
            for name in [ADAPTER, CHECKPOINTS].into_iter().chain(history::NAMES) {
                ensure!(!path.join(name).exists(), would_overwrite(&path.join(name)));
            }
            Record { format: FORMAT, ..Record::default() }
        };
        Ok(Self { path: path.to_owned(), folder, record, wrote_tokenizer: false })
    }

    /// The pins that the checkpoints were trained under, if there are any for this model.
    pub fn pins(&self, model: &str) -> Option<Pins> {
        self.record.pins.clone().filter(|_| self.newest().is_some() && self.record.model == model)
    }

    /// Pins replace those of earlier checkpoints only with the next one, so a run that is refused changes nothing.
    pub fn begin(&mut self, model: String, pins: Pins) -> io::Result<()> {
        (self.record.model, self.record.pins) = (model, Some(pins));
        if self.newest().is_none() { self.save_record() } else { Ok(()) }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn cache(&self) -> PathBuf {
        self.path.join(CACHE)
    }

    pub fn checkpoints(&self) -> PathBuf {
        self.path.join(CHECKPOINTS)
    }

    pub fn adapter(&self) -> PathBuf {
        self.path.join(ADAPTER)
    }

    pub fn newest(&self) -> Option<&Saved> {
        self.record.checkpoints.last()
    }

    /// The checkpoint to go on from. Without one, nothing shows that an adapter in the folder is this job's.
    pub fn resume_point(&self) -> Result<Option<Saved>, Finding> {
        if self.newest().is_none() && self.adapter().exists() {
            return Err(would_overwrite(&self.adapter()));
        }
        Ok(self.newest().cloned())
    }

    pub fn forget_newest(&mut self) {
        self.record.checkpoints.pop();
    }

    /// Makes a checkpoint count, then deletes those that have expired or were never recorded.
    pub fn record(&mut self, saved: Saved, keep: usize, encoder: &Encoder) -> io::Result<()> {
        let checkpoints = self.checkpoints();
        self.add_tokenizer(encoder, &saved.folder(&checkpoints))?;
        File::open(&checkpoints)?.sync_all()?;
        self.record.checkpoints.push(saved);
        take_expired(&mut self.record.checkpoints, keep, Saved::merit);
        self.save_record()?;
        for entry in fs::read_dir(&checkpoints)? {
            let entry = entry?;
            let name = entry.file_name();
            let step = name.to_str().and_then(|name| name.strip_prefix(STEP_FOLDER_PREFIX)?.parse::<u64>().ok());
            if step.is_some_and(|step| self.record.checkpoints.iter().all(|saved| saved.metrics.step != step)) {
                fs::remove_dir_all(entry.path())?;
            }
        }
        Ok(())
    }

    fn add_tokenizer(&mut self, encoder: &Encoder, to: &Path) -> io::Result<()> {
        let written = self.cache().join("tokenizer");
        if !self.wrote_tokenizer {
            create_empty(&written)?;
            encoder.chat().save(&written)?;
            self.wrote_tokenizer = true;
        }
        fs::read_dir(written)?.try_for_each(|file| {
            let file = file?;
            fs::copy(file.path(), to.join(file.file_name())).map(drop)
        })
    }

    /// Writes the PEFT folder of the checkpoint of `step`, or else of the newest.
    pub fn write_adapter(&mut self, step: Option<u64>, encoder: &Encoder) -> io::Result<()> {
        let chosen = self.record.checkpoints.iter().rfind(|saved| step.is_none_or(|step| step == saved.metrics.step));
        let missing = || io::Error::other("the checkpoint of the best step is no longer in the output folder");
        let result = chosen.ok_or_else(missing)?.folder(&self.checkpoints());
        let (staged, adapter) = (self.checkpoints().join("adapter.partial"), self.adapter());
        create_empty(&staged)?;
        self.add_tokenizer(encoder, &staged)?;
        for name in ADAPTER_FILES {
            fs::copy(result.join(name), staged.join(name))?;
        }
        let files = fs::read_dir(&staged)?.collect::<io::Result<Vec<_>>>()?;
        files.iter().try_for_each(|file| File::open(file.path())?.sync_all())?;
        if adapter.exists() {
            // File by file, to leave alone what the user has added.
            files.iter().try_for_each(|file| fs::rename(file.path(), adapter.join(file.file_name())))?;
            fs::remove_dir(&staged)?;
        } else {
            fs::rename(&staged, &adapter)?;
        }
        File::open(&adapter)?.sync_all()?;
        self.folder.sync_all()?;
        self.wrote_tokenizer = false;
        fs::remove_dir_all(self.cache())
    }

    fn save_record(&self) -> io::Result<()> {
        let staged = self.path.join(RECORD).with_extension("partial");
        fs::write(&staged, serde_json::to_vec_pretty(&self.record)?)?;
        File::open(&staged)?.sync_all()?;
        fs::rename(&staged, self.path.join(RECORD))?;
        self.folder.sync_all()
    }
}

/// The adapter of a run's folder, or the checkpoint of one of its steps. None if no run has written there.
pub fn adapter_in(output: &Path, step: Option<u64>) -> Option<anyhow::Result<PathBuf>> {
    let Record { checkpoints, .. } = serde_json::from_slice(&fs::read(output.join(RECORD)).ok()?).ok()?;
    let found = match step {
        None => Some(output.join(ADAPTER)).filter(|adapter| adapter.exists()),
        Some(step) => checkpoints
            .iter()
            .find(|saved| saved.metrics.step == step)
            .map(|saved| saved.folder(&output.join(CHECKPOINTS))),
    };
    let steps: Vec<u64> = checkpoints.iter().map(|saved| saved.metrics.step).collect();
    let lack = if step.is_some() { "has no checkpoint of that step" } else { "has not finished" };
    Some(found.with_context(|| format!("The run in {} {lack}. Pass --step with one of {steps:?}.", output.display())))
}

fn would_overwrite(folder: &Path) -> Finding {
    Finding::error("output_exists", format!("{} would be overwritten.", folder.display()), "Use another --output.")
}
