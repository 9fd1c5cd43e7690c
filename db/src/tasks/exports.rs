//! Asking for exports, and reading them.

use chrono::{DateTime, Utc};
use luthier_spec::Findings;
use luthier_spec::export::{ExportFormat, ExportStatus};
use serde_json::Value;

use super::TASKS;
use crate::{Checkpoint, Db, Paging, Result, decode, ids, text, watch};

#[derive(Clone, Debug)]
pub struct Export {
    pub id: String,
    pub job_id: String,
    pub checkpoint_id: String,
    pub format: ExportFormat,
    pub status: ExportStatus,
    pub created_at: DateTime<Utc>,
    /// Why it failed.
    pub findings: Option<Findings>,
    /// The objects in storage, once it has succeeded.
    pub files: Option<Value>,
}

impl Db {
    /// Gives the id of the checkpoint's export in this format, which is queued if there is none or it has failed.
    /// `None` means that the job is gone.
    pub async fn request_export(&self, checkpoint: &Checkpoint, format: ExportFormat) -> Result<Option<String>> {
        let mut tx = self.pool.begin().await?;
        let upsert = sqlx::query_scalar!(
            "INSERT INTO exports (id, job_id, checkpoint_id, format)
             SELECT $1, id, $3, $4 FROM jobs WHERE id = $2 FOR KEY SHARE
             ON CONFLICT (job_id, checkpoint_id, format) DO UPDATE SET findings = NULL,
                 status = CASE exports.status WHEN 'failed' THEN 'queued' ELSE exports.status END,
                 tries = CASE exports.status WHEN 'failed' THEN 0 ELSE exports.tries END
             RETURNING id",
            ids::fresh("ftexport-"),
            checkpoint.job_id,
            checkpoint.id,
            text(&format),
        );
        let id = upsert.fetch_optional(&mut *tx).await?;
        watch::hint(&mut tx, TASKS).await?;
        tx.commit().await?;
        Ok(id)
    }

    pub async fn export(&self, project: &str, id: &str) -> Result<Option<Export>> {
        Ok(self.find_exports(project, Some(id), None, Paging { after: None, limit: 1 }).await?.pop())
    }

    /// Newest first.
    pub async fn exports(&self, project: &str, job_id: &str, paging: Paging<'_>) -> Result<Vec<Export>> {
        self.find_exports(project, None, Some(job_id), paging).await
    }

    async fn find_exports(
        &self,
        project: &str,
        id: Option<&str>,
        job_id: Option<&str>,
        paging: Paging<'_>,
    ) -> Result<Vec<Export>> {
        let query = sqlx::query!(
            r#"SELECT e.id, job_id, checkpoint_id, format, e.created_at, e.findings, files,
                      CASE WHEN e.status = 'running' AND e.lease_expires_at < now() THEN 'queued' ELSE e.status END
                          AS "status!"
               FROM exports AS e JOIN jobs ON jobs.id = job_id
               WHERE project_id = $1 AND (e.id = $2 OR job_id = $3) AND e.id < $4 ORDER BY e.id DESC LIMIT $5"#,
            project,
            id,
            job_id,
            paging.below(),
            i64::from(paging.limit),
        );
        let exports = query.fetch_all(&self.pool).await?.into_iter().map(|row| {
            Ok(Export {
                id: row.id,
                job_id: row.job_id,
                checkpoint_id: row.checkpoint_id,
                format: decode(row.format)?,
                status: decode(row.status)?,
                created_at: row.created_at,
                findings: row.findings.map(decode).transpose()?,
                files: row.files,
            })
        });
        exports.collect()
    }
}
