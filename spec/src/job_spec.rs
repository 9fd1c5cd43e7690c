//! The job spec with every default filled in. Users' input goes through [`JobSpec::from_value`], which also validates;
//! plain deserialization is for specs that Luthier itself wrote.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::{
    ChatTemplate, InvalidRows, LrScheduler, MethodType, Optimizer, Overlong, Precision, Quantization, TargetModules,
    TrainOn,
};

const DEFAULT_BETA: f64 = 0.1;

pub type Metadata = BTreeMap<String, String>;

/// OpenAI's body for creating a fine-tuning job, extended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct JobSpec {
    /// A Hub id with an optional `@revision`, or a folder.
    pub model: String,
    pub training_file: String,
    pub validation_file: Option<String>,
    /// Becomes part of the tuned model's name.
    pub suffix: Option<String>,
    #[serde(default = "default_seed")]
    pub seed: u64,
    /// Of a project's waiting jobs, those with a higher priority start first.
    #[serde(default)]
    pub priority: i32,
    #[serde(default)]
    pub method: Method,
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub metadata: Option<Metadata>,
    #[serde(default)]
    pub hyperparameters: Hyperparameters,
    #[serde(default)]
    pub lora: LoraSpec,
    /// An adapter to start from. Its LoRA settings replace `lora`.
    pub init_adapter: Option<String>,
    /// A full checkpoint to go on from, Luthier's or a Hugging Face Trainer's: its adapter, optimizer and step.
    pub resume_from: Option<String>,
    #[serde(default)]
    pub precision: Precision,
    #[serde(default)]
    pub quantization: Quantization,
    #[serde(default)]
    pub data: DataSpec,
    #[serde(default)]
    pub evaluation: EvaluationSpec,
    #[serde(default)]
    pub checkpoint: CheckpointSpec,
}

fn default_seed() -> u64 {
    3407
}

impl JobSpec {
    /// The fields that name files, each with what it names.
    pub fn sources(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let fields = [
            ("training_file", Some(&self.training_file)),
            ("validation_file", self.validation_file.as_ref()),
            ("init_adapter", self.init_adapter.as_ref()),
            ("resume_from", self.resume_from.as_ref()),
        ];
        fields.into_iter().filter_map(|(param, source)| Some((param, source?.as_str())))
    }

    /// A spec with every other setting at its default.
    pub fn new(model: impl Into<String>, training_file: impl Into<String>) -> Self {
        Self {
            model: model.into(),
            training_file: training_file.into(),
            validation_file: None,
            suffix: None,
            seed: default_seed(),
            priority: 0,
            method: Method::default(),
            metadata: None,
            hyperparameters: Hyperparameters::default(),
            lora: LoraSpec::default(),
            init_adapter: None,
            resume_from: None,
            precision: Precision::default(),
            quantization: Quantization::default(),
            data: DataSpec::default(),
            evaluation: EvaluationSpec::default(),
            checkpoint: CheckpointSpec::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Method {
    #[serde(rename = "type")]
    pub kind: MethodType,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Hyperparameters {
    pub n_epochs: u32,
    /// Wins over `n_epochs`.
    pub max_steps: Option<u64>,
    /// Rows in an optimizer step.
    pub batch_size: usize,
    pub learning_rate: f64,
    pub lr_scheduler: LrScheduler,
    /// Wins over `warmup_ratio`.
    pub warmup_steps: Option<u64>,
    pub warmup_ratio: f64,
    pub optimizer: Optimizer,
    pub weight_decay: f64,
    /// 0 turns clipping off.
    pub max_grad_norm: f64,
    /// By default the longest row, up to the model's context.
    pub max_seq_len: Option<usize>,
    /// DPO only: the higher, the closer the model stays to its start.
    pub beta: Option<f64>,
}

impl Default for Hyperparameters {
    fn default() -> Self {
        Self::defaults(MethodType::Supervised)
    }
}

impl Hyperparameters {
    pub fn defaults(method: MethodType) -> Self {
        let (learning_rate, beta) = match method {
            MethodType::Supervised => (2.0e-4, None),
            MethodType::Dpo => (5.0e-6, Some(DEFAULT_BETA)),
        };
        Self {
            n_epochs: 3,
            max_steps: None,
            batch_size: 8,
            learning_rate,
            lr_scheduler: LrScheduler::default(),
            warmup_steps: None,
            warmup_ratio: 0.03,
            optimizer: Optimizer::default(),
            weight_decay: 0.0,
            max_grad_norm: 1.0,
            max_seq_len: None,
            beta,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct LoraSpec {
    pub r: usize,
    pub alpha: f64,
    pub dropout: f64,
    /// `all-linear`, or a list of names such as `q_proj`.
    #[schema(value_type = Value)]
    pub target_modules: TargetModules,
    /// Scales by `alpha / sqrt(r)` in place of `alpha / r`.
    pub use_rslora: bool,
}

impl Default for LoraSpec {
    fn default() -> Self {
        Self { r: 16, alpha: 32.0, dropout: 0.0, target_modules: TargetModules::default(), use_rslora: false }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct DataSpec {
    pub shuffle: bool,
    pub train_on: TrainOn,
    /// Jinja source, or `none` to join prompt and completion as they are. By default the model's.
    #[schema(value_type = Option<String>)]
    pub chat_template: ChatTemplate,
    #[schema(value_type = BTreeMap<String, Value>)]
    pub chat_template_kwargs: Map<String, Value>,
    pub columns: Option<Columns>,
    /// Joins raw text into full-length blocks.
    pub concatenate: bool,
    /// By default `split` for raw text and `reject` for other rows.
    pub overlong: Option<Overlong>,
    pub invalid_rows: InvalidRows,
}

impl Default for DataSpec {
    fn default() -> Self {
        Self {
            shuffle: true,
            train_on: TrainOn::default(),
            chat_template: ChatTemplate::default(),
            chat_template_kwargs: Map::new(),
            columns: None,
            concatenate: false,
            overlong: None,
            invalid_rows: InvalidRows::default(),
        }
    }
}

/// Small templates over a row's columns, such as `{{ question }}`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Columns {
    pub system: Option<String>,
    pub prompt: Option<String>,
    pub completion: Option<String>,
    pub text: Option<String>,
    /// The better answer of a preference pair.
    pub chosen: Option<String>,
    pub rejected: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct EvaluationSpec {
    /// By default at the end of each epoch.
    pub every_steps: Option<u64>,
    /// A seeded random fraction of the training rows to validate on.
    pub holdout: Option<f64>,
    /// Answered greedily before training and at each evaluation.
    pub sample_prompts: Vec<String>,
    pub sample_max_tokens: usize,
    /// Training ends after this many evaluations in a row without a new lowest validation loss.
    pub early_stopping_patience: Option<u32>,
}

impl Default for EvaluationSpec {
    fn default() -> Self {
        Self {
            every_steps: None,
            holdout: None,
            sample_prompts: Vec::new(),
            sample_max_tokens: 128,
            early_stopping_patience: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct CheckpointSpec {
    /// By default checkpoints go by time.
    pub every_steps: Option<u64>,
    /// How many of the latest to keep. Each epoch's and the best are kept besides.
    pub keep: usize,
}

impl Default for CheckpointSpec {
    fn default() -> Self {
        Self { every_steps: None, keep: 3 }
    }
}
