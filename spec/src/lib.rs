//! The vocabulary that every other crate shares: the job spec, findings, metrics and the API's objects. No I/O.

pub mod chat;
pub mod device;
pub mod export;
mod finding;
mod job_spec;
mod metrics;
mod parse;
pub mod preview;
mod settings;
mod status;
mod validate;
pub mod wire;

pub use finding::{Finding, Findings, Severity, printable};
pub use job_spec::{
    CheckpointSpec, Columns, DataSpec, EvaluationSpec, Hyperparameters, JobSpec, LoraSpec, Metadata, Method,
};
pub use metrics::{Metrics, Sample};
pub use settings::{
    ChatTemplate, InvalidRows, LrScheduler, MethodType, Optimizer, Overlong, Precision, Quantization, TargetModules,
    TrainOn,
};
pub use status::Status;
