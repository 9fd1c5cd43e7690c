//! `/v1/uploads`: a file that is sent in parts, in any order and at once, and then joined.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Multipart, Path, Request, State};
use futures::{StreamExt, TryStreamExt, stream};
use luthier_db::Part;
use luthier_spec::Finding;
use luthier_spec::wire::{CompleteUpload, NewUpload, Upload, UploadPart, UploadStatus};
use luthier_storage::{Object, keys};
use md5::{Digest, Md5};
use serde_json::json;
use utoipa::ToSchema;

use crate::auth::Auth;
use crate::error::{ApiError, ApiResult};
use crate::files::receive::{self, invalid_form, to_the_end, unreadable};
use crate::{App, AppState, sweep};

/// Begin an upload in parts. It expires after 24 hours.
#[utoipa::path(
    post, path = "/v1/uploads", tag = "files", request_body = NewUpload, responses((status = OK, body = Upload))
)]
pub(crate) async fn create_upload(
    State(app): AppState,
    caller: Auth,
    Json(upload): Json<NewUpload>,
) -> ApiResult<Json<Upload>> {
    receive::check_purpose(upload.purpose.as_bytes())?;
    receive::check_filename(&upload.filename)?;
    if upload.bytes > app.config.max_upload_bytes {
        return Err(receive::too_large(&app));
    }
    Ok(Json(app.db.begin_multipart(&caller.project, &upload).await?))
}

#[derive(ToSchema)]
struct PartForm {
    #[schema(value_type = String, format = Binary)]
    data: Object,
}

/// Add a part to an upload.
#[utoipa::path(
    post, path = "/v1/uploads/{id}/parts", tag = "files",
    request_body(content = PartForm, content_type = "multipart/form-data"),
    responses((status = OK, body = UploadPart))
)]
pub(crate) async fn add_upload_part(
    State(app): AppState,
    caller: Auth,
    Path(id): Path<String>,
    request: Request,
) -> ApiResult<Json<UploadPart>> {
    if let Err(refusal) =
        find(&app, &caller.project, &id).await.and_then(|upload| expect(upload, UploadStatus::Pending))
    {
        return Err(refusal.before_reading(request));
    }
    let form = receive::open_form(&app, request).await?;
    to_the_end(receive_part(app, caller.0.project, id, form)).await.map(Json)
}

async fn receive_part(app: Arc<App>, project: String, upload_id: String, form: Multipart) -> ApiResult<UploadPart> {
    let id = luthier_db::part_id();
    let key = keys::part(&project, &upload_id, &id);
    let refusal = match read_form(&app, &key, form).await {
        Ok(PartForm { data: Object { bytes, sha256, .. } }) => {
            match app.db.record_part(&upload_id, &id, &Part { bytes, sha256 }).await? {
                Some(part) => return Ok(part),
                None => closed(&find(&app, &project, &upload_id).await?),
            }
        }
        Err(refusal) => refusal,
    };
    receive::discard(&app, &key).await;
    Err(refusal)
}

async fn read_form(app: &App, key: &str, mut form: Multipart) -> ApiResult<PartForm> {
    let mut data = None;
    while let Some(field) = form.next_field().await.map_err(|error| unreadable(app, &error))? {
        match field.name().unwrap_or_default() {
            "data" if data.is_none() => data = Some(receive::store(app, key, field).await?),
            other => return Err(invalid_form(format!("The form has an unknown or repeated field {other:?}"))),
        }
    }
    Ok(PartForm { data: data.ok_or_else(|| invalid_form("The form has no `data`"))? })
}

/// Join an upload's parts into a file. Asking again gives the same file.
#[utoipa::path(
    post, path = "/v1/uploads/{id}/complete", tag = "files", request_body = CompleteUpload,
    responses((status = OK, body = Upload))
)]
pub(crate) async fn complete_upload(
    State(app): AppState,
    caller: Auth,
    Path(id): Path<String>,
    Json(request): Json<CompleteUpload>,
) -> ApiResult<Json<Upload>> {
    to_the_end(complete(app, caller.0.project, id, request)).await.map(Json)
}

