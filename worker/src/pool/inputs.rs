//! An accepted job's inputs, between storage and the attempt's folder.

use std::path::{Path, PathBuf};

use futures::{StreamExt, TryStreamExt, stream};
use luthier_data::{InputFile, Slice};
use luthier_engine::Job;
use luthier_storage::{Access, Error, StoredFile, TRANSFERS_AT_ONCE};
use serde::{Deserialize, Serialize};

use super::attempt::{Attempt, Halt};
use super::retry::persist;
use crate::pins::{LocalFiles, Pins};
use crate::sources::{INIT_ADAPTER, RESUME_FROM, TRAINING, VALIDATION, fetch_folder, fetch_numbered, folder_files};

/// All that an accepted job trains from, as its row keeps it.
#[derive(Serialize, Deserialize)]
#[serde(tag = "format")]
pub(super) enum Inputs {
    /// Format 1 lacks only what is optional here.
    #[serde(rename = "2", alias = "1")]
    V2 { pins: Pins, files: StoredFiles },
}

#[derive(Serialize, Deserialize)]
pub(super) struct StoredFiles {
    training: Vec<StoredData>,
    validation: Vec<StoredData>,
    /// Empty if the spec names none, as is `resume_from`.
    init_adapter: Vec<StoredFile>,
    #[serde(default)]
    resume_from: Vec<StoredFile>,
}

#[derive(Serialize, Deserialize)]
struct StoredData {
    #[serde(flatten)]
    file: StoredFile,
    slice: Option<Slice>,
}

impl Inputs {
    pub fn pins(&self) -> &Pins {
        let Self::V2 { pins, .. } = self;
        pins
    }

    /// The job as it was accepted. Training needs the model's weights besides.
    pub async fn job(&self, attempt: &Attempt<'_>, access: &Access) -> Result<Job, Halt> {
        let Self::V2 { pins, files } = self;
        let (files, model_dir) = tokio::try_join!(files.fetch(attempt), pins.model_dir(access))?;
        let job = files.into_job(attempt.lease.spec.clone(), pins.date, Some(attempt.worker.token_cache()));
        Ok(pins.complete(job, model_dir))
    }
}

impl StoredFiles {
    /// Copies a job's files into storage by content, where nothing that a user does changes them.
    pub async fn store(job: &Job, attempt: &Attempt<'_>) -> Result<Self, Halt> {
        Ok(Self {
            training: store(attempt, &job.training_files).await?,
            validation: store(attempt, &job.validation_files).await?,
            init_adapter: store_folder(attempt, INIT_ADAPTER, job.init_adapter.as_deref()).await?,
            resume_from: store_folder(attempt, RESUME_FROM, job.resume_from.as_deref()).await?,
        })
    }

    async fn fetch(&self, attempt: &Attempt<'_>) -> Result<LocalFiles, Error> {
        Ok(LocalFiles {
            training: fetch_data(attempt, TRAINING, &self.training).await?,
            validation: fetch_data(attempt, VALIDATION, &self.validation).await?,
            init_adapter: fetch_if_any(attempt, INIT_ADAPTER, &self.init_adapter).await?,
            resume_from: fetch_if_any(attempt, RESUME_FROM, &self.resume_from).await?,
        })
    }
}

async fn fetch_data(attempt: &Attempt<'_>, param: &str, files: &[StoredData]) -> Result<Vec<InputFile>, Error> {
    let stored: Vec<&StoredFile> = files.iter().map(|data| &data.file).collect();
    let fetched = fetch_numbered(&attempt.worker.storage, stored.into_iter(), &attempt.folder.join(param)).await?;
    Ok(fetched.into_iter().zip(files).map(|(file, data)| InputFile { slice: data.slice, ..file }).collect())
}

async fn fetch_if_any(attempt: &Attempt<'_>, param: &str, files: &[StoredFile]) -> Result<Option<PathBuf>, Error> {
    if files.is_empty() {
        return Ok(None);
    }
    let folder = attempt.folder.join(param);
    fetch_folder(&attempt.worker.storage, files.iter(), &folder).await?;
    Ok(Some(folder))
}

async fn store_folder(attempt: &Attempt<'_>, param: &str, folder: Option<&Path>) -> Result<Vec<StoredFile>, Halt> {
    let Some((folder, names)) = folder.zip(folder_files(param)) else { return Ok(Vec::new()) };
    let files = names.into_iter().map(|name| InputFile::new(folder.join(name), name));
    let present: Vec<_> = files.filter(|file| file.path.is_file()).collect();
    Ok(store(attempt, &present).await?.into_iter().map(|data| data.file).collect())
}

async fn store(attempt: &Attempt<'_>, files: &[InputFile]) -> Result<Vec<StoredData>, Halt> {
    stream::iter(files).map(|file| store_one(attempt, file)).buffered(TRANSFERS_AT_ONCE).try_collect().await
}

async fn store_one(Attempt { worker, lease, .. }: &Attempt<'_>, file: &InputFile) -> Result<StoredData, Halt> {
    let keep = async |sha256: &str| persist(|| lease.keep_content(sha256)).await.map_err(Halt::from);
    let object = worker.storage.put_content(&lease.project, &file.path, keep).await?;
    Ok(StoredData { file: StoredFile { name: file.name.clone(), object }, slice: file.slice })
}
