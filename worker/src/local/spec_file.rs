use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::Context;
use luthier_data::InputFile;
use luthier_engine::{Job, Prepared};
use luthier_spec::device::DeviceProfile;
use luthier_spec::preview::Preview;
use luthier_spec::{Finding, Findings, JobSpec};
use luthier_storage::{Access, Source, find_files, is_archive};

use crate::pins::Pins;
use crate::sources::{INIT_ADAPTER, RESUME_FROM, Resolved, Sources, TRAINING, VALIDATION, folder_files, with_faults};

/// A spec as its file has it, with the folder that its relative paths start from.
pub struct SpecFile {
    pub(super) spec: JobSpec,
    folder: PathBuf,
}

impl SpecFile {
    /// Reads YAML or JSON.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let text = fs::read_to_string(path).with_context(|| format!("The spec {} cannot be read", path.display()))?;
        let spec = JobSpec::from_yaml(&text).map_err(|finding| finding.file(path.to_string_lossy()))?;
        let mut folder = std::path::absolute(path)?;
        folder.pop();
        Ok(Self { spec, folder })
    }

    /// The model as an absolute folder or a Hub id. As in transformers, a folder of that name comes first.
    pub(super) fn model(&self) -> io::Result<String> {
        let name = &self.spec.model;
        let folder = self.path(name.as_ref());
        let resolved = match (folder.is_dir(), name.starts_with('.')) {
            (true, _) => folder.canonicalize()?,
            (false, true) => folder,
            (false, false) => name.into(),
        };
        Ok(resolved.to_string_lossy().into_owned())
    }

    fn path(&self, relative: &Path) -> PathBuf {
        self.folder.join(relative)
    }

    /// The report of preflight, with an estimate for `devices`. Also the prepared job, unless a finding is an error.
    pub async fn preview(&self, devices: Vec<DeviceProfile>) -> anyhow::Result<(Preview, Option<Prepared>)> {
        let downloads = tempfile::tempdir()?;
        examine(self.resolve(None, downloads.path(), None).await?, devices).await
    }

    /// The job as preflight takes it. Downloads and prepared tokens go in the folder `work`.
    pub(super) async fn job(&self, earlier: Option<Pins>, work: &Path) -> anyhow::Result<(Job, Pins)> {
        match self.resolve(earlier, &work.join("inputs"), Some(work.join("tokens"))).await? {
            Resolved { job, pins: Some(pins), .. } => Ok((job, pins)),
            faulty => Err(Findings(examine(faulty, Vec::new()).await?.0.errors().cloned().collect()).into()),
        }
    }

    async fn resolve(
        &self,
        earlier: Option<Pins>,
        downloads: &Path,
        tokens: Option<PathBuf>,
    ) -> anyhow::Result<Resolved> {
        let sources = Sources { access: &Access::unrestricted(), base: &self.folder, folder: downloads, stored: None };
        Ok(sources.resolve(self.spec.clone(), &self.model()?, earlier, tokens).await?)
    }

    /// The files to send for a path in the field `param`.
    fn files_to_upload(&self, param: &str, path: &Path) -> Result<Vec<InputFile>, Finding> {
        let paths = match folder_files(param).filter(|_| !is_archive(&path.to_string_lossy())) {
            Some(names) => {
                let rest = names[1..].iter().map(|name| self.path(path).join(name)).filter(|file| file.is_file());
                find_files(&self.folder, &path.join(names[0]))?.into_iter().chain(rest).collect()
            }
            None => find_files(&self.folder, path)?,
        };
        let name = |path: &Path| path.strip_prefix(&self.folder).unwrap_or(path).to_string_lossy().into_owned();
        Ok(paths.iter().map(|path| InputFile::new(path, name(path))).collect())
    }

    /// The spec as a server takes it: each local file goes through `upload`, which gives the id to put in its place.
    pub async fn for_server(
        &self,
        mut upload: impl AsyncFnMut(&InputFile) -> anyhow::Result<String>,
    ) -> anyhow::Result<JobSpec> {
        let mut spec = JobSpec { model: self.model()?, ..self.spec.clone() };
        let fields = [
            (TRAINING, Some(&mut spec.training_file)),
            (VALIDATION, spec.validation_file.as_mut()),
            (INIT_ADAPTER, spec.init_adapter.as_mut()),
            (RESUME_FROM, spec.resume_from.as_mut()),
        ];
        // Every file is found before the first is sent.
        let mut local = Vec::new();
        for (param, field) in fields.into_iter().filter_map(|(param, field)| Some((param, field?))) {
            let Source::Local(path) = Source::parse(field) else { continue };
            local.push((field, self.files_to_upload(param, &path).map_err(|finding| finding.param(param))?));
        }
        for (field, files) in local {
            let mut ids = Vec::new();
            for file in &files {
                ids.push(upload(file).await?);
            }
            *field = ids.join(",");
        }
        Ok(spec)
    }
}

async fn examine(resolved: Resolved, devices: Vec<DeviceProfile>) -> anyhow::Result<(Preview, Option<Prepared>)> {
    let Resolved { job, pins, faults } = resolved;
    let (preview, prepared) = tokio::task::spawn_blocking(move || luthier_engine::preview(job, &devices)).await?;
    Ok((with_faults(preview, faults), prepared.filter(|_| pins.is_some())))
}
