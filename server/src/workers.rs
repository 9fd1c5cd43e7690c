//! `/v1/workers`.

use axum::Json;
use axum::extract::{Query, State};
use luthier_spec::wire::{Page, Worker};

use crate::AppState;
use crate::auth::Auth;
use crate::error::ApiResult;
use crate::paging::{MAX_LIMIT, PageQuery, page};

/// List the pool's workers and their devices, newest first. All projects share them.
#[utoipa::path(
    get, path = "/v1/workers", tag = "workers", params(PageQuery), responses((status = OK, body = Page<Worker>))
)]
pub(crate) async fn list_workers(
    State(app): AppState,
    caller: Auth,
    Query(query): Query<PageQuery>,
) -> ApiResult<Json<Page<Worker>>> {
    let paging = query.paging(MAX_LIMIT);
    Ok(page(app.db.workers(&caller.project, paging).await?, paging, |worker| &worker.id))
}
