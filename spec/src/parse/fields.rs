//! Which fields exist, and what to say about one that does not.

use std::sync::LazyLock;

use serde_json::{Map, Value, json};

use crate::{Columns, Finding, JobSpec};

/// Every field that a user may write, holding its default. An empty object takes any keys.
static KNOWN: LazyLock<Value> = LazyLock::new(|| {
    let mut spec = JobSpec::new("", "");
    spec.data.columns = Some(Columns::default());
    let mut known = super::openai::mirror(&spec);
    known["method"]["dpo"] = known["method"]["supervised"].clone();
    known["integrations"] = json!([]);
    known
});

/// What other trainers call our settings.
const SYNONYMS: [(&str, &str); 13] = [
    ("base_model", "model"),
    ("dataset", "training_file"),
    ("epochs", "hyperparameters.n_epochs"),
    ("gradient_accumulation_steps", "hyperparameters.batch_size"),
    ("lora_alpha", "lora.alpha"),
    ("lora_dropout", "lora.dropout"),
    ("lora_r", "lora.r"),
    ("lr", "hyperparameters.learning_rate"),
    ("num_train_epochs", "hyperparameters.n_epochs"),
    ("per_device_train_batch_size", "hyperparameters.batch_size"),
    ("rank", "lora.r"),
    ("resume_from_checkpoint", "resume_from"),
    ("save_steps", "checkpoint.every_steps"),
];

/// Refuses unknown fields, and removes those that only ask for the default.
pub(super) fn tidy(fields: &mut Map<String, Value>) -> Result<(), Finding> {
    super::openai::check_method(fields)?;
    tidy_section(fields, &KNOWN, "")
}

fn tidy_section(fields: &mut Map<String, Value>, known: &Value, prefix: &str) -> Result<(), Finding> {
    for (name, value) in fields.iter_mut() {
        match (known.get(name), value) {
            // OpenAI's job objects hold null for the methods that are not in use.
            (None, Value::Null) if prefix == "method." => {}
            (None, _) => return Err(unknown_field(prefix, name)),
            (Some(known), Value::Object(section)) if is_section(known) => {
                tidy_section(section, known, &format!("{prefix}{name}."))?;
            }
            (Some(known), value) if is_section(known) && !value.is_null() => {
                return Err(wrong_type(&format!("{prefix}{name}"), "expected a mapping of fields"));
            }
            _ => {}
        }
    }
    fields.retain(|_, value| !(value.is_null() || prefix.ends_with("hyperparameters.") && value == "auto"));
    Ok(())
}

fn is_section(known: &Value) -> bool {
    known.as_object().is_some_and(|fields| !fields.is_empty())
}

fn unknown_field(prefix: &str, name: &str) -> Finding {
    // Bounds both the message and the quadratic search below.
    let name: String = name.chars().take(80).collect();
    let nearest = match SYNONYMS.iter().find(|(theirs, _)| *theirs == name) {
        Some((_, ours)) => (*ours).to_owned(),
        None => nearest_field(prefix, &name.to_lowercase()),
    };
    let path = format!("{prefix}{name}");
    Finding::error("unknown_field", format!("Unknown field `{path}`"), format!("Did you mean `{nearest}`?")).param(path)
}

/// The known field with the most similar name, in any section but with a bias towards the one where it was written.
fn nearest_field(prefix: &str, name: &str) -> String {
    let mut nearest = (f64::MIN, String::new());
    let mut sections = std::collections::VecDeque::from([(String::new(), &*KNOWN)]);
    while let Some((section, known)) = sections.pop_front() {
        for (candidate, value) in known.as_object().into_iter().flatten() {
            let score = strsim::jaro_winkler(name, candidate) + if section == prefix { 0.05 } else { 0.0 };
            if score > nearest.0 {
                nearest = (score, format!("{section}{candidate}"));
            }
            sections.push_back((format!("{section}{candidate}."), value));
        }
    }
    nearest.1
}

pub(super) fn wrong_type(path: &str, cause: &str) -> Finding {
    let default = path.split('.').fold(&*KNOWN, |known, name| &known[name]);
    let remedy = match default {
        Value::String(text) if text.is_empty() => "Write it as text.".to_owned(),
        Value::Null | Value::Object(_) => "Correct it, or leave it out.".to_owned(),
        // Its default depends on the method.
        _ if path == "hyperparameters.learning_rate" => "Correct it, or leave it out.".to_owned(),
        _ => format!("Correct it, or leave it out for the default, {default}."),
    };
    let cause =
        [("u32", "a whole number"), ("u64", "a whole number"), ("usize", "a whole number"), ("f64", "a number")]
            .iter()
            .find_map(|(rust, plain)| Some(format!("{}{plain}", cause.strip_suffix(rust)?)))
            .unwrap_or_else(|| cause.replace("unknown variant", "unknown choice"));
    Finding::error("invalid_value", format!("`{path}` is wrong: {cause}"), remedy).param(path)
}
