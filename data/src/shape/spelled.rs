//! Messages that a row holds as text, which is the only way that a table's cell can.

use luthier_spec::Finding;

use super::fields::Fields;
use super::{ANSWER, CHOSEN, PROMPT, REJECTED};
use crate::report::quote;

/// Parses them where the whole exchange is written so. A prompt alone may be a transcript to judge, and stays text.
pub fn parse_messages(fields: &mut Fields, pairs: bool, notes: &mut Vec<Finding>) -> Result<(), Finding> {
    let mut spelled = |keys| fields.get_mut(keys).and_then(|field| field.value.as_str()).is_some_and(spells_messages);
    let whole_exchange = if pairs { spelled(CHOSEN) } else { spelled(PROMPT) && spelled(ANSWER) };
    for keys in [PROMPT, ANSWER, CHOSEN, REJECTED] {
        let Some(field) = fields.get_mut(keys) else { continue };
        let Some(text) = field.value.as_str().filter(|text| spells_messages(text)) else { continue };
        if whole_exchange {
            field.value = serde_json::from_str(text).map_err(|_| {
                let message = format!("{} holds messages that are not JSON: {}", quote(&field.name), quote(text));
                let remedy =
                    "Save the rows as JSON Lines: pandas writes a list into a table's cell in Python's syntax.";
                Finding::error("invalid_field", message, remedy)
            })?;
        } else {
            let message = format!("{} spells out messages, and is trained as that text", quote(&field.name));
            let remedy = "Unless that is meant, give the row a list of `messages`.";
            notes.push(Finding::warning("messages_as_text", message, remedy));
        }
    }
    Ok(())
}

/// In JSON or in Python's syntax.
fn spells_messages(text: &str) -> bool {
    if !text.trim_start().starts_with(['[', '{']) {
        return false;
    }
    let parts: Vec<&str> = text.split(['"', '\'']).map(str::trim).collect();
    parts.windows(3).any(|part| matches!(part, ["role" | "from", ":", "user" | "assistant" | "human" | "gpt"]))
}
