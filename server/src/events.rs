//! A job's events, as pages and as a stream.

mod feed;

use std::convert::Infallible;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::HeaderMap;
use axum::response::IntoResponse;
use futures::{StreamExt, stream};
use luthier_db::EventCursor;
use luthier_spec::wire::{Event, EventKind, Page};
use serde::Deserialize;
use utoipa::IntoParams;

pub(crate) use feed::Feeds;

use self::feed::Follower;
use crate::auth::Auth;
use crate::error::ApiResult;
use crate::paging::{PageQuery, page};
use crate::{AppState, jobs};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct EventQuery {
    #[serde(rename = "type")]
    #[param(inline)]
    kind: Option<EventKind>,
}

/// List a job's events, newest first.
#[utoipa::path(
    get, path = "/v1/fine_tuning/jobs/{id}/events", tag = "events", params(PageQuery, EventQuery),
    responses((status = OK, body = Page<Event>))
)]
pub(crate) async fn list_events(
    State(app): AppState,
    caller: Auth,
    Path(id): Path<String>,
    Query(query): Query<PageQuery>,
    Query(EventQuery { kind }): Query<EventQuery>,
) -> ApiResult<Json<Page<Event>>> {
    jobs::check_owner(&app, &caller, &id).await?;
    let paging = query.paging(20);
    Ok(page(app.db.events(&id, kind, paging).await?, paging, |event| &event.id))
}

/// Stream a job's events, oldest first, until the job ends.
#[utoipa::path(
    get, path = "/v1/fine_tuning/jobs/{id}/events/stream", tag = "events",
    params(("Last-Event-ID" = Option<String>, Header, description = "Start after this event.")),
    responses((status = OK, body = Event, content_type = "text/event-stream"))
)]
pub(crate) async fn stream_events(
    State(app): AppState,
    caller: Auth,
    Path(id): Path<String>,
    headers: HeaderMap,
) -> ApiResult<impl IntoResponse> {
    jobs::check_owner(&app, &caller, &id).await?;
    let cursor = match headers.get("last-event-id").filter(|last| !last.is_empty()) {
        Some(last) => EventCursor::at(&id, &String::from_utf8_lossy(last.as_bytes()))?,
        None => EventCursor::default(),
    };
    let shutdown = app.shutdown.clone().cancelled_owned();
    let frames = stream::unfold(Follower::new(app, id, cursor), Follower::next).take_until(shutdown);
    // The last header keeps nginx from gathering events into blocks.
    let headers = [("content-type", "text/event-stream"), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];
    Ok((headers, Body::from_stream(frames.map(Ok::<_, Infallible>))))
}
