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
            last_event: job.last_event,
        }))
    }
}

impl History {
    /// Every later change is in the events after this one.
    pub fn last_event_id(&self) -> String {
        ids::event(&self.job_id, self.last_event)
    }

    /// The steps in their order, a few thousand at a time. Several batches may be read at once.
    pub fn batches(self) -> impl Iterator<Item = impl Future<Output = Result<Vec<Step>>>> {
        let Self { db, job_id, last_event, .. } = self;
        let batch = move |after| read(db.clone(), job_id.clone(), after, last_event.min(after + BATCH));
        (0..last_event).step_by(BATCH as usize).map(batch)
    }
}

async fn read(db: Db, job_id: String, after: i64, until: i64) -> Result<Vec<Step>> {
    let query = sqlx::query!(
        r#"SELECT created_at, data AS "metrics: Json<Metrics>" FROM events
           WHERE job_id = $1 AND number > $2 AND number <= $3 AND step IS NOT NULL ORDER BY number"#,
        job_id,
        after,
        until,
    );
    let rows = query.fetch_all(&db.pool).await?;
    Ok(rows.into_iter().map(|row| Step { at: row.created_at, metrics: row.metrics.0 }).collect())
}
