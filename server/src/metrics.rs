//! A job's metrics in bulk: as columns for charts, and as files.

use std::collections::BTreeMap;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use luthier_db::{Caller, History, Step};
use luthier_spec::wire::{File, MetricColumns};
use luthier_spec::{Finding, Status};
use luthier_storage::history::{COLUMNS, Column, csv_header, csv_row, tensorboard_event, tensorboard_header};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use utoipa::{IntoParams, ToSchema};

use crate::auth::Auth;
use crate::error::{ApiError, ApiResult};
use crate::{App, AppState};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct MetricsQuery {
    #[param(inline)]
    format: Option<Format>,
    /// For `json`: only these columns besides `step`, with commas between them.
    fields: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Format {
    Json,
    Csv,
    Tensorboard,
}

/// Get all of a job's metrics: as columns, as CSV, or as a file of TensorBoard events.
#[utoipa::path(
    get, path = "/v1/fine_tuning/jobs/{id}/metrics", tag = "events", params(MetricsQuery),
    responses((
        status = OK,
        content((MetricColumns = "application/json"), (String = "text/csv"), ("application/octet-stream"))
    ))
)]
pub(crate) async fn get_metrics(
    State(app): AppState,
    caller: Auth,
    Path(id): Path<String>,
    Query(MetricsQuery { format, fields }): Query<MetricsQuery>,
) -> ApiResult<Response> {
    let history = history(&app, &caller, &id).await?;
    let (kind, name, body) = match format.unwrap_or(Format::Json) {
        Format::Json => {
            let columns = columns(history, &choose(fields.as_deref())?).await?;
            // Megabytes of numbers would hold up the thread's other requests.
            let reply = tokio::task::spawn_blocking(|| Json(columns).into_response());
            return reply.await.map_err(ApiError::internal);
        }
        Format::Csv => ("text/csv; charset=utf-8", csv_name(&id), Body::from_stream(csv(history))),
        Format::Tensorboard => {
            ("application/octet-stream", format!("events.out.tfevents.{id}"), Body::from_stream(tensorboard(history)))
        }
    };
    let attachment = format!("attachment; filename=\"{name}\"");
    Ok(([(CONTENT_TYPE, kind)], [(CONTENT_DISPOSITION, attachment)], body).into_response())
}

pub(crate) async fn history(app: &App, caller: &Caller, job_id: &str) -> ApiResult<History> {
    app.db.history(&caller.project, job_id).await?.ok_or_else(|| ApiError::not_found("job", job_id))
}

fn choose(fields: Option<&str>) -> Result<Vec<&'static Column>, Finding> {
    let Some(fields) = fields else { return Ok(COLUMNS.iter().collect()) };
    let known = |name: &str| ["", "step"].contains(&name) || COLUMNS.iter().any(|column| column.name == name);
    if let Some(unknown) = fields.split(',').find(|name| !known(name)) {
        let remedy = format!("Choose among {}.", csv_header().trim_end());
        return Err(
            Finding::error("invalid_request", format!("No metric is named {unknown:?}"), remedy).param("fields")
        );
    }
    Ok(COLUMNS.iter().filter(|column| fields.split(',').any(|name| name == column.name)).collect())
}

async fn columns(history: History, chosen: &[&Column]) -> ApiResult<MetricColumns> {
    let (mut step, mut values) = (Vec::new(), vec![Vec::new(); chosen.len()]);
    let (last_event_id, mut batches) = (history.last_event_id(), batches(history));
    while let Some(steps) = batches.try_next().await? {
        step.extend(steps.iter().map(|step| step.metrics.step));
        for (column, values) in chosen.iter().zip(&mut values) {
            values.extend(steps.iter().map(|step| column.value(&step.metrics).map(|value| value as f32)));
        }
    }
    let mut columns: BTreeMap<_, _> = chosen.iter().map(|column| column.name.to_owned()).zip(values).collect();
    columns.retain(|_, values| values.iter().any(Option::is_some));
    let object = "fine_tuning.job.metrics".into();
    Ok(MetricColumns { object, last_event_id, step, columns })
}

/// Two are read at once, so that Postgres and the parsing of its rows do not wait for each other.
fn batches(history: History) -> impl Stream<Item = luthier_db::Result<Vec<Step>>> {
    stream::iter(history.batches()).map(tokio::spawn).buffered(2).map(|batch| batch.expect("reading does not panic"))
}

pub(crate) fn csv(history: History) -> impl Stream<Item = luthier_db::Result<String>> {
    let rows = batches(history).map_ok(|steps| steps.iter().map(|step| csv_row(&step.metrics)).collect());
    stream::iter([Ok(csv_header())]).chain(rows)
}

fn csv_name(job_id: &str) -> String {
    format!("{job_id}-metrics.csv")
}

fn tensorboard(history: History) -> impl Stream<Item = luthier_db::Result<Vec<u8>>> {
    let event = |step: &Step| tensorboard_event(&step.metrics, step.at.timestamp_micros() as f64 / 1e6);
    let header = tensorboard_header(history.created_at.timestamp() as f64);
    stream::iter([Ok(header)]).chain(batches(history).map_ok(move |steps| steps.iter().flat_map(event).collect()))
}

/// A succeeded job's CSV, by its id in `result_files`. It is made from the events when asked for, and takes no storage.
pub(crate) struct ResultFile {
    id: String,
    job_id: String,
    created_at: i64,
    pub history: History,
}

impl ResultFile {
    pub async fn find(app: &App, caller: &Caller, id: &str) -> ApiResult<Option<Self>> {
        let Some(job_id) = luthier_db::job_of_results(id) else { return Ok(None) };
        let job = app.db.job(&caller.project, &job_id).await?.filter(|job| job.status == Status::Succeeded);
        let Some(created_at) = job.and_then(|job| job.finished_at) else { return Ok(None) };
        Ok(Some(Self { id: id.to_owned(), history: history(app, caller, &job_id).await?, job_id, created_at }))
    }

    pub async fn describe(self) -> ApiResult<File> {
        let add = |(bytes, hash): (u64, Sha256), text: String| async move {
            Ok((bytes + text.len() as u64, hash.chain_update(text)))
        };
        let (bytes, hash) = csv(self.history).try_fold((0, Sha256::new()), add).await?;
        Ok(File {
            id: self.id,
            object: "file".into(),
            created_at: self.created_at,
            bytes,
            filename: csv_name(&self.job_id),
            purpose: "fine-tune-results".into(),
            status: "processed".into(),
            sha256: hex::encode(hash.finalize()),
        })
    }
}
