//! A model in a folder: which files it has, whether they may be read, and whether they have changed.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use luthier_spec::Finding;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::{OLDER_TOKENIZER_FILES, SMALL_FILES, WEIGHTS, no_weights, shards};
use crate::Access;
use crate::access::unreadable;
use crate::hub::CONFIG;

/// A folder's model as it was at one time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// Of every byte.
    content: String,
    /// Of the files' sizes, times and inodes. While it is the same, the bytes need not be read again.
    stamp: String,
}

/// The files that the model is read from. Every link in the folder has been allowed.
pub fn files(folder: &Path, access: &Access) -> Result<Vec<PathBuf>, Finding> {
    access.admit_path(folder)?;
    let optional = SMALL_FILES.iter().chain(&OLDER_TOKENIZER_FILES).map(|name| folder.join(name));
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.chain(optional.clone()).try_for_each(|path| access.admit_path(&path))?;
    if !folder.join(CONFIG).is_file() {
        let message = format!("There is no model at {}: it has no {CONFIG}.", folder.display());
        let remedy = "Name a folder that transformers' save_pretrained wrote, or a Hub model as OWNER/NAME.";
        return Err(Finding::error("model_not_found", message, remedy));
    }
    let name = folder.to_string_lossy();
    let first = WEIGHTS.into_iter().find(|file| folder.join(file).is_file()).ok_or_else(|| no_weights(&name, None))?;
    let mut files = vec![folder.join(CONFIG), folder.join(first)];
    if first.ends_with(".json") {
        let index = fs::read(&files[1]).map_err(|error| unreadable(&files[1], &error))?;
        for shard in shards(&name, &index)? {
            files.push(
                Some(folder.join(&shard))
                    .filter(|path| path.is_file())
                    .ok_or_else(|| no_weights(&name, Some(&shard)))?,
            );
        }
    }
    files.extend(optional.filter(|path| path.is_file()));
    Ok(files)
}

impl Fingerprint {
    pub(super) fn take(files: &[PathBuf]) -> Result<Self, Finding> {
        Ok(Self { stamp: stamp(files)?, content: content(files)? })
    }

    pub(super) fn verify(&self, folder: &Path, files: &[PathBuf]) -> Result<(), Finding> {
        if self.stamp == stamp(files)? || self.content == content(files)? {
            return Ok(());
        }
        let message = format!("The model in {} has changed since the job was accepted.", folder.display());
        Err(Finding::error("model_changed", message, "Put its files back, or create a new job."))
    }
}

fn stamp(files: &[PathBuf]) -> Result<String, Finding> {
    let describe = |path: &PathBuf| {
        let at = fs::metadata(path).map_err(|error| unreadable(path, &error))?;
        Ok(format!("{:?}", (path, at.len(), at.ino(), at.mtime(), at.mtime_nsec(), at.ctime(), at.ctime_nsec())))
    };
    let described = files.iter().map(describe).collect::<Result<String, Finding>>()?;
    Ok(format!("{:032x}", xxh3_128(described.as_bytes())))
}

fn content(files: &[PathBuf]) -> Result<String, Finding> {
    let mut hash = Xxh3::new();
    for path in files {
        let mut add = || {
            let mut reader = BufReader::with_capacity(1 << 20, File::open(path)?);
            hash.update(format!("{:?}", (path.file_name(), reader.get_ref().metadata()?.len())).as_bytes());
            while let chunk @ [_, ..] = reader.fill_buf()? {
                hash.update(chunk);
                let len = chunk.len();
                reader.consume(len);
            }
            Ok(())
        };
        add().map_err(|error| unreadable(path, &error))?;
    }
    Ok(format!("{:032x}", hash.digest128()))
}
