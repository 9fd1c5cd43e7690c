//! Reading jobs.

mod lifetime;

use chrono::{DateTime, Utc};
use luthier_spec::wire::Job;
use luthier_spec::{Findings, JobSpec, Metadata, Status};
use serde_json::{Value, json};
use sqlx::{PgExecutor, PgTransaction};

pub use lifetime::{NewJob, Repeat};

use crate::{Db, Paging, Result, decode, ids, text};

#[derive(Clone, Debug, Default)]
pub struct JobFilter {
    /// Pairs that a job's metadata must hold.
    pub metadata: Metadata,
    pub without_metadata: bool,
    pub status: Option<Status>,
    /// Text that a job's id, suffix, model or metadata must hold, in any case.
    pub search: Option<String>,
}

struct Row {
    id: String,
    project_id: String,
    status: String,
    created_at: DateTime<Utc>,
    finished_at: Option<DateTime<Utc>>,
    findings: Option<Value>,
    spec: Value,
    running_spec: Option<Value>,
    model_revision: Option<String>,
    pause_requested: bool,
    metrics: Option<Value>,
    trained_tokens: i64,
    estimated_finish: Option<DateTime<Utc>>,
    worker: Option<String>,
    sparkline: Vec<f32>,
    preflight: Option<Value>,
}

/// A query for [`Row`]s, from the text that begins with their last column.
macro_rules! select_jobs {
    ($rest:literal, $($argument:tt)*) => {
        sqlx::query_as!(
            Row,
            "SELECT id, project_id, status, created_at, finished_at, findings, spec, running_spec, model_revision,
                    pause_requested, metrics, trained_tokens, estimated_finish, worker, sparkline, " + $rest,
            $($argument)*
        )
    };
}

impl Row {
    fn into_job(self) -> Result<Job> {
        let status: Status = decode(self.status)?;
        let spec = decode(self.running_spec.unwrap_or(self.spec))?;
        Ok(Job {
            object: "fine_tuning.job".into(),
            created_at: self.created_at.timestamp(),
            organization_id: self.project_id,
            status,
            pause_requested: self.pause_requested,
            model_revision: self.model_revision,
            fine_tuned_model: (status == Status::Succeeded).then(|| tuned_model_name(&self.id, &spec)),
            error: self.findings.map(decode::<Findings>).transpose()?.map(Into::into),
            finished_at: self.finished_at.map(|time| time.timestamp()),
            estimated_finish: self.estimated_finish.map(|time| time.timestamp()),
            trained_tokens: status.is_terminal().then_some(self.trained_tokens as u64),
            result_files: (status == Status::Succeeded).then(|| ids::results_file(&self.id)).into_iter().collect(),
            metrics: self.metrics.map(decode).transpose()?,
            queue_position: None,
            waiting_for: None,
            worker: self.worker,
            loss_sparkline: self.sparkline.into_iter().filter(|loss| loss.is_finite()).collect(),
            preflight: self.preflight.map(decode).transpose()?,
            id: self.id,
            spec,
        })
    }
}

/// `ft:MODEL:luthier:SUFFIX:ID`, in the shape of OpenAI's names.
pub fn tuned_model_name(job_id: &str, spec: &JobSpec) -> String {
    let model = spec.model.split('@').next().unwrap_or_default();
    let model = model.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    format!("ft:{model}:luthier:{}:{}", spec.suffix.as_deref().unwrap_or_default(), ids::stem(job_id))
}

impl Db {
    /// With its preflight report.
    pub async fn job(&self, project: &str, id: &str) -> Result<Option<Job>> {
        self.show(project, find(&self.pool, project, id).await?).await
    }

    /// The job as the transaction leaves it, though a worker may take it at once.
    pub(crate) async fn commit_and_show(
        &self,
        mut tx: PgTransaction<'_>,
        project: &str,
        id: &str,
    ) -> Result<Option<Job>> {
        let job = find(&mut *tx, project, id).await?;
        tx.commit().await?;
        self.show(project, job).await
    }

    async fn show(&self, project: &str, mut job: Option<Job>) -> Result<Option<Job>> {
        self.describe_waits(project, job.as_mut_slice()).await?;
        Ok(job)
    }

    pub async fn has_job(&self, project: &str, id: &str) -> Result<bool> {
        let query = sqlx::query!("SELECT id FROM jobs WHERE project_id = $1 AND id = $2", project, id);
        Ok(query.fetch_optional(&self.pool).await?.is_some())
    }

    /// Newest first.
    pub async fn jobs(&self, project: &str, filter: &JobFilter, paging: Paging<'_>) -> Result<Vec<Job>> {
        let query = select_jobs!(
            r#"NULL::json AS preflight FROM jobs WHERE id = ANY (array(
                   SELECT id FROM jobs
                   WHERE project_id = $1 AND id < $2
                     AND ($3::jsonb IS NULL OR metadata @> $3) AND (NOT $4 OR metadata IS NULL)
                     AND ($5::text IS NULL OR status = $5) AND ($6::text IS NULL OR search_text LIKE $6)
                   ORDER BY id DESC LIMIT $7
               )) ORDER BY id DESC"#,
            project,
            paging.below(),
            (!filter.metadata.is_empty()).then(|| json!(filter.metadata)),
            filter.without_metadata,
            filter.status.as_ref().map(text),
            filter.search.as_deref().map(containing),
            i64::from(paging.limit),
        );
        let rows = query.fetch_all(&mut *self.begin_filtering().await?).await?;
        let mut jobs = rows.into_iter().map(Row::into_job).collect::<Result<Vec<_>>>()?;
        self.describe_waits(project, &mut jobs).await?;
        Ok(jobs)
    }

    /// How many jobs of all projects have each status that any has.
    pub async fn job_counts(&self) -> Result<Vec<(Status, u64)>> {
        let query = sqlx::query!(r#"SELECT status, count(*) AS "count!" FROM jobs GROUP BY status"#);
        let rows = query.fetch_all(&self.pool).await?;
        rows.into_iter().map(|row| Ok((decode(row.status)?, row.count as u64))).collect()
    }
}

/// The LIKE pattern for a `search_text` that holds `text`.
fn containing(text: &str) -> String {
    format!("%{}%", text.to_lowercase().replace('\\', r"\\").replace('%', r"\%").replace('_', r"\_"))
}

async fn find(executor: impl PgExecutor<'_>, project: &str, id: &str) -> Result<Option<Job>> {
    let query = select_jobs!("preflight FROM jobs WHERE project_id = $1 AND id = $2", project, id);
    query.fetch_optional(executor).await?.map(Row::into_job).transpose()
}
