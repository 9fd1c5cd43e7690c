//! From all that a spec names to files on this machine, for the command line and the pool alike.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use chrono::Utc;
use futures::{StreamExt, TryStreamExt, stream};
use luthier_data::{InputFile, Slice};
use luthier_engine::Job;
use luthier_engine::import::CHECKPOINT_FILES;
use luthier_spec::preview::Preview;
use luthier_spec::{Finding, JobSpec};
use luthier_storage::{
    Access, DataFile, Error, Model, Source, Storage, StoredFile, TRANSFERS_AT_ONCE, is_archive, unzip,
};

use crate::pins::{LocalFiles, Pins};

pub(crate) const TRAINING: &str = "training_file";
pub(crate) const VALIDATION: &str = "validation_file";
pub(crate) const INIT_ADAPTER: &str = "init_adapter";
pub(crate) const RESUME_FROM: &str = "resume_from";

/// For each field that names uploads or a checkpoint: their files, or why there are none.
pub(crate) type Stored = HashMap<&'static str, Result<Vec<StoredFile>, Finding>>;

pub(crate) struct Sources<'a> {
    pub access: &'a Access,
    /// Where relative paths start.
    pub base: &'a Path,
    /// For downloads and copies. It is made when the first is.
    pub folder: &'a Path,
    /// None with no server.
    pub stored: Option<(&'a Storage, Stored)>,
}

/// As much of a job as could be had.
pub(crate) struct Resolved {
    /// Its `model_dir` is empty if the model or the training data is lacking.
    pub job: Job,
    /// None if there are `faults`.
    pub pins: Option<Pins>,
    pub faults: Vec<Finding>,
}

/// The files that may be read from the folder that a field names, the adapter's config first. None for data.
pub(crate) fn folder_files(param: &str) -> Option<Vec<&'static str>> {
    let wanted = |name: &&str| param == RESUME_FROM || name.starts_with("adapter_");
    [INIT_ADAPTER, RESUME_FROM].contains(&param).then(|| CHECKPOINT_FILES.into_iter().filter(wanted).collect())
}

