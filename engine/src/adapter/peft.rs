//! PEFT's adapter folders.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::Path;

use luthier_spec::{Finding, LoraSpec, TargetModules};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::AdapterLayout;
use crate::model::{Architecture, Module};
use crate::tensors::TensorFile;

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
/// What PEFT wrote before version 0.7.
pub const PICKLED_WEIGHTS: &str = "adapter_model.bin";
pub const ADAPTER_FILES: [&str; 2] = [CONFIG, WEIGHTS];

/// Settings that change what an adapter computes. Those that add or leave out tensors are caught by the tensors.
const VARIANTS: [&str; 11] = [
    "alora_invocation_tokens",
    "alpha_pattern",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "rank_pattern",
    "use_bdlora",
    "use_dora",
    "use_qalora",
];
/// The other ways to start an adapter rewrite the base model's weights too.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

pub(super) fn tensor_name(module_path: &str, is_a: bool) -> String {
    format!("base_model.model.{module_path}.lora_{}.weight", if is_a { 'A' } else { 'B' })
}

pub fn peft_config(lora: &LoraSpec, layout: &AdapterLayout, model: &str, revision: Option<&str>) -> Value {
    json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model,
        "revision": revision,
        "r": lora.r,
        // Some loaders accept only an integer.
        "lora_alpha": if lora.alpha.fract() == 0.0 { json!(lora.alpha as u64) } else { json!(lora.alpha) },
        "lora_dropout": lora.dropout,
        "use_rslora": lora.use_rslora,
        "target_modules": layout.targets,
        "fan_in_fan_out": layout.transposed,
        "bias": "none",
        "inference_mode": true,
    })
}

#[derive(Deserialize)]
struct PeftConfig {
    peft_type: String,
    r: usize,
    lora_alpha: f64,
    #[serde(default)]
    lora_dropout: f64,
    #[serde(default)]
    use_rslora: bool,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl PeftConfig {
    fn unsupported_setting(&self) -> Option<String> {
        let is_set = |value: &Value| ![json!(null), json!(false), json!({}), json!([])].contains(value);
        let start = self.others.get("init_lora_weights").and_then(Value::as_str);
        if self.peft_type != "LORA" {
            Some(format!("peft_type {}", self.peft_type))
        } else if !(1..=luthier_kernels::Lora::MAX_RANK).contains(&self.r) || self.lora_alpha <= 0.0 {
            Some(format!("r {} and lora_alpha {}", self.r, self.lora_alpha))
        } else if !(0.0..1.0).contains(&self.lora_dropout) {
            Some(format!("lora_dropout {}", self.lora_dropout))
        } else if let Some(start) = start.filter(|start| !PLAIN_STARTS.contains(start)) {
            Some(format!("init_lora_weights {start}"))
        } else {
            VARIANTS.into_iter().find(|name| self.others.get(*name).is_some_and(is_set)).map(String::from)
        }
    }
}

/// A folder's adapter, in the order of its [`AdapterLayout`].
pub struct PeftAdapter {
    pub lora: LoraSpec,
    pub parameters: Vec<f32>,
}

impl PeftAdapter {
    /// Every tensor of the folder must find its place in the model, and every place its tensor.
    pub fn read(folder: &Path, model: &Architecture) -> Result<Self, Finding> {
        let text = std::fs::read(folder.join(CONFIG)).map_err(|error| unusable(CONFIG, error))?;
        let config: PeftConfig = serde_json::from_slice(&text).map_err(|error| unusable(CONFIG, error))?;
        if let Some(setting) = config.unsupported_setting() {
            return Err(unusable(CONFIG, format!("it has {setting}, which Luthier does not implement")));
        }
        let is_pickled = !folder.join(WEIGHTS).exists() && folder.join(PICKLED_WEIGHTS).exists();
        let name = if is_pickled { PICKLED_WEIGHTS } else { WEIGHTS };
        let file = TensorFile::open(&folder.join(name)).map_err(|error| unusable(name, error))?;

        // The config may name its modules by a pattern; the tensors say which they are.
        let is_adapted = |module: &Module| file.contains(&tensor_name(&model.layer_path(0, module.path), true));
        let targets: Vec<String> = model.target_names(is_adapted).into_iter().map(String::from).collect();
        let unused = |tensor: &str| unusable(name, format!("the tensor {tensor} has no place in this model"));
        if targets.is_empty() {
            return Err(file.names().next().map_or_else(|| unusable(name, "it is empty"), unused));
        }
        let lora = LoraSpec {
            r: config.r,
            alpha: config.lora_alpha,
            dropout: config.lora_dropout,
            target_modules: TargetModules::Named(targets),
            use_rslora: config.use_rslora,
        };
        let layout = AdapterLayout::new(model, &lora)?;
        let places: BTreeSet<&str> = layout.factors.iter().map(|factor| factor.name.as_str()).collect();
        if let Some(tensor) = file.names().find(|tensor| !places.contains(tensor)) {
            return Err(unused(tensor));
        }
        let parameters = layout.read(&file, "").map_err(|error| unusable(name, error))?;
        if !parameters.iter().all(|value| value.is_finite()) {
            return Err(unusable(name, "it holds values that are not finite"));
        }
        Ok(Self { lora, parameters })
    }
}

fn unusable(file: &str, cause: impl Display) -> Finding {
    let remedy = "Give a plain LoRA adapter that PEFT saved for this model, with the same modules in every layer.";
    Finding::error("invalid_adapter", format!("the adapter cannot be used: {cause}"), remedy)
        .param("init_adapter")
        .file(file)
}
