use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use luthier_cpu::CpuBackend;
use luthier_data::InputFile;
use luthier_engine::{Checkpoint, Job, OpenDevice, Outcome, Result, Sink, Start, TrainOptions, preflight, train_on};
use luthier_kernels::{Backend, Precision};
use luthier_spec::{Finding, JobSpec, Metrics, Sample};
use safetensors::SafeTensors;
use tempfile::TempDir;

pub fn fixture(model: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(model)
}

/// The job that `bench/reference.py` ran on this model.
pub fn job(model: &str) -> Job {
    job_in(&fixture(model))
}

pub fn job_in(folder: &Path) -> Job {
    let spec = JobSpec::from_yaml(&std::fs::read_to_string(folder.join("job.json")).unwrap()).unwrap();
    Job {
        training_files: vec![input(&folder.join(&spec.training_file))],
        validation_files: Vec::new(),
        init_adapter: Some(folder.join("start")),
        resume_from: None,
        token_cache: None,
        model_dir: folder.into(),
        model_id: "tiny".into(),
        model_revision: None,
        date: chrono::NaiveDate::default(),
        spec,
    }
}

pub fn input(path: &Path) -> InputFile {
    InputFile::new(path, path.file_name().unwrap().to_str().unwrap())
}

/// A file of `bench/recipe_reference.py`.
pub fn recipe_file(name: &str) -> PathBuf {
    fixture("recipes").join(name)
}

/// A fixture that a test may change.
pub fn copy_of(model: &str) -> TempDir {
    let copy = TempDir::new().unwrap();
    for folder in ["", "start"] {
        std::fs::create_dir_all(copy.path().join(folder)).unwrap();
        for entry in std::fs::read_dir(fixture(model).join(folder)).unwrap().map(io::Result::unwrap) {
            if entry.path().is_file() {
                std::fs::copy(entry.path(), copy.path().join(folder).join(entry.file_name())).unwrap();
            }
        }
    }
    copy
}

pub fn edit_json(path: &Path, edit: impl FnOnce(&mut serde_json::Value)) {
    let mut value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    edit(&mut value);
    std::fs::write(path, value.to_string()).unwrap();
}

/// Changes the bytes of one tensor of a model that `copy_of` gave.
pub fn edit_tensor(model: &Path, name: &str, edit: impl FnOnce(&mut [u8])) {
    let mut bytes = std::fs::read(model.join("model.safetensors")).unwrap();
    let (header, tensors) = SafeTensors::read_metadata(&bytes).unwrap();
    let (start, end) = tensors.info(name).unwrap().data_offsets;
    edit(&mut bytes[8 + header..][start..end]);
    std::fs::write(model.join("model.safetensors"), bytes).unwrap();
}

pub type Tensors = BTreeMap<String, Vec<f32>>;

/// The f32 tensors whose names start with `prefix`, without it.
pub fn tensors(path: &Path, prefix: &str) -> Tensors {
    let bytes = std::fs::read(path).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let found: Tensors = (file.iter())
        .filter_map(|(name, view)| Some((name.strip_prefix(prefix)?.into(), bytemuck::pod_collect_to_vec(view.data()))))
        .collect();
    assert!(!found.is_empty(), "no {prefix} in {}", path.display());
    found
}

pub fn cpu(precision: Precision) -> CpuBackend {
    CpuBackend::new(precision).unwrap()
}

/// Keeps everything that a run reports.
#[derive(Default)]
pub struct Recording {
    pub start: Option<Start>,
    pub metrics: Vec<Metrics>,
    pub samples: Vec<(u64, Vec<Sample>)>,
    pub notices: Vec<Finding>,
    pub checkpoints: BTreeMap<u64, TempDir>,
    pub best: Vec<u64>,
    pub polls: usize,
    /// Stops the run at this poll, from 1.
    pub stop_at_poll: Option<usize>,
}

impl Recording {
    pub fn run(&mut self, job: &Job, backend: impl Backend + 'static, options: &TrainOptions) -> Result<Outcome> {
        let device = OpenDevice { name: "test".into(), backend: Box::new(backend) };
        train_on(device, &preflight(job.clone())?, options, self)
    }

    pub fn of(job: &Job, backend: impl Backend + 'static, options: &TrainOptions) -> Self {
        let mut recording = Self::default();
        assert!(recording.run(job, backend, options).unwrap().finished);
        recording
    }

    pub fn checkpoint(&self, step: u64) -> &Path {
        self.checkpoints[&step].path()
    }

    pub fn last_checkpoint(&self) -> Option<PathBuf> {
        self.checkpoints.last_key_value().map(|(_, dir)| dir.path().into())
    }

    /// Options that go on from the last checkpoint.
    pub fn resuming(&self) -> TrainOptions {
        TrainOptions { resume: self.last_checkpoint(), ..TrainOptions::default() }
    }

    pub fn adapter(&self) -> Vec<u8> {
        std::fs::read(self.last_checkpoint().unwrap().join("adapter_model.safetensors")).unwrap()
    }

    pub fn weights(&self, step: u64) -> Tensors {
        tensors(&self.checkpoint(step).join("adapter_model.safetensors"), "")
    }

    pub fn state(&self) -> serde_json::Value {
        serde_json::from_slice(&std::fs::read(self.last_checkpoint().unwrap().join("state.json")).unwrap()).unwrap()
    }
}

impl Sink for Recording {
    fn started(&mut self, start: &Start) -> io::Result<()> {
        self.start = Some(start.clone());
        Ok(())
    }

    fn metrics(&mut self, metrics: &Metrics) -> io::Result<()> {
        self.metrics.push(Metrics { tokens_per_second: 0.0, ..metrics.clone() });
        Ok(())
    }

    fn samples(&mut self, step: u64, samples: &[Sample]) -> io::Result<()> {
        self.samples.push((step, samples.into()));
        Ok(())
    }

    fn notice(&mut self, finding: &Finding) -> io::Result<()> {
        self.notices.push(finding.clone());
        Ok(())
    }

    fn checkpoint(&mut self, checkpoint: Checkpoint) -> io::Result<()> {
        let dir = TempDir::new()?;
        checkpoint.write(dir.path())?;
        assert!(self.checkpoints.insert(checkpoint.metrics.step, dir).is_none(), "a step was checkpointed twice");
        self.best.extend(checkpoint.best.then_some(checkpoint.metrics.step));
        Ok(())
    }

    fn should_stop(&mut self) -> bool {
        self.polls += 1;
        Some(self.polls) == self.stop_at_poll
    }
}
