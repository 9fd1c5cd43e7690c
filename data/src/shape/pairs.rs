//! Preference pairs, as OpenAI, TRL and ShareGPT write them.

use luthier_spec::Finding;
use serde_json::Value;

use super::fields::Fields;
use super::{CHOSEN, Example, MESSAGES, PROMPT, REJECTED, SYSTEM, could_be_prompt, is_for_training, messages};
use crate::conversation::{Conversation, Message, Role};
use crate::report::invalid_row;

/// One side of a pair.
enum Side {
    Text(String),
    Messages(Vec<Value>),
}

pub fn pair(fields: &mut Fields, notes: &mut Vec<Finding>) -> Result<Example, Finding> {
    if has_unknown_prompt(fields) {
        return Err(super::not_a_pair(fields));
    }
    let (chosen, rejected) = (side(fields, CHOSEN)?, side(fields, REJECTED)?);
    // OpenAI keeps the prompt's fields one level down.
    if let Some(input) = fields.take_if_object(&["input"]) {
        fields.extend(input);
    }
    let has_prompt = fields.has(MESSAGES) || fields.has(PROMPT);
    let asks = has_prompt || fields.names(PROMPT) || fields.has(SYSTEM);
    let (prompt, sides) = match (chosen, rejected) {
        (Side::Text(chosen), Side::Text(rejected)) if !asks && begin_alike(&chosen, &rejected) => {
            let message = "The pair has no prompt, so it is trained as two raw texts, from where they differ";
            notes.push(Finding::warning("implicit_prompt", message, "To use the chat template, add a `prompt`."));
            return Ok(Example::TextPair([chosen, rejected]));
        }
        (Side::Messages(mut chosen), Side::Messages(mut rejected))
            if !chosen.iter().take(1).any(messages::is_answer) =>
        {
            pass_over_copies(fields, &chosen);
            // Each side is a whole conversation. The prompt is what they share, up to the last answer at most.
            let most = chosen.len().min(rejected.len()) - 1;
            let shared = chosen.iter().zip(&rejected).take(most).take_while(|(a, b)| a == b).count();
            let sides = [chosen.split_off(shared), rejected.split_off(shared)].map(Side::Messages);
            (shared_prompt(fields, chosen)?, sides)
        }
        _ if !has_prompt => return Err(invalid_row("empty_prompt", "The pair has no prompt", "Add a `prompt`")),
        (chosen, rejected) => (super::conversation(fields, super::question)?, [chosen, rejected]),
    };
    let [chosen, rejected] = sides.map(|side| match side {
        Side::Text(text) => Ok(vec![Message::new(Role::Assistant, text)]),
        Side::Messages(list) => messages::parse(list),
    });
    answered(prompt, [chosen?, rejected?])
}

/// Two conversations that go on from one prompt, in which only what follows the prompt is trained.
pub fn answered(mut prompt: Conversation, answers: [Vec<Message>; 2]) -> Result<Example, Finding> {
    let is_answer = |message: Option<&Message>| message.is_some_and(|message| message.role == Role::Assistant);
    if prompt.messages.is_empty() || !answers.iter().all(|side| is_answer(side.first()) && is_answer(side.last())) {
        let message = "The two sides are not two answers to one prompt";
        return Err(invalid_row("invalid_pair", message, "Let them differ only from an assistant message on"));
    }
    prompt.messages.iter_mut().for_each(|message| message.weighted = false);
    Ok(Example::Pair(answers.map(|answer| {
        let mut side = prompt.clone();
        side.messages.extend(answer);
        side
    })))
}

/// Whether two texts without a known prompt have a column beside them that says more than the start that they share.
fn has_unknown_prompt(fields: &Fields) -> bool {
    let text = |keys: &[&str]| fields.iter().find(|field| keys.contains(&&*field.key))?.value.as_str();
    let (Some(chosen), Some(rejected)) = (text(CHOSEN), text(REJECTED)) else { return false };
    let shared = chosen.bytes().zip(rejected.bytes()).take_while(|(a, b)| a == b).count();
    let others = fields.unused().filter(|field| !is_for_training(&field.key) && could_be_prompt(field));
    let longest = others.filter_map(|field| field.value.as_str()).map(str::len).max();
    !fields.names(MESSAGES) && !fields.names(PROMPT) && longest > Some(shared)
}

fn begin_alike(a: &str, b: &str) -> bool {
    a.split_whitespace().next() == b.split_whitespace().next()
}

fn side(fields: &mut Fields, keys: &[&str]) -> Result<Side, Finding> {
    if let Some(list) = fields.take_if_list(keys) {
        return Ok(Side::Messages(list));
    }
    if let Some(message) = fields.take_if_object(keys) {
        return Ok(Side::Messages(vec![message.into()]));
    }
    let missing = || invalid_row("empty_answer", format!("The pair has no {} answer", keys[0]), "Fill it in");
    fields.take_text(keys)?.map(Side::Text).ok_or_else(missing)
}

/// Published sets keep the chosen conversation, or its start, a second time.
fn pass_over_copies(fields: &mut Fields, chosen: &[Value]) {
    let copies = fields.unused().filter(|field| field.value.as_array().is_some_and(|list| chosen.starts_with(list)));
    for key in copies.map(|field| field.key.clone()).collect::<Vec<_>>() {
        fields.read(&key);
    }
}

fn shared_prompt(fields: &mut Fields, shared: Vec<Value>) -> Result<Conversation, Finding> {
    let turns = super::with_system(fields, messages::parse(shared)?)?;
    Ok(Conversation { messages: turns, tools: super::tools(fields, false)? })
}
