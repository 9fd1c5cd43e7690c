//! OpenAI's uploads in parts.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::File;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewUpload {
    /// The size of the whole file.
    pub bytes: u64,
    pub filename: String,
    /// Has no effect: a file's format is told from its name and its bytes.
    #[serde(default)]
    pub mime_type: String,
    #[schema(example = "fine-tune")]
    pub purpose: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Upload {
    pub id: String,
    /// Always `upload`.
    pub object: String,
    pub created_at: i64,
    pub expires_at: i64,
    pub bytes: u64,
    pub filename: String,
    pub purpose: String,
    pub status: UploadStatus,
    /// Set once the upload is completed.
    pub file: Option<File>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum UploadStatus {
    Pending,
    Completed,
    Cancelled,
    Expired,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct UploadPart {
    pub id: String,
    /// Always `upload.part`.
    pub object: String,
    pub created_at: i64,
    pub upload_id: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CompleteUpload {
    /// In the order of the file's bytes. Parts that are not named are dropped.
    pub part_ids: Vec<String>,
    /// Of the whole file, in hex.
    pub md5: Option<String>,
}
