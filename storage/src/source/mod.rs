//! What a spec's `training_file`, `validation_file`, `init_adapter` or `resume_from` names, and its files.

mod bucket;
mod local;
mod unzip;

use std::path::{Path, PathBuf};

use luthier_spec::Finding;

use crate::hub::{DatasetUrl, by_names};
use crate::{Access, Error};

pub(crate) use bucket::BucketUrl;
pub use local::find_files;
pub use unzip::{is_archive, unzip};

pub const TRANSFERS_AT_ONCE: usize = 4;
/// How many names are looked at in a folder, a bucket or a repository.
pub(crate) const MAX_LISTED: usize = 200_000;
/// Of one source that is downloaded or copied.
const MAX_BYTES: u64 = 100 << 30;
/// These lie beside data and are none.
const NOT_DATA: [&str; 6] =
    ["readme", "license", "config.json", "dataset_dict.json", "dataset_info.json", "dataset_infos.json"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// The ids of uploaded files, written with commas between them.
    Uploads(Vec<String>),
    /// The id of a checkpoint.
    Checkpoint(String),
    Url(String),
    /// A file, a folder or a glob.
    Local(PathBuf),
}

impl Source {
    pub fn parse(text: &str) -> Self {
        let is_id = |text: &str, prefix: &str| {
            text.strip_prefix(prefix).is_some_and(|rest| !rest.is_empty() && rest.chars().all(char::is_alphanumeric))
        };
        if text.split(',').all(|part| is_id(part, "file-")) {
            Self::Uploads(text.split(',').map(str::to_owned).collect())
        } else if is_id(text, "ftckpt-") {
            Self::Checkpoint(text.to_owned())
        } else if text.contains("://") {
            Self::Url(text.to_owned())
        } else {
            Self::Local(text.into())
        }
    }
}

/// A source's files on this machine, in order. There is at least one.
pub struct Data {
    pub files: Vec<DataFile>,
    /// For a Hub dataset, its URL with the commit.
    pub pinned: Option<String>,
}

pub struct DataFile {
    pub path: PathBuf,
    /// As a user knows it.
    pub name: String,
    /// Which of the URL's splits the file belongs to, and the text between that split's brackets.
    pub slice: Option<(usize, String)>,
}

impl Access {
    /// Finds the files of a path or URL. A relative path starts from `base`, and a Hub dataset's split is `usual_split`
    /// unless it names one. Copies go in the folder `into`, under numbers, so that no name can lead out of it.
    pub async fn fetch_data(&self, source: &str, base: &Path, usual_split: &str, into: &Path) -> Result<Data, Error> {
        self.admit(source)?;
        let files = match Source::parse(source) {
            Source::Url(url) if DatasetUrl::is_one(&url) => {
                return self.hub.fetch_dataset(&DatasetUrl::parse(&url)?, usual_split).await;
            }
            Source::Url(url) => bucket::fetch(self, &BucketUrl::parse(&url)?, into).await?,
            _ => {
                let (access, base, path, into) =
                    (self.clone(), base.to_owned(), PathBuf::from(source), into.to_owned());
                blocking(move || local::fetch(&access, &base, &path, &into)).await?
            }
        };
        Ok(Data { files, pinned: None })
    }

    /// Gives a folder with those of `names` that a folder or a zip has, at a path or in a bucket.
    /// That is the folder itself where it can be read in place, and else `into`.
    pub async fn fetch_folder(&self, source: &str, base: &Path, names: &[&str], into: &Path) -> Result<PathBuf, Error> {
        self.admit(source)?;
        tokio::fs::create_dir_all(into).await?;
        if is_archive(source) {
            let archive = self.fetch_data(source, base, "", into).await?;
            unzip(&archive.files[0].path, names, into).await?;
        } else if let Source::Url(url) = Source::parse(source) {
            bucket::fetch_named(self, &BucketUrl::parse(&url)?, names, into).await?;
        } else if self.is_restricted() {
            let pairs: Vec<_> = names.iter().map(|name| (Path::new(source).join(name), into.join(name))).collect();
            let access = self.clone();
            let present = pairs.into_iter().filter(|(from, _)| from.is_file());
            blocking(move || present.into_iter().try_for_each(|(from, to)| local::copy(&access, &from, &to))).await?;
        } else {
            return Ok(base.join(source));
        }
        Ok(into.to_owned())
    }
}

pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(std::io::Error::from)?
}

/// Whether a file below a folder counts as its data: it is not hidden, a marker such as `_SUCCESS`, or a README.
pub(crate) fn is_data(below: &str) -> bool {
    let name = below.rsplit('/').next().unwrap_or(below).to_lowercase();
    let stem = name.strip_suffix(".md").or(name.strip_suffix(".txt")).unwrap_or(&name);
    !is_hidden(below)
        && !below.split('/').any(|part| part.starts_with("__"))
        && stem != "_success"
        && !NOT_DATA.contains(&stem)
}

fn is_hidden(path: &str) -> bool {
    path.split('/').any(|part| part.starts_with('.'))
}

/// Whether a path is `pattern`, or matches it as a glob in which only `**` crosses folders.
pub(crate) fn matches(pattern: &str, path: &str) -> bool {
    let options =
        glob::MatchOptions { case_sensitive: true, require_literal_separator: true, require_literal_leading_dot: true };
    pattern == path || glob::Pattern::new(pattern).is_ok_and(|pattern| pattern.matches_with(path, options))
}

/// Whether a path is one of those that a file's name, a folder or a glob stands for.
pub(crate) fn selects(wanted: &str, path: &str) -> bool {
    let below =
        if wanted.is_empty() { Some(path) } else { path.strip_prefix(wanted).and_then(|at| at.strip_prefix('/')) };
    below.map_or_else(|| matches(wanted, path), is_data)
}

/// A folder that holds a training split beside another would have the other trained too. `below` are its files.
fn check_one_split(folder: &str, below: &[&str]) -> Result<(), Finding> {
    let mut splits = by_names(below, "");
    let training = splits.remove("train").unwrap_or_default();
    let other = splits.values().flatten().find(|file| !training.contains(file));
    let Some((training, other)) = training.first().zip(other) else { return Ok(()) };
    let folder = folder.trim_end_matches('/');
    let message = format!("{folder} holds more than one split: {training:?} beside {other:?}.");
    let remedy = format!("Name one split's file, folder or glob, or take them all with {folder}/**/*.");
    Err(Finding::error("several_splits", message, remedy))
}

pub(crate) fn check_size(source: &str, sizes: impl Iterator<Item = u64>) -> Result<(), Finding> {
    let bytes = sizes.fold(0, u64::saturating_add);
    if bytes <= MAX_BYTES {
        return Ok(());
    }
    let message = format!("{source} has {} GiB, and the limit is {} GiB.", bytes >> 30, MAX_BYTES >> 30);
    Err(Finding::error("source_too_large", message, "Name some of its files with a glob. A slice needs them all."))
}

pub(crate) fn too_many_files(source: &str) -> Finding {
    let message = format!("{source} has more than {MAX_LISTED} files.");
    Finding::error("source_too_large", message, "Name a smaller folder, or join the files into larger ones.")
}

fn no_file(source: &str) -> Finding {
    let message = format!("There is no file at {source}.");
    Finding::error("file_not_found", message, "Name a file, a folder, or a glob such as data/*.jsonl.")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_told_from_paths_that_look_like_them() {
        assert_eq!(Source::parse("file-a1,file-B2"), Source::Uploads(vec!["file-a1".into(), "file-B2".into()]));
        assert_eq!(Source::parse("s3://bucket/a"), Source::Url("s3://bucket/a".into()));
        for path in ["file-1.jsonl", "file-a/b", "./file-a", "file-a,b"] {
            assert_eq!(Source::parse(path), Source::Local(path.into()));
        }
    }
}
