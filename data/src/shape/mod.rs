//! Recognises what a row's fields mean, and makes sure that none meant for training is passed over.

mod columns;
mod fields;
mod messages;
mod pairs;
mod ready;
mod remedy;
mod spelled;

use chrono::NaiveDate;
use luthier_spec::{Finding, JobSpec, MethodType};
use serde_json::Value;

use crate::conversation::{Conversation, Message, Role};
use crate::dataset::Tokens;
use crate::limits;
use crate::report::{invalid_row, quote, quote_all};
use columns::Mapping;
use fields::{Field, Fields, normalise};

// Field names, by what they hold. The first that a row has is used.
const MESSAGES: &[&str] = &["messages", "conversations", "conversation"];
const SYSTEM: &[&str] = &["system", "system_prompt", "system_message"];
const PROMPT: &[&str] = &["instruction", "prompt", "question", "query", "problem", "user", "input"];
/// Alpaca's second half of the prompt.
const DETAIL: &[&str] = &["input", "context"];
const ANSWER: &[&str] = &["completion", "output", "response", "answer", "assistant", "solution"];
const TEXT: &[&str] = &["text"];
const CHOSEN: &[&str] = &["chosen", "preferred_output", "chosen_response", "preferred"];
const REJECTED: &[&str] = &["rejected", "non_preferred_output", "rejected_response", "non_preferred"];
/// These look meant for training too, so a row whose shape has no use for one is refused.
#[rustfmt::skip]
const OTHER_TRAINING: &[&str] = &[
    "answers", "audio", "audios", "choices", "documents", "explanation", "functions", "history", "image", "images",
    "input_ids", "label", "labels", "options", "passage", "rationale", "reasoning", "reasoning_content", "target",
    "thinking", "tools", "video", "videos", "weight",
];
/// Columns that are likely the answer, when none has an answer's name.
const LABELS: &[&str] = &["label", "target", "category", "intent", "class", "sentiment", "summary", "translation"];
/// These are passed over without a word.
const BOOKKEEPING: &[&str] =
    &["", "#", "id", "idx", "index", "index_level_0", "parallel_tool_calls", "unnamed_0", "uuid"];
/// These describe a row and are no part of it. So do most names that end in `_id` or `_at`.
#[rustfmt::skip]
const METADATA: &[&str] = &[
    "author", "date", "dump", "file_path", "lang", "language", "language_score", "license", "meta", "metadata",
    "source", "split", "timestamp", "token_count", "url",
];

pub enum Example {
    Conversation(Conversation),
    Text(String),
    Tokens(Tokens),
    /// The chosen side, then the rejected one.
    Pair([Conversation; 2]),
    /// Two raw texts that begin with the same prompt.
    TextPair([String; 2]),
}

#[derive(Default)]
pub struct Shapes {
    mapping: Option<Mapping>,
    /// Whether the job trains on preference pairs.
    pub pairs: bool,
}

impl Shapes {
    pub fn new(spec: &JobSpec, date: NaiveDate) -> Result<Self, Finding> {
        let pairs = spec.method.kind == MethodType::Dpo;
        let mapping = spec.data.columns.as_ref().map(|columns| Mapping::new(columns, pairs, date)).transpose()?;
        Ok(Self { mapping, pairs })
    }

    /// Whether a table's cell reads as the name of a column, which is how its header is found.
    pub fn knows_column(&self, name: &str) -> bool {
        let name = normalise(name);
        is_for_training(&name) || self.mapping.as_ref().is_some_and(|mapping| mapping.reads(&name))
    }

    pub fn recognise(&self, row: Vec<(String, Value)>, notes: &mut Vec<Finding>) -> Result<Example, Finding> {
        let mut fields = Fields::new(row)?;
        if self.mapping.is_none() {
            spelled::parse_messages(&mut fields, self.pairs, notes)?;
        }
        let example = match &self.mapping {
            Some(mapping) => mapping.apply(&mut fields)?,
            None if self.pairs && (fields.names(CHOSEN) || fields.names(REJECTED)) => pairs::pair(&mut fields, notes)?,
            None if self.pairs => return Err(not_a_pair(&fields)),
            None => by_names(&mut fields)?,
        };
        match &example {
            Example::Conversation(conversation) => messages::check(conversation, notes)?,
            Example::Pair(sides) => sides.iter().try_for_each(|side| messages::check(side, notes))?,
            Example::Text(_) | Example::Tokens(_) | Example::TextPair(_) => {}
        }
        self.check_unused(&fields, &example, notes)?;
        Ok(example)
    }

