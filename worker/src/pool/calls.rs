//! Previews, and what they share with chats: a client waits, and the work ends when it leaves.

use std::time::Duration;

use luthier_db::tasks::{CallKind, CallLease, Capacity, End, Question, Reply};
use luthier_db::{Ending, Error};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::attempt::Halt;
use super::retry::{database_call, persist};
use super::{Worker, preflight};

/// The least time between two writes of an answer.
const WRITE_INTERVAL: Duration = Duration::from_millis(30);
/// The most. A write is also how a worker learns that the client has left.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);

pub(super) async fn preview_jobs(worker: &Worker) {
    let nothing_loaded = Capacity::default();
    let claim =
        async || worker.db.claim_call(CallKind::Preview, &nothing_loaded, &worker.name, worker.config.lease).await;
    while let Some(call) = worker.wait_for(worker.db.watch_tasks(), claim).await {
        let Question::Preview { spec, admin } = &call.question else { continue };
        let preview = async |_: &watch::Sender<String>| {
            let mut grants = persist(|| worker.db.grants(&call.project)).await?;
            if *admin {
                grants.allow_model_folder(&spec.model);
            }
            let (access, folder) = (worker.granted(grants), worker.scratch.folder()?);
            let preview = preflight::preview(worker, &call.project, &access, spec, folder.path()).await?;
            Ok(End::Previewed(Box::new(preview)))
        };
        serve(worker, &call, preview).await;
    }
}

/// Runs `work`, and publishes the text that it writes and then its end.
pub(super) async fn serve(
    worker: &Worker,
    call: &CallLease,
    work: impl AsyncFnOnce(&watch::Sender<String>) -> Result<End, Halt>,
) {
    let text = watch::Sender::default();
    let halt = tokio::select! {
        end = worker.shutdown.run_until_cancelled(work(&text)) => end.unwrap_or(Err(Halt::End(Ending::Stopped))),
        () = publish(call, text.subscribe()) => return,
    };
    let end = halt.unwrap_or_else(|halt| match halt {
        Halt::End(Ending::Failed(findings)) => End::Refused(findings),
        Halt::End(Ending::Crashed(cause) | Ending::Postponed(cause)) => End::Interrupted(cause),
        Halt::Full(finding) => End::Interrupted(finding.to_string()),
        Halt::End(_) | Halt::Released => End::Interrupted("the worker is shutting down".into()),
    });
    if let End::Interrupted(cause) = &end {
        tracing::warn!(call = call.id, "interrupted: {cause}");
    }
    let reply = Reply { text: text.borrow().clone(), end: Some(end) };
    // If this does not get through, the lease lapses, and the client is told so.
    timeout(worker.config.lease, persist(|| call.reply(&reply))).await.ok();
}

/// Returns when the client has left.
async fn publish(call: &CallLease, mut text: watch::Receiver<String>) {
    loop {
        timeout(HEARTBEAT_INTERVAL, text.changed()).await.ok();
        let reply = Reply { text: text.borrow_and_update().clone(), end: None };
        match database_call(call.reply(&reply)).await {
            Ok(()) => {}
            Err(Error::LeaseLost) => return,
            Err(error) => tracing::debug!(call = call.id, "a heartbeat failed: {error}"),
        }
        sleep(WRITE_INTERVAL).await;
    }
}
