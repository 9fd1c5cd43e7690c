//! What is fixed when a job is accepted, and the engine's job that is built on it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use chrono::NaiveDate;
use luthier_data::InputFile;
use luthier_engine::Job;
use luthier_spec::JobSpec;
use luthier_storage::{Access, Error, Fingerprint, Model};
use serde::{Deserialize, Serialize};

/// The things that could change under a spec from one day to the next.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Pins {
    pub model: Model,
    /// The date that chat templates read.
    pub date: NaiveDate,
    /// Of a model in a folder, for a job that waits in the queue.
    pub fingerprint: Option<Fingerprint>,
    /// Hub datasets' URLs as the spec has them, and with their commits.
    #[serde(default)]
    pub datasets: BTreeMap<String, String>,
}

/// A job's data, starting adapter and checkpoint on this machine.
#[derive(Default)]
pub(crate) struct LocalFiles {
    pub training: Vec<InputFile>,
    pub validation: Vec<InputFile>,
    pub init_adapter: Option<PathBuf>,
    pub resume_from: Option<PathBuf>,
}

impl Pins {
    /// The model's folder, with at least its config and tokenizer. Fails if it is no longer the model that was pinned.
    pub async fn model_dir(&self, access: &Access) -> Result<PathBuf, Error> {
        if let Some(fingerprint) = &self.fingerprint {
            self.model.verify(fingerprint, access).await?;
        }
        self.model.fetch_small_files(access).await
    }

    /// `job` with this model. Training needs its weights besides.
    pub fn complete(&self, job: Job, model_dir: PathBuf) -> Job {
        Job { model_dir, model_id: self.model.id(), model_revision: self.model.commit().map(str::to_owned), ..job }
    }
}

impl LocalFiles {
    /// A job that has no model yet.
    pub fn into_job(self, spec: JobSpec, date: NaiveDate, token_cache: Option<PathBuf>) -> Job {
        Job {
            spec,
            model_dir: PathBuf::new(),
            model_id: String::new(),
            model_revision: None,
            training_files: self.training,
            validation_files: self.validation,
            init_adapter: self.init_adapter,
            resume_from: self.resume_from,
            token_cache,
            date,
        }
    }
}
