//! A request that waits for a worker's reply.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use luthier_db::tasks::{Call, CallState, End, Question, Reply};
use luthier_spec::Finding;

use crate::App;
use crate::error::{ApiError, ApiResult};

/// How long a call may wait for its turn.
const QUEUE_PATIENCE: Duration = Duration::from_secs(60);

/// Dropping it, as axum does when the client leaves, stops the work and deletes the question.
pub(super) struct Waiting {
    app: Arc<App>,
    pub call: Call,
    since: Instant,
    /// The length of the text already given.
    given: usize,
}

impl Waiting {
    pub async fn start(app: &Arc<App>, project: &str, question: &Question) -> ApiResult<Self> {
        let call = app.db.call(project, question).await?.ok_or_else(overloaded)?;
        Ok(Self { app: app.clone(), call, since: Instant::now(), given: 0 })
    }

    /// Waits for new text or for the end, which is never a failure.
    pub async fn next(&mut self) -> ApiResult<Reply> {
        loop {
            match self.call.state().await? {
                CallState::Waiting { declined } => self.check_prospects(declined).await?,
                CallState::Taken(Reply { end: Some(End::Refused(findings)), .. }) => {
                    let first = findings.0.into_iter().next();
                    return Err(first.map_or_else(|| ApiError::internal("a refusal has no cause"), Into::into));
                }
                CallState::Taken(Reply { end: Some(End::Interrupted(cause)), .. }) => return Err(interrupted(&cause)),
                CallState::Taken(Reply { text, end }) if text.len() > self.given || end.is_some() => {
                    let new = text.get(self.given..).unwrap_or_default().to_owned();
                    self.given = text.len();
                    return Ok(Reply { text: new, end });
                }
                CallState::Taken(_) => {}
                CallState::Lost => return Err(interrupted("the worker stopped answering")),
            }
            let changed = self.app.shutdown.run_until_cancelled(self.call.changed()).await;
            changed.ok_or_else(|| interrupted("the server is shutting down"))?;
        }
    }

    async fn check_prospects(&self, declined: Option<(Vec<String>, String)>) -> ApiResult<()> {
        let workers = self.app.db.worker_names().await?;
        if workers.is_empty() {
            let remedy = "Start one with `luthier worker`, or run `luthier serve` without --no-worker.";
            return Err(unavailable("no_worker", "No worker is in the pool".into(), remedy));
        }
        if let Some((names, cause)) = declined
            && workers.iter().all(|worker| names.contains(worker))
        {
            let remedy = "Try again when a job has ended, add a worker with more memory, or serve an export.";
            return Err(unavailable("no_room_for_model", format!("No worker has room for the model: {cause}"), remedy));
        }
        if self.since.elapsed() > QUEUE_PATIENCE { Err(overloaded()) } else { Ok(()) }
    }
}

fn overloaded() -> ApiError {
    let remedy = "Send fewer at once, or add workers.";
    let finding = Finding::error("overloaded", "Too many requests are waiting for a worker", remedy);
    ApiError::new(StatusCode::TOO_MANY_REQUESTS, finding)
}

fn interrupted(cause: &str) -> ApiError {
    unavailable("interrupted", format!("The request was interrupted: {cause}"), "Send it again.")
}

fn unavailable(code: &str, message: String, remedy: &str) -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, Finding::error(code, message, remedy))
}
