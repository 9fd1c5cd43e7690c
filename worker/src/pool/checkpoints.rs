//! A job's checkpoints in storage. One counts from the moment that the database records it, after its upload.

use std::path::{Path, PathBuf};

use futures::{StreamExt, TryStreamExt, stream};
use luthier_db::Checkpoint;
use luthier_engine::ADAPTER_FILES;
use luthier_spec::Finding;
use luthier_storage::{CheckpointFiles, Error, Storage, StoredFile, TRANSFERS_AT_ONCE, keys};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::mpsc::UnboundedReceiver;

use super::attempt::{Attempt, Halt};
use super::retry::{Backoff, persist};
use crate::retention::{Merit, take_expired};
use crate::sources::fetch_folder;
use crate::trainer::{self, Saved};

pub(super) struct Checkpoints<'a> {
    attempt: &'a Attempt<'a>,
    /// Oldest first.
    recorded: Vec<Checkpoint>,
    /// Uploaded with the attempt's first checkpoint, and part of the download of each.
    tokenizer: Option<Vec<StoredFile>>,
    /// Where the trainer writes checkpoints.
    pub folder: PathBuf,
    pub tokenizer_folder: PathBuf,
}

impl<'a> Checkpoints<'a> {
    pub async fn load(attempt: &'a Attempt<'a>) -> Result<Self, Halt> {
        Ok(Self {
            attempt,
            recorded: persist(|| attempt.lease.checkpoints()).await?,
            tokenizer: None,
            folder: attempt.folder.join("checkpoints"),
            tokenizer_folder: attempt.folder.join("tokenizer"),
        })
    }

    /// Downloads the newest checkpoint that matches its checksums, and discards any newer one.
    pub async fn fetch_newest(&mut self) -> Result<Option<PathBuf>, Halt> {
        let folder = self.attempt.folder.join("resume");
        while let Some(newest) = self.recorded.last() {
            match fetch_folder(&self.attempt.worker.storage, own_files(newest)?.iter(), &folder).await {
                Ok(()) => return Ok(Some(folder)),
                Err(error @ (Error::Damaged(_) | Error::Missing(_))) => self.discard_newest(&error.to_string()).await?,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(None)
    }

    pub async fn discard_newest(&mut self, cause: &str) -> Result<(), Halt> {
        let newest = self.recorded.pop().ok_or_else(|| Halt::crashed(cause))?;
        let warning = trainer::damaged(newest.metrics.step, cause);
        persist(|| self.attempt.lease.finding(&warning)).await?;
        persist(|| self.attempt.lease.remove_checkpoint(&newest.id)).await?;
        self.delete_files(&newest).await
    }

    /// Publishes checkpoints in their order, until the channel closes and none is left. It waits out an outage of
    /// storage; meanwhile it drops those that would be pruned anyway, so that the disk does not fill.
    pub async fn publish(&mut self, mut arrivals: UnboundedReceiver<Saved>) -> Result<(), Halt> {
        let lease = self.attempt.lease;
        let (mut waiting, mut backoff) = (Vec::new(), Backoff::default());
        while !waiting.is_empty() || arrivals.recv_many(&mut waiting, 1).await > 0 {
            waiting.extend(std::iter::from_fn(|| arrivals.try_recv().ok()));
            for skipped in take_expired(&mut waiting, lease.spec.checkpoint.keep, Saved::merit) {
                tokio::fs::remove_dir_all(skipped.folder(&self.folder)).await?;
            }
            match self.upload(&waiting[0]).await {
                Ok(files) => {
                    self.record(&waiting.remove(0), &files).await?;
                    backoff = Backoff::default();
                }
                Err(Error::Io(error)) => return Err(error.into()),
                Err(outage) => {
                    if backoff.is_fresh() {
                        let message = format!("A checkpoint cannot be stored for now, because {outage}.");
                        let remedy = "Training goes on, and the upload is repeated. If this lasts, check the storage.";
                        let code = if let Error::Full(_) = outage { "storage_full" } else { "storage_unavailable" };
                        let warning = Finding::warning(code, message, remedy);
                        persist(|| lease.finding(&warning)).await?;
                    }
                    backoff.wait().await;
                }
            }
        }
        Ok(())
    }

    async fn upload(&mut self, saved: &Saved) -> Result<CheckpointFiles, Error> {
        let (lease, storage) = (self.attempt.lease, &self.attempt.worker.storage);
        let own = keys::attempt(&lease.project, &lease.job_id, lease.attempt);
        if self.tokenizer.is_none() {
            self.tokenizer = Some(upload_folder(storage, &self.tokenizer_folder, &keys::tokenizer(&own)).await?);
        }
        let files =
            upload_folder(storage, &saved.folder(&self.folder), &keys::checkpoint(&own, saved.metrics.step)).await?;
        let (mut adapter, training_state): (Vec<_>, _) = files.into_iter().partition(is_adapter);
        adapter.extend(self.tokenizer.iter().flatten().cloned());
        Ok(CheckpointFiles { adapter, training_state })
    }

    async fn record(&mut self, saved: &Saved, files: &CheckpointFiles) -> Result<(), Halt> {
        let (lease, files) = (self.attempt.lease, json!(files));
        self.recorded
            .push(persist(|| lease.record_checkpoint(&saved.metrics, saved.milestone, saved.best, &files)).await?);
        tokio::fs::remove_dir_all(saved.folder(&self.folder)).await?;
        let merit = |checkpoint: &Checkpoint| Merit { milestone: checkpoint.milestone, best: checkpoint.best };
        for expired in take_expired(&mut self.recorded, lease.spec.checkpoint.keep, merit) {
            if persist(|| lease.prune_checkpoint(&expired.id)).await? {
                self.delete_files(&expired).await?;
            } else {
                self.recorded.push(expired);
            }
        }
        self.recorded.sort_by_key(|checkpoint| checkpoint.metrics.step);
        Ok(())
    }

    /// Call it once the record is gone, so that none ever names a deleted object.
    async fn delete_files(&self, checkpoint: &Checkpoint) -> Result<(), Halt> {
        for StoredFile { object, .. } in own_files(checkpoint)? {
            if let Err(error) = self.attempt.worker.storage.delete(&object.key).await {
                tracing::warn!("{} is no longer needed, but stays in storage: {error}", object.key);
            }
        }
        Ok(())
    }
}

pub(super) async fn upload_folder(storage: &Storage, folder: &Path, prefix: &str) -> Result<Vec<StoredFile>, Error> {
    let names = std::fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let mut names = names.collect::<Result<Vec<_>, Error>>()?;
    names.sort();
    let upload = async |name: String| {
        let object = storage.put_file(&format!("{prefix}/{name}"), &folder.join(&name)).await?;
        Ok(StoredFile { name, object })
    };
    stream::iter(names).map(upload).buffered(TRANSFERS_AT_ONCE).try_collect().await
}

pub(super) fn is_adapter(file: &StoredFile) -> bool {
    ADAPTER_FILES.contains(&file.name.as_str())
}

/// The files that the engine wrote: all but the tokenizer's, which checkpoints share.
fn own_files(checkpoint: &Checkpoint) -> serde_json::Result<Vec<StoredFile>> {
    let CheckpointFiles { adapter, training_state } = CheckpointFiles::deserialize(&checkpoint.files)?;
    Ok(adapter.into_iter().filter(is_adapter).chain(training_state).collect())
}
