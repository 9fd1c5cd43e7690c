//! Every route, the layers around them, and their OpenAPI description.

use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::DefaultBodyLimit;
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::get;
use luthier_spec::wire::ErrorBody;
use serde_json::json;
use tower_http::catch_panic::CatchPanicLayer;
use tower_http::request_id::{MakeRequestUuid, PropagateRequestIdLayer, SetRequestIdLayer};
use tower_http::sensitive_headers::SetSensitiveRequestHeadersLayer;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::{
    App, auth, checkpoints, dashboard, error, events, files, health, jobs, keys, metrics, projects, tasks, telemetry,
    uploads, workers,
};

/// Of any request but an upload.
const MAX_BODY_BYTES: usize = 1 << 20;

#[derive(OpenApi)]
#[openapi(
    info(title = "Luthier", description = "LoRA fine-tuning behind OpenAI's fine-tuning API."),
    components(schemas(ErrorBody))
)]
struct Api;

pub(crate) fn router(app: &Arc<App>) -> Router {
    let upload = OpenApiRouter::new().routes(routes!(files::upload_file)).routes(routes!(uploads::add_upload_part));
    let (router, mut api) = OpenApiRouter::with_openapi(Api::openapi())
        .merge(upload.layer(DefaultBodyLimit::max(files::receive::max_request_bytes(app) as usize)))
        .routes(routes!(files::list_files))
        .routes(routes!(files::get_file, files::delete_file))
        .routes(routes!(files::download_file))
        .routes(routes!(uploads::create_upload))
        .routes(routes!(uploads::complete_upload))
        .routes(routes!(uploads::cancel_upload))
        .routes(routes!(jobs::create_job, jobs::list_jobs))
        .routes(routes!(jobs::get_job, jobs::delete_job))
        .routes(routes!(jobs::cancel_job))
        .routes(routes!(jobs::pause_job))
        .routes(routes!(jobs::resume_job))
        .routes(routes!(events::list_events))
        .routes(routes!(events::stream_events))
        .routes(routes!(metrics::get_metrics))
        .routes(routes!(checkpoints::list_checkpoints))
        .routes(routes!(checkpoints::download_checkpoint))
        .merge(tasks::routes())
        .routes(routes!(workers::list_workers))
        .routes(routes!(keys::get_me))
        .routes(routes!(keys::create_key, keys::list_keys))
        .routes(routes!(keys::delete_key))
        .routes(routes!(projects::create_project, projects::list_projects))
        .routes(routes!(projects::get_project, projects::update_project))
        .routes(routes!(health::liveness))
        .routes(routes!(health::readiness))
        .routes(routes!(telemetry::prometheus))
        .split_for_parts();
    describe_keys_and_errors(&mut api);
    // Handlers are cloned, and bytes are shared.
    let description = Bytes::from(json!(api).to_string());
    // A request passes the layers from the last to the first.
    router
        .route("/openapi.json", get(([(CONTENT_TYPE, "application/json")], description)))
        .merge(dashboard::routes())
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(from_fn(error::normalize))
        .layer(from_fn_with_state(app.clone(), auth::require_key))
        .layer(CatchPanicLayer::custom(error::on_panic))
        .layer(from_fn_with_state(app.clone(), telemetry::observe))
        .layer(PropagateRequestIdLayer::x_request_id())
        .layer(SetRequestIdLayer::x_request_id(MakeRequestUuid))
        .layer(SetSensitiveRequestHeadersLayer::new([AUTHORIZATION]))
        .with_state(app.clone())
}

/// Adds what holds for every route, so that no handler's annotation can forget it.
fn describe_keys_and_errors(api: &mut utoipa::openapi::OpenApi) {
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    api.components.get_or_insert_default().add_security_scheme("api_key", bearer);
    let body = Content::new(Some(Ref::from_schema_name("ErrorBody")));
    let failure =
        ResponseBuilder::new().description("The cause and the remedy").content("application/json", body).build();
    for (path, item) in &mut api.paths.paths {
        for operation in [&mut item.get, &mut item.post, &mut item.delete].into_iter().flatten() {
            operation.responses.responses.insert("default".into(), failure.clone().into());
            if auth::needs_key(path) {
                operation.security = Some(vec![SecurityRequirement::new("api_key", [""; 0])]);
            }
        }
    }
}
