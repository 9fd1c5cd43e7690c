//! `/v1/keys` and `/v1/me`. A key manages its project's ordinary keys; an admin key manages all.

use axum::Json;
use axum::extract::{Path, Query, State};
use luthier_db::Caller;
use luthier_spec::Finding;
use luthier_spec::wire::{ApiKey, Deleted, Me, NewApiKey, Page};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::auth::{self, Auth, KEY_VARIABLE};
use crate::error::{ApiError, ApiResult};
use crate::paging::{PageQuery, page};
use crate::{App, AppState, projects};

/// Get the caller's key and project.
#[utoipa::path(get, path = "/v1/me", tag = "access", responses((status = OK, body = Me)))]
pub(crate) async fn get_me(State(app): AppState, caller: Auth) -> ApiResult<Json<Me>> {
    let project = projects::find(&app, &caller.project).await?;
    Ok(Json(Me { project, key: find(&app, &caller, &caller.key_id).await?, admin: caller.admin }))
}

/// Create a key. Only this reply holds its secret.
#[utoipa::path(
    post, path = "/v1/keys", tag = "access", request_body = NewApiKey, responses((status = OK, body = ApiKey))
)]
pub(crate) async fn create_key(
    State(app): AppState,
    caller: Auth,
    Json(NewApiKey { name, project, admin }): Json<NewApiKey>,
) -> ApiResult<Json<ApiKey>> {
    projects::check_name(&name)?;
    if admin && !caller.admin {
        return Err(auth::admin_only());
    }
    let project = managed_project(&app, &caller, project.as_deref()).await?;
    let secret = auth::generate_key(auth::PROJECT_KEY_PREFIX);
    let key = app.db.create_key(&project, &name, &secret, admin).await?;
    tracing::info!(key = key.id, project, admin, "created a key");
    Ok(Json(ApiKey { secret: Some(secret), ..key }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct KeyQuery {
    /// A project's id or name, by default the caller's. Only an admin key may name another.
    project: Option<String>,
}

/// List a project's keys, newest first.
#[utoipa::path(
    get, path = "/v1/keys", tag = "access", params(PageQuery, KeyQuery), responses((status = OK, body = Page<ApiKey>))
)]
pub(crate) async fn list_keys(
    State(app): AppState,
    caller: Auth,
    Query(query): Query<PageQuery>,
    Query(KeyQuery { project }): Query<KeyQuery>,
) -> ApiResult<Json<Page<ApiKey>>> {
    let (project, paging) = (managed_project(&app, &caller, project.as_deref()).await?, query.paging(100));
    Ok(page(app.db.keys(&project, caller.admin, paging).await?, paging, |key| &key.id))
}

/// Revoke a key. Its open streams end, and the download links that it listed stop working.
#[utoipa::path(delete, path = "/v1/keys/{id}", tag = "access", responses((status = OK, body = Deleted)))]
pub(crate) async fn delete_key(State(app): AppState, caller: Auth, Path(id): Path<String>) -> ApiResult<Json<Deleted>> {
    if find(&app, &caller, &id).await?.redacted_value.is_none() {
        let message = "This is the server's own key, which its next start would bring back";
        let remedy = format!("Change {KEY_VARIABLE}, or delete the key's file in the data folder, and restart.");
        return Err(Finding::error("key_is_configured", message, remedy).into());
    }
    app.db.revoke_key(&id).await?;
    tracing::info!(key = id, "revoked a key");
    app.open_replies.cut_revoked(&app.db).await?;
    Ok(Json(Deleted { id, object: "api_key".into(), deleted: true }))
}

/// The key, if the caller may manage it.
async fn find(app: &App, caller: &Caller, id: &str) -> ApiResult<ApiKey> {
    let key = app.db.key(id).await?.filter(|key| caller.admin || key.project == caller.project && !key.admin);
    key.ok_or_else(|| ApiError::not_found("key", id))
}

/// The id of the project that a request names. An ordinary key cannot tell whether another exists.
async fn managed_project(app: &App, caller: &Caller, named: Option<&str>) -> ApiResult<String> {
    let Some(named) = named else { return Ok(caller.project.clone()) };
    let project = projects::find(app, if caller.admin { named } else { &caller.project }).await?;
    if project.id == named || project.name == named { Ok(project.id) } else { Err(auth::admin_only()) }
}
