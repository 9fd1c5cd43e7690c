//! Projects and their keys. The types that hold a secret have no `Debug`, so that none reaches a log.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Project {
    pub id: String,
    /// Always `project`.
    pub object: String,
    pub created_at: i64,
    pub name: String,
    /// The folders and bucket URLs under which its jobs may name files.
    pub roots: Vec<String>,
    pub has_hub_token: bool,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewProject {
    #[schema(min_length = 1, max_length = 64)]
    pub name: String,
    /// Absolute folders, and `s3://`, `gs://` or `az://` URLs.
    #[serde(default)]
    pub roots: Vec<String>,
    /// A Hugging Face token for gated and private models and data. It is never shown again.
    pub hub_token: Option<String>,
}

/// What is left out stays as it is.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ProjectChange {
    /// Replaces the whole list.
    pub roots: Option<Vec<String>>,
    /// An empty string removes the token.
    pub hub_token: Option<String>,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ApiKey {
    pub id: String,
    /// Always `api_key`.
    pub object: String,
    pub created_at: i64,
    pub name: String,
    /// The id of its project.
    pub project: String,
    /// Whether it manages projects and all their keys.
    pub admin: bool,
    /// Such as `lk-...3f9a`. Null for the server's own key, which only its configuration can replace.
    pub redacted_value: Option<String>,
    /// To the minute.
    pub last_used_at: Option<i64>,
    /// The key itself, only in the reply that creates it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewApiKey {
    #[schema(min_length = 1, max_length = 64)]
    pub name: String,
    /// A project's id or name, by default the caller's. Only an admin key may name another.
    pub project: Option<String>,
    /// Only an admin key may make another.
    #[serde(default)]
    pub admin: bool,
}

/// Who the caller is.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Me {
    pub project: Project,
    pub key: ApiKey,
    pub admin: bool,
}
