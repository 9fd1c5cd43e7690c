//! Continuing a run that Hugging Face's Trainer began, from one of its `checkpoint-N` folders.

mod optimizer;
mod settings;

use std::fmt::Display;
use std::path::Path;

use luthier_spec::{Finding, Hyperparameters};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::adapter::{ADAPTER_FILES, AdapterLayout, PICKLED_WEIGHTS, PeftAdapter};
use crate::checkpoint;
use crate::model::Architecture;
use crate::tensors::TorchFile;
use settings::Settings;

const STATE: &str = "trainer_state.json";
const OPTIMIZER: &str = "optimizer.pt";
const ARGUMENTS: &str = "training_args.bin";

/// Every file that may be read in an adapter's folder or a checkpoint's, ours or the Trainer's.
pub const CHECKPOINT_FILES: [&str; 10] = [
    ADAPTER_FILES[0],
    ADAPTER_FILES[1],
    PICKLED_WEIGHTS,
    checkpoint::STATE,
    checkpoint::OPTIMIZER,
    checkpoint::OPTIMIZER_8BIT,
    checkpoint::REFERENCE,
    OPTIMIZER,
    STATE,
    ARGUMENTS,
];

#[derive(Deserialize)]
struct TrainerState {
    global_step: u64,
    max_steps: Option<u64>,
    #[serde(default)]
    log_history: Vec<Map<String, Value>>,
}

pub(crate) struct Foreign {
    pub adapter: PeftAdapter,
    /// Laid out as the adapter's parameters.
    pub first_moment: Vec<f32>,
    pub second_moment: Vec<f32>,
    /// The last finished one.
    pub step: u64,
    /// Whether it logged a loss without the rewards that TRL's DPO logs.
    pub is_supervised: bool,
    settings: Settings,
}

impl Foreign {
    pub fn read(folder: &Path, model: &Architecture) -> Result<Self, Finding> {
        let adapter = PeftAdapter::read(folder, model).map_err(|finding| finding.param("resume_from"))?;
        let text = std::fs::read(folder.join(STATE)).map_err(|error| unusable(STATE, error))?;
        let state: TrainerState = serde_json::from_str(&as_json(&text)).map_err(|error| unusable(STATE, error))?;
        let file = TorchFile::open(&folder.join(OPTIMIZER)).map_err(|error| unusable(OPTIMIZER, error))?;
        let layout = AdapterLayout::new(model, &adapter.lora)?;
        let optimizer = optimizer::read(&file, &layout).map_err(|error| unusable(OPTIMIZER, error))?;
        // It only adds to the warnings, and a subclass of the arguments may hold anything.
        let arguments = TorchFile::open(&folder.join(ARGUMENTS)).ok();
        let settings = Settings::new(&state, &optimizer, arguments.as_ref().and_then(|file| file.root().state()));
        let [first_moment, second_moment] = optimizer.moments;
        let is_supervised = state
            .log_history
            .iter()
            .any(|logged| logged.contains_key("loss") && !logged.contains_key("rewards/chosen"));
        Ok(Self { adapter, first_moment, second_moment, step: state.global_step, is_supervised, settings })
    }

    /// What a job with these settings does not take over from the Trainer's run.
    pub fn warnings(&self, job: &Hyperparameters, total_steps: u64) -> Vec<Finding> {
        let step = self.step;
        let order = Finding::warning(
            "order_not_carried",
            format!(
                "the adapter, AdamW's moments and step {step} are carried over, but not the Trainer's random state: \
                 the order of rows and any dropout are this job's own"
            ),
            "None is needed. If the Trainer read the rows in order, set data.shuffle: false to go on at its next row.",
        );
        let warnings = std::iter::once(order).chain(self.settings.differences(job, step, total_steps));
        warnings.map(|warning| warning.param("resume_from")).collect()
    }
}

/// Python writes a loss that overflowed as `NaN` or `Infinity`, which are not JSON. No field that is read holds text.
fn as_json(text: &[u8]) -> String {
    String::from_utf8_lossy(text).replace("NaN", "0").replace("Infinity", "0")
}

fn unusable(file: &str, cause: impl Display) -> Finding {
    let remedy = "Give a whole checkpoint-N folder of a Trainer that used AdamW. To start from its adapter alone, \
                  with a new optimizer and schedule, give the folder as init_adapter instead.";
    Finding::error("invalid_checkpoint", format!("the run cannot be continued: {cause}"), remedy)
        .param("resume_from")
        .file(file)
}
