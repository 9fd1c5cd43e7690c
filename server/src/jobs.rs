//! `/v1/fine_tuning/jobs`.

use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, Query, State};
use axum::http::HeaderMap;
use luthier_db::{Action, JobFilter, NewJob, Repeat};
use luthier_spec::wire::{Deleted, Job, Page};
use luthier_spec::{Finding, JobSpec, Status};
use serde::Deserialize;
use tokio::time::Instant;
use utoipa::IntoParams;

use crate::auth::Auth;
use crate::error::{ApiError, ApiResult};
use crate::paging::{PageQuery, page};
use crate::{App, AppState, admission, sweep};

/// How long the reply to a pause waits for the worker's checkpoint.
const PAUSE_PATIENCE: Duration = Duration::from_secs(10);

/// Create a job.
#[utoipa::path(
    post, path = "/v1/fine_tuning/jobs", tag = "jobs", request_body = JobSpec,
    params(("Idempotency-Key" = Option<String>, Header, description = "Requests with the same key make one job.")),
    responses((status = OK, body = Job))
)]
pub(crate) async fn create_job(
    State(app): AppState,
    caller: Auth,
    headers: HeaderMap,
    body: Bytes,
) -> ApiResult<Json<Job>> {
    let spec = parse_spec(&body)?;
    let request = NewJob { caller: &caller, spec: &spec, repeat: repeat(&headers)? };
    // Before admission, which a repeat may no longer pass.
    if let Some(job) = app.db.repeated_job(&request).await? {
        return Ok(Json(job));
    }
    let source_ids = admission::admit(&app, &caller, &spec).await?;
    Ok(Json(app.db.create_job(&request, &source_ids).await?))
}

pub(crate) fn parse_spec(body: &[u8]) -> ApiResult<JobSpec> {
    let value = serde_json::from_slice(body).map_err(|error| {
        Finding::error("malformed_spec", format!("The body is not JSON: {error}"), "Send the job spec as JSON.")
    })?;
    Ok(JobSpec::from_value(value)?)
}

fn repeat(headers: &HeaderMap) -> Result<Repeat<'_>, Finding> {
    match headers.get("idempotency-key").map(|key| key.to_str()) {
        Some(Ok(key)) if (1..=255).contains(&key.len()) => Ok(Repeat::Key(key)),
        Some(_) => {
            let message = "Idempotency-Key is not 1 to 255 characters of ASCII";
            Err(Finding::error("invalid_request", message, "Use a UUID."))
        }
        // OpenAI's SDK sends no key, but counts its tries.
        None if headers.get("x-stainless-retry-count").is_some_and(|count| count != "0") => Ok(Repeat::Retry),
        None => Ok(Repeat::No),
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct JobQuery {
    #[param(inline)]
    status: Option<Status>,
    /// `metadata[KEY]=VALUE` keeps the jobs with that pair, and `metadata=null` those without metadata.
    metadata: Option<String>,
    /// Keeps the jobs whose id, suffix, model or metadata holds this text, in any case.
    search: Option<String>,
}

/// List jobs, newest first.
#[utoipa::path(
    get, path = "/v1/fine_tuning/jobs", tag = "jobs", params(PageQuery, JobQuery),
    responses((status = OK, body = Page<Job>))
)]
pub(crate) async fn list_jobs(
    State(app): AppState,
    caller: Auth,
    Query(query): Query<PageQuery>,
    Query(JobQuery { status, metadata, search }): Query<JobQuery>,
    Query(pairs): Query<Vec<(String, String)>>,
) -> ApiResult<Json<Page<Job>>> {
    let without_metadata = match metadata.as_deref() {
        None | Some("") => false,
        Some("null") => true,
        Some(other) => {
            let message = format!("The filter `metadata` is {other:?}");
            let finding = Finding::error("invalid_request", message, "Write metadata[KEY]=VALUE, or metadata=null.");
            return Err(finding.param("metadata").into());
        }
    };
    let key = |name: &str| Some(name.strip_prefix("metadata[")?.strip_suffix(']')?.to_owned());
    let metadata = pairs.into_iter().filter_map(|(name, value)| Some((key(&name)?, value))).collect();
    let paging = query.paging(20);
    let jobs = app.db.jobs(&caller.project, &JobFilter { metadata, without_metadata, status, search }, paging).await?;
    Ok(page(jobs, paging, |job| &job.id))
}

