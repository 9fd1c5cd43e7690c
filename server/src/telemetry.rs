//! Logs and Prometheus metrics of requests. Both name the route and never the URL, which may hold a link's token.

use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::Method;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use luthier_spec::Status;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use tracing::Instrument;
use tracing::field::Empty;

use crate::AppState;
use crate::error::{ApiError, ApiResult};

type Labels<const N: usize> = [(&'static str, String); N];

const LATENCY_BUCKETS: [f64; 10] = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 10.0, 60.0];

pub(crate) struct Telemetry {
    latency: Family<Labels<3>, Histogram>,
}

impl Default for Telemetry {
    fn default() -> Self {
        Self { latency: Family::new_with_constructor(|| Histogram::new(LATENCY_BUCKETS)) }
    }
}

pub(crate) async fn observe(State(app): AppState, request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().map_or("unknown", MatchedPath::as_str).to_owned();
    // Clients can make methods up, and each new label would take memory for good.
    let usual = [Method::GET, Method::HEAD, Method::POST, Method::DELETE].contains(request.method());
    let method = if usual { request.method().as_str() } else { "other" }.to_owned();
    let id = request.headers().get("x-request-id").and_then(|id| id.to_str().ok());
    let span = tracing::info_span!("request", id, method, route, project = Empty, key_id = Empty);
    let start = Instant::now();
    let response = next.run(request).instrument(span.clone()).await;
    let (status, seconds) = (response.status().as_u16(), start.elapsed().as_secs_f64());
    tracing::debug!(parent: &span, status, seconds, "answered");
    let labels = [("method", method), ("route", route), ("status", status.to_string())];
    app.telemetry.latency.get_or_create(&labels).observe(seconds);
    response
}

/// Metrics for Prometheus.
#[utoipa::path(
    get, path = "/metrics", tag = "operations",
    responses((status = OK, body = String, content_type = "application/openmetrics-text"))
)]
pub(crate) async fn prometheus(State(app): AppState) -> ApiResult<impl IntoResponse> {
    let counts = app.db.job_counts().await?;
    let jobs = Family::<Labels<1>, Gauge>::default();
    for status in Status::ALL {
        let count = counts.iter().find(|(counted, _)| *counted == status).map_or(0, |(_, count)| *count);
        jobs.get_or_create(&[("status", status.to_string())]).set(count as i64);
    }
    let tasks = Family::<Labels<1>, Gauge>::default();
    for (kind, count) in app.db.task_counts().await? {
        tasks.get_or_create(&[("kind", kind)]).set(count as i64);
    }
    let workers = ConstGauge::new(app.db.worker_names().await?.len() as i64);
    let mut registry = Registry::with_prefix("luthier");
    registry.register("jobs", "Jobs of all projects", jobs);
    registry.register("tasks", "Previews, chats and exports that wait or run", tasks);
    registry.register("workers", "Workers in the pool", workers);
    registry.register("http_request_duration_seconds", "Time until a reply begins", app.telemetry.latency.clone());
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).map_err(ApiError::internal)?;
    Ok(([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}
