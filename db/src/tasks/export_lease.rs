//! A worker's hold on an export. As with a job, each write checks the attempt's number.

use std::time::Duration;

use luthier_spec::export::{ExportFormat, ExportStatus};
use luthier_spec::{Finding, Findings};
use serde_json::Value;

use crate::{Db, Ending, Error, Result, decode, text};

/// This many attempts that crash or go silent fail an export.
const MAX_TRIES: i32 = 3;
const OUTAGE_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct ExportLease {
    pub id: String,
    pub job_id: String,
    pub project: String,
    pub checkpoint_id: String,
    pub format: ExportFormat,
    pub attempt: u64,
    tries: i32,
    duration: Duration,
    db: Db,
}

impl Db {
    /// Takes the oldest export that is queued, or whose worker has gone silent.
    pub async fn claim_export(&self, duration: Duration) -> Result<Option<ExportLease>> {
        let claim = sqlx::query!(
            "UPDATE exports AS e SET status = 'running', attempt = e.attempt + 1, tries = tries + 1,
                 lease_expires_at = now() + make_interval(secs => $1)
             FROM jobs WHERE jobs.id = job_id AND e.id = (
                 SELECT id FROM exports WHERE status IN ('queued', 'running') AND lease_expires_at <= now()
                 ORDER BY id LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED
             )
             RETURNING e.id, job_id, project_id, checkpoint_id, format, e.attempt, tries",
            duration.as_secs_f64(),
        );
        let Some(row) = claim.fetch_optional(&self.pool).await? else { return Ok(None) };
        Ok(Some(ExportLease {
            id: row.id,
            job_id: row.job_id,
            project: row.project_id,
            checkpoint_id: row.checkpoint_id,
            format: decode(row.format)?,
            attempt: row.attempt as u64,
            tries: row.tries,
            duration,
            db: self.clone(),
        }))
    }
}

impl ExportLease {
    /// Whether the attempts before this one have used up the export's tries, the last by going silent.
    pub fn is_exhausted(&self) -> bool {
        self.tries > MAX_TRIES
    }

    /// Keeps the lease. It is lost if the job is deleted.
    pub async fn heartbeat(&self) -> Result<()> {
        self.write(ExportStatus::Running, self.duration, self.tries, None, None).await
    }

    /// Call it once the files are in storage.
    pub async fn succeed(&self, files: &Value) -> Result<()> {
        self.write(ExportStatus::Succeeded, Duration::ZERO, self.tries, None, Some(files)).await
    }

    /// Ends an attempt that has no files to show.
    pub async fn give_up(&self, ending: &Ending) -> Result<()> {
        let requeue = |wait, tries| self.write(ExportStatus::Queued, wait, tries, None, None);
        let findings = match ending {
            Ending::Failed(findings) => findings.clone(),
            Ending::Crashed(cause) if self.tries >= MAX_TRIES => {
                let message = format!("The export was tried {MAX_TRIES} times. Last: {cause}");
                let remedy = "Check the worker's log, its free memory and its disk, then ask for the export again.";
                Finding::error("repeated_crashes", message, remedy).into()
            }
            Ending::Crashed(_) => return requeue(Duration::ZERO, self.tries).await,
            Ending::Postponed(_) => return requeue(OUTAGE_WAIT, self.tries - 1).await,
            _ => return requeue(Duration::ZERO, self.tries - 1).await,
        };
        self.write(ExportStatus::Failed, Duration::ZERO, self.tries, Some(&findings), None).await
    }

    /// Can be repeated after a lost reply.
    async fn write(
        &self,
        status: ExportStatus,
        wait: Duration,
        tries: i32,
        findings: Option<&Findings>,
        files: Option<&Value>,
    ) -> Result<()> {
        let update = sqlx::query!(
            "UPDATE exports SET status = $3, lease_expires_at = now() + make_interval(secs => $4), tries = $5,
                 findings = $6::text::json, files = $7::text::json
             WHERE id = $1 AND attempt = $2 AND status IN ('running', $3)",
            self.id,
            self.attempt as i64,
            text(&status),
            wait.as_secs_f64(),
            tries,
            findings.map(text),
            files.map(Value::to_string),
        );
        if update.execute(&self.db.pool).await?.rows_affected() == 0 { Err(Error::LeaseLost) } else { Ok(()) }
    }
}
