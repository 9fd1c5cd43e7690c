//! What makes two runs the same job.

use std::collections::BTreeMap;

use luthier_spec::Finding;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_128;

use crate::Prepared;

pub const WEIGHTS: &str = "the model's weights";

pub fn digest(bytes: &[u8]) -> String {
    format!("{:032x}", xxh3_128(bytes))
}

/// What must not change between a checkpoint and its resumption, by the name that an error gives it.
/// A later release may add entries; one that a checkpoint lacks is not compared.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity(BTreeMap<String, Value>);

impl Identity {
    pub fn new(prepared: &Prepared) -> Self {
        let (spec, model) = (&prepared.job.spec, &prepared.model);
        let start = prepared.start.as_ref().map(|start| digest(bytemuck::cast_slice(&start.parameters)));
        let origin = prepared.origin.as_ref().map(|origin| digest(bytemuck::cast_slice(origin.parameters())));
        let mut entries = BTreeMap::from(
            [
                ("seed", json!(spec.seed)),
                ("method.type", json!(spec.method.kind)),
                ("precision", json!(spec.precision)),
                ("quantization", json!(spec.quantization)),
                ("init_adapter", json!(start)),
                ("resume_from", json!(origin)),
                ("the training data", json!(prepared.training.fingerprint())),
                ("the validation data", json!(prepared.validation.as_ref().map(|data| data.fingerprint()))),
                ("data.shuffle", json!(spec.data.shuffle)),
                ("evaluation.holdout", json!(spec.evaluation.holdout)),
                ("the model's config", model.identity()),
            ]
            .map(|(name, value)| (name.to_string(), value)),
        );
        for (group, fields) in [("hyperparameters", json!(spec.hyperparameters)), ("lora", json!(spec.lora))] {
            let fields = fields.as_object().into_iter().flatten();
            entries.extend(fields.map(|(name, value)| (format!("{group}.{name}"), value.clone())));
        }
        Self(entries)
    }

    pub fn add_weights(&mut self, fingerprint: u128) {
        self.0.insert(WEIGHTS.into(), json!(format!("{fingerprint:032x}")));
    }

    pub fn is_dpo(&self) -> bool {
        self.0.get("method.type").is_some_and(|method| method == "dpo")
    }

    pub fn has_init_adapter(&self) -> bool {
        self.0.get("init_adapter").is_some_and(|digest| !digest.is_null())
    }

    /// The names of what differs.
    pub fn changes_since(&self, earlier: &Self) -> Vec<&str> {
        let changed = self.0.iter().filter(|(name, value)| earlier.0.get(*name).is_some_and(|before| before != *value));
        changed.map(|(name, _)| name.as_str()).collect()
    }

    /// The same for a job that takes its adapter from another's checkpoint. Only DPO still reads `init_adapter` then.
    pub fn changes_since_origin(&self, origin: &Self) -> Vec<&str> {
        let is_dpo = self.is_dpo();
        let matters =
            |name: &&str| !name.starts_with("lora.") && *name != "resume_from" && (is_dpo || *name != "init_adapter");
        self.changes_since(origin).into_iter().filter(matters).collect()
    }

    pub fn check_against(&self, earlier: &Self) -> Result<(), Finding> {
        let changed = self.changes_since(earlier);
        if changed.is_empty() {
            return Ok(());
        }
        let message = format!("the run cannot be resumed: {} changed since its checkpoint", changed.join(", "));
        Err(Finding::error("resume_mismatch", message, "Undo the change, or start a new run in another folder."))
    }
}
