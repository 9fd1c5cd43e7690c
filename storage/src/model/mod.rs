//! A base model, from the name in a spec to files in a folder.

mod folder;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::future::try_join_all;
use hf_hub::RepoTypeAny;
use luthier_spec::Finding;
use serde::{Deserialize, Serialize};

use crate::hub::{CONFIG, Snapshot};
use crate::source::blocking;
use crate::{Access, Error};

pub use folder::Fingerprint;

/// The first of these that a model has holds its weights, or names their shards.
const WEIGHTS: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";
/// What preflight and the adapter's export read besides the config, where the model has it.
const SMALL_FILES: [&str; 6] = [
    TOKENIZER,
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    TEMPLATE,
    "additional_chat_templates/tool_use.jinja",
    "generation_config.json",
];
/// These stand in for tokenizer.json.
const OLDER_TOKENIZER_FILES: [&str; 4] = ["tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"];

/// Told a file's name, the bytes received and the bytes in all, while it downloads.
pub type OnDownload = Arc<dyn Fn(&str, u64, u64) + Send + Sync>;

/// A model that stays the same. With its files in the cache, using it takes no request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Model {
    Folder(PathBuf),
    Hub { id: String, commit: String, small_files: Vec<String>, weights: Vec<String> },
}

impl Model {
    /// Pins an absolute folder or a Hub `id[@revision]`. Downloads no weights, but makes sure that there are some.
    pub async fn pin(name: &str, access: &Access) -> Result<Self, Error> {
        if Path::new(name).is_absolute() {
            folder::files(name.as_ref(), access).map_err(about_model)?;
            return Ok(Self::Folder(name.into()));
        }
        let snapshot = access.hub.resolve(name).await?;
        let (mut small_files, (index, weights)) = tokio::try_join!(small_files(&snapshot), weights(&snapshot))?;
        small_files.extend(index);
        Ok(Self::Hub { id: snapshot.id, commit: snapshot.revision, small_files, weights })
    }

    /// Reads all of a folder's model. None for a Hub model, which its commit pins.
    pub async fn fingerprint(&self, access: &Access) -> Result<Option<Fingerprint>, Error> {
        let Self::Folder(folder) = self else { return Ok(None) };
        let files = folder::files(folder, access).map_err(about_model)?;
        blocking(move || Ok(Some(Fingerprint::take(&files).map_err(about_model)?))).await
    }

    /// Fails if a folder's model is no longer the one that `earlier` was taken of.
    pub async fn verify(&self, earlier: &Fingerprint, access: &Access) -> Result<(), Error> {
        let Self::Folder(folder) = self else { return Ok(()) };
        let files = folder::files(folder, access).map_err(about_model)?;
        let (folder, earlier) = (folder.clone(), earlier.clone());
        blocking(move || Ok(earlier.verify(&folder, &files).map_err(about_model)?)).await
    }

    /// The Hub id, or the folder.
    pub fn id(&self) -> String {
        match self {
            Self::Folder(folder) => folder.to_string_lossy().into_owned(),
            Self::Hub { id, .. } => id.clone(),
        }
    }

    pub fn commit(&self) -> Option<&str> {
        match self {
            Self::Folder(_) => None,
            Self::Hub { commit, .. } => Some(commit),
        }
    }

    /// Gives the model's folder, with at least the config and the tokenizer in it.
    pub async fn fetch_small_files(&self, access: &Access) -> Result<PathBuf, Error> {
        match self {
            Self::Folder(folder) => Ok(folder::files(folder, access).map(|_| folder.clone()).map_err(about_model)?),
            Self::Hub { id, commit, small_files, .. } => {
                let snapshot = Snapshot::new(&access.hub, RepoTypeAny::Model, id, commit)?;
                try_join_all(small_files.iter().map(|file| snapshot.fetch(file, None))).await?;
                snapshot.fetch(CONFIG, None).await.map(|config| config.with_file_name(""))
            }
        }
    }

    /// Adds the weights to the folder that [`Self::fetch_small_files`] gives.
    pub async fn fetch_weights(&self, access: &Access, on_download: &OnDownload) -> Result<(), Error> {
        if let Self::Hub { id, commit, weights, .. } = self {
            let snapshot = Snapshot::new(&access.hub, RepoTypeAny::Model, id, commit)?;
            for file in weights {
                snapshot.fetch(file, Some(on_download)).await?;
            }
        }
        Ok(())
    }
}

