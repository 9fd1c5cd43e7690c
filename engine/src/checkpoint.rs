//! A checkpoint folder: a PEFT adapter, the optimizer's moments, and `state.json`, which is written last.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use bytemuck::{Pod, cast_slice};
use luthier_kernels::MomentFormat;
use luthier_spec::{Finding, Metrics, Precision};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::adapter::{ADAPTER_FILES, AdapterLayout, peft_config};
use crate::identity::{Identity, digest};
use crate::loss_scale::LossScale;
use crate::optimizer::{Learned, Moments};
use crate::preference::Reference;
use crate::tensors::TensorFile;
use crate::{Error, Plan, Prepared, Result};

const FORMAT_VERSION: u64 = 1;
pub const STATE: &str = "state.json";
/// Under AdamW: each moment by the adapter's names, after these prefixes.
pub const OPTIMIZER: &str = "optimizer.safetensors";
const MOMENT_PREFIXES: [&str; 2] = ["exp_avg.", "exp_avg_sq."];
/// In its place under 8-bit AdamW: each moment's bytes as they are.
pub const OPTIMIZER_8BIT: &str = "optimizer_8bit.safetensors";
const MOMENTS_8BIT: [&str; 2] = ["exp_avg", "exp_avg_sq"];
/// For DPO: the pairs' losses under the reference.
pub const REFERENCE: &str = "reference.safetensors";
const REFERENCE_LOSSES: &str = "losses";

/// The lowest validation loss so far.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Best {
    #[serde(rename = "best_valid_loss")]
    pub loss: Option<f64>,
    /// The last step that had it.
    #[serde(rename = "best_step")]
    pub step: Option<u64>,
    /// How many have followed without lowering it.
    pub stale_evaluations: u32,
}

impl Best {
    pub fn record(&mut self, step: u64, loss: f64) {
        let lowest = self.loss.unwrap_or(f64::INFINITY);
        self.stale_evaluations = if loss < lowest { 0 } else { self.stale_evaluations + 1 };
        if loss <= lowest {
            (self.loss, self.step) = (Some(loss), Some(step));
        }
    }
}

/// Where a run stands after a step. The order of the data, the learning rate and dropout follow from the step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Progress {
    pub metrics: Metrics,
    #[serde(flatten)]
    pub best: Best,
    pub device: String,
    pub precision: Precision,
    pub plan: Plan,
    pub loss_scale: Option<LossScale>,
    pub identity: Identity,
}

impl Progress {
    /// Whether this step has the lowest validation loss so far.
    pub fn is_best(&self) -> bool {
        self.best.step == Some(self.metrics.step)
    }
}

/// All that a run needs to go on.
pub struct Snapshot {
    pub progress: Progress,
    pub learned: Learned,
    pub reference: Reference,
}

#[derive(Serialize, Deserialize)]
struct State {
    format_version: u64,
    progress: Progress,
    /// XXH3-128 of each other file, and of `progress` as compact JSON.
    checksums: BTreeMap<String, String>,
}

/// A snapshot in host memory, which can be written while training goes on.
pub struct Checkpoint {
    pub metrics: Metrics,
    /// The last step or an epoch's end, which is kept besides the latest few.
    pub milestone: bool,
    /// Whether its validation loss is the lowest so far.
    pub best: bool,
    snapshot: Snapshot,
    layout: AdapterLayout,
    adapter_config: Value,
}

impl Checkpoint {
    pub(crate) fn new(prepared: &Prepared, snapshot: Snapshot) -> Self {
        let (job, metrics) = (&prepared.job, snapshot.progress.metrics.clone());
        Self {
            milestone: prepared.is_milestone(metrics.step),
            best: snapshot.progress.is_best(),
            metrics,
            snapshot,
            layout: prepared.adapter.clone(),
            adapter_config: peft_config(
                &job.spec.lora,
                &prepared.adapter,
                &job.model_id,
                job.model_revision.as_deref(),
            ),
        }
    }

    /// Into an existing folder. Each file is synced.
    pub fn write(&self, dir: &Path) -> io::Result<()> {
        let save = |name: &str, bytes: Vec<u8>| {
            let mut file = File::create(dir.join(name))?;
            file.write_all(&bytes)?;
            file.sync_all().map(|()| (name.to_string(), digest(&bytes)))
        };
        let ([config, weights], Snapshot { progress, learned, reference }) = (ADAPTER_FILES, &self.snapshot);
        let moments = &learned.moments.words;
        let optimizer = match learned.moments.format {
            MomentFormat::F32 => {
                let vectors = [0, 1].map(|index| (MOMENT_PREFIXES[index], cast_slice(&moments[index])));
                save(OPTIMIZER, self.layout.serialize(&vectors)?)
            }
            MomentFormat::Blockwise => {
                let vectors = [0, 1].map(|index| (MOMENTS_8BIT[index], cast_slice(&moments[index])));
                save(OPTIMIZER_8BIT, flat_file(Dtype::U8, &vectors)?)
            }
        }?;
        let mut checksums = BTreeMap::from([
            optimizer,
            save(config, serde_json::to_vec_pretty(&self.adapter_config)?)?,
            save(weights, self.layout.serialize(&[("", &learned.parameters)])?)?,
            ("progress".into(), digest(json!(progress).to_string().as_bytes())),
        ]);
        if !reference.0.is_empty() {
            checksums
                .extend([save(REFERENCE, flat_file(Dtype::F64, &[(REFERENCE_LOSSES, cast_slice(&reference.0))])?)?]);
        }
        let state = State { format_version: FORMAT_VERSION, progress: progress.clone(), checksums };
        save(STATE, serde_json::to_vec_pretty(&json!(state))?).map(drop)
    }
}

