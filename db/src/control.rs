//! Changes of status: what users ask for, and the one function that every change goes through.

use luthier_spec::wire::{Job, Level};
use luthier_spec::{Finding, Status};
use serde_json::json;
use sqlx::PgConnection;

use crate::events::append_message;
use crate::garbage::{self, GarbageKind, NOW_AND_LATER};
use crate::{Db, Result, decode, text, watch};

/// What a user can ask of a job. Asking again changes nothing, so a request is safe to repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// At once, unless the job is training: then when its worker has saved a checkpoint.
    Pause,
    /// Also takes a failed or cancelled job up again, from its last checkpoint.
    Resume,
    /// At once. The job's worker can write nothing more.
    Cancel,
}

impl Db {
    /// Gives the job as it then is, or `None` if the project has no such job.
    pub async fn control_job(&self, project: &str, id: &str, action: Action) -> Result<Option<Job>> {
        use Status::*;
        let mut tx = self.pool.begin().await?;
        let locked = sqlx::query!(
            r#"SELECT status, pause_requested, inputs IS NOT NULL AS "accepted!"
               FROM jobs WHERE project_id = $1 AND id = $2 FOR NO KEY UPDATE"#,
            project,
            id,
        );
        let Some(job) = locked.fetch_optional(&mut *tx).await? else { return Ok(None) };
        match (action, decode(job.status)?) {
            (Action::Pause, Running) if !job.pause_requested => request_pause(&mut tx, id, true).await?,
            (Action::Resume, Running) if job.pause_requested => request_pause(&mut tx, id, false).await?,
            (Action::Pause, ValidatingFiles | Queued) => enter(&mut tx, id, Paused, "Paused").await?,
            (Action::Resume, Paused | Failed | Cancelled) => {
                note_progress(&mut tx, id).await?;
                enter(&mut tx, id, waiting(job.accepted), "Resumed").await?;
            }
            (Action::Cancel, ValidatingFiles | Queued | Running | Paused) => {
                enter(&mut tx, id, Cancelled, "Cancelled").await?;
            }
            (Action::Pause, Running | Paused)
            | (Action::Resume, ValidatingFiles | Queued | Running)
            | (Action::Cancel, Cancelled) => {}
            (_, status @ (Succeeded | Failed | Cancelled)) => {
                let message = format!("The job {id} has already ended with the status {status}");
                let remedy = "To train on from one of its checkpoints, create a job with that id as `init_adapter`.";
                return Err(Finding::error("job_ended", message, remedy).into());
            }
        }
        self.commit_and_show(tx, project, id).await
    }
}

async fn request_pause(tx: &mut PgConnection, id: &str, requested: bool) -> Result<()> {
    sqlx::query!("UPDATE jobs SET pause_requested = $2 WHERE id = $1", id, requested).execute(&mut *tx).await?;
    let message =
        if requested { "Pausing, once a checkpoint is saved" } else { "Resumed before the pause took effect" };
    append_message(tx, id, Level::Info, message, &json!({})).await
}

/// The status in which a job waits for a worker.
pub(crate) fn waiting(accepted: bool) -> Status {
    if accepted { Status::Queued } else { Status::ValidatingFiles }
}

/// Forgives the job its crashes and outages so far.
pub(crate) async fn note_progress(tx: &mut PgConnection, id: &str) -> Result<()> {
    sqlx::query!("UPDATE jobs SET crashes = 0, lapses = 0, setbacks = 0, not_before = now() WHERE id = $1", id)
        .execute(tx)
        .await?;
    Ok(())
}

/// Sets the status of a locked job and says so in an event. Any status but `running` ends the lease.
pub(crate) async fn enter(tx: &mut PgConnection, id: &str, status: Status, message: &str) -> Result<()> {
    let left = sqlx::query!(
        r#"UPDATE jobs SET status = $2, pause_requested = false, estimated_finish = NULL,
             worker = CASE WHEN $2 = 'running' THEN worker END,
             lease_expires_at = CASE WHEN $2 = 'running' THEN lease_expires_at END,
             findings = CASE WHEN $2 = 'failed' THEN findings END,
             finished_at = CASE WHEN $3 THEN now() END
         WHERE id = $1 RETURNING project_id, (SELECT status = 'running' FROM jobs WHERE id = $1) AS "training!""#,
        id,
        text(&status),
        status.is_terminal(),
    )
    .fetch_one(&mut *tx)
    .await?;
    if left.training {
        // A worker that reports success has nothing more to write.
        let delays = if status == Status::Succeeded { &NOW_AND_LATER[..1] } else { NOW_AND_LATER };
        garbage::note(&mut *tx, &left.project_id, GarbageKind::Attempts, id, delays).await?;
    }
    if matches!(status, Status::ValidatingFiles | Status::Queued) {
        watch::hint(tx, watch::WORK).await?;
    }
    let level = if status == Status::Failed { Level::Error } else { Level::Info };
    append_message(tx, id, level, message, &json!({ "status": status })).await
}
