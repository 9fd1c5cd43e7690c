//! Postgres, the one source of truth: all SQL, and the private cluster.
//!
//! Queries are checked at compile time against `.sqlx/`. After changing one, run `db/refresh-queries.sh`.

mod checkpoints;
mod control;
mod error;
mod events;
mod garbage;
mod history;
mod ids;
mod jobs;
mod keys;
mod lease;
mod multipart;
mod private;
mod projects;
mod queue;
mod sparkline;
mod storage_mark;
pub mod tasks;
mod uploads;
mod watch;
mod workers;

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use sqlx::postgres::PgPoolOptions;
use sqlx::{Connection, Executor, PgPool, PgTransaction};

pub use checkpoints::Checkpoint;
pub use control::Action;
pub use error::{Error, Result};
pub use events::{EventCursor, EventTail};
pub use garbage::{EndedAttempts, Garbage, GarbageKind};
pub use history::{History, Step};
pub use ids::{PROJECT_PREFIX, job_of_results, part_id};
pub use jobs::{JobFilter, NewJob, Repeat, tuned_model_name};
pub use keys::Caller;
pub use lease::{Acceptance, Directive, Ending, Lease, Task};
pub use multipart::Part;
pub use private::PrivatePostgres;
pub use projects::{DEFAULT_PROJECT, Grants};
pub use storage_mark::StorageMark;
pub use uploads::{NewUpload, Upload, UploadFilter};
pub use watch::Watch;

const MAX_CONNECTIONS: u32 = 16;
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(10);
const TRUSTED_IDLE: Duration = Duration::from_millis(100);
const SESSION: &str = "
    -- A process that freezes inside a transaction must not keep its job's row locked.
    SET idle_in_transaction_session_timeout = '10s';
    -- No query here runs long enough to repay its compilation.
    SET jit = off;
    SET client_min_messages = warning";

/// A pool of connections to a migrated database. Clones share it.
#[derive(Clone)]
pub struct Db {
    pool: PgPool,
    hints: Arc<watch::Hints>,
}

/// A page of a list: at most `limit` rows that follow the id `after`.
#[derive(Clone, Copy, Debug)]
pub struct Paging<'a> {
    pub after: Option<&'a str>,
    pub limit: u32,
}

impl Paging<'_> {
    /// The id that a newest-first page lies below. Without a cursor it sorts after every id, and is still a bound
    /// that an index can use.
    fn below(&self) -> &str {
        self.after.unwrap_or("~")
    }
}

impl Db {
    /// Connects and applies the missing migrations. Several processes may do so at once.
    pub async fn connect(url: &str) -> Result<Self> {
        let pool = PgPoolOptions::new()
            .max_connections(MAX_CONNECTIONS)
            .acquire_timeout(ACQUIRE_TIMEOUT)
            // A connection that worked a moment ago is not worth a round trip to test.
            .test_before_acquire(false)
            .before_acquire(|connection, used| {
                Box::pin(async move { Ok(used.idle_for < TRUSTED_IDLE || connection.ping().await.is_ok()) })
            })
            .after_connect(|connection, _| Box::pin(async move { connection.execute(SESSION).await.map(drop) }))
            .connect(url)
            .await
            .map_err(|error| match error {
                // The pool waits for a server that is starting, and then reports only its own timeout.
                sqlx::Error::PoolTimedOut => {
                    let cause = format!("it took no connection within {ACQUIRE_TIMEOUT:?}");
                    Error::Connect(std::io::Error::other(cause).into())
                }
                error => Error::Connect(error),
            })?;
        sqlx::migrate!("../migrations").run(&pool).await?;
        Ok(Self { hints: Arc::new(watch::Hints::listen(pool.clone())), pool })
    }

    pub async fn ping(&self) -> Result<()> {
        self.pool.execute("SELECT 1").await?;
        Ok(())
    }

    /// For a query with optional filters: a plan made once, without their values, could use none of their indexes.
    async fn begin_filtering(&self) -> Result<PgTransaction<'static>> {
        Ok(self.pool.begin_with("BEGIN READ ONLY; SET LOCAL plan_cache_mode = force_custom_plan").await?)
    }
}

/// The text of a `json` column or of a column that holds an enum's name. sqlx would send a `Value` as `jsonb`.
fn text(value: &impl Serialize) -> String {
    match json!(value) {
        Value::String(name) => name,
        document => document.to_string(),
    }
}

/// The inverse of [`text`].
fn decode<T: DeserializeOwned>(column: impl Into<Value>) -> Result<T> {
    Ok(serde_json::from_value(column.into())?)
}
