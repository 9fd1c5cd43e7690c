//! A checkpoint in a form that other programs run.

use std::str::FromStr;

use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::settings::display_as_serialized;
use crate::wire::ErrorDetail;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ExportFormat {
    /// PEFT's files and the tokenizer's.
    Adapter,
    /// The base model with the adapter added in, as transformers reads it. The merged tensors are in f32.
    Merged,
    /// The same, rounded to bf16.
    MergedBf16,
    /// `model.gguf` and an Ollama `Modelfile`.
    GgufF16,
    /// The same, with 8-bit weights.
    #[serde(rename = "gguf_q8_0")]
    GgufQ8_0,
}

impl ExportFormat {
    pub const ALL: [Self; 5] = [Self::Adapter, Self::Merged, Self::MergedBf16, Self::GgufF16, Self::GgufQ8_0];
}

display_as_serialized!(ExportFormat);

impl FromStr for ExportFormat {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(name.into_deserializer())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ExportRequest {
    pub format: ExportFormat,
    /// The id of one of the job's checkpoints. By default the job's result, or its newest until it has succeeded.
    #[serde(default)]
    pub checkpoint: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Export {
    pub id: String,
    /// Always `fine_tuning.job.export`.
    pub object: String,
    pub created_at: i64,
    pub fine_tuning_job_id: String,
    pub format: ExportFormat,
    pub checkpoint_id: String,
    pub status: ExportStatus,
    /// Set, in words, while the export is queued and no worker is in the pool.
    pub waiting_for: Option<String>,
    pub error: Option<ErrorDetail>,
    /// Of all its files, once it has succeeded.
    pub bytes: Option<u64>,
    /// Gives the files as a zip, once it has succeeded. Needs no key, and expires.
    pub download_url: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ExportStatus {
    Queued,
    Running,
    Succeeded,
    Failed,
}

display_as_serialized!(ExportStatus);
