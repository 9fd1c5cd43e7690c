//! The tuned model that `generate` and `export` are given: a folder here, or a job or checkpoint of a service.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use luthier_client::Client;
use luthier_engine::ADAPTER_FILES;
use luthier_spec::wire::Checkpoint;
use luthier_storage::{Access, Model};
use luthier_worker::local::adapter_in;
use serde::Deserialize;

use crate::connection::Connection;
use crate::progress;

const JOB_PREFIX: &str = "ftjob-";
const SERVICE_PREFIXES: [&str; 3] = [JOB_PREFIX, "ftckpt-", "ft:"];

#[derive(clap::Args)]
pub struct Source {
    /// The output folder of `train`, or a PEFT adapter's; or a service's job id, checkpoint id or tuned model
    source: String,
    /// The checkpoint of this step [default: the result, or a service's newest]
    #[arg(long, env = "LUTHIER_STEP")]
    step: Option<u64>,
    /// The base model of a folder, as a Hub id[@revision] or a folder [default: the one that the adapter names]
    #[arg(long, env = "LUTHIER_MODEL")]
    model: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

pub enum Found {
    Local(Local),
    Remote(Client, Box<Checkpoint>),
}

pub struct Local {
    pub adapter_dir: PathBuf,
    /// Has the weights only after [`Self::fetch_weights`].
    pub model_dir: PathBuf,
    model: Model,
}

impl Local {
    pub async fn fetch_weights(&self) -> anyhow::Result<()> {
        Ok(self.model.fetch_weights(&Access::unrestricted(), &progress::downloads()).await?)
    }
}

impl Source {
    pub async fn find(&self) -> anyhow::Result<Found> {
        let name = &self.source;
        if Path::new(name).exists() || !SERVICE_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
            return self.local(Path::new(name)).await.map(Found::Local);
        }
        ensure!(self.model.is_none(), "--model is for a folder. A service's job keeps its own model.");
        let client = self.connection.client()?;
        let found = if name.starts_with(JOB_PREFIX) {
            checkpoint(&client, name, self.step).await?
        } else {
            let job = client.model(name).await?.fine_tuning_job_id;
            let is_named =
                |checkpoint: &Checkpoint| checkpoint.id == *name || checkpoint.fine_tuned_model_checkpoint == *name;
            match client.checkpoints(&job).await?.into_iter().find(is_named).filter(|_| self.step.is_none()) {
                Some(named) => named,
                None => checkpoint(&client, &job, self.step).await?,
            }
        };
        Ok(Found::Remote(client, found.into()))
    }

    async fn local(&self, folder: &Path) -> anyhow::Result<Local> {
        let ([config, _], shown) = (ADAPTER_FILES, folder.display());
        let adapter_dir = match adapter_in(folder, self.step) {
            Some(adapter) => adapter?,
            None if !folder.join(config).exists() => bail!(
                "{shown} is not the output folder of `luthier train`, a folder with {config}, or a service's job, \
                 checkpoint or tuned model. A downloaded zip must be unpacked first."
            ),
            None if self.step.is_some() => bail!("{shown} is one adapter, so it takes no --step."),
            None => folder.to_owned(),
        };
        let named = self.model.clone().map_or_else(|| base_model(&adapter_dir.join(config)), Ok)?;
        let name = if Path::new(&named).is_dir() { fs::canonicalize(&named)?.display().to_string() } else { named };
        let access = Access::unrestricted();
        let model = Model::pin(&name, &access).await.context("The base model was not found (--model names another)")?;
        Ok(Local { adapter_dir, model_dir: model.fetch_small_files(&access).await?, model })
    }
}

#[derive(Deserialize)]
struct Base {
    base_model_name_or_path: String,
    revision: Option<String>,
}

fn base_model(adapter_config: &Path) -> anyhow::Result<String> {
    let base = fs::read(adapter_config).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
    let Base { base_model_name_or_path: name, revision } =
        base.with_context(|| format!("{} names no base model, so pass --model", adapter_config.display()))?;
    Ok(revision.map(|revision| format!("{name}@{revision}")).unwrap_or(name))
}

/// A job's checkpoint of `step`; by default its result, or its newest until it has one.
pub async fn checkpoint(client: &Client, job: &str, step: Option<u64>) -> anyhow::Result<Checkpoint> {
    let checkpoints = client.checkpoints(job).await?;
    let newest = checkpoints
        .first()
        .with_context(|| format!("{job} has no checkpoint yet. Pausing a running job makes one."))?;
    let chosen = match step {
        None => checkpoints.iter().find(|checkpoint| checkpoint.result).or(Some(newest)),
        Some(step) => checkpoints.iter().find(|checkpoint| checkpoint.step_number == step),
    };
    chosen.cloned().with_context(|| {
        let steps: Vec<_> = checkpoints.iter().rev().map(|checkpoint| checkpoint.step_number).collect();
        format!("{job} has no checkpoint of that step. Its steps are {steps:?}.")
    })
}
