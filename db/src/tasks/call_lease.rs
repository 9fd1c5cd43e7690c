//! A worker's side of a call. A worker holds a call once at most, so its name fences its writes.

use std::time::Duration;

use super::{CallKind, End, Question, Reply, TASKS};
use crate::{Db, Error, Result, decode, text, watch};

/// How long a chat is left to the workers that have its model loaded.
pub const HEAD_START: Duration = Duration::from_millis(100);

/// Which chats a worker can take now.
#[derive(Clone, Debug, Default)]
pub struct Capacity {
    /// The jobs whose models it has loaded.
    pub warm: Vec<String>,
    /// Whether it can load another.
    pub room: bool,
}

pub struct CallLease {
    pub id: String,
    pub project: String,
    pub question: Question,
    worker: String,
    duration: Duration,
    db: Db,
}

impl Db {
    /// Takes a waiting call: the oldest of the projects that have the fewest in progress.
    pub async fn claim_call(
        &self,
        kind: CallKind,
        capacity: &Capacity,
        worker: &str,
        duration: Duration,
    ) -> Result<Option<CallLease>> {
        let claim = sqlx::query!(
            "UPDATE calls SET worker = $3, lease_expires_at = now() + make_interval(secs => $4), reply = NULL
             WHERE id = (
                 SELECT id FROM calls AS waiting
                 WHERE kind = $1 AND worker IS NULL AND wanted_until > now() AND $3 <> ALL (declined_by)
                   AND (job_id IS NULL OR job_id = ANY ($2) OR $5 AND created_at <= now() - make_interval(secs => $6))
                 ORDER BY (SELECT count(worker) FROM calls WHERE project_id = waiting.project_id), id
                 LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED
             )
             RETURNING id, project_id, question",
            text(&kind),
            &capacity.warm,
            worker,
            duration.as_secs_f64(),
            capacity.room,
            HEAD_START.as_secs_f64(),
        );
        let Some(call) = claim.fetch_optional(&self.pool).await? else { return Ok(None) };
        Ok(Some(CallLease {
            id: call.id,
            project: call.project_id,
            question: decode(call.question)?,
            worker: worker.to_owned(),
            duration,
            db: self.clone(),
        }))
    }
}

impl CallLease {
    /// Publishes the reply so far, and keeps the lease. Fails with [`Error::LeaseLost`] once the client has left.
    pub async fn reply(&self, reply: &Reply) -> Result<()> {
        let declined = matches!(reply.end, Some(End::Declined(_)));
        let mut tx = self.db.pool.begin().await?;
        let update = sqlx::query!(
            "UPDATE calls SET reply = $3::text::json,
                 worker = CASE WHEN NOT $5 THEN worker END,
                 lease_expires_at = CASE WHEN NOT $5 THEN now() + make_interval(secs => $4) END,
                 declined_by = CASE WHEN $5 THEN declined_by || worker ELSE declined_by END
             WHERE id = $1 AND worker = $2 AND wanted_until > now()",
            self.id,
            self.worker,
            text(reply),
            self.duration.as_secs_f64(),
            declined,
        );
        if update.execute(&mut *tx).await?.rows_affected() == 0 {
            return Err(Error::LeaseLost);
        }
        watch::hint(&mut tx, &self.id).await?;
        if declined {
            watch::hint(&mut tx, TASKS).await?;
        }
        Ok(tx.commit().await?)
    }
}
