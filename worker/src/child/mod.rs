//! Engine work in a child process of the same binary, so that a crash or a poisoned GPU context costs one attempt.
//!
//! The child reads its [`Task`] as the first line of its input, and writes one [`Message`] a line. Each further line
//! of input is an [`Order`]. The end of its input means that its parent is gone, and it dies at once.

mod chat;
mod handle;
mod process;

use std::io;
use std::path::PathBuf;

use chrono::NaiveDate;
pub(crate) use handle::{Child, run};
use luthier_engine::export::Export;
use luthier_engine::generate::Setup;
use luthier_engine::{Device, Job};
use luthier_spec::chat::{ChatRequest, FinishReason, Usage};
use luthier_spec::device::{DeviceProfile, Needs};
use luthier_spec::preview::Preview;
use luthier_spec::{DataSpec, Finding, Findings};
pub use process::main;
use serde::{Deserialize, Serialize};

use crate::trainer::{Report, Saved};

/// The hidden subcommand of the binary that must call [`main`].
pub const SUBCOMMAND: &str = "task";

#[derive(Serialize, Deserialize)]
pub(crate) enum Task {
    /// Ends with a `Vec<Device>`.
    DetectDevices,
    /// Ends with the device's name.
    SelfTest(Device),
    /// Ends with a [`DeviceProfile`].
    Profile(Device),
    /// Ends with a [`Checked`].
    Preflight {
        job: Box<Job>,
        devices: Vec<DeviceProfile>,
    },
    /// Ends with whether the job has finished.
    Train(Box<Training>),
    Export(Export),
    /// Sends [`Message::Alive`] once the model is loaded, and ends only by failing.
    Chat(Box<Hosting>),
}

impl Task {
    /// What a message about a crash calls the process.
    fn subject(&self) -> &'static str {
        match self {
            Self::DetectDevices | Self::SelfTest(_) | Self::Profile(_) => "the check of the devices",
            Self::Preflight { .. } => "the check of the model and data",
            Self::Train(_) => "the trainer",
            Self::Export(_) => "the export",
            Self::Chat(_) => "the model's process",
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    /// Checkpoint, and stop training.
    Stop,
    Ask(u64, Box<Ask>),
    /// Nobody waits for this answer any more.
    Forget(u64),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Training {
    pub job: Job,
    pub device: Device,
    pub resume: Option<PathBuf>,
    /// Where checkpoints go.
    pub checkpoints: PathBuf,
    /// Where the tokenizer's files go. They are written with the first checkpoint, so that no step waits for them.
    pub tokenizer: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Checked {
    pub preview: Preview,
    /// Unless the preview has an error.
    pub needs: Option<Needs>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Hosting {
    pub device: Device,
    pub setup: Setup,
    /// With the date, it gives the template that the job trained with.
    pub data: DataSpec,
    pub date: NaiveDate,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Ask {
    /// A PEFT folder. Without one, the base answers.
    pub adapter: Option<PathBuf>,
    pub request: ChatRequest,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Message<T> {
    Report(Report),
    Saved(Saved),
    /// Sent from the thread that does the work, to tell a long step from a hang.
    Alive,
    /// More of an answer, which may be nothing yet.
    Said(u64, String),
    Answered(u64, Result<(FinishReason, Usage), Failure>),
    Ended(Result<T, Failure>),
}

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub(crate) enum Failure {
    /// The user's to fix: another attempt would end the same way.
    #[error("{}", Findings(.0.clone()))]
    Refused(Vec<Finding>),
    #[error("{0}")]
    DamagedCheckpoint(String),
    /// The device is short of memory for now, which is no fault of the job's.
    #[error("{0}")]
    Busy(String),
    #[error("{0}")]
    DiskFull(String),
    #[error("{0}")]
    Crashed(String),
}

impl From<luthier_engine::Error> for Failure {
    fn from(error: luthier_engine::Error) -> Self {
        match error {
            luthier_engine::Error::Refused(findings) => Self::Refused(findings.0),
            luthier_engine::Error::DamagedCheckpoint(cause) => Self::DamagedCheckpoint(cause),
            luthier_engine::Error::Busy(cause) => Self::Busy(cause),
            luthier_engine::Error::Io(error) => error.into(),
            other => Self::Crashed(other.to_string()),
        }
    }
}

impl From<Finding> for Failure {
    fn from(finding: Finding) -> Self {
        Self::Refused(vec![finding])
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::DiskFull(error.to_string()),
            _ => Self::Crashed(format!("the worker's own disk or system failed: {error}")),
        }
    }
}