async fn complete(app: Arc<App>, project: String, id: String, request: CompleteUpload) -> ApiResult<Upload> {
    let upload = find(&app, &project, &id).await?;
    if upload.status != UploadStatus::Pending {
        return expect(upload, UploadStatus::Completed);
    }
    let joined = join(&app, &project, &upload, &request).await;
    // A repeat of this request may have finished first, and swept the parts from under this one.
    let upload = find(&app, &project, &id).await?;
    if upload.status == UploadStatus::Pending {
        joined?;
    }
    sweep::hasten(&app, &project).await;
    expect(upload, UploadStatus::Completed)
}

async fn join(app: &App, project: &str, upload: &Upload, request: &CompleteUpload) -> ApiResult<()> {
    let parts = chosen_parts(app, project, upload, &request.part_ids).await?;
    let id = app.db.expect_upload(project).await?;
    let key = keys::upload(project, &id);
    let mut md5 = request.md5.as_ref().map(|_| Md5::new());
    let read = |part: Object| async move { app.storage.get(&part).await.map_err(io::Error::from) };
    let body = stream::iter(parts)
        .then(read)
        .try_flatten()
        .inspect_ok(|chunk| md5.iter_mut().for_each(|md5| md5.update(chunk)));
    let Object { bytes, sha256, .. } = app.storage.put(&key, body.boxed()).await?;
    if let Some((found, given)) = md5.map(|md5| hex::encode(md5.finalize())).zip(request.md5.as_ref())
        && !found.eq_ignore_ascii_case(given)
    {
        receive::discard(app, &key).await;
        let message = format!("The parts have the MD5 {found}, not {given:?}");
        return Err(mismatch("md5", message, "Check the order of `part_ids`."));
    }
    let Upload { filename, purpose, .. } = upload;
    let file = luthier_db::NewUpload { id: &id, filename, purpose, key: &key, bytes, sha256: &sha256 };
    if !app.db.close_multipart(project, &upload.id, Some(file)).await? {
        receive::discard(app, &key).await;
    }
    Ok(())
}

async fn chosen_parts(app: &App, project: &str, upload: &Upload, ids: &[String]) -> ApiResult<Vec<Object>> {
    let (parts, mut seen) = (app.db.parts(&upload.id).await?, HashSet::new());
    let mut chosen = Vec::new();
    for id in ids {
        let Some(Part { bytes, sha256 }) = parts.get(id).filter(|_| seen.insert(id)) else {
            let message = format!("{id:?} is not a part of this upload, or is named twice");
            return Err(mismatch("part_ids", message, "Give the id that each part got, once."));
        };
        chosen.push(Object { key: keys::part(project, &upload.id, id), bytes: *bytes, sha256: sha256.clone() });
    }
    let bytes: u64 = chosen.iter().map(|part| part.bytes).sum();
    if bytes != upload.bytes {
        let message = format!("The parts hold {bytes} bytes, but the upload was created for {}", upload.bytes);
        return Err(mismatch("part_ids", message, "Add the missing parts, and name them all."));
    }
    Ok(chosen)
}

fn mismatch(param: &str, message: String, remedy: &str) -> ApiError {
    Finding::error("upload_mismatch", message, remedy).param(param).into()
}

/// Cancel an upload, and free its parts.
#[utoipa::path(post, path = "/v1/uploads/{id}/cancel", tag = "files", responses((status = OK, body = Upload)))]
pub(crate) async fn cancel_upload(
    State(app): AppState,
    caller: Auth,
    Path(id): Path<String>,
) -> ApiResult<Json<Upload>> {
    if app.db.close_multipart(&caller.project, &id, None).await? {
        sweep::hasten(&app, &caller.project).await;
    }
    expect(find(&app, &caller.project, &id).await?, UploadStatus::Cancelled).map(Json)
}

async fn find(app: &App, project: &str, id: &str) -> ApiResult<Upload> {
    app.db.multipart(project, id).await?.ok_or_else(|| ApiError::not_found("upload", id))
}

fn expect(upload: Upload, status: UploadStatus) -> ApiResult<Upload> {
    if upload.status == status { Ok(upload) } else { Err(closed(&upload)) }
}

fn closed(upload: &Upload) -> ApiError {
    let message = format!("The upload {} has ended with the status {}", upload.id, json!(upload.status));
    Finding::error("upload_ended", message, "Create another upload.").into()
}
