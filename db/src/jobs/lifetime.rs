//! Creating and deleting jobs. Both take their project's lock, so a new job never names what is being deleted.

use luthier_spec::wire::Job;
use luthier_spec::{Finding, JobSpec, Status};
use serde_json::json;
use sha2::{Digest, Sha256};
use sqlx::{PgConnection, PgExecutor};

use crate::control::enter;
use crate::garbage::{self, GarbageKind, NOW_AND_LATER};
use crate::{Caller, Db, Result, decode, ids, projects, text, watch};

/// In characters, which must fit an index entry.
const MAX_SEARCH_TEXT: usize = 600;

pub struct NewJob<'a> {
    pub caller: &'a Caller,
    pub spec: &'a JobSpec,
    pub repeat: Repeat<'a>,
}

/// How to tell that a request has made its job already.
#[derive(Clone, Copy, Debug)]
pub enum Repeat<'a> {
    /// It has not: this is a first try.
    No,
    /// By the client's idempotency key.
    Key(&'a str),
    /// The client says only that it is trying again, so by the same spec from the same API key a short while ago.
    Retry,
}

impl NewJob<'_> {
    fn digest(&self) -> [u8; 32] {
        Sha256::new().chain_update(&self.caller.key_id).chain_update(text(self.spec)).finalize().into()
    }

    fn idempotency_key(&self) -> Option<&str> {
        if let Repeat::Key(key) = self.repeat { Some(key) } else { None }
    }

    /// The id of the job that an earlier try of this request made.
    async fn earlier(&self, executor: impl PgExecutor<'_>) -> Result<Option<String>> {
        // OpenAI's SDK waits ten minutes for a reply before it tries again.
        let earlier = sqlx::query!(
            "SELECT id, request_digest FROM jobs
             WHERE project_id = $1
               AND (idempotency_key = $2 OR $3 AND request_digest = $4 AND created_at > now() - interval '15 minutes')
             ORDER BY created_at DESC LIMIT 1",
            self.caller.project,
            self.idempotency_key(),
            matches!(self.repeat, Repeat::Retry),
            &self.digest(),
        );
        match earlier.fetch_optional(executor).await? {
            Some(job) if job.request_digest != self.digest() => {
                let message = format!("This Idempotency-Key made the job {}, from a different request", job.id);
                Err(Finding::error("idempotency_key_reused", message, "Use a new key for each new job.").into())
            }
            job => Ok(job.map(|job| job.id)),
        }
    }
}

impl Db {
    /// The job that this request has made already, if it is a repeat.
    pub async fn repeated_job(&self, request: &NewJob<'_>) -> Result<Option<Job>> {
        match request.earlier(&self.pool).await? {
            Some(id) => self.job(&request.caller.project, &id).await,
            None => Ok(None),
        }
    }

    /// Creates a job for preflight to take, unless the request is a repeat. The files and checkpoints of `source_ids`
    /// stay until it has its own copy of them.
    pub async fn create_job(&self, request: &NewJob<'_>, source_ids: &[String]) -> Result<Job> {
        let NewJob { caller, spec, .. } = request;
        let mut tx = self.pool.begin().await?;
        // Also lets a repeat see the try that it races with.
        projects::lock(&mut tx, &caller.project).await?;
        let id = match request.earlier(&mut *tx).await? {
            Some(id) => id,
            None => {
                check_sources(&mut tx, source_ids).await?;
                let id = ids::job();
                sqlx::query!(
                    "INSERT INTO jobs (id, project_id, by_admin, spec, metadata, priority, search_text, source_ids,
                                       request_digest, idempotency_key)
                     VALUES ($1, $2, $3, $4::text::json, $5, $6, $7, $8, $9, $10)",
                    id,
                    caller.project,
                    caller.admin,
                    text(spec),
                    spec.metadata.as_ref().map(|metadata| json!(metadata)),
                    spec.priority,
                    search_text(&id, spec),
                    source_ids,
                    &request.digest(),
                    request.idempotency_key(),
                )
                .execute(&mut *tx)
                .await?;
                enter(&mut tx, &id, Status::ValidatingFiles, "Created the job; checking its model and data").await?;
                id
            }
        };
        Ok(self.commit_and_show(tx, &caller.project, &id).await?.ok_or(sqlx::Error::RowNotFound)?)
    }

    /// Deletes a paused or ended job with all that only it holds. False if the project has no such job.
    pub async fn delete_job(&self, project: &str, id: &str) -> Result<bool> {
        let mut tx = self.pool.begin().await?;
        let lock =
            sqlx::query_scalar!("SELECT status FROM jobs WHERE project_id = $1 AND id = $2 FOR UPDATE", project, id);
        let Some(status) = lock.fetch_optional(&mut *tx).await? else { return Ok(false) };
        let status: Status = decode(status)?;
        if !status.is_terminal() && status != Status::Paused {
            return Err(Finding::error("job_active", format!("The job {id} is {status}"), "Cancel it first.").into());
        }
        projects::lock(&mut tx, project).await?;
        let dependent = sqlx::query_scalar!(
            "SELECT id FROM jobs
             WHERE status IN ('validating_files', 'paused') AND project_id = $1 AND inputs IS NULL
               AND source_ids && array(SELECT id FROM checkpoints WHERE job_id = $2)",
            project,
            id,
        );
        if let Some(other) = dependent.fetch_optional(&mut *tx).await? {
            let message = format!("The job {other} starts from a checkpoint of {id}, and has yet to copy it");
            return Err(Finding::error("job_in_use", message, "Wait until that job is queued, or cancel it.").into());
        }
        sqlx::query!(
            "INSERT INTO garbage (project_id, kind, name, due_at)
             SELECT project_id, 'content', name, now() + make_interval(secs => delay)
             FROM job_contents AS own, unnest($2::float8[]) AS delay
             WHERE job_id = $1 AND NOT EXISTS (
                 SELECT FROM job_contents WHERE project_id = own.project_id AND sha256 = own.sha256 AND job_id <> $1
             )",
            id,
            &garbage::seconds(NOW_AND_LATER),
        )
        .execute(&mut *tx)
        .await?;
        garbage::note(&mut *tx, project, GarbageKind::Job, id, NOW_AND_LATER).await?;
        sqlx::query!("DELETE FROM jobs WHERE id = $1", id).execute(&mut *tx).await?;
        watch::hint(&mut tx, id).await?;
        tx.commit().await?;
        Ok(true)
    }
}

/// The caller has found them all, but before it had the project's lock.
async fn check_sources(tx: &mut PgConnection, ids: &[String]) -> Result<()> {
    let gone = sqlx::query_scalar!(
        r#"SELECT source AS "id!" FROM unnest($1::text[]) AS source
           WHERE NOT EXISTS (SELECT FROM uploads WHERE id = source AND NOT deleted)
             AND NOT EXISTS (SELECT FROM checkpoints WHERE id = source)"#,
        ids,
    );
    match gone.fetch_optional(tx).await? {
        Some(id) => {
            Err(Finding::error("file_not_found", format!("{id} has just been deleted"), "Name another.").into())
        }
        None => Ok(()),
    }
}

fn search_text(id: &str, spec: &JobSpec) -> String {
    let pairs = spec.metadata.iter().flatten().map(|(key, value)| format!("\n{key}={value}"));
    let text = format!("{id}\n{}\n{}", spec.suffix.as_deref().unwrap_or_default(), spec.model);
    (text + &pairs.collect::<String>()).to_lowercase().chars().filter(|c| *c != '\0').take(MAX_SEARCH_TEXT).collect()
}
