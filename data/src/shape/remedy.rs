//! Mappings to paste, guessed from the columns' names and order.

use serde_json::Value;

use super::columns::ROW;
use super::fields::{Field, Fields};
use super::{ANSWER, CHOSEN, LABELS, MESSAGES, REJECTED, SYSTEM, TEXT, could_be_prompt, is_for_training, is_metadata};

const MAX_COLUMNS: usize = 12;
/// These lead up to an answer, so a prompt that held one would give the answer away.
const WORKING: &[&str] = &["thinking", "reasoning", "reasoning_content", "rationale", "explanation", "solution"];
/// So would these.
const VERDICTS: &[&str] = &["answers", "labels", "weight"];

pub fn for_row(fields: &Fields) -> String {
    if fields.names(MESSAGES) || fields.names(&["input_ids"]) {
        return "Give each row a filled list of messages that holds all that should be trained, and remove the rest."
            .into();
    }
    let mut columns: Vec<&Field> = fields.iter().filter(|field| !field.is_bookkeeping()).take(MAX_COLUMNS).collect();
    if columns.iter().filter(|field| !is_metadata(field)).count() > 1 || !fields.names(LABELS) {
        columns.retain(|field| !is_metadata(field));
    }
    if let [only] = columns[..]
        && only.value[0].is_object()
    {
        return "If that field holds the rows, save its list alone: as a JSON array, or as one row a line.".into();
    }
    let system = system_setting(&mut columns);
    let named_answer = [ANSWER, LABELS, &["answers"]].into_iter().find_map(|keys| remove(&mut columns, keys));
    let mut completion = Vec::new();
    if named_answer.is_some() {
        completion.extend(std::iter::from_fn(|| remove(&mut columns, WORKING)));
        columns.retain(|field| ![ANSWER, VERDICTS, CHOSEN, REJECTED].concat().contains(&&*field.key));
        if columns.iter().any(|field| is_for_training(&field.key) && !LABELS.contains(&&*field.key)) {
            columns.retain(|field| is_for_training(&field.key) && !LABELS.contains(&&*field.key));
        }
    }
    let Some(answer) = named_answer.or_else(|| columns.pop()) else {
        return "Give each row `messages`, or `prompt` and `completion`, or `text`.".into();
    };
    completion.push(answer);
    let as_text = |columns: &[&Field]| format!("`data: {{columns: {{text: {}}}}}`", template(columns));
    let nested = columns.iter().chain(&completion).any(|field| is_nested(field));
    let hint = if nested { " A part of a list or an object is read like {{ answers.text[0] }}." } else { "" };
    if columns.is_empty() {
        return format!("Add the missing column, or train on this as raw text with {}.{hint}", as_text(&completion));
    }
    let (prompt, completion) = (template(&columns), template(&completion));
    let mapping = format!("`data: {{columns: {{{system}prompt: {prompt}, completion: {completion}}}}}`");
    let raw = fields.iter().find(|field| TEXT.contains(&&*field.key));
    let raw = raw.map(|field| format!("; or train on the raw text alone with {}", as_text(&[field])));
    format!("Say in the spec what the columns mean, such as {mapping}{}.{hint}", raw.unwrap_or_default())
}

/// For DPO. Answers that have no telling names are taken to be the last two columns.
pub fn for_pair(fields: &Fields) -> String {
    let is_text = |field: &&Field| could_be_prompt(field) || (field.value.is_string() && is_for_training(&field.key));
    let mut columns: Vec<&Field> = fields.iter().filter(is_text).take(MAX_COLUMNS).collect();
    let system = system_setting(&mut columns);
    let (chosen, rejected) = (remove(&mut columns, CHOSEN), remove(&mut columns, REJECTED));
    let doubt = if chosen.or(rejected).is_none() { " Which column is the better answer is only a guess." } else { "" };
    match (rejected.or_else(|| columns.pop()), chosen.or_else(|| columns.pop())) {
        (Some(rejected), Some(chosen)) if !columns.is_empty() => {
            let (prompt, chosen, rejected) = (template(&columns), template(&[chosen]), template(&[rejected]));
            let mapping = format!("{system}prompt: {prompt}, chosen: {chosen}, rejected: {rejected}");
            format!("Say in the spec what the columns mean, such as `data: {{columns: {{{mapping}}}}}`.{doubt}")
        }
        _ => "Give each row `prompt`, `chosen` and `rejected`, or set `method: {type: supervised}`.".into(),
    }
}

fn is_nested(field: &Field) -> bool {
    field.value.is_array() || field.value.is_object()
}

fn remove<'a>(columns: &mut Vec<&'a Field>, keys: &[&str]) -> Option<&'a Field> {
    let index = keys.iter().find_map(|key| columns.iter().position(|field| field.key == *key))?;
    Some(columns.remove(index))
}

fn system_setting(columns: &mut Vec<&Field>) -> String {
    remove(columns, SYSTEM).map(|field| format!("system: {}, ", template(&[field]))).unwrap_or_default()
}

/// A quoted YAML string that joins the columns.
fn template(columns: &[&Field]) -> String {
    let expression = |field: &&Field| {
        let filter = if is_nested(field) { " | tojson" } else { "" };
        if field.key.is_ascii() && field.key.starts_with(char::is_alphabetic) {
            format!("{{{{ {}{filter} }}}}", field.key)
        } else {
            format!("{{{{ {ROW}[{}]{filter} }}}}", Value::from(field.name.trim()))
        }
    };
    Value::from(columns.iter().map(expression).collect::<Vec<_>>().join("\n\n")).to_string()
}
