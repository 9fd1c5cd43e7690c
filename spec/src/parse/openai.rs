//! OpenAI's spellings of our settings: `method.<type>.hyperparameters` and `learning_rate_multiplier`.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::fields::wrong_type;
use crate::validate::{conflict, not_for_method, unsupported};
use crate::{Finding, Hyperparameters, JobSpec, MethodType};

const MULTIPLIER: &str = "learning_rate_multiplier";

/// The spec as JSON, with the hyperparameters also where OpenAI's clients look for them.
pub(crate) fn mirror(spec: &JobSpec) -> Value {
    let mut value = json!(spec);
    let default_rate = Hyperparameters::defaults(spec.method.kind).learning_rate;
    value["hyperparameters"][MULTIPLIER] = json!(spec.hyperparameters.learning_rate / default_rate);
    value["method"][spec.method.kind.to_string()] = json!({ "hyperparameters": value["hyperparameters"] });
    value
}

/// Runs before fields are checked, so that another method is refused as such and not for its own settings.
pub(super) fn check_method(fields: &Map<String, Value>) -> Result<(), Finding> {
    match fields.get("method").and_then(|method| method["type"].as_str()) {
        Some(kind @ "reinforcement") => Err(unsupported("method.type", kind, "Use `supervised` or `dpo`.")),
        _ => Ok(()),
    }
}

/// Rewrites OpenAI's spellings as ours, and fills in the defaults that depend on the method. A setting may be written
/// both ways if the two agree.
pub(super) fn absorb(fields: &mut Map<String, Value>) -> Result<(), Finding> {
    if fields.remove("integrations").is_some_and(|integrations| integrations != json!([])) {
        return Err(unsupported("integrations", "any entry", "Leave it out; metrics are in the job's events."));
    }
    let method = fields.get("method").cloned().unwrap_or_default();
    let kind = Option::<MethodType>::deserialize(&method["type"]);
    let kind = kind.map_err(|error| wrong_type("method.type", &error.to_string()))?.unwrap_or_default();
    let (section, defaults) = (kind.to_string(), Hyperparameters::defaults(kind));
    let mut sections = method.as_object().into_iter().flat_map(Map::keys);
    if let Some(other) = sections.find(|name| **name != "type" && **name != section) {
        return Err(not_for_method(&format!("method.{other}"), kind));
    }
    let ours = fields.entry("hyperparameters").or_insert(json!({}));
    for (name, value) in method[&section]["hyperparameters"].as_object().into_iter().flatten() {
        set(ours, name, value.clone(), &format!("method.{section}.hyperparameters.{name}"))?;
    }
    if let Some(multiplier) = ours.get(MULTIPLIER) {
        let path = format!("hyperparameters.{MULTIPLIER}");
        let multiplier = multiplier.as_f64().filter(|multiplier| *multiplier > 0.0);
        let multiplier = multiplier.ok_or_else(|| wrong_type(&path, "expected a number above 0, or auto"))?;
        set(ours, "learning_rate", json!(multiplier * defaults.learning_rate), &path)?;
    }
    for (name, default) in [("learning_rate", Some(defaults.learning_rate)), ("beta", defaults.beta)] {
        if ours[name].is_null() {
            ours[name] = json!(default);
        }
    }
    Ok(())
}

fn set(hyperparameters: &mut Value, name: &str, value: Value, source: &str) -> Result<(), Finding> {
    let slot = &mut hyperparameters[name];
    let agree = match (slot.as_f64(), value.as_f64()) {
        (Some(a), Some(b)) => (a - b).abs() <= 1e-12 * a.abs(),
        _ => *slot == value,
    };
    if slot.is_null() {
        *slot = value;
    } else if !agree {
        let message = format!("`hyperparameters.{name}` is {slot}, but `{source}` makes it {value}");
        return Err(conflict(source, message, "Keep only one of the two."));
    }
    Ok(())
}
