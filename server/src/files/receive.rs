//! What both ways of uploading share: the checks of a file's description, and the way from a form into storage.

use std::io;

use axum::body::HttpBody;
use axum::extract::multipart::{Field, MultipartError};
use axum::extract::{FromRequest, Multipart, Request};
use axum::http::StatusCode;
use futures::{StreamExt, TryStreamExt};
use luthier_spec::Finding;
use luthier_storage::Object;
use tracing::Instrument;

use crate::App;
use crate::error::{ApiError, ApiResult};

const PURPOSES: [&str; 6] = ["fine-tune", "user_data", "assistants", "batch", "vision", "evals"];
const MAX_FILENAME_BYTES: usize = 1024;

/// The largest file, and room for the form around it.
pub(crate) fn max_request_bytes(app: &App) -> u64 {
    app.config.max_upload_bytes.saturating_add(64 << 10)
}

pub(crate) fn check_purpose(given: &[u8]) -> ApiResult<&'static str> {
    PURPOSES.into_iter().find(|purpose| purpose.as_bytes() == given).ok_or_else(|| {
        let message = format!("`purpose` is not one of {}", PURPOSES.join(", "));
        Finding::error("invalid_upload", message, "Use fine-tune.").param("purpose").into()
    })
}

/// The name is only ever shown: no path or key is made from it.
pub(crate) fn check_filename(name: &str) -> ApiResult<()> {
    if !(1..=MAX_FILENAME_BYTES).contains(&name.len()) || name.contains(char::is_control) {
        let message = format!("The file needs a name of 1 to {MAX_FILENAME_BYTES} printable bytes");
        return Err(Finding::error("invalid_upload", message, "Name it like train.jsonl.").into());
    }
    Ok(())
}

pub(crate) async fn open_form(app: &App, request: Request) -> ApiResult<Multipart> {
    if request.body().size_hint().lower() > max_request_bytes(app) {
        return Err(too_large(app).before_reading(request));
    }
    Multipart::from_request(request, &()).await.map_err(|error| invalid_form(error.body_text()))
}

/// Runs `work` in a task of its own, so that it finishes or cleans up even if the client hangs up.
pub(crate) async fn to_the_end<T: Send + 'static>(
    work: impl Future<Output = ApiResult<T>> + Send + 'static,
) -> ApiResult<T> {
    tokio::spawn(work.in_current_span()).await.map_err(ApiError::internal)?
}

pub(crate) async fn store(app: &App, key: &str, field: Field<'_>) -> ApiResult<Object> {
    let (mut received, mut refusal) = (0, None);
    let body = field.map_err(|error| unreadable(app, &error)).map(|chunk| {
        received += chunk.as_ref().map_or(0, |chunk| chunk.len() as u64);
        let chunk = if received > app.config.max_upload_bytes { Err(too_large(app)) } else { chunk };
        chunk.map_err(|error| {
            refusal = Some(error);
            io::Error::from(io::ErrorKind::InvalidData)
        })
    });
    let stored = app.storage.put(key, body).await;
    stored.map_err(|error| refusal.unwrap_or_else(|| error.into()))
}

/// Frees an object that was never recorded. If that fails, the sweep takes it later.
pub(crate) async fn discard(app: &App, key: &str) {
    if let Err(error) = app.storage.delete(key).await {
        tracing::warn!(key, %error, "a refused upload stays in storage for now");
    }
}

pub(crate) fn invalid_form(message: impl Into<String>) -> ApiError {
    let remedy = "Send a multipart form: of one `file` and `purpose=fine-tune`, or for a part, of one `data`.";
    Finding::error("invalid_upload", message, remedy).into()
}

pub(crate) fn unreadable(app: &App, error: &MultipartError) -> ApiError {
    match error.status() {
        StatusCode::PAYLOAD_TOO_LARGE => too_large(app),
        _ => invalid_form(format!("The form cannot be read: {}", error.body_text())),
    }
}

pub(crate) fn too_large(app: &App) -> ApiError {
    let message = format!("The file is larger than the limit of {} bytes", app.config.max_upload_bytes);
    let remedy = "Split it into several files, or raise the server's limit.";
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, Finding::error("file_too_large", message, remedy).param("file"))
}
