//! Reading checkpoints. Only a [`crate::Lease`] writes them.

use chrono::{DateTime, Utc};
use luthier_spec::{Metrics, Status};
use serde_json::Value;
use sqlx::PgExecutor;

use crate::{Db, Result, decode};

#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub id: String,
    pub job_id: String,
    pub created_at: DateTime<Utc>,
    pub metrics: Metrics,
    /// The last step, or the end of an epoch.
    pub milestone: bool,
    /// It had the lowest validation loss when it was made, so the last one so marked is the job's best.
    pub best: bool,
    /// The objects in storage, with their checksums.
    pub files: Value,
}

struct Row {
    id: String,
    job_id: String,
    created_at: DateTime<Utc>,
    metrics: Value,
    milestone: bool,
    best: bool,
    files: Value,
}

impl Row {
    fn into_checkpoint(self) -> Result<Checkpoint> {
        let Self { id, job_id, created_at, metrics, milestone, best, files } = self;
        Ok(Checkpoint { id, job_id, created_at, metrics: decode(metrics)?, milestone, best, files })
    }
}

impl Checkpoint {
    /// Among all of a job's, oldest first.
    pub fn best(all: &[Self]) -> Option<&Self> {
        all.iter().rfind(|checkpoint| checkpoint.best)
    }

    /// The tuned model among all of a job's: the newest, or the best if the job succeeded by stopping early.
    pub fn result(all: &[Self], status: Status) -> Option<&Self> {
        let newest = all.last()?;
        let stopped_early = status == Status::Succeeded && newest.metrics.step < newest.metrics.total_steps;
        Self::best(all).filter(|_| stopped_early).or(Some(newest))
    }
}

impl Db {
    /// See [`Checkpoint::result`]. The caller has checked whose job it is.
    pub async fn result_checkpoint(&self, job_id: &str, status: Status) -> Result<Option<Checkpoint>> {
        Ok(Checkpoint::result(&self.checkpoints(job_id).await?, status).cloned())
    }

    pub async fn checkpoint(&self, project: &str, id: &str) -> Result<Option<Checkpoint>> {
        find(&self.pool, project, id).await
    }

    /// Oldest first. The caller has checked whose job it is.
    pub async fn checkpoints(&self, job_id: &str) -> Result<Vec<Checkpoint>> {
        let query = sqlx::query_as!(Row, "SELECT * FROM checkpoints WHERE job_id = $1 ORDER BY id", job_id);
        query.fetch_all(&self.pool).await?.into_iter().map(Row::into_checkpoint).collect()
    }
}

pub(crate) async fn find(executor: impl PgExecutor<'_>, project: &str, id: &str) -> Result<Option<Checkpoint>> {
    let query = sqlx::query_as!(
        Row,
        "SELECT checkpoints.* FROM checkpoints JOIN jobs ON jobs.id = job_id
         WHERE project_id = $1 AND checkpoints.id = $2",
        project,
        id,
    );
    query.fetch_optional(executor).await?.map(Row::into_checkpoint).transpose()
}
