//! The API's objects: OpenAI's, with some more fields. Times are Unix seconds.

mod access;
mod uploads;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;
use utoipa::ToSchema;

pub use access::{ApiKey, Me, NewApiKey, NewProject, Project, ProjectChange};
pub use uploads::{CompleteUpload, NewUpload, Upload, UploadPart, UploadStatus};

use crate::device::DeviceProfile;
use crate::preview::Preview;
use crate::{Finding, Findings, JobSpec, Metrics, Severity, Status};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Job {
    pub id: String,
    /// Always `fine_tuning.job`.
    pub object: String,
    pub created_at: i64,
    /// The id of the job's project.
    pub organization_id: String,
    pub status: Status,
    /// The job is still running, and pauses once its checkpoint is saved.
    pub pause_requested: bool,
    /// Every setting, as resolved.
    #[serde(flatten, serialize_with = "with_openai_spellings")]
    pub spec: JobSpec,
    /// The Hub commit that the model is pinned to.
    pub model_revision: Option<String>,
    /// Set once the job has succeeded.
    pub fine_tuned_model: Option<String>,
    pub error: Option<ErrorDetail>,
    pub finished_at: Option<i64>,
    /// Set while the job trains.
    pub estimated_finish: Option<i64>,
    /// The sum of `tokens` over all steps, once the job has ended.
    pub trained_tokens: Option<u64>,
    /// The id of the metrics as a CSV file, once the job has succeeded.
    pub result_files: Vec<String>,
    /// The latest step's metrics.
    pub metrics: Option<Metrics>,
    /// While the job is `queued`: its place among all projects' jobs, from 1.
    pub queue_position: Option<u64>,
    /// While the job waits: for what, in whole sentences.
    pub waiting_for: Option<String>,
    /// The worker that checks the job, or `WORKER/DEVICE` where it trains.
    pub worker: Option<String>,
    /// The mean training loss of at most 64 equal stretches of the steps so far.
    pub loss_sparkline: Vec<f32>,
    /// The report with which the job was accepted. Lists leave it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preflight: Option<Box<Preview>>,
}

fn with_openai_spellings<S: Serializer>(spec: &JobSpec, serializer: S) -> Result<S::Ok, S::Error> {
    crate::parse::openai::mirror(spec).serialize(serializer)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Event {
    pub id: String,
    /// Always `fine_tuning.job.event`.
    pub object: String,
    pub created_at: i64,
    pub level: Level,
    pub message: String,
    #[serde(rename = "type")]
    pub kind: EventKind,
    /// The metrics object for `metrics`. For `message`, an object that may hold `status`, `finding`,
    /// `checkpoint_id` with `step`, `samples` with `step`, or `finished_steps` where training starts or resumes.
    pub data: Value,
}

impl Event {
    pub fn metrics(&self) -> Option<Metrics> {
        (self.kind == EventKind::Metrics).then(|| Metrics::deserialize(&self.data).ok())?
    }

    /// The status that the job entered with this event.
    pub fn status(&self) -> Option<Status> {
        Status::deserialize(self.data.get("status")?).ok()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Info,
    Warn,
    Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Message,
    Metrics,
}

/// A job's metrics as columns of equal length, in the order of `step`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct MetricColumns {
    /// Always `fine_tuning.job.metrics`.
    pub object: String,
    /// Give it to the event stream as `Last-Event-ID` to get all that follows.
    pub last_event_id: String,
    pub step: Vec<u64>,
    /// Each other field of the metrics object that any step has, in single precision. Null where a step lacks it.
    #[serde(flatten)]
    pub columns: BTreeMap<String, Vec<Option<f32>>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Worker {
    pub id: String,
    /// Always `worker`.
    pub object: String,
    pub name: String,
    pub devices: Vec<WorkerDevice>,
    pub created_at: i64,
    pub last_seen_at: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct WorkerDevice {
    #[serde(flatten)]
    pub profile: DeviceProfile,
    /// Whether it trains a job of any project.
    pub busy: bool,
    /// That job, if it is the caller's.
    pub job_id: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Checkpoint {
    pub id: String,
    /// Always `fine_tuning.job.checkpoint`.
    pub object: String,
    pub created_at: i64,
    pub fine_tuning_job_id: String,
    pub fine_tuned_model_checkpoint: String,
    pub step_number: u64,
    pub metrics: Metrics,
    /// Whether this checkpoint has the job's lowest validation loss.
    pub best: bool,
    /// Whether this is the `fine_tuned_model` of a job that has succeeded: its last, or its best if it stopped early.
    pub result: bool,
    /// Gives the adapter and the tokenizer as a zip. Needs no key, and expires.
    pub download_url: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct File {
    pub id: String,
    /// Always `file`.
    pub object: String,
    pub created_at: i64,
    pub bytes: u64,
    pub filename: String,
    pub purpose: String,
    /// Always `processed`: rows are checked when a job uses the file.
    pub status: String,
    pub sha256: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Deleted {
    pub id: String,
    pub object: String,
    pub deleted: bool,
}

/// One page of a list. Pass `last_id` as `after` to get the next.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Page<T> {
    /// Always `list`.
    pub object: String,
    pub data: Vec<T>,
    pub first_id: Option<String>,
    pub last_id: Option<String>,
    pub has_more: bool,
}

/// The body of every reply that is not a success.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ErrorBody {
    pub error: ErrorDetail,
}

/// Why a request or a job failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ErrorDetail {
    /// The place, cause and remedy of every finding.
    pub message: String,
    /// `invalid_request_error`, or `server_error` for a reply of 500 or above.
    #[serde(rename = "type")]
    pub kind: String,
    /// The first error's.
    pub param: Option<String>,
    /// The first error's.
    pub code: String,
    pub findings: Vec<Finding>,
}

impl From<Findings> for ErrorDetail {
    fn from(findings: Findings) -> Self {
        let first = findings.0.iter().find(|finding| finding.severity == Severity::Error);
        Self {
            message: findings.to_string(),
            kind: "invalid_request_error".into(),
            param: first.and_then(|finding| finding.param.clone()),
            code: first.map_or("unknown_error", |finding| &finding.code).into(),
            findings: findings.0,
        }
    }
}
