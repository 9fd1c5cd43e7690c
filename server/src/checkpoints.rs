//! A job's checkpoints, and their download.

use std::pin::Pin;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::HeaderMap;
use axum::http::header::{CACHE_CONTROL, CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, TryStreamExt};
use luthier_spec::Status;
use luthier_spec::wire::{Checkpoint, Page};
use luthier_storage::{CheckpointFiles, StoredFile};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::auth::Auth;
use crate::error::{ApiError, ApiResult};
use crate::paging::{PageQuery, page};
use crate::{App, AppState, jobs};

/// List a job's checkpoints, newest first.
#[utoipa::path(
    get, path = "/v1/fine_tuning/jobs/{id}/checkpoints", tag = "checkpoints", params(PageQuery),
    responses((status = OK, body = Page<Checkpoint>))
)]
pub(crate) async fn list_checkpoints(
    State(app): AppState,
    caller: Auth,
    Path(id): Path<String>,
    Query(query): Query<PageQuery>,
    headers: HeaderMap,
) -> ApiResult<Json<Page<Checkpoint>>> {
    let job = jobs::find(&app, &caller, &id).await?;
    let model = luthier_db::tuned_model_name(&job.id, &job.spec);
    // A job keeps few, and telling the best takes them all.
    let all = app.db.checkpoints(&job.id).await?;
    let best = luthier_db::Checkpoint::best(&all).map(|best| &best.id);
    let result = luthier_db::Checkpoint::result(&all, job.status).filter(|_| job.status == Status::Succeeded);
    let paging = query.paging(10);
    let listed = (all.iter().rev())
        .filter(|checkpoint| paging.after.is_none_or(|after| *checkpoint.id < *after))
        .take(paging.limit as usize)
        .map(|checkpoint| Checkpoint {
            id: checkpoint.id.clone(),
            object: "fine_tuning.job.checkpoint".into(),
            created_at: checkpoint.created_at.timestamp(),
            fine_tuning_job_id: job.id.clone(),
            fine_tuned_model_checkpoint: format!("{model}:ckpt-step-{}", checkpoint.metrics.step),
            step_number: checkpoint.metrics.step,
            metrics: checkpoint.metrics.clone(),
            best: best == Some(&checkpoint.id),
            result: result.is_some_and(|result| result.id == checkpoint.id),
            download_url: app.links.sign(&headers, &caller, &checkpoint.id, "adapter.zip"),
        });
    Ok(page(listed.collect(), paging, |checkpoint| &checkpoint.id))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct LinkQuery {
    /// As in the `download_url`.
    #[serde(default)]
    pub token: String,
}

/// Download a checkpoint's adapter and tokenizer, by its `download_url`.
#[utoipa::path(
    get, path = "/downloads/{id}/adapter.zip", tag = "checkpoints", params(LinkQuery),
    responses((status = OK, content_type = "application/zip"))
)]
pub(crate) async fn download_checkpoint(
    State(app): AppState,
    Path(id): Path<String>,
    Query(LinkQuery { token }): Query<LinkQuery>,
) -> ApiResult<Response> {
    let project = app.links.verify(&app.db, &id, &token).await?;
    let checkpoint = app.db.checkpoint(&project, &id).await?.ok_or_else(|| ApiError::not_found("checkpoint", &id))?;
    let files = CheckpointFiles::deserialize(checkpoint.files).map_err(ApiError::internal)?;
    zip_reply(&app, files.adapter, &format!("adapter-step-{}.zip", checkpoint.metrics.step)).await
}

/// A download of `files` as one zip. `name` holds no text of a user's.
pub(crate) async fn zip_reply(app: &App, files: Vec<StoredFile>, name: &str) -> ApiResult<Response> {
    // An outage gets an error reply. Once bytes are on their way, a failure can only break the connection.
    let mut zip = app.storage.zip(files).peekable();
    if let Some(Err(error)) = Pin::new(&mut zip).next_if(Result::is_err).await {
        return Err(luthier_storage::Error::from(error).into());
    }
    let request = tracing::Span::current();
    let zip = zip.inspect_err(move |error| tracing::error!(parent: &request, %error, "a download broke off"));
    let headers = [(CONTENT_TYPE, "application/zip"), (CACHE_CONTROL, "private")];
    let attachment = [(CONTENT_DISPOSITION, format!("attachment; filename=\"{name}\""))];
    Ok((headers, attachment, Body::from_stream(zip)).into_response())
}
