//! A server's side of a call.

use std::time::Duration;

use luthier_spec::chat::{ChatRequest, FinishReason, Usage};
use luthier_spec::preview::Preview;
use luthier_spec::{Findings, JobSpec};
use serde::{Deserialize, Serialize};

use super::TASKS;
use crate::{Db, Result, Watch, decode, ids, text, watch};

/// How many calls of one kind may wait for a worker: of one project, and of all.
const PROJECT_QUEUE: i64 = 16;
const QUEUE: i64 = 128;
/// How long a call outlives a server that died.
const WANTED_FOR: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CallKind {
    Preview,
    Chat,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Question {
    Preview {
        spec: Box<JobSpec>,
        /// Whether an admin key asks, which may name any folder as the model.
        admin: bool,
    },
    Chat {
        job_id: String,
        /// Without one, the job's base answers.
        checkpoint_id: Option<String>,
        request: Box<ChatRequest>,
    },
}

/// All that the worker has said so far.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reply {
    pub text: String,
    pub end: Option<End>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum End {
    Previewed(Box<Preview>),
    Answered(FinishReason, Usage),
    /// The user's to fix.
    Refused(Findings),
    /// The worker could not finish, for the reason given. Another try may.
    Interrupted(String),
    /// The worker has no room for the model, for the reason given. The call waits for another.
    Declined(String),
}

pub enum CallState {
    Waiting {
        /// The workers that have declined, and the last one's reason.
        declined: Option<(Vec<String>, String)>,
    },
    Taken(Reply),
    /// Its worker went silent, or Postgres lost it in a crash.
    Lost,
}

/// Dropping it deletes the question and the reply, which stops the worker.
pub struct Call {
    pub id: String,
    watch: Watch,
    db: Db,
}

impl Db {
    /// `None` means that too many calls are waiting already.
    pub async fn call(&self, project: &str, question: &Question) -> Result<Option<Call>> {
        let (kind, prefix, job_id) = match question {
            Question::Preview { .. } => (CallKind::Preview, "preview-", None),
            Question::Chat { job_id, .. } => (CallKind::Chat, "chatcmpl-", Some(job_id)),
        };
        let id = ids::fresh(prefix);
        // Made first, so that a client that leaves during the commit still takes its row along.
        let call = Call { watch: self.watch(&id), id, db: self.clone() };
        let mut tx = self.pool.begin().await?;
        // Calls take turns to join the queue, so that a burst cannot overfill it.
        sqlx::query!("SELECT FROM pg_advisory_xact_lock(hashtext('luthier calls'))").execute(&mut *tx).await?;
        let insert = sqlx::query!(
            "INSERT INTO calls (id, project_id, kind, job_id, question, wanted_until)
             SELECT $1, $2::text, $3::text, $4, $5::text::json, now() + make_interval(secs => $6)
             FROM calls WHERE kind = $3 AND worker IS NULL AND wanted_until > now()
             HAVING count(*) < $7 AND count(*) FILTER (WHERE project_id = $2) < $8",
            call.id,
            project,
            text(&kind),
            job_id,
            text(question),
            WANTED_FOR.as_secs_f64(),
            QUEUE,
            PROJECT_QUEUE,
        );
        if insert.execute(&mut *tx).await?.rows_affected() == 0 {
            return Ok(None);
        }
        watch::hint(&mut tx, TASKS).await?;
        tx.commit().await?;
        Ok(Some(call))
    }

    /// Deletes the calls of servers that died.
    pub async fn forget_abandoned_calls(&self) -> Result<()> {
        sqlx::query!("DELETE FROM calls WHERE wanted_until < now()").execute(&self.pool).await?;
        Ok(())
    }
}

impl Call {
    /// Also says that the client still waits.
    pub async fn state(&self) -> Result<CallState> {
        let query = sqlx::query!(
            r#"WITH renewal AS (
                   UPDATE calls SET wanted_until = now() + make_interval(secs => $2)
                   WHERE id = $1 AND wanted_until < now() + make_interval(secs => $2) * 0.9
               )
               SELECT declined_by, reply, lease_expires_at > now() AS alive FROM calls WHERE id = $1"#,
            self.id,
            WANTED_FOR.as_secs_f64(),
        );
        let Some(row) = query.fetch_optional(&self.db.pool).await? else { return Ok(CallState::Lost) };
        let reply: Reply = row.reply.map(decode).transpose()?.unwrap_or_default();
        Ok(match (row.alive, &reply.end) {
            (None, Some(End::Declined(cause))) => {
                CallState::Waiting { declined: Some((row.declined_by, cause.clone())) }
            }
            (None, _) => CallState::Waiting { declined: None },
            (Some(false), None) => CallState::Lost,
            (Some(_), _) => CallState::Taken(reply),
        })
    }

    /// Returns when the state may have changed, and after a second at the latest.
    pub async fn changed(&mut self) {
        self.watch.changed().await;
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let (id, pool) = (std::mem::take(&mut self.id), self.db.pool.clone());
        // If this does not get through, the call counts as abandoned a moment later.
        tokio::spawn(async move { sqlx::query!("DELETE FROM calls WHERE id = $1", id).execute(&pool).await });
    }
}
