//! One lease, from its claim to its end.

use std::io;
use std::path::Path;
use std::time::Duration;

use luthier_db::{Directive, Ending, Lease};
use luthier_spec::{Finding, Findings, Severity};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::Worker;
use super::retry::{database_call, persist};
use crate::child::Failure;

/// Pause and cancel come back with the heartbeat, and must reach the trainer within a second.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
/// How long a stop may take to save its checkpoint. After that the job goes on from the one before.
const STOP_GRACE: Duration = Duration::from_secs(120);

pub(super) struct Attempt<'a> {
    pub worker: &'a Worker,
    pub lease: &'a Lease,
    /// Empty at first, and deleted at the end.
    pub folder: &'a Path,
    /// Cancelled when the job is to pause, or the worker to shut down.
    pub stop: &'a CancellationToken,
}

/// How a task ends.
pub(super) enum Halt {
    /// The lease is over already: the job was accepted, cancelled or given to another worker.
    Released,
    End(Ending),
    /// A disk is full, which someone must be told in plain words.
    Full(Finding),
}

/// Runs `task` while the lease holds, and ends the lease as the task says. Gives that ending.
pub(super) async fn run(
    worker: &Worker,
    lease: Lease,
    task: impl AsyncFnOnce(&Attempt<'_>) -> Result<Halt, Halt>,
) -> Option<Ending> {
    let stop = worker.shutdown.child_token();
    let heartbeats = AbortOnDropHandle::new(tokio::spawn(keep(lease.clone(), stop.clone())));
    let work = async {
        let work = async {
            let folder = worker.scratch.folder()?;
            task(&Attempt { worker, lease: &lease, folder: folder.path(), stop: &stop }).await
        };
        match work.await.unwrap_or_else(|early| early) {
            Halt::Released => None,
            Halt::End(ending) => Some(ending),
            // The job is not at fault, and goes on once there is room here or on another worker.
            Halt::Full(finding) => {
                database_call(lease.finding(&Finding { severity: Severity::Warning, ..finding })).await.ok();
                Some(Ending::Postponed("a disk is full".into()))
            }
        }
    };
    let overdue = async {
        stop.cancelled().await;
        sleep(STOP_GRACE).await;
    };
    // Dropping `work` kills its child process.
    let ending = tokio::select! {
        ending = work => ending?,
        () = overdue => Ending::Stopped,
        _ = heartbeats => return None,
    };
    let job = &lease.job_id;
    log_ending(job, "the attempt", &ending);
    // If this does not get through, the lease lapses and the next attempt finds the checkpoints.
    if let Ok(Err(error)) = timeout(worker.config.lease, persist(|| lease.end(&ending))).await {
        tracing::warn!(job, "the end of the attempt was not recorded: {error}");
    }
    Some(ending)
}

pub(super) fn log_ending(job: &str, subject: &str, ending: &Ending) {
    match ending {
        Ending::Succeeded => tracing::info!(job, "{subject} succeeded"),
        Ending::Stopped => tracing::info!(job, "{subject} stopped"),
        Ending::Failed(findings) => tracing::info!(job, "{subject} failed: {findings}"),
        Ending::Crashed(cause) | Ending::Postponed(cause) => tracing::warn!(job, "{subject} was interrupted: {cause}"),
    }
}

/// Returns when the lease is gone. While the database is out the work goes on: it cannot publish without the lease.
async fn keep(lease: Lease, stop: CancellationToken) {
    loop {
        sleep(HEARTBEAT_INTERVAL).await;
        match database_call(lease.heartbeat()).await {
            Ok(Directive::Continue) => {}
            Ok(Directive::Pause) => stop.cancel(),
            Ok(Directive::Cancel) | Err(luthier_db::Error::LeaseLost) => return,
            Err(error) => tracing::debug!(job = lease.job_id, "a heartbeat failed: {error}"),
        }
    }
}

impl Attempt<'_> {
    /// Runs work that has nothing to save, and so ends at once on a stop.
    pub async fn unless_stopped<T>(&self, work: impl Future<Output = Result<T, Halt>>) -> Result<T, Halt> {
        self.stop.run_until_cancelled(work).await.unwrap_or(Err(Halt::End(Ending::Stopped)))
    }
}

impl Halt {
    pub fn crashed(cause: impl ToString) -> Self {
        Self::End(Ending::Crashed(cause.to_string()))
    }
}

impl From<Finding> for Halt {
    fn from(finding: Finding) -> Self {
        Self::End(Ending::Failed(finding.into()))
    }
}

impl From<Failure> for Halt {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Refused(findings) => Self::End(Ending::Failed(Findings(findings))),
            Failure::Busy(cause) => Self::End(Ending::Postponed(cause)),
            Failure::DiskFull(cause) => {
                let remedy = "Free some space there, or start the worker with a --data-dir or HF_HOME that has more.";
                Self::Full(Finding::error("disk_full", format!("The worker's disk is full: {cause}"), remedy))
            }
            Failure::DamagedCheckpoint(cause) | Failure::Crashed(cause) => Self::crashed(cause),
        }
    }
}

impl From<luthier_db::Error> for Halt {
    fn from(error: luthier_db::Error) -> Self {
        match error {
            luthier_db::Error::LeaseLost => Self::Released,
            other => Self::crashed(other),
        }
    }
}

impl From<luthier_storage::Error> for Halt {
    fn from(error: luthier_storage::Error) -> Self {
        use luthier_storage::Error;
        match error {
            Error::Refused(finding) => (*finding).into(),
            Error::Unavailable(cause) => Self::End(Ending::Postponed(cause)),
            Error::Missing(_) => Self::crashed(format_args!("{error}; servers and workers must share one storage")),
            Error::Full(cause) => {
                let remedy = "Delete jobs or files that are no longer needed, or give the storage more space.";
                Self::Full(Finding::error("storage_full", format!("The storage is full: {cause}"), remedy))
            }
            Error::Damaged(_) => Self::crashed(error),
            Error::Io(error) => error.into(),
        }
    }
}

impl From<io::Error> for Halt {
    fn from(error: io::Error) -> Self {
        Failure::from(error).into()
    }
}

impl From<serde_json::Error> for Halt {
    fn from(error: serde_json::Error) -> Self {
        Self::crashed(format_args!(
            "the job was stored by a version of Luthier that this worker cannot follow: {error}"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_is_named_wherever_the_write_fails() {
        let full = || std::fs::write("/dev/full", "x").unwrap_err();
        let in_child = Failure::from(luthier_engine::Error::Io(full()));
        for halt in [Halt::from(full()), in_child.into(), luthier_storage::Error::Io(full()).into()] {
            assert!(matches!(halt, Halt::Full(finding) if finding.code == "disk_full"));
        }
    }
}
