//! The task that converts a checkpoint and keeps the result in storage.

use luthier_db::tasks::ExportLease;
use luthier_db::{Ending, Error};
use luthier_engine::export::{self, Export};
use luthier_spec::export::ExportFormat;
use luthier_storage::{StoredFile, keys};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::Worker;
use super::attempt::{Halt, log_ending};
use super::base::{Base, fetch_checkpoint};
use super::checkpoints::upload_folder;
use super::retry::{database_call, persist};
use crate::child::{self, Task};

pub(super) async fn export_checkpoints(worker: &Worker) {
    let claim = async || worker.db.claim_export(worker.config.lease).await;
    while let Some(lease) = worker.wait_for(worker.db.watch_tasks(), claim).await {
        tracing::info!(job = lease.job_id, export = lease.id, "exporting as {}", lease.format);
        let made = tokio::select! {
            made = make(worker, &lease) => made,
            () = worker.shutdown.cancelled() => Err(Halt::End(Ending::Stopped)),
            () = keep(worker, &lease) => Err(Halt::Released),
        };
        // If this does not get through, the lease lapses and another attempt follows.
        timeout(worker.config.lease, finish(worker, &lease, made)).await.ok();
    }
}

async fn make(worker: &Worker, lease: &ExportLease) -> Result<Vec<StoredFile>, Halt> {
    // An attempt that died left at most its own files: it had removed those of the one before.
    if lease.attempt > 1 {
        worker.storage.delete_prefix(&prefix(lease, lease.attempt - 1)).await?;
    }
    if lease.is_exhausted() {
        return Err(Halt::crashed("its worker stopped answering"));
    }
    let base = Base::of_job(worker, &lease.project, &lease.job_id).await?;
    export::check(&base.folder, lease.format)?;
    let folder = worker.scratch.folder()?;
    let (adapter_dir, output) = (folder.path().join("adapter"), folder.path().join("output"));
    fetch_checkpoint(worker, &lease.project, &lease.checkpoint_id, |_| true, &adapter_dir).await?;
    if lease.format != ExportFormat::Adapter {
        base.fetch_weights().await?;
    }
    let task =
        Task::Export(Export { model_dir: base.folder, adapter_dir, format: lease.format, output: output.clone() });
    child::run::<()>(&task, worker.config.preparation_timeout()).await?;
    Ok(upload_folder(&worker.storage, &output, &prefix(lease, lease.attempt)).await?)
}

/// Returns when the lease is gone.
async fn keep(worker: &Worker, lease: &ExportLease) {
    loop {
        sleep(worker.config.lease / 10).await;
        if let Err(Error::LeaseLost) = database_call(lease.heartbeat()).await {
            return;
        }
    }
}

async fn finish(worker: &Worker, lease: &ExportLease, made: Result<Vec<StoredFile>, Halt>) {
    let ending = match made.map(|files| json!(files)) {
        Ok(files) => match persist(|| lease.succeed(&files)).await {
            Err(Error::LeaseLost) => None,
            _ => return,
        },
        Err(Halt::Released) => None,
        Err(Halt::End(ending)) => Some(ending),
        Err(Halt::Full(finding)) => Some(Ending::Failed(finding.into())),
    };
    if let Some(ending) = ending {
        log_ending(&lease.job_id, "the export", &ending);
        persist(|| lease.give_up(&ending)).await.ok();
    }
    if let Err(error) = worker.storage.delete_prefix(&prefix(lease, lease.attempt)).await {
        tracing::warn!(export = lease.id, "files of an unfinished export may stay until its job is deleted: {error}");
    }
}

/// An attempt writes only here, so a worker that outlives its lease overwrites nothing of its successor's.
fn prefix(lease: &ExportLease, attempt: u64) -> String {
    format!("{}/attempt-{attempt}", keys::export(&lease.project, &lease.job_id, &lease.id))
}
