//! A job's exports, and their download.

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::HeaderMap;
use axum::response::IntoResponse;
use luthier_db::{Caller, tasks};
use luthier_spec::Finding;
use luthier_spec::export::{Export, ExportRequest, ExportStatus};
use luthier_spec::wire::Page;
use luthier_storage::StoredFile;
use serde::Deserialize;

use crate::auth::Auth;
use crate::checkpoints::{LinkQuery, zip_reply};
use crate::error::{ApiError, ApiResult, no_such};
use crate::paging::{PageQuery, page};
use crate::{App, AppState, jobs};

/// Export a checkpoint. Asking again gives the same export, and starts it over if it has failed.
#[utoipa::path(
    post, path = "/v1/fine_tuning/jobs/{id}/exports", tag = "exports", request_body = ExportRequest,
    responses((status = OK, body = Export))
)]
pub(super) async fn create_export(
    State(app): AppState,
    caller: Auth,
    Path(id): Path<String>,
    headers: HeaderMap,
    Json(request): Json<ExportRequest>,
) -> ApiResult<Json<Export>> {
    let job = jobs::find(&app, &caller, &id).await?;
    let checkpoint = match &request.checkpoint {
        Some(wanted) => (app.db.checkpoints(&id).await?.into_iter().find(|checkpoint| checkpoint.id == *wanted))
            .ok_or_else(|| no_such("checkpoint", wanted).param("checkpoint"))?,
        None => app.db.result_checkpoint(&id, job.status).await?.ok_or_else(|| {
            let remedy = "Wait for one, or pause the job, which saves one.";
            Finding::error("no_checkpoint", format!("The job {id} has no checkpoint"), remedy)
        })?,
    };
    let export_id = app.db.request_export(&checkpoint, request.format).await?;
    let export_id = export_id.ok_or_else(|| ApiError::not_found("job", &id))?;
    get_export(State(app), caller, Path((id, export_id)), headers).await
}

/// List a job's exports, newest first.
#[utoipa::path(
    get, path = "/v1/fine_tuning/jobs/{id}/exports", tag = "exports", params(PageQuery),
    responses((status = OK, body = Page<Export>))
)]
pub(super) async fn list_exports(
    State(app): AppState,
    caller: Auth,
    Path(id): Path<String>,
    Query(query): Query<PageQuery>,
    headers: HeaderMap,
) -> ApiResult<Json<Page<Export>>> {
    jobs::check_owner(&app, &caller, &id).await?;
    let (paging, mut exports) = (query.paging(20), Vec::new());
    for export in app.db.exports(&caller.project, &id, paging).await? {
        exports.push(shown(&app, &caller, &headers, export).await?);
    }
    Ok(page(exports, paging, |export| &export.id))
}

/// Get an export.
#[utoipa::path(
    get, path = "/v1/fine_tuning/jobs/{id}/exports/{export_id}", tag = "exports",
    responses((status = OK, body = Export))
)]
pub(super) async fn get_export(
    State(app): AppState,
    caller: Auth,
    Path((id, export_id)): Path<(String, String)>,
    headers: HeaderMap,
) -> ApiResult<Json<Export>> {
    let export = app.db.export(&caller.project, &export_id).await?.filter(|export| export.job_id == id);
    let export = export.ok_or_else(|| ApiError::not_found("export", &export_id))?;
    Ok(Json(shown(&app, &caller, &headers, export).await?))
}

/// Download an export's files, by its `download_url`.
#[utoipa::path(
    get, path = "/downloads/{id}/export.zip", tag = "exports", params(LinkQuery),
    responses((status = OK, content_type = "application/zip"))
)]
pub(super) async fn download_export(
    State(app): AppState,
    Path(id): Path<String>,
    Query(link): Query<LinkQuery>,
) -> ApiResult<impl IntoResponse> {
    let project = app.links.verify(&app.db, &id, &link.token).await?;
    let gone = || ApiError::not_found("export", &id);
    let export = app.db.export(&project, &id).await?.ok_or_else(gone)?;
    zip_reply(&app, files(&export)?.ok_or_else(gone)?, &format!("{}-{}.zip", export.job_id, export.format)).await
}

fn files(export: &tasks::Export) -> ApiResult<Option<Vec<StoredFile>>> {
    export.files.as_ref().map(Vec::deserialize).transpose().map_err(ApiError::internal)
}

async fn shown(app: &App, caller: &Caller, headers: &HeaderMap, export: tasks::Export) -> ApiResult<Export> {
    let files = files(&export)?;
    let stranded = export.status == ExportStatus::Queued && app.db.worker_names().await?.is_empty();
    Ok(Export {
        object: "fine_tuning.job.export".into(),
        created_at: export.created_at.timestamp(),
        fine_tuning_job_id: export.job_id,
        format: export.format,
        checkpoint_id: export.checkpoint_id,
        status: export.status,
        waiting_for: stranded.then(|| "No worker is in the pool. Start one with `luthier worker`.".into()),
        error: export.findings.map(Into::into),
        download_url: files.is_some().then(|| app.links.sign(headers, caller, &export.id, "export.zip")),
        bytes: files.map(|files| files.iter().map(|file| file.object.bytes).sum()),
        id: export.id,
    })
}