    fn check_unused(&self, fields: &Fields, example: &Example, notes: &mut Vec<Finding>) -> Result<(), Finding> {
        let unused: Vec<_> =
            fields.unused().filter(|field| !field.is_bookkeeping() && !repeats(&field.value, example)).collect();
        // Beside raw text, any other column may be the label that the user wants to teach.
        let raw_text = matches!(example, Example::Text(_));
        let meant = unused.iter().find(|field| (raw_text && !is_metadata(field)) || is_for_training(&field.key));
        if let Some(field) = meant.filter(|_| self.mapping.is_none()) {
            let message = format!("{} looks meant for training, and would be ignored", quote(&field.name));
            let remedy = if self.pairs { remedy::for_pair(fields) } else { remedy::for_row(fields) };
            return Err(Finding::error("unused_column", message, remedy).param("data.columns"));
        }
        if !unused.is_empty() {
            let message = format!("Not trained: {}", quote_all(unused.iter().map(|field| &*field.name)));
            notes.push(Finding::warning("ignored_column", message, "To train on a column, name it in data.columns."));
        }
        Ok(())
    }
}

/// A conversation that awaits its answer, from the `messages` and `tools` of a request.
pub fn request(messages: &Value, tools: Option<&Value>) -> Result<Conversation, Finding> {
    let invalid = |message: String| {
        Finding::error("invalid_message", message, "Send text messages as OpenAI's API takes them.").param("messages")
    };
    let list = messages.as_array().filter(|list| (1..limits::MESSAGES).contains(&list.len()));
    let list = list.ok_or_else(|| invalid(format!("`messages` is not a list of 1 to {}", limits::MESSAGES - 1)))?;
    let messages = messages::parse(list.clone()).map_err(|finding| invalid(finding.message))?;
    Ok(Conversation { messages, tools: tools.and_then(Value::as_array).cloned().unwrap_or_default() })
}

fn not_a_pair(fields: &Fields) -> Finding {
    let names = quote_all(fields.iter().map(|field| &*field.name));
    let message = format!("The job's method is dpo, and the fields {names} are not a preference pair");
    Finding::error("not_a_pair", message, remedy::for_pair(fields)).param("data.columns")
}

fn is_for_training(key: &str) -> bool {
    [MESSAGES, SYSTEM, PROMPT, DETAIL, ANSWER, TEXT, CHOSEN, REJECTED, OTHER_TRAINING]
        .iter()
        .any(|keys| keys.contains(&key))
}

fn is_metadata(field: &Field) -> bool {
    let key = &*field.key;
    let is_id = key.strip_suffix("_id").is_some_and(|stem| !LABELS.contains(&stem));
    field.is_bookkeeping() || METADATA.contains(&key) || is_id || key.ends_with("_at")
}

/// Text that is not a score.
fn could_be_prompt(field: &Field) -> bool {
    field.value.as_str().is_some_and(|text| text.trim().parse::<f64>().is_err()) && !is_metadata(field)
}

/// Published sets often keep a copy of the first question, or of the whole exchange, in a column of its own.
fn repeats(value: &Value, example: &Example) -> bool {
    let (Example::Conversation(conversation) | Example::Pair([conversation, _])) = example else { return false };
    let Some(text) = value.as_str() else { return false };
    let contents = || conversation.messages.iter().map(|message| message.content.trim());
    contents().any(|content| content == text.trim()) || contents().flat_map(str::lines).all(|line| text.contains(line))
}

