//! `/v1/projects`, which only admin keys may use.

use axum::Json;
use axum::extract::{Path, Query, State};
use luthier_db::PROJECT_PREFIX;
use luthier_spec::Finding;
use luthier_spec::wire::{NewProject, Page, Project, ProjectChange};
use luthier_storage::Access;

use crate::auth::Admin;
use crate::error::{ApiError, ApiResult};
use crate::paging::{PageQuery, page};
use crate::{App, AppState};

const MAX_NAME_CHARS: usize = 64;
const MAX_ROOTS: usize = 100;
const MAX_TOKEN_BYTES: usize = 4096;

/// Create a project. Needs an admin key.
#[utoipa::path(
    post, path = "/v1/projects", tag = "access", request_body = NewProject, responses((status = OK, body = Project))
)]
pub(crate) async fn create_project(
    State(app): AppState,
    _: Admin,
    Json(project): Json<NewProject>,
) -> ApiResult<Json<Project>> {
    check_name(&project.name)?;
    if project.name.starts_with(PROJECT_PREFIX) {
        return Err(invalid("name", &format!("starts with {PROJECT_PREFIX}, as ids do"), "Choose another.").into());
    }
    check_roots(&project.roots)?;
    check_token(project.hub_token.as_deref())?;
    let project = app.db.create_project(&project).await?;
    tracing::info!(project = project.id, "created a project");
    Ok(Json(project))
}

/// List projects, newest first. Needs an admin key.
#[utoipa::path(
    get, path = "/v1/projects", tag = "access", params(PageQuery), responses((status = OK, body = Page<Project>))
)]
pub(crate) async fn list_projects(
    State(app): AppState,
    _: Admin,
    Query(query): Query<PageQuery>,
) -> ApiResult<Json<Page<Project>>> {
    let paging = query.paging(100);
    Ok(page(app.db.projects(paging).await?, paging, |project| &project.id))
}

/// Get a project by its id or name. Needs an admin key.
#[utoipa::path(get, path = "/v1/projects/{id}", tag = "access", responses((status = OK, body = Project)))]
pub(crate) async fn get_project(State(app): AppState, _: Admin, Path(id): Path<String>) -> ApiResult<Json<Project>> {
    Ok(Json(find(&app, &id).await?))
}

/// Change a project's roots or Hub token. Needs an admin key.
#[utoipa::path(
    post, path = "/v1/projects/{id}", tag = "access", request_body = ProjectChange,
    responses((status = OK, body = Project))
)]
pub(crate) async fn update_project(
    State(app): AppState,
    _: Admin,
    Path(id): Path<String>,
    Json(change): Json<ProjectChange>,
) -> ApiResult<Json<Project>> {
    check_roots(change.roots.as_deref().unwrap_or_default())?;
    check_token(change.hub_token.as_deref())?;
    let project = app.db.change_project(&id, &change).await?.ok_or_else(|| ApiError::not_found("project", &id))?;
    tracing::info!(project = project.id, "changed a project");
    Ok(Json(project))
}

pub(crate) async fn find(app: &App, id_or_name: &str) -> ApiResult<Project> {
    // Postgres's text cannot hold a NUL, so no name does.
    let found = if id_or_name.contains('\0') { None } else { app.db.project(id_or_name).await? };
    found.ok_or_else(|| ApiError::not_found("project", id_or_name))
}

/// Of a project or a key.
pub(crate) fn check_name(name: &str) -> Result<(), Finding> {
    if name.trim().is_empty() || name.chars().count() > MAX_NAME_CHARS || name.contains(char::is_control) {
        return Err(invalid("name", &format!("is not 1 to {MAX_NAME_CHARS} printable characters"), "Choose another."));
    }
    Ok(())
}

pub(crate) fn check_roots(roots: &[String]) -> Result<(), Finding> {
    if roots.len() > MAX_ROOTS {
        return Err(invalid("roots", &format!("has over {MAX_ROOTS} entries"), "List the folders that hold them."));
    }
    if roots.iter().any(|root| root.contains(char::is_control)) {
        return Err(invalid("roots", "holds a control character", "Remove it."));
    }
    roots.iter().try_for_each(|root| Access::check_root(root).map_err(|refusal| refusal.param("roots")))
}

/// The refusal does not repeat the token.
fn check_token(token: Option<&str>) -> Result<(), Finding> {
    if token.is_some_and(|token| token.len() > MAX_TOKEN_BYTES || !token.bytes().all(|byte| byte.is_ascii_graphic())) {
        return Err(invalid(
            "hub_token",
            "is too long, or holds a space or a character outside ASCII",
            "Copy it again.",
        ));
    }
    Ok(())
}

fn invalid(param: &str, fault: &str, remedy: &str) -> Finding {
    Finding::error("invalid_value", format!("`{param}` {fault}"), remedy).param(param)
}
