//! Work for the pool besides jobs. A preview or a chat is a *call*: a client waits for it, and it is forgotten when
//! that client leaves. An export is kept with its job.

mod call_lease;
mod calls;
mod export_lease;
mod exports;
mod models;

pub use call_lease::{CallLease, Capacity, HEAD_START};
pub use calls::{Call, CallKind, CallState, End, Question, Reply};
pub use export_lease::ExportLease;
pub use exports::Export;
pub use models::{Accepted, NamedModel};

use crate::{Db, Result, Watch};

/// The topic of tasks that become claimable.
const TASKS: &str = "tasks";

impl Db {
    /// Watches for tasks to claim.
    pub fn watch_tasks(&self) -> Watch {
        self.watch(TASKS)
    }

    /// How many tasks of each kind are waiting or running.
    pub async fn task_counts(&self) -> Result<Vec<(String, u64)>> {
        let query = sqlx::query!(
            r#"SELECT count(*) FILTER (WHERE kind = 'preview') AS "previews!",
                      count(*) FILTER (WHERE kind = 'chat') AS "chats!",
                      (SELECT count(*) FROM exports WHERE status IN ('queued', 'running')) AS "exports!"
               FROM calls WHERE wanted_until > now()"#
        );
        let row = query.fetch_one(&self.pool).await?;
        let counts = [("preview", row.previews), ("chat", row.chats), ("export", row.exports)];
        Ok(counts.map(|(kind, count)| (kind.to_owned(), count as u64)).into())
    }
}