fn by_names(fields: &mut Fields) -> Result<Example, Finding> {
    if fields.names(CHOSEN) && fields.names(REJECTED) && !fields.has(ANSWER) {
        let message = "The row is a preference pair, and the job's method is supervised";
        return Err(Finding::error("preference_pairs", message, "Set `method: {type: dpo}`.").param("method"));
    }
    if fields.has(&["input_ids"]) {
        return ready::tokens(fields).map(Example::Tokens);
    }
    let has_exchange = fields.names(PROMPT) && fields.names(ANSWER);
    if fields.has(MESSAGES) || (has_exchange && (fields.has(PROMPT) || fields.has(ANSWER))) {
        return conversation(fields, exchange).map(Example::Conversation);
    }
    // A row's only list of messages is its conversation, under any name.
    let lists = fields.unused().filter(|field| !is_for_training(&field.key) && messages::are_messages(&field.value));
    if let [key] = &lists.map(|field| field.key.clone()).collect::<Vec<_>>()[..]
        && let Some(field) = fields.get_mut(&[key])
    {
        field.key = MESSAGES[0].into();
        return conversation(fields, exchange).map(Example::Conversation);
    }
    if fields.names(TEXT) {
        return Ok(Example::Text(fields.take_text(TEXT)?.unwrap_or_default()));
    }
    let message = format!("No known row shape has the fields {}", quote_all(fields.iter().map(|field| &*field.name)));
    Err(Finding::error("unknown_columns", message, remedy::for_row(fields)).param("data.columns"))
}

/// A row without a list of messages has its turns read by `otherwise`.
fn conversation(
    fields: &mut Fields,
    otherwise: fn(&mut Fields, &mut Vec<Message>) -> Result<(), Finding>,
) -> Result<Conversation, Finding> {
    let (mut turns, mut sharegpt) = (Vec::new(), false);
    if let Some(list) = fields.take_list(MESSAGES)? {
        sharegpt = list.iter().any(|message| message.get("from").is_some());
        turns.extend(messages::parse(list)?);
    } else {
        otherwise(fields, &mut turns)?;
    }
    Ok(Conversation { messages: with_system(fields, turns)?, tools: tools(fields, sharegpt)? })
}

/// Published sets often have the system prompt both as a column and as the first message.
fn with_system(fields: &mut Fields, mut turns: Vec<Message>) -> Result<Vec<Message>, Finding> {
    let own = turns.first().filter(|first| first.role == Role::System).map(|first| first.content.trim());
    if let Some(system) = fields.take_text(SYSTEM)?.filter(|system| Some(system.trim()) != own) {
        turns.insert(0, Message::new(Role::System, system));
    }
    Ok(turns)
}

/// ShareGPT's tools, and OpenAI's older `functions`, are bare schemas.
fn tools(fields: &mut Fields, sharegpt: bool) -> Result<Vec<Value>, Finding> {
    let bare = sharegpt || fields.has(&["functions"]);
    let mut tools = fields.take_list(&["tools", "functions"])?.unwrap_or_default();
    for tool in tools.iter_mut().filter(|tool| bare && tool.get("function").is_none()) {
        *tool = serde_json::json!({"type": "function", "function": tool.take()});
    }
    Ok(tools)
}

/// A prompt and its answer, each a text or, as TRL has it, a list of messages.
fn exchange(fields: &mut Fields, turns: &mut Vec<Message>) -> Result<(), Finding> {
    question(fields, turns)?;
    match fields.take_if_list(ANSWER) {
        Some(list) => turns.extend(messages::parse(list)?),
        None => turns.push(Message::new(Role::Assistant, fields.take_text(ANSWER)?.unwrap_or_default())),
    }
    Ok(())
}

fn question(fields: &mut Fields, turns: &mut Vec<Message>) -> Result<(), Finding> {
    for pair in fields.take_list(&["history"])?.unwrap_or_default() {
        let (question, answer): (String, String) = serde_json::from_value(pair).map_err(|_| {
            invalid_row("invalid_field", "`history` is not a list of pairs", "Write it as [[question, answer], ...]")
        })?;
        turns.extend([Message::new(Role::User, question), Message::new(Role::Assistant, answer)]);
    }
    if let Some(list) = fields.take_if_list(PROMPT) {
        turns.extend(messages::parse(list)?.into_iter().map(|message| Message { weighted: false, ..message }));
    } else {
        let parts: Vec<String> = [fields.take_text(PROMPT)?, fields.take_text(DETAIL)?].into_iter().flatten().collect();
        turns.push(prompt(parts.join("\n\n"))?);
    }
    Ok(())
}

fn prompt(text: String) -> Result<Message, Finding> {
    if text.trim().is_empty() {
        return Err(invalid_row("empty_prompt", "The row's prompt is empty", "Fill it in"));
    }
    Ok(Message::new(Role::User, text))
}
