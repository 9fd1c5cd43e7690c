//! Following jobs' events. One task reads the news of all followed jobs in one query and hands each job's to its
//! followers, so a thousand streams cost the database no more than a few.
//!
//! A follower takes the shared news only if it starts at the follower's own cursor, and otherwise reads for itself. So
//! whatever the timing, it sends each event once.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::body::Bytes;
use luthier_db::{Db, EventCursor, EventTail};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use crate::App;

/// These bound what is held for a client that reads slowly, and for all jobs at once.
const OWN_BATCH: u32 = 500;
const SHARED_BATCH: u32 = 100;
/// Hints are only hints.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Between two shared reads, so that busy jobs' events gather into one.
const GATHERING: Duration = Duration::from_millis(10);
/// Proxies close connections that stay silent.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// The events between two cursors, as server-sent events.
#[derive(Clone, Default)]
struct News {
    after: EventCursor,
    until: EventCursor,
    frames: Bytes,
    ended: bool,
}

impl News {
    fn new(after: EventCursor, tail: &EventTail) -> Self {
        let frames = tail.events.iter().map(|event| format!("id: {}\ndata: {}\n\n", event.id, json!(event)));
        Self { after, until: tail.cursor, frames: frames.collect::<String>().into(), ended: tail.ended }
    }
}

/// The latest news of each job that has followers.
#[derive(Default)]
pub(crate) struct Feeds(Mutex<HashMap<String, watch::Sender<News>>>);

impl Feeds {
    pub async fn run(&self, db: &Db) {
        let (mut hints, mut poll) = (db.hints(), interval(POLL_INTERVAL));
        poll.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut stale = HashSet::new();
        loop {
            tokio::select! {
                biased;
                _ = poll.tick() => stale.extend(self.followed()),
                () = async {}, if !stale.is_empty() => {}
                hint = hints.recv() => stale.extend(hint.ok()),
            }
            stale.extend(std::iter::from_fn(|| hints.try_recv().ok()));
            stale = self.refresh(db, stale).await.unwrap_or_else(|error| {
                tracing::debug!(%error, "followed jobs' events were not read");
                HashSet::new()
            });
            sleep(GATHERING).await;
        }
    }

    fn followed(&self) -> Vec<String> {
        let mut feeds = self.lock();
        feeds.retain(|_, feed| feed.receiver_count() > 0);
        feeds.keys().cloned().collect()
    }

    /// Gives the jobs that have still more.
    async fn refresh(&self, db: &Db, job_ids: HashSet<String>) -> luthier_db::Result<HashSet<String>> {
        let places: Vec<_> = {
            let feeds = self.lock();
            job_ids.into_iter().filter_map(|id| feeds.get(&id).map(|feed| (id, feed.borrow().until))).collect()
        };
        let mut behind = HashSet::new();
        if places.is_empty() {
            return Ok(behind);
        }
        for (tail, (job_id, after)) in db.tails(&places, SHARED_BATCH).await?.iter().zip(places) {
            if tail.cursor != after || tail.ended {
                let news = News::new(after, tail);
                self.lock().entry(job_id.clone()).or_default().send_replace(news);
            }
            behind.extend((!tail.caught_up).then_some(job_id));
        }
        Ok(behind)
    }

    fn subscribe(&self, job_id: &str, cursor: EventCursor) -> watch::Receiver<News> {
        let start = || watch::Sender::new(News { after: cursor, until: cursor, ..News::default() });
        self.lock().entry(job_id.to_owned()).or_insert_with(start).subscribe()
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, watch::Sender<News>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One client's place in a job's events.
pub(super) struct Follower {
    app: Arc<App>,
    job_id: String,
    cursor: EventCursor,
    /// Set once it has caught up.
    feed: Option<watch::Receiver<News>>,
    behind: bool,
    ended: bool,
}

impl Follower {
    pub fn new(app: Arc<App>, job_id: String, cursor: EventCursor) -> Self {
        Self { app, job_id, cursor, feed: None, behind: true, ended: false }
    }

    /// The next bytes to send. It waits out an outage of the database, so a client sees only a delay.
    pub async fn next(mut self) -> Option<(Bytes, Self)> {
        while !self.ended {
            let Ok(news) = timeout(KEEP_ALIVE, self.news()).await else { return Some((":\n\n".into(), self)) };
            let news = news.inspect_err(|error| tracing::error!(job = self.job_id, %error, "an event stream failed"));
            let News { until, frames, ended, .. } = news.ok()?;
            (self.cursor, self.ended) = (until, ended);
            if !frames.is_empty() {
                return Some((frames, self));
            }
        }
        None
    }

    async fn news(&mut self) -> luthier_db::Result<News> {
        while let Some(feed) = self.feed.as_mut().filter(|_| !self.behind) {
            feed.changed().await.expect("a feed stays while it has followers");
            let news = feed.borrow_and_update().clone();
            if news.after == self.cursor {
                return Ok(news);
            }
            self.behind = news.until > self.cursor || news.ended;
        }
        let tail = loop {
            match self.app.db.events_after(&self.job_id, self.cursor, OWN_BATCH).await {
                Err(error) if error.is_transient() => sleep(POLL_INTERVAL).await,
                tail => break tail?,
            }
        };
        // After subscribing it reads once more, for the events whose hints came just before.
        self.behind = !tail.caught_up || self.feed.is_none();
        if tail.caught_up && self.feed.is_none() {
            self.feed = Some(self.app.feeds.subscribe(&self.job_id, tail.cursor));
        }
        Ok(News::new(self.cursor, &tail))
    }
}
