//! The models that a project can chat with.

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use luthier_db::tasks::NamedModel;
use luthier_db::{Caller, Checkpoint};
use luthier_spec::Finding;
use luthier_spec::chat::Model;
use luthier_spec::wire::Page;

use crate::auth::Auth;
use crate::error::{ApiError, ApiResult};
use crate::{App, AppState};

/// List the tuned models, checkpoints and base models of the newest 500 jobs, in one page.
#[utoipa::path(get, path = "/v1/models", tag = "models", responses((status = OK, body = Page<Model>)))]
pub(super) async fn list_models(State(app): AppState, caller: Auth) -> ApiResult<Json<Page<Model>>> {
    let data: Vec<Model> = app.db.models(&caller.project).await?.into_iter().map(|m| shown(m, &caller)).collect();
    let [first_id, last_id] = [data.first(), data.last()].map(|model| model.map(|model| model.id.clone()));
    Ok(Json(Page { object: "list".into(), data, first_id, last_id, has_more: false }))
}

/// Get a model by any name that a chat takes. A slash in the name is written `%2F`.
#[utoipa::path(get, path = "/v1/models/{id}", tag = "models", responses((status = OK, body = Model)))]
pub(super) async fn get_model(State(app): AppState, caller: Auth, Path(id): Path<String>) -> ApiResult<Json<Model>> {
    Ok(Json(shown(find(&app, &caller, &id).await?.0, &caller)))
}

pub(super) async fn find(app: &App, caller: &Caller, name: &str) -> ApiResult<(NamedModel, Option<Checkpoint>)> {
    app.db.model(&caller.project, name).await?.ok_or_else(|| {
        let remedy =
            "Choose one from /v1/models. A base model is there once a job of this project has passed its checks.";
        let finding = Finding::error("model_not_found", format!("There is no model {name:?}"), remedy);
        ApiError::new(StatusCode::NOT_FOUND, finding.param("model"))
    })
}

fn shown(NamedModel { name, job_id, created_at }: NamedModel, caller: &Caller) -> Model {
    Model {
        id: name,
        object: "model".into(),
        created: created_at.timestamp(),
        owned_by: caller.project.clone(),
        fine_tuning_job_id: job_id,
    }
}
