//! Waiting for changes. Polling alone is correct; NOTIFY only cuts the wait short.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use sqlx::postgres::PgListener;
use sqlx::{PgConnection, PgPool};
use tokio::sync::{broadcast, watch};
use tokio_util::task::AbortOnDropHandle;

use crate::{Db, Result};

const CHANNEL: &str = "luthier";
/// The topic of jobs that become claimable. Every other topic is the id of a job with new events.
pub(crate) const WORK: &str = "work";
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const HINT_BACKLOG: usize = 4096;

/// Wakes the topic's watchers in every process when the transaction commits.
pub(crate) async fn hint(tx: &mut PgConnection, topic: &str) -> Result<()> {
    sqlx::query!("SELECT FROM pg_notify($1, $2)", CHANNEL, topic).execute(tx).await?;
    Ok(())
}

/// Make one before reading, and no change after the read is missed.
pub struct Watch {
    hints: watch::Receiver<()>,
    topic: String,
    topics: Topics,
}

impl Watch {
    /// Returns when something may have changed, and after a second at the latest.
    pub async fn changed(&mut self) {
        let _hinted = tokio::time::timeout(POLL_INTERVAL, self.hints.changed()).await;
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut topics = self.topics.lock();
        if let Some(topic) = topics.get_mut(&self.topic) {
            topic.watches -= 1;
            if topic.watches == 0 {
                topics.remove(&self.topic);
            }
        }
    }
}

impl Db {
    /// Watches for jobs to claim.
    pub fn watch_work(&self) -> Watch {
        self.watch(WORK)
    }

    /// Watches for a job's events, which every change of its status has.
    pub fn watch_job(&self, job_id: &str) -> Watch {
        self.watch(job_id)
    }

    pub(crate) fn watch(&self, topic: &str) -> Watch {
        self.hints.topics.watch(topic)
    }

    /// Every hint's topic, for one reader that follows many jobs. It must poll too.
    pub fn hints(&self) -> broadcast::Receiver<String> {
        self.hints.all.subscribe()
    }
}

/// One listening connection for all of a process's watches.
pub(crate) struct Hints {
    topics: Topics,
    all: broadcast::Sender<String>,
    _listener: AbortOnDropHandle<()>,
}

impl Hints {
    pub fn listen(pool: PgPool) -> Self {
        let (topics, all) = (Topics::default(), broadcast::Sender::new(HINT_BACKLOG));
        let (relayed, sender) = (topics.clone(), all.clone());
        let listener = tokio::spawn(async move {
            loop {
                let Err(error) = relayed.relay(&pool, &sender).await;
                tracing::debug!(%error, "not listening for hints; polling goes on");
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        });
        Self { topics, all, _listener: AbortOnDropHandle::new(listener) }
    }
}

#[derive(Clone, Default)]
struct Topics(Arc<Mutex<HashMap<String, Topic>>>);

#[derive(Default)]
struct Topic {
    hints: watch::Sender<()>,
    watches: usize,
}

impl Topics {
    fn lock(&self) -> MutexGuard<'_, HashMap<String, Topic>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn watch(&self, name: &str) -> Watch {
        let mut topics = self.lock();
        let topic = topics.entry(name.to_owned()).or_default();
        topic.watches += 1;
        Watch { hints: topic.hints.subscribe(), topic: name.to_owned(), topics: self.clone() }
    }

    async fn relay(&self, pool: &PgPool, all: &broadcast::Sender<String>) -> sqlx::Result<Infallible> {
        let mut listener = PgListener::connect_with(pool).await?;
        listener.listen(CHANNEL).await?;
        loop {
            let hint = listener.recv().await?;
            if let Some(topic) = self.lock().get(hint.payload()) {
                topic.hints.send_replace(());
            }
            all.send(hint.payload().to_owned()).ok();
        }
    }
}
