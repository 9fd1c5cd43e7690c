//! Every failure becomes OpenAI's error body. Internal causes go to the log, not to the client.

use std::any::Any;
use std::fmt::Display;
use std::time::Duration;

use axum::Json;
use axum::extract::Request;
use axum::http::header::{ALLOW, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures::TryStreamExt;
use luthier_spec::wire::{ErrorBody, ErrorDetail};
use luthier_spec::{Finding, Findings};

const LINGER: Duration = Duration::from_secs(2);

pub(crate) type ApiResult<T> = Result<T, ApiError>;

#[derive(Debug)]
pub(crate) struct ApiError {
    status: StatusCode,
    finding: Box<Finding>,
}

impl ApiError {
    pub fn new(status: StatusCode, finding: Finding) -> Self {
        Self { status, finding: Box::new(finding) }
    }

    /// Also the answer for what belongs to another project.
    pub fn not_found(kind: &str, id: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, no_such(kind, id))
    }

    /// An outage of the database or the storage, which the client should wait out.
    pub fn unavailable(part: &str, cause: impl Display) -> Self {
        tracing::warn!(%cause, "the {part} is unavailable");
        let remedy = "Try again shortly. The server's log has the cause.";
        let finding = Finding::error(format!("{part}_unavailable"), format!("The {part} is unavailable"), remedy);
        Self::new(StatusCode::SERVICE_UNAVAILABLE, finding)
    }

    /// The database or the storage has no room. Trying again does not help until somebody frees some.
    fn full(part: &str, cause: impl Display) -> Self {
        tracing::error!(%cause, "the {part} is full");
        let remedy = "Delete files or jobs that are no longer needed, or have the operator add space.";
        let finding = Finding::error(format!("{part}_full"), format!("The {part} has no space left"), remedy);
        Self::new(StatusCode::INSUFFICIENT_STORAGE, finding)
    }

    /// Discards the request's body for a moment. Closing on a client that is still sending would reset the connection,
    /// and the client would never see this error.
    pub fn before_reading(self, request: Request) -> Self {
        let discard = request.into_body().into_data_stream().try_for_each(|_| async { Ok(()) });
        tokio::spawn(tokio::time::timeout(LINGER, discard));
        self
    }

    pub fn internal(cause: impl Display) -> Self {
        tracing::error!(%cause, "a request failed");
        let remedy = "The server's log has the cause, under this reply's x-request-id.";
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, Finding::error("internal_error", "The server failed", remedy))
    }

    pub fn body(self) -> ErrorBody {
        let mut error = ErrorDetail::from(Findings::from(*self.finding));
        if self.status.is_server_error() {
            error.kind = "server_error".into();
        }
        ErrorBody { error }
    }
}

pub(crate) fn no_such(kind: &str, id: &str) -> Finding {
    let remedy = "Check the id, and that the API key belongs to the same project.";
    Finding::error(format!("{kind}_not_found"), format!("There is no {kind} {id:?}"), remedy)
}

impl From<Finding> for ApiError {
    fn from(finding: Finding) -> Self {
        Self::new(StatusCode::BAD_REQUEST, finding)
    }
}

impl From<luthier_db::Error> for ApiError {
    fn from(error: luthier_db::Error) -> Self {
        match error {
            luthier_db::Error::Refused(finding) => (*finding).into(),
            error if error.is_full() => Self::full("database", error),
            error if error.is_transient() => Self::unavailable("database", error),
            error => Self::internal(error),
        }
    }
}

impl From<luthier_storage::Error> for ApiError {
    fn from(error: luthier_storage::Error) -> Self {
        use luthier_storage::Error::*;
        match error {
            Refused(finding) => (*finding).into(),
            Full(_) => Self::full("storage", error),
            Unavailable(_) | Io(_) => Self::unavailable("storage", error),
            Missing(_) | Damaged(_) => Self::internal(error),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        let (status, headers) = (response.status(), response.headers_mut());
        match status {
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => {
                headers.insert(RETRY_AFTER, HeaderValue::from_static("1"))
            }
            StatusCode::UNAUTHORIZED => headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
            // OpenAI's SDK would otherwise repeat a request that fails the same way each time.
            _ => headers.insert("x-should-retry", HeaderValue::from_static("false")),
        };
        response
    }
}

pub(crate) fn on_panic(_payload: Box<dyn Any + Send>) -> Response {
    ApiError::internal("a handler panicked").into_response()
}

/// Gives the refusals of axum's router and extractors, which are plain text, the same body as ours.
pub(crate) async fn normalize(request: Request, next: Next) -> Response {
    const REMEDY: &str = "The routes and their parameters are described at /openapi.json.";
    // Postgres's text cannot hold one, so no id or filter does.
    if request.uri().to_string().contains("%00") {
        return ApiError::from(Finding::error("invalid_request", "The URL holds a NUL", REMEDY)).into_response();
    }
    let route = format!("{} {}", request.method(), request.uri().path());
    let response = next.run(request).await;
    let status = response.status();
    if !status.is_client_error() || response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == "application/json")
    {
        return response;
    }
    let (parts, body) = response.into_parts();
    let finding = match status {
        StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED => {
            Finding::error("unknown_route", format!("There is no route {route}"), REMEDY)
        }
        StatusCode::PAYLOAD_TOO_LARGE => {
            Finding::error("request_too_large", "The request is over 1 MiB", "Upload data through /v1/files.")
        }
        _ => {
            let text = axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default();
            Finding::error("invalid_request", String::from_utf8_lossy(&text), REMEDY)
        }
    };
    // OpenAI answers a body of the wrong shape with 400.
    let status = if status == StatusCode::UNPROCESSABLE_ENTITY { StatusCode::BAD_REQUEST } else { status };
    let allow = parts.headers.get(ALLOW).map(|methods| [(ALLOW, methods.clone())]);
    (allow, ApiError::new(status, finding)).into_response()
}
