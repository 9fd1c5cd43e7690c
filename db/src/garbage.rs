//! What is to be deleted from storage.
//!
//! The transaction that makes objects useless also notes them here, so no crash can leak them. None of them can come
//! into use again, so a sweep may be late, slow or done twice.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sqlx::PgExecutor;

use crate::{Db, Result, decode, text};

/// How long a writer that nobody hears from, such as a frozen worker, is expected to go on writing.
pub(crate) const STRAGGLERS: Duration = Duration::from_secs(24 * 3600);
/// For objects that a straggler may add to.
pub(crate) const NOW_AND_LATER: &[Duration] = &[Duration::ZERO, STRAGGLERS];

/// What [`Garbage::name`] names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GarbageKind {
    /// A file that was deleted or never finished.
    File,
    /// An upload whose parts have served.
    Parts,
    /// Content that no job holds.
    Content,
    /// A deleted job.
    Job,
    /// A job that lives on. Only what [`Db::ended_attempts`] allows is garbage.
    Attempts,
}

#[derive(Debug)]
pub struct Garbage {
    id: i64,
    pub project: String,
    pub kind: GarbageKind,
    pub name: String,
}

/// Attempts that can record nothing more, and what the job still needs of them.
pub struct EndedAttempts {
    /// The number of the last.
    pub through: u64,
    /// The `files` of each of the job's checkpoints.
    pub checkpoint_files: Vec<Value>,
}

/// Has the objects deleted after each of the `delays`.
pub(crate) async fn note(
    executor: impl PgExecutor<'_>,
    project: &str,
    kind: GarbageKind,
    name: &str,
    delays: &[Duration],
) -> Result<()> {
    sqlx::query!(
        "INSERT INTO garbage (project_id, kind, name, due_at)
         SELECT $1, $2, $3, now() + make_interval(secs => delay) FROM unnest($4::float8[]) AS delay",
        project,
        text(&kind),
        name,
        &seconds(delays),
    )
    .execute(executor)
    .await?;
    Ok(())
}

pub(crate) fn seconds(delays: &[Duration]) -> Vec<f64> {
    delays.iter().map(Duration::as_secs_f64).collect()
}

impl Db {
    /// Some garbage that is due, of one project or of all. What is not forgotten within a minute is given out again.
    pub async fn take_garbage(&self, project: Option<&str>, limit: u32) -> Result<Vec<Garbage>> {
        sqlx::query!(
            "WITH unneeded AS (
                 DELETE FROM uploads WHERE deleted AND NOT EXISTS (
                     SELECT FROM jobs
                     WHERE status IN ('validating_files', 'paused') AND project_id = uploads.project_id
                       AND inputs IS NULL AND uploads.id = ANY (source_ids)
                 ) RETURNING project_id, id
             )
             INSERT INTO garbage (project_id, kind, name, due_at) SELECT project_id, 'file', id, now() FROM unneeded",
        )
        .execute(&self.pool)
        .await?;
        let due = sqlx::query!(
            "UPDATE garbage SET taken = true, due_at = now() + interval '1 minute' WHERE id IN (
                 SELECT id FROM garbage WHERE due_at <= now() AND ($1::text IS NULL OR project_id = $1)
                 ORDER BY due_at LIMIT $2 FOR UPDATE SKIP LOCKED
             ) RETURNING id, project_id, kind, name",
            project,
            i64::from(limit),
        );
        let due = due.fetch_all(&self.pool).await?.into_iter();
        due.map(|row| Ok(Garbage { id: row.id, project: row.project_id, kind: decode(row.kind)?, name: row.name }))
            .collect()
    }

    /// Call it once the objects are gone.
    pub async fn forget_garbage(&self, garbage: &Garbage) -> Result<()> {
        sqlx::query!("DELETE FROM garbage WHERE id = $1", garbage.id).execute(&self.pool).await?;
        Ok(())
    }

    /// An attempt records only objects of its own, so what these do not name now, nothing ever will.
    pub async fn ended_attempts(&self, job_id: &str) -> Result<Option<EndedAttempts>> {
        let query = sqlx::query!(
            r#"SELECT attempt - (worker IS NOT NULL)::int AS "through!",
                      array(SELECT files FROM checkpoints WHERE job_id = jobs.id) AS "files!"
               FROM jobs WHERE id = $1"#,
            job_id,
        );
        let job = query.fetch_optional(&self.pool).await?;
        Ok(job.map(|job| EndedAttempts { through: job.through as u64, checkpoint_files: job.files }))
    }

    /// Drops the rows of workers and uploads in parts that expired a day ago.
    pub async fn forget_expired(&self) -> Result<()> {
        sqlx::query!(
            "WITH silent AS (DELETE FROM workers WHERE expires_at < now() - interval '1 day')
             DELETE FROM multipart_uploads WHERE expires_at < now() - interval '1 day'",
        )
        .execute(&self.pool)
        .await?;
        Ok(())
    }
}
