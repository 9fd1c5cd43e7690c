//! The models that a project can try, and what their names stand for.

use chrono::{DateTime, Utc};
use luthier_spec::{JobSpec, Status};
use serde_json::Value;

use crate::{Checkpoint, Db, Result, decode, ids, tuned_model_name};

/// A list of models comes from this many of the newest jobs. Older jobs' models still answer to their names.
const LISTED_JOBS: i64 = 500;
const STEP_MARK: &str = ":ckpt-step-";
const BASE_MARK: &str = ":base";

/// What preflight resolved and pinned for a job.
pub struct Accepted {
    pub spec: JobSpec,
    pub inputs: Value,
}

#[derive(Clone, Debug)]
pub struct NamedModel {
    pub name: String,
    pub job_id: String,
    pub created_at: DateTime<Utc>,
}

impl Db {
    /// `None` if the project has no such job, or it has not passed preflight.
    pub async fn accepted_job(&self, project: &str, job_id: &str) -> Result<Option<Accepted>> {
        let query = sqlx::query!(
            r#"SELECT spec, inputs AS "inputs!" FROM jobs WHERE project_id = $1 AND id = $2 AND inputs IS NOT NULL"#,
            project,
            job_id,
        );
        let Some(job) = query.fetch_optional(&self.pool).await? else { return Ok(None) };
        Ok(Some(Accepted { spec: decode(job.spec)?, inputs: job.inputs }))
    }

    /// Newest job first: its tuned model, its checkpoints, and its base unless a newer job has the same.
    pub async fn models(&self, project: &str) -> Result<Vec<NamedModel>> {
        let query = sqlx::query!(
            r#"SELECT id, spec, status, created_at,
                      array(SELECT metrics ->> 'step' FROM checkpoints WHERE job_id = jobs.id ORDER BY id DESC)
                          AS "steps!"
               FROM jobs WHERE project_id = $1 AND inputs IS NOT NULL ORDER BY id DESC LIMIT $2"#,
            project,
            LISTED_JOBS,
        );
        let (mut models, mut bases) = (Vec::new(), std::collections::HashSet::new());
        for job in query.fetch_all(&self.pool).await? {
            let spec: JobSpec = decode(job.spec)?;
            let tuned = tuned_model_name(&job.id, &spec);
            let result = (decode::<Status>(job.status)? == Status::Succeeded).then(|| tuned.clone());
            let checkpoints = job.steps.iter().map(|step| format!("{tuned}{STEP_MARK}{step}"));
            let base = bases.insert(spec.model.clone()).then_some(spec.model);
            let names = result.into_iter().chain(checkpoints).chain(base);
            models.extend(names.map(|name| NamedModel { name, job_id: job.id.clone(), created_at: job.created_at }));
        }
        Ok(models)
    }

    /// The project's model of this name, with its checkpoint unless it is a base.
    pub async fn model(&self, project: &str, name: &str) -> Result<Option<(NamedModel, Option<Checkpoint>)>> {
        // Postgres's text cannot hold one, so no name does.
        if name.contains('\0') {
            return Ok(None);
        }
        let (job_id, checkpoint) = match self.named_checkpoint(project, name).await? {
            Some(checkpoint) => (checkpoint.job_id.clone(), Some(checkpoint)),
            None => match name.strip_suffix(BASE_MARK) {
                Some(job_id) => (job_id.to_owned(), None),
                None if name.starts_with("ft:") => return Ok(None),
                None => return Ok(self.models(project).await?.into_iter().find(|m| m.name == name).map(|m| (m, None))),
            },
        };
        let query = sqlx::query_scalar!(
            "SELECT created_at FROM jobs WHERE project_id = $1 AND id = $2 AND inputs IS NOT NULL",
            project,
            job_id,
        );
        let created_at = query.fetch_optional(&self.pool).await?;
        Ok(created_at.map(|created_at| (NamedModel { name: name.to_owned(), job_id, created_at }, checkpoint)))
    }

    async fn named_checkpoint(&self, project: &str, name: &str) -> Result<Option<Checkpoint>> {
        let numbered = name.rsplit_once(STEP_MARK).and_then(|(tuned, step)| Some((tuned, Some(step.parse().ok()?))));
        let (tuned, step) = numbered.unwrap_or((name, None));
        let Some((_, stem)) = tuned.rsplit_once(':') else { return self.checkpoint(project, name).await };
        let job = self.job(project, &format!("{}{stem}", ids::JOB_PREFIX)).await?;
        match (job.filter(|job| tuned_model_name(&job.id, &job.spec) == tuned), step) {
            (Some(job), Some(step)) => self.checkpoint(project, &ids::checkpoint(&job.id, step)).await,
            (Some(job), None) if job.status == Status::Succeeded => self.result_checkpoint(&job.id, job.status).await,
            _ => Ok(None),
        }
    }
}
