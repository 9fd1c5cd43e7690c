//! A job's metrics, read in bulk.

use chrono::{DateTime, Utc};
use luthier_spec::Metrics;
use sqlx::types::Json;

use crate::{Db, Result, ids};

const BATCH: i64 = 4096;

/// Reads the steps that a job had when this was made, in order and each once, whatever the job does meanwhile.
pub struct History {
    /// Of the job.
    pub created_at: DateTime<Utc>,
    db: Db,
    job_id: String,
    after: i64,
    last_event: i64,
}

pub struct Step {
    pub at: DateTime<Utc>,
    pub metrics: Metrics,
}

impl Db {
    pub async fn history(&self, project: &str, job_id: &str) -> Result<Option<History>> {
        let query =
            sqlx::query!("SELECT created_at, last_event FROM jobs WHERE project_id = $1 AND id = $2", project, job_id);
        Ok(query.fetch_optional(&self.pool).await?.map(|job| History {
            created_at: job.created_at,
            db: self.clone(),
            job_id: job_id.to_owned(),
            after: 0,
            last_event: job.last_event,
        }))
    }
}

impl History {
    /// Every later change is in the events after this one.
    pub fn last_event_id(&self) -> String {
        ids::event(&self.job_id, self.last_event)
    }

    /// Some more steps, or `None` at the end.
    pub async fn next_steps(&mut self) -> Result<Option<Vec<Step>>> {
        if self.after == self.last_event {
            return Ok(None);
        }
        let until = self.last_event.min(self.after + BATCH);
        let query = sqlx::query!(
            r#"SELECT created_at, data AS "metrics: Json<Metrics>" FROM events
               WHERE job_id = $1 AND number > $2 AND number <= $3 AND step IS NOT NULL ORDER BY number"#,
            self.job_id,
            self.after,
            until,
        );
        let rows = query.fetch_all(&self.db.pool).await?;
        self.after = until;
        Ok(Some(rows.into_iter().map(|row| Step { at: row.created_at, metrics: row.metrics.0 }).collect()))
    }
}