/// A safetensors file of vectors, given by name and bytes.
fn flat_file(dtype: Dtype, vectors: &[(&str, &[u8])]) -> io::Result<Vec<u8>> {
    let views = vectors.iter().map(|&(name, bytes)| {
        let view = TensorView::new(dtype, vec![8 * bytes.len() / dtype.bitsize()], bytes);
        (name, view.expect("the bytes fill the shape"))
    });
    safetensors::serialize(views, None).map_err(io::Error::other)
}

fn damaged(name: &str, cause: impl Display) -> Error {
    Error::DamagedCheckpoint(format!("{name}: {cause}"))
}

/// A checkpoint folder whose files match their checksums.
pub struct Verified<'a> {
    dir: &'a Path,
    state: State,
}

impl<'a> Verified<'a> {
    pub fn open(dir: &'a Path) -> Result<Self> {
        let read = |name: &str| std::fs::read(dir.join(name)).map_err(|error| damaged(name, error));
        let fields: Value = serde_json::from_slice(&read(STATE)?).map_err(|error| damaged(STATE, error))?;
        if let Some(version) = fields["format_version"].as_u64().filter(|&version| version > FORMAT_VERSION) {
            let message = format!("the checkpoint has format {version}, and this Luthier reads up to {FORMAT_VERSION}");
            return Err(Finding::error("newer_checkpoint", message, "Upgrade Luthier.").into());
        }
        let state = State::deserialize(&fields).map_err(|error| damaged(STATE, error))?;
        let verify = |name: &str, bytes: &[u8]| match state.checksums.get(name) {
            Some(checksum) if *checksum == digest(bytes) => Ok(()),
            _ => Err(damaged(name, "its checksum does not match")),
        };
        verify("progress", fields["progress"].to_string().as_bytes())?;
        let reference = state.checksums.contains_key(REFERENCE).then_some(REFERENCE);
        for name in ADAPTER_FILES.into_iter().chain([state.optimizer_file()]).chain(reference) {
            verify(name, &read(name)?)?;
        }
        Ok(Self { dir, state })
    }

    pub fn identity(&self) -> &Identity {
        &self.state.progress.identity
    }

    pub fn load(self, layout: &AdapterLayout) -> Result<Snapshot> {
        let vector = |name: &str, prefix| {
            let values = TensorFile::open(&self.dir.join(name)).and_then(|file| layout.read(&file, prefix));
            values.map_err(|error| damaged(name, error))
        };
        let parameters = vector(ADAPTER_FILES[1], "")?;
        let moments = if self.state.optimizer_file() == OPTIMIZER {
            let [first, second] = MOMENT_PREFIXES.map(|prefix| vector(OPTIMIZER, prefix));
            Moments::encode(MomentFormat::F32, [&first?, &second?])
        } else {
            let [first, second] = MOMENTS_8BIT.map(|moment| self.flat(OPTIMIZER_8BIT, moment));
            let (format, words) = (MomentFormat::Blockwise, [first?, second?]);
            if words.iter().any(|words| size_of_val(words.as_slice()) != format.bytes(parameters.len())) {
                return Err(damaged(OPTIMIZER_8BIT, "it is not of the adapter's size"));
            }
            Moments { format, parameters: parameters.len(), words }
        };
        let has_reference = self.state.checksums.contains_key(REFERENCE);
        let reference = Reference(if has_reference { self.flat(REFERENCE, REFERENCE_LOSSES)? } else { Vec::new() });
        Ok(Snapshot { progress: self.state.progress, learned: Learned { parameters, moments }, reference })
    }

    /// A vector of a [`flat_file`].
    fn flat<T: Pod>(&self, file: &str, name: &str) -> Result<Vec<T>> {
        let bytes = std::fs::read(self.dir.join(file))?;
        let tensor = SafeTensors::deserialize(&bytes).and_then(|tensors| tensors.tensor(name));
        Ok(bytemuck::pod_collect_to_vec(tensor.map_err(|error| damaged(file, error))?.data()))
    }
}

impl State {
    fn optimizer_file(&self) -> &'static str {
        if self.checksums.contains_key(OPTIMIZER_8BIT) { OPTIMIZER_8BIT } else { OPTIMIZER }
    }
}
