//! A job's history. Events are numbered under the job's row lock, so they become visible in order.

use chrono::{DateTime, Utc};
use luthier_spec::wire::{Event, EventKind, Level};
use luthier_spec::{Finding, Metrics, Severity, Status, printable};
use serde::Deserialize;
use serde_json::{Value, json};
use sqlx::PgConnection;
use sqlx::types::Json;

use crate::{Db, Paging, Result, decode, ids, text, watch};

/// A place in one job's history. The default is before its first event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct EventCursor(i64);

impl EventCursor {
    /// The place of an event. The event need not exist any more.
    pub fn at(job_id: &str, event_id: &str) -> Result<Self> {
        let number = ids::event_number(job_id, event_id).ok_or_else(|| {
            let message = format!("{event_id:?} is not the id of an event of the job {job_id}");
            Finding::error("invalid_cursor", message, "Use the id of the last event that you received.")
        })?;
        Ok(Self(number))
    }
}

/// The events that follow a cursor, oldest first.
pub struct EventTail {
    pub events: Vec<Event>,
    /// Where to read on from. It is never past the job's last event.
    pub cursor: EventCursor,
    /// Whether these are all the events there are for now.
    pub caught_up: bool,
    /// Whether the job has ended, and its last event is among these or before them.
    pub ended: bool,
}

#[derive(Debug, Deserialize)]
struct Row {
    number: i64,
    step: Option<i64>,
    created_at: DateTime<Utc>,
    level: String,
    message: String,
    data: Value,
}

impl Row {
    fn into_event(self, job_id: &str) -> Result<Event> {
        Ok(Event {
            id: ids::event(job_id, self.number),
            object: "fine_tuning.job.event".into(),
            created_at: self.created_at.timestamp(),
            level: decode(self.level)?,
            message: self.message,
            kind: if self.step.is_some() { EventKind::Metrics } else { EventKind::Message },
            data: self.data,
        })
    }
}

impl Db {
    /// Newest first. The caller has checked whose job it is.
    pub async fn events(&self, job_id: &str, kind: Option<EventKind>, paging: Paging<'_>) -> Result<Vec<Event>> {
        let below = paging.after.map_or(Ok(EventCursor(i64::MAX)), |after| EventCursor::at(job_id, after))?;
        let query = sqlx::query_as!(
            Row,
            "SELECT number, step, created_at, level, message, data FROM events
             WHERE job_id = $1 AND number < $2 AND ($3::boolean IS NULL OR (step IS NOT NULL) = $3)
             ORDER BY number DESC LIMIT $4",
            job_id,
            below.0,
            kind.map(|kind| kind == EventKind::Metrics),
            i64::from(paging.limit),
        );
        let rows = query.fetch_all(&mut *self.begin_filtering().await?).await?;
        rows.into_iter().map(|row| row.into_event(job_id)).collect()
    }

    /// The caller has checked whose job it is. A job that does not exist has ended.
    pub async fn events_after(&self, job_id: &str, cursor: EventCursor, limit: u32) -> Result<EventTail> {
        Ok(self.tails(&[(job_id.to_owned(), cursor)], limit).await?.remove(0))
    }

    /// [`Self::events_after`] for many jobs in one query.
    pub async fn tails(&self, places: &[(String, EventCursor)], limit: u32) -> Result<Vec<EventTail>> {
        let (job_ids, numbers): (Vec<_>, Vec<_>) = places.iter().map(|(id, cursor)| (id.clone(), cursor.0)).unzip();
        let query = sqlx::query!(
            r#"SELECT status AS "status?", last_event AS "last_event?", rows AS "rows: Json<Vec<Row>>"
               FROM unnest($1::text[], $2::bigint[]) WITH ORDINALITY AS asked (id, after, place)
               LEFT JOIN LATERAL (
                   SELECT status, last_event, (
                       SELECT json_agg(tail ORDER BY number) FROM (
                           SELECT number, step, created_at, level, message, data FROM events
                           WHERE last_event > after AND job_id = jobs.id AND number > after ORDER BY number LIMIT $3
                       ) AS tail
                   ) AS rows
                   FROM jobs WHERE id = asked.id LIMIT 1
               ) AS job ON true
               ORDER BY place"#,
            &job_ids,
            &numbers,
            i64::from(limit),
        );
        let tails = query.fetch_all(&self.pool).await?.into_iter().zip(places).map(|(job, (job_id, asked))| {
            let rows = job.rows.map(|rows| rows.0).unwrap_or_default();
            let terminal = job.status.map(decode).transpose()?.is_none_or(Status::is_terminal);
            let cut_at = rows.last().filter(|_| rows.len() == limit as usize).map(|row| row.number);
            Ok(EventTail {
                cursor: cut_at.or(job.last_event).map_or(*asked, EventCursor),
                events: rows.into_iter().map(|row| row.into_event(job_id)).collect::<Result<_>>()?,
                caught_up: cut_at.is_none(),
                ended: terminal && cut_at.is_none(),
            })
        });
        tails.collect()
    }
}

pub(crate) async fn append_message(
    tx: &mut PgConnection,
    job_id: &str,
    level: Level,
    message: &str,
    data: &Value,
) -> Result<()> {
    append(tx, job_id, level, &[None], &[printable(message)], &[data.to_string()]).await
}

pub(crate) async fn append_finding(tx: &mut PgConnection, job_id: &str, finding: &Finding) -> Result<()> {
    let level = if finding.severity == Severity::Error { Level::Error } else { Level::Warn };
    append_message(tx, job_id, level, &finding.to_string(), &json!({ "finding": finding })).await
}

pub(crate) async fn append_metrics(tx: &mut PgConnection, job_id: &str, metrics: &[Metrics]) -> Result<()> {
    let steps: Vec<_> = metrics.iter().map(|metrics| Some(metrics.step as i64)).collect();
    let messages: Vec<_> = metrics.iter().map(summary).collect();
    let data: Vec<_> = metrics.iter().map(text).collect();
    append(tx, job_id, Level::Info, &steps, &messages, &data).await
}

/// In OpenAI's words, which scripts parse.
fn summary(Metrics { step, total_steps, train_loss, valid_loss, .. }: &Metrics) -> String {
    let validation = valid_loss.map(|loss| format!(", validation loss={loss:.2}")).unwrap_or_default();
    format!("Step {step}/{total_steps}: training loss={train_loss:.2}{validation}")
}

/// Adds one event for each position of the three slices, which are equally long.
async fn append(
    tx: &mut PgConnection,
    job_id: &str,
    level: Level,
    steps: &[Option<i64>],
    messages: &[String],
    data: &[String],
) -> Result<()> {
    sqlx::query!(
        "WITH counter AS (
             UPDATE jobs SET last_event = last_event + cardinality($4::text[]) WHERE id = $1
             RETURNING last_event - cardinality($4::text[]) AS before
         )
         INSERT INTO events (job_id, number, level, step, message, data)
         SELECT $1, before + place, $2, step, message, data::json
         FROM counter, unnest($3::bigint[], $4::text[], $5::text[])
             WITH ORDINALITY AS new (step, message, data, place)",
        job_id,
        text(&level),
        steps as &[Option<i64>],
        messages,
        data,
    )
    .execute(&mut *tx)
    .await?;
    watch::hint(tx, job_id).await
}