/// Get a job.
#[utoipa::path(get, path = "/v1/fine_tuning/jobs/{id}", tag = "jobs", responses((status = OK, body = Job)))]
pub(crate) async fn get_job(State(app): AppState, caller: Auth, Path(id): Path<String>) -> ApiResult<Json<Job>> {
    Ok(Json(find(&app, &caller, &id).await?))
}

/// Delete a paused or ended job, with its events, checkpoints and exports.
#[utoipa::path(delete, path = "/v1/fine_tuning/jobs/{id}", tag = "jobs", responses((status = OK, body = Deleted)))]
pub(crate) async fn delete_job(State(app): AppState, caller: Auth, Path(id): Path<String>) -> ApiResult<Json<Deleted>> {
    if !app.db.delete_job(&caller.project, &id).await? {
        return Err(ApiError::not_found("job", &id));
    }
    tracing::info!(job = id, "deleted a job");
    sweep::hasten(&app, &caller.project).await;
    Ok(Json(Deleted { id, object: "fine_tuning.job".into(), deleted: true }))
}

/// Cancel a job. Its checkpoints stay.
#[utoipa::path(post, path = "/v1/fine_tuning/jobs/{id}/cancel", tag = "jobs", responses((status = OK, body = Job)))]
pub(crate) async fn cancel_job(State(app): AppState, caller: Auth, Path(id): Path<String>) -> ApiResult<Json<Job>> {
    Ok(Json(control(&app, &caller, &id, Action::Cancel).await?))
}

/// Pause a job. The reply waits up to ten seconds for its checkpoint, and after that has `pause_requested`.
#[utoipa::path(post, path = "/v1/fine_tuning/jobs/{id}/pause", tag = "jobs", responses((status = OK, body = Job)))]
pub(crate) async fn pause_job(State(app): AppState, caller: Auth, Path(id): Path<String>) -> ApiResult<Json<Job>> {
    let deadline = Instant::now() + PAUSE_PATIENCE;
    let mut watch = app.db.watch_job(&id);
    let mut job = control(&app, &caller, &id, Action::Pause).await?;
    while job.pause_requested && Instant::now() < deadline && !app.shutdown.is_cancelled() {
        watch.changed().await;
        job = find(&app, &caller, &id).await?;
    }
    Ok(Json(job))
}

/// Resume a paused, failed or cancelled job from its last checkpoint.
#[utoipa::path(post, path = "/v1/fine_tuning/jobs/{id}/resume", tag = "jobs", responses((status = OK, body = Job)))]
pub(crate) async fn resume_job(State(app): AppState, caller: Auth, Path(id): Path<String>) -> ApiResult<Json<Job>> {
    Ok(Json(control(&app, &caller, &id, Action::Resume).await?))
}

async fn control(app: &App, caller: &Auth, id: &str, action: Action) -> ApiResult<Job> {
    app.db.control_job(&caller.project, id, action).await?.ok_or_else(|| ApiError::not_found("job", id))
}

pub(crate) async fn check_owner(app: &App, caller: &Auth, id: &str) -> ApiResult<()> {
    if app.db.has_job(&caller.project, id).await? { Ok(()) } else { Err(ApiError::not_found("job", id)) }
}

/// The job, if it is the caller's.
pub(crate) async fn find(app: &App, caller: &Auth, id: &str) -> ApiResult<Job> {
    app.db.job(&caller.project, id).await?.ok_or_else(|| ApiError::not_found("job", id))
}
