//! Preflight without a job.

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use luthier_db::tasks::{End, Question};
use luthier_spec::JobSpec;
use luthier_spec::preview::Preview;

use super::waiting::Waiting;
use crate::auth::Auth;
use crate::error::{ApiError, ApiResult};
use crate::{AppState, admission, jobs};

/// Check a job as creating it would, and show what it would train. Faults in the model or data are among the findings.
#[utoipa::path(
    post, path = "/v1/fine_tuning/preview", tag = "jobs", request_body = JobSpec,
    responses((status = OK, body = Preview))
)]
pub(super) async fn preview_job(State(app): AppState, caller: Auth, body: Bytes) -> ApiResult<Json<Preview>> {
    let spec = jobs::parse_spec(&body)?;
    admission::admit(&app, &caller, &spec).await?;
    let question = Question::Preview { spec: Box::new(spec), admin: caller.admin };
    match Waiting::start(&app, &caller.project, &question).await?.next().await?.end {
        Some(End::Previewed(preview)) => Ok(Json(*preview)),
        _ => Err(ApiError::internal("a worker's reply to a preview is not one")),
    }
}