/// Downloads the tokenizer's files, and gives their names.
async fn small_files(snapshot: &Snapshot) -> Result<Vec<String>, Error> {
    let mut found = present(snapshot, &SMALL_FILES).await?;
    if found.iter().all(|(file, _)| *file != TOKENIZER) {
        found.extend(present(snapshot, &OLDER_TOKENIZER_FILES).await?);
    }
    // Offline, a template that was never downloaded must not pass for a model without one.
    let config = match found.iter().find(|(file, _)| *file == TOKENIZER_CONFIG) {
        Some((_, path)) => serde_json::from_slice(&tokio::fs::read(path).await?).unwrap_or_default(),
        None => serde_json::Value::Null,
    };
    if config["chat_template"].is_null() {
        snapshot.vouch_for_absence(TEMPLATE).await?;
    }
    Ok(found.into_iter().map(|(file, _)| file.to_owned()).collect())
}

async fn present(snapshot: &Snapshot, files: &[&'static str]) -> Result<Vec<(&'static str, PathBuf)>, Error> {
    let paths = try_join_all(files.iter().map(|file| snapshot.fetch_optional(file))).await?;
    Ok(files.iter().zip(paths).filter_map(|(file, path)| Some((*file, path?))).collect())
}

/// The index, if there is one, and the files of weights.
async fn weights(snapshot: &Snapshot) -> Result<(Option<String>, Vec<String>), Error> {
    for first in WEIGHTS {
        if !snapshot.has(first).await? {
            continue;
        }
        if !first.ends_with(".json") {
            return Ok((None, vec![first.to_owned()]));
        }
        let index = tokio::fs::read(snapshot.fetch(first, None).await?).await?;
        let shards = shards(&snapshot.id, &index).map_err(about_model)?;
        for shard in &shards {
            if !snapshot.has(shard).await? {
                snapshot.vouch_for_absence(shard).await?;
                return Err(about_model(no_weights(&snapshot.id, Some(shard))).into());
            }
        }
        return Ok((Some(first.to_owned()), shards));
    }
    try_join_all(WEIGHTS.map(|file| snapshot.vouch_for_absence(file))).await?;
    Err(about_model(no_weights(&snapshot.id, None)).into())
}

fn about_model(finding: Finding) -> Finding {
    finding.param("model")
}

/// The files that an index of sharded weights names.
fn shards(model: &str, index: &[u8]) -> Result<Vec<String>, Finding> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: std::collections::HashMap<String, String>,
    }
    let refuse = |cause: String| {
        let message = format!("The index of the weights of {model} cannot be used: {cause}.");
        Finding::error("invalid_model", message, "Use another revision or copy of the model.")
    };
    let index: Index = serde_json::from_slice(index).map_err(|error| refuse(error.to_string()))?;
    let files: BTreeSet<String> = index.weight_map.into_values().collect();
    // These names become paths.
    match files.iter().find(|file| Path::new(file).file_name() != Some(file.as_ref())) {
        Some(file) => Err(refuse(format!("the shard {file:?} is not a plain file name"))),
        None => Ok(files.into_iter().collect()),
    }
}

fn no_weights(model: &str, shard: Option<&str>) -> Finding {
    let missing = shard.unwrap_or("neither model.safetensors nor pytorch_model.bin");
    let message =
        format!("The weights of {model} are not available: {missing} was {}found.", shard.map_or("", |_| "not "));
    Finding::error("weights_not_found", message, "Use a model as transformers saves it. GGUF files are not read.")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_names_each_shard_once_and_none_outside_the_model() {
        assert_eq!(
            shards("m", br#"{"weight_map": {"a": "2.st", "b": "1.st", "c": "2.st"}}"#).unwrap(),
            ["1.st", "2.st"]
        );
        for outside in ["../x", "/x", ".."] {
            let index = format!(r#"{{"weight_map": {{"a": "{outside}"}}}}"#);
            assert_eq!(shards("m", index.as_bytes()).unwrap_err().code, "invalid_model");
        }
    }
}
