//! `/v1/files`. Bytes stream between the client and the storage, and are never held whole.

pub(crate) mod receive;

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::multipart::Field;
use axum::extract::{Multipart, Path, Query, Request, State};
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_LENGTH, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::{IntoResponse, Response};
use luthier_db::{NewUpload, Upload, UploadFilter};
use luthier_spec::Finding;
use luthier_spec::wire::{Deleted, File, Page};
use luthier_storage::{Object, keys};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use self::receive::{invalid_form, to_the_end, unreadable};
use crate::auth::Auth;
use crate::error::{ApiError, ApiResult};
use crate::metrics::{self, ResultFile};
use crate::paging::{MAX_LIMIT, PageQuery, page};
use crate::{App, AppState, sweep};

#[derive(Default, ToSchema)]
struct UploadForm {
    /// Its name and its stored bytes.
    #[schema(value_type = String, format = Binary)]
    file: Option<(String, Object)>,
    #[schema(value_type = String, example = "fine-tune")]
    purpose: Option<&'static str>,
}

/// Upload a file.
#[utoipa::path(
    post, path = "/v1/files", tag = "files",
    request_body(content = UploadForm, content_type = "multipart/form-data"),
    responses((status = OK, body = File))
)]
pub(crate) async fn upload_file(State(app): AppState, caller: Auth, request: Request) -> ApiResult<Json<File>> {
    let form = receive::open_form(&app, request).await?;
    Ok(Json(to_the_end(receive_file(app, caller.0.project, form)).await?.into()))
}

async fn receive_file(app: Arc<App>, project: String, form: Multipart) -> ApiResult<Upload> {
    let id = app.db.expect_upload(&project).await?;
    let key = keys::upload(&project, &id);
    let refusal = match read_form(&app, &key, form).await {
        Ok(UploadForm { file: Some((filename, Object { bytes, sha256, .. })), purpose: Some(purpose) }) => {
            // The object stays if this fails, since the row may have been written all the same.
            let upload = NewUpload { id: &id, filename: &filename, purpose, key: &key, bytes, sha256: &sha256 };
            return Ok(app.db.record_upload(&project, upload).await?);
        }
        Ok(UploadForm { file: None, .. }) => invalid_form("The form has no `file`"),
        Ok(UploadForm { purpose: None, .. }) => invalid_form("The form has no `purpose`"),
        Err(refusal) => refusal,
    };
    receive::discard(&app, &key).await;
    Err(refusal)
}

async fn read_form(app: &App, key: &str, mut form: Multipart) -> ApiResult<UploadForm> {
    let mut read = UploadForm::default();
    while let Some(field) = form.next_field().await.map_err(|error| unreadable(app, &error))? {
        match field.name().unwrap_or_default() {
            "file" if read.file.is_none() => read.file = Some(store(app, key, field).await?),
            "purpose" => read.purpose = Some(read_purpose(app, field).await?),
            other => return Err(invalid_form(format!("The form has an unknown or repeated field {other:?}"))),
        }
    }
    Ok(read)
}

async fn read_purpose(app: &App, mut field: Field<'_>) -> ApiResult<&'static str> {
    let mut text = Vec::new();
    while text.len() < 64
        && let Some(chunk) = field.chunk().await.map_err(|error| unreadable(app, &error))?
    {
        text.extend(chunk);
    }
    receive::check_purpose(&text)
}

async fn store(app: &App, key: &str, field: Field<'_>) -> ApiResult<(String, Object)> {
    let filename = field.file_name().unwrap_or_default().to_owned();
    receive::check_filename(&filename)?;
    Ok((filename, receive::store(app, key, field).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct FileQuery {
    purpose: Option<String>,
    #[param(inline)]
    order: Option<Order>,
}

#[derive(Deserialize, PartialEq, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    Desc,
}

/// List files, by default newest first.
#[utoipa::path(
    get, path = "/v1/files", tag = "files", params(PageQuery, FileQuery),
    responses((status = OK, body = Page<File>))
)]
pub(crate) async fn list_files(
    State(app): AppState,
    caller: Auth,
    Query(query): Query<PageQuery>,
    Query(FileQuery { purpose, order }): Query<FileQuery>,
) -> ApiResult<Json<Page<File>>> {
    let filter = UploadFilter { purpose: purpose.as_deref(), oldest_first: order == Some(Order::Asc) };
    let paging = query.paging(MAX_LIMIT);
    let uploads = app.db.uploads(&caller.project, filter, paging).await?;
    Ok(page(uploads.into_iter().map(File::from).collect(), paging, |file| &file.id))
}

/// Get a file's description.
#[utoipa::path(get, path = "/v1/files/{id}", tag = "files", responses((status = OK, body = File)))]
pub(crate) async fn get_file(State(app): AppState, caller: Auth, Path(id): Path<String>) -> ApiResult<Json<File>> {
    match ResultFile::find(&app, &caller, &id).await? {
        Some(results) => Ok(Json(results.describe().await?)),
        None => Ok(Json(find(&app, &caller, &id).await?.into())),
    }
}

/// Get a file's bytes.
#[utoipa::path(
    get, path = "/v1/files/{id}/content", tag = "files",
    responses((status = OK, content_type = "application/octet-stream"))
)]
pub(crate) async fn download_file(State(app): AppState, caller: Auth, Path(id): Path<String>) -> ApiResult<Response> {
    // A browser must never take a user's file for a page.
    let inert = [
        (CONTENT_TYPE, "application/octet-stream"),
        (CONTENT_DISPOSITION, "attachment"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    if let Some(results) = ResultFile::find(&app, &caller, &id).await? {
        return Ok((inert, Body::from_stream(metrics::csv(results.history))).into_response());
    }
    let Upload { key, bytes, sha256, .. } = find(&app, &caller, &id).await?;
    let body = match app.storage.get(&Object { key, bytes, sha256 }).await {
        Ok(body) => Body::from_stream(body),
        // The file may have been deleted since it was found.
        Err(error) => return Err(find(&app, &caller, &id).await.err().unwrap_or_else(|| error.into())),
    };
    Ok((inert, [(CONTENT_LENGTH, bytes.to_string())], body).into_response())
}

/// Delete a file. Jobs that were created with it still train.
#[utoipa::path(delete, path = "/v1/files/{id}", tag = "files", responses((status = OK, body = Deleted)))]
pub(crate) async fn delete_file(
    State(app): AppState,
    caller: Auth,
    Path(id): Path<String>,
) -> ApiResult<Json<Deleted>> {
    if ResultFile::find(&app, &caller, &id).await?.is_some() {
        let message = format!("{id} shows a job's metrics, and takes no storage of its own");
        return Err(Finding::error("file_belongs_to_job", message, "Delete the job.").into());
    }
    if !app.db.delete_upload(&caller.project, &id).await? {
        return Err(ApiError::not_found("file", &id));
    }
    sweep::hasten(&app, &caller.project).await;
    Ok(Json(Deleted { id, object: "file".into(), deleted: true }))
}

async fn find(app: &App, caller: &Auth, id: &str) -> ApiResult<Upload> {
    let upload = app.db.upload(&caller.project, id).await?;
    upload.filter(|upload| !upload.deleted).ok_or_else(|| ApiError::not_found("file", id))
}
