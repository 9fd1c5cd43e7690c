//! What a worker publishes while it holds a job.

use luthier_spec::wire::Level;
use luthier_spec::{Finding, JobSpec, Metrics};
use serde_json::{Value, json};
use sqlx::PgTransaction;

use super::Lease;
use crate::control::note_progress;
use crate::events::{append_finding, append_message, append_metrics};
use crate::{Checkpoint, Result, checkpoints, ids, projects, sparkline, text};

impl Lease {
    /// The name under which the project keeps this content. It stays for as long as the job does.
    pub async fn keep_content(&self, sha256: &str) -> Result<String> {
        let (mut tx, job) = self.fenced().await?;
        projects::lock(&mut tx, &self.project).await?;
        let keep = sqlx::query_scalar!(
            "INSERT INTO job_contents (job_id, project_id, sha256, name)
             VALUES ($1, $2, $3, coalesce(
                 (SELECT name FROM job_contents WHERE project_id = $2 AND sha256 = $3 LIMIT 1), $4
             ))
             ON CONFLICT (job_id, sha256) DO UPDATE SET name = job_contents.name RETURNING name",
            job.id,
            self.project,
            sha256,
            format!("{sha256}-{}", ids::stem(&job.id)),
        );
        let name = keep.fetch_one(&mut *tx).await?;
        tx.commit().await?;
        Ok(name)
    }

    /// Training starts after `finished_steps`. Later steps' metrics, from attempts that saved no checkpoint for them,
    /// are removed, so that the history holds each step once. The job shows `spec` from now on.
    pub async fn started(&self, finished_steps: u64, spec: &JobSpec, message: &str, details: Value) -> Result<()> {
        let (mut tx, job) = self.fenced().await?;
        sqlx::query!(
            "WITH superseded AS (DELETE FROM events WHERE job_id = $1 AND step > $2 RETURNING data)
             UPDATE jobs SET step = $2, started_step = $2, started_at = now(), running_spec = $3::text::json,
                 sparkline = sparkline_of($1, $2), trained_tokens = trained_tokens
                     - (SELECT coalesce(sum((data ->> 'tokens')::bigint), 0) FROM superseded),
                 metrics = (SELECT data FROM events WHERE job_id = $1 AND events.step = $2 ORDER BY number DESC LIMIT 1)
             WHERE id = $1",
            job.id,
            finished_steps as i64,
            text(spec),
        )
        .execute(&mut *tx)
        .await?;
        let mut data = if let Value::Object(details) = details { details } else { Default::default() };
        data.insert("finished_steps".into(), finished_steps.into());
        append_message(&mut tx, &job.id, Level::Info, message, &data.into()).await?;
        Ok(tx.commit().await?)
    }

    /// Takes steps in their order, and skips those that the history holds already.
    pub async fn metrics(&self, metrics: &[Metrics]) -> Result<()> {
        let (mut tx, job) = self.fenced().await?;
        let new = &metrics[metrics.partition_point(|metrics| metrics.step as i64 <= job.step)..];
        let Some(last) = new.last() else { return Ok(()) };
        // The steps that are left, at this attempt's pace so far, and at most ten years.
        sqlx::query!(
            "UPDATE jobs SET step = $2, metrics = $3::text::json, trained_tokens = trained_tokens + $4, sparkline = $6,
                 estimated_finish = now() + interval '1 second' * least(
                     extract(epoch FROM now() - coalesce(started_at, now())) / ($2 - started_step) * $5::bigint, 3e8
                 )
             WHERE id = $1",
            job.id,
            last.step as i64,
            text(last),
            new.iter().map(|metrics| metrics.tokens as i64).sum::<i64>(),
            last.total_steps.saturating_sub(last.step) as i64,
            &sparkline::extend(job.sparkline, job.step as u64, new),
        )
        .execute(&mut *tx)
        .await?;
        append_metrics(&mut tx, &job.id, new).await?;
        Ok(tx.commit().await?)
    }

    pub async fn message(&self, message: &str, data: Value) -> Result<()> {
        let (mut tx, job) = self.fenced().await?;
        append_message(&mut tx, &job.id, Level::Info, message, &data).await?;
        Ok(tx.commit().await?)
    }

    pub async fn finding(&self, finding: &Finding) -> Result<()> {
        let (mut tx, job) = self.fenced().await?;
        append_finding(&mut tx, &job.id, finding).await?;
        Ok(tx.commit().await?)
    }

    /// Call it once the files are in storage and the metrics up to its step are written. If the step has a checkpoint
    /// already, that one stays and is returned.
    pub async fn record_checkpoint(
        &self,
        metrics: &Metrics,
        milestone: bool,
        best: bool,
        files: &Value,
    ) -> Result<Checkpoint> {
        let (mut tx, job) = self.fenced().await?;
        let id = ids::checkpoint(&job.id, metrics.step);
        let insert = sqlx::query!(
            "INSERT INTO checkpoints (id, job_id, metrics, milestone, best, files)
             VALUES ($1, $2, $3::text::json, $4, $5, $6::text::json) ON CONFLICT (id) DO NOTHING",
            id,
            job.id,
            text(metrics),
            milestone,
            best,
            files.to_string(),
        );
        if insert.execute(&mut *tx).await?.rows_affected() > 0 {
            note_progress(&mut tx, &job.id).await?;
            let message = format!("Saved a checkpoint at step {}", metrics.step);
            let data = json!({ "checkpoint_id": id, "step": metrics.step });
            append_message(&mut tx, &job.id, Level::Info, &message, &data).await?;
        }
        let checkpoint = checkpoints::find(&mut *tx, &self.project, &id).await?.ok_or(sqlx::Error::RowNotFound)?;
        tx.commit().await?;
        Ok(checkpoint)
    }

    /// Oldest first.
    pub async fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        self.db.checkpoints(&self.job_id).await
    }

    /// Forgets a damaged checkpoint. Delete its objects afterwards.
    pub async fn remove_checkpoint(&self, id: &str) -> Result<()> {
        let (tx, job) = self.fenced().await?;
        forget_checkpoint(tx, &job.id, id).await
    }

    /// The same for one that has expired. False if it stays, because a new job or an export has yet to read it.
    pub async fn prune_checkpoint(&self, id: &str) -> Result<bool> {
        let (mut tx, job) = self.fenced().await?;
        projects::lock(&mut tx, &self.project).await?;
        let awaited = sqlx::query_scalar!(
            r#"SELECT EXISTS (
                   SELECT FROM jobs WHERE status IN ('validating_files', 'paused') AND project_id = $1
                     AND inputs IS NULL AND $3 = ANY (source_ids)
               ) OR EXISTS (
                   SELECT FROM exports WHERE job_id = $2 AND checkpoint_id = $3 AND status IN ('queued', 'running')
               ) AS "awaited!""#,
            self.project,
            job.id,
            id,
        );
        if awaited.fetch_one(&mut *tx).await? {
            return Ok(false);
        }
        forget_checkpoint(tx, &job.id, id).await.map(|()| true)
    }
}

async fn forget_checkpoint(mut tx: PgTransaction<'_>, job_id: &str, id: &str) -> Result<()> {
    sqlx::query!("DELETE FROM checkpoints WHERE job_id = $1 AND id = $2", job_id, id).execute(&mut *tx).await?;
    Ok(tx.commit().await?)
}
