//! A job's base model and checkpoints, as chats and exports need them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use luthier_db::tasks::Accepted;
use luthier_spec::{Finding, JobSpec};
use luthier_storage::{Access, CheckpointFiles, OnDownload, StoredFile};
use serde::Deserialize;

use super::Worker;
use super::attempt::Halt;
use super::inputs::Inputs;
use super::retry::persist;
use crate::pins::Pins;
use crate::sources::fetch_folder;

pub(super) struct Base {
    pub spec: JobSpec,
    pub pins: Pins,
    /// It holds the weights only after [`Self::fetch_weights`].
    pub folder: PathBuf,
    access: Access,
}

impl Base {
    pub async fn of_job(worker: &Worker, project: &str, job_id: &str) -> Result<Self, Halt> {
        let job = persist(|| worker.db.accepted_job(project, job_id)).await?;
        let Accepted { spec, inputs } = job.ok_or_else(|| gone("job", job_id))?;
        let (pins, access) = (Inputs::deserialize(inputs)?.pins().clone(), worker.access(job_id).await?);
        Ok(Self { spec, folder: pins.model_dir(&access).await?, pins, access })
    }

    pub async fn fetch_weights(&self) -> Result<(), Halt> {
        let unwatched: OnDownload = Arc::new(|_, _, _| {});
        Ok(self.pins.model.fetch_weights(&self.access, &unwatched).await?)
    }
}

/// Downloads those of a checkpoint's adapter and tokenizer files that are `wanted`.
pub(super) async fn fetch_checkpoint(
    worker: &Worker,
    project: &str,
    id: &str,
    wanted: fn(&StoredFile) -> bool,
    folder: &Path,
) -> Result<(), Halt> {
    let checkpoint = persist(|| worker.db.checkpoint(project, id)).await?.ok_or_else(|| gone("checkpoint", id))?;
    let files = CheckpointFiles::deserialize(checkpoint.files)?.adapter;
    Ok(fetch_folder(&worker.storage, files.iter().filter(|file| wanted(file)), folder).await?)
}

fn gone(kind: &str, id: &str) -> Finding {
    Finding::error(format!("{kind}_not_found"), format!("The {kind} {id} no longer exists"), "Choose another.")
}