impl Sources<'_> {
    /// Goes on past whatever is the user's to fix, so that all of it is told at once. `earlier` pins are kept.
    pub async fn resolve(
        &self,
        mut spec: JobSpec,
        model: &str,
        earlier: Option<Pins>,
        token_cache: Option<PathBuf>,
    ) -> Result<Resolved, Error> {
        let (date, mut datasets) = earlier
            .as_ref()
            .map_or_else(|| (Utc::now().date_naive(), BTreeMap::new()), |pins| (pins.date, pins.datasets.clone()));
        let pinning = async {
            let model = match earlier {
                Some(pins) => pins.model,
                None => Model::pin(model, self.access).await?,
            };
            Ok((model.fetch_small_files(self.access).await?, model))
        };
        let (pinned, files) = tokio::join!(pinning, self.files(&spec, &mut datasets));
        let (files, mut faults) = files?;
        let pinned = noted(pinned, "model", &mut faults)?;

        for source in std::iter::once(&mut spec.training_file).chain(&mut spec.validation_file) {
            *source = datasets.get(source).unwrap_or(source).clone();
        }
        let mut job = files.into_job(spec, date, token_cache);
        let Some((model_dir, model)) = pinned.filter(|_| !job.training_files.is_empty()) else {
            return Ok(Resolved { job, pins: None, faults });
        };
        let pins = Pins { model, date, fingerprint: None, datasets };
        job = pins.complete(job, model_dir);
        Ok(Resolved { job, pins: faults.is_empty().then_some(pins), faults })
    }

    async fn files(
        &self,
        spec: &JobSpec,
        datasets: &mut BTreeMap<String, String>,
    ) -> Result<(LocalFiles, Vec<Finding>), Error> {
        let (mut files, mut faults) = (LocalFiles::default(), Vec::new());
        for (param, source) in spec.sources() {
            if let Some(names) = folder_files(param) {
                let place = if param == INIT_ADAPTER { &mut files.init_adapter } else { &mut files.resume_from };
                *place = noted(self.folder(param, source, &names).await, param, &mut faults)?;
            } else {
                let place = if param == TRAINING { &mut files.training } else { &mut files.validation };
                *place = noted(self.data(param, source, datasets).await, param, &mut faults)?.unwrap_or_default();
            }
        }
        Ok((files, faults))
    }

    async fn data(
        &self,
        param: &str,
        source: &str,
        datasets: &mut BTreeMap<String, String>,
    ) -> Result<Vec<InputFile>, Error> {
        let into = self.folder.join(param);
        if let Some((storage, files)) = self.stored(param, source)? {
            return fetch_numbered(storage, files.iter(), &into).await;
        }
        let usual_split = if param == TRAINING { "train" } else { "validation" };
        let pinned = datasets.get(source).map_or(source, String::as_str);
        let data = self.access.fetch_data(pinned, self.base, usual_split, &into).await?;
        datasets.extend(data.pinned.map(|pinned| (source.to_owned(), pinned)));
        let input = |DataFile { path, name, slice }| {
            Ok(InputFile { path, name, slice: slice.map(|(term, text)| Slice::parse(&text, term)).transpose()? })
        };
        data.files.into_iter().map(input).collect()
    }

    async fn folder(&self, param: &str, source: &str, names: &[&str]) -> Result<PathBuf, Error> {
        let into = self.folder.join(param);
        // An earlier run may have left another checkpoint's files.
        tokio::fs::remove_dir_all(&into).await.ok();
        let folder = match self.stored(param, source)? {
            None => self.access.fetch_folder(source, self.base, names, &into).await?,
            Some((storage, [archive])) if is_archive(&archive.name) => {
                let fetched = fetch_numbered(storage, std::iter::once(archive), &into).await?;
                unzip(&fetched[0].path, names, &into).await.map(|()| into)?
            }
            Some((storage, files)) => {
                let pick = |name: &&str| {
                    let file = files.iter().find(|file| Path::new(&file.name).ends_with(name))?;
                    Some(StoredFile { name: (*name).to_owned(), object: file.object.clone() })
                };
                let picked: Vec<_> = names.iter().filter_map(pick).collect();
                fetch_folder(storage, picked.iter(), &into).await.map(|()| into)?
            }
        };
        if !folder.join(names[0]).is_file() {
            let remedy =
                "Name the folder or a zip of it. For its files as uploads, give their ids with commas between.";
            return Err(Finding::error("invalid_adapter", format!("{source} has no {}.", names[0]), remedy).into());
        }
        Ok(folder)
    }

    /// None for a path or a URL.
    fn stored(&self, param: &str, source: &str) -> Result<Option<(&Storage, &[StoredFile])>, Finding> {
        if let Source::Local(_) | Source::Url(_) = Source::parse(source) {
            return Ok(None);
        }
        let Some((storage, found)) = self.stored.as_ref().and_then(|(storage, all)| Some((*storage, all.get(param)?)))
        else {
            let remedy = "Give a path or a URL, or send the job to its server with `submit`.";
            return Err(Finding::error("unsupported_source", format!("{source} is known only to a server."), remedy));
        };
        Ok(Some((storage, found.as_deref().map_err(Finding::clone)?)))
    }
}

/// The engine's report on a job of which `faults` left parts out.
pub(crate) fn with_faults(mut preview: Preview, faults: Vec<Finding>) -> Preview {
    preview.findings.splice(..0, faults);
    preview.group_findings();
    preview
}

/// Keeps a refusal for later. Any other error is passed on.
fn noted<T>(result: Result<T, Error>, param: &str, faults: &mut Vec<Finding>) -> Result<Option<T>, Error> {
    match result {
        Err(Error::Refused(finding)) => {
            faults.push(finding.param(param));
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// Downloads files that Luthier itself named.
pub(crate) async fn fetch_folder(
    storage: &Storage,
    files: impl Iterator<Item = &StoredFile>,
    folder: &Path,
) -> Result<(), Error> {
    fetch_all(storage, files.map(|file| (file, folder.join(&file.name))).collect(), folder).await.map(drop)
}

/// Downloads files that users named. On disk they are numbered, so no name can lead out of the folder.
pub(crate) async fn fetch_numbered(
    storage: &Storage,
    files: impl Iterator<Item = &StoredFile>,
    folder: &Path,
) -> Result<Vec<InputFile>, Error> {
    fetch_all(storage, files.enumerate().map(|(index, file)| (file, folder.join(index.to_string()))).collect(), folder)
        .await
}

async fn fetch_all(
    storage: &Storage,
    files: Vec<(&StoredFile, PathBuf)>,
    folder: &Path,
) -> Result<Vec<InputFile>, Error> {
    tokio::fs::create_dir_all(folder).await?;
    let fetch = async |(file, path): (&StoredFile, PathBuf)| {
        storage.get_file(&file.object, &path).await.map(|()| InputFile::new(path, &file.name))
    };
    stream::iter(files).map(fetch).buffered(TRANSFERS_AT_ONCE).try_collect().await
}
