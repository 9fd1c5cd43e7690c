//! Messages as OpenAI and ShareGPT write them.

use luthier_spec::Finding;
use serde_json::{Map, Value};

use super::fields::is_filled;
use crate::conversation::{Conversation, Message, Role, ToolCall};
use crate::limits;
use crate::report::{invalid_row, quote};

/// Fields that templates read, or that say nothing about training.
const EXPECTED_FIELDS: &[&str] = &["name", "tool_call_id", "id", "annotations"];

pub fn parse(list: Vec<Value>) -> Result<Vec<Message>, Finding> {
    let numbered = |(index, value)| {
        message(value).map_err(|mut finding| {
            finding.message = format!("Message {} {}", index + 1, finding.message);
            finding
        })
    };
    list.into_iter().enumerate().map(numbered).collect()
}

pub fn is_answer(value: &Value) -> bool {
    message(value.clone()).is_ok_and(|message| message.role == Role::Assistant)
}

pub fn are_messages(value: &Value) -> bool {
    value.as_array().is_some_and(|list| list.iter().all(|item| message(item.clone()).is_ok()))
}

pub fn check(conversation: &Conversation, notes: &mut Vec<Finding>) -> Result<(), Finding> {
    let messages = &conversation.messages;
    if messages.len() > limits::MESSAGES {
        let cause = format!("The row has {} messages, and the limit is {}", messages.len(), limits::MESSAGES);
        return Err(invalid_row("too_many_messages", cause, "Split the conversation"));
    }
    let mut answers = messages.iter().filter(|message| message.role == Role::Assistant).peekable();
    if answers.peek().is_none() {
        return Err(invalid_row("no_answer", "The row has no assistant message", "Add the answer"));
    }
    if answers.any(|answer| answer.calls.is_empty() && answer.content.trim().is_empty()) {
        return Err(invalid_row("empty_answer", "An answer is empty", "Fill it in"));
    }
    if !conversation.tools.iter().all(Value::is_object) {
        return Err(invalid_row("invalid_field", "A tool is not a JSON object", "Describe each tool by its schema"));
    }
    if messages.iter().any(|message| message.role == Role::User && message.content.trim().is_empty()) {
        notes.push(Finding::warning("empty_message", "A user message is empty", "Fill it in, unless that is meant."));
    }
    let mut others = messages.iter().flat_map(|message| message.other.keys());
    if let Some(name) = others.find(|name| !EXPECTED_FIELDS.contains(&name.as_str())) {
        let cause = format!("A message has the field {}, which is trained only if the template writes it", quote(name));
        notes.push(Finding::warning("unknown_message_field", cause, "Move what should be trained into `content`."));
    }
    Ok(())
}

/// `cause` continues "Message 3 ...".
fn invalid(cause: impl Into<String>, remedy: &str) -> Finding {
    invalid_row("invalid_message", cause, remedy)
}

/// Removes all of these names for one thing, and gives the first one's value.
fn take(object: &mut Map<String, Value>, names: &[&str]) -> Option<Value> {
    names.iter().filter_map(|name| object.shift_remove(*name)).reduce(|first, _| first)
}

/// The same for what is trained: a name that holds nothing gives way, and two that differ are an error.
fn take_trained(object: &mut Map<String, Value>, names: &[&str]) -> Result<Option<Value>, Finding> {
    let mut taken: Option<(&str, Value)> = None;
    for (name, value) in names.iter().filter_map(|name| Some((*name, object.shift_remove(*name)?))) {
        match taken.as_ref().filter(|(_, first)| is_filled(first)) {
            None => taken = Some((name, value)),
            Some((other, first)) if is_filled(&value) && value != *first => {
                return Err(invalid(format!("has both `{other}` and `{name}`"), "Keep one of them"));
            }
            Some(_) => {}
        }
    }
    Ok(taken.map(|(_, value)| value))
}

fn message(value: Value) -> Result<Message, Finding> {
    const SHAPE: &str = r#"Write each message as {"role": ..., "content": ...}"#;
    let Value::Object(mut object) = value else { return Err(invalid("is not an object", SHAPE)) };
    object.retain(|_, value| !value.is_null());
    let Some(Value::String(speaker)) = take(&mut object, &["role", "from"]) else {
        return Err(invalid("has no role", SHAPE));
    };
    let speaker = speaker.trim().to_lowercase();
    let role = match speaker.as_str() {
        "system" | "developer" => Role::System,
        "user" | "human" => Role::User,
        "assistant" | "gpt" | "chatgpt" | "bot" | "model" | "function_call" => Role::Assistant,
        "tool" | "function" | "observation" | "function_response" | "ipython" => Role::Tool,
        _ => return Err(invalid(format!("has the role {}", quote(&speaker)), "Use system, user, assistant or tool")),
    };

    let content = take_trained(&mut object, &["content", "value", "refusal"])?;
    let (content, calls) = match speaker.as_str() {
        "function_call" => (None, content),
        _ => (content, take_trained(&mut object, &["tool_calls", "function_call"])?),
    };
    let calls = calls.map(tool_calls).transpose()?.unwrap_or_default();
    if content.is_none() && calls.is_empty() {
        return Err(invalid("has no content", SHAPE));
    }
    let reasoning = take_trained(&mut object, &["reasoning_content", "thinking", "reasoning"])?;
    let weighted = match take(&mut object, &["weight", "train", "loss"]) {
        None => true,
        Some(Value::Bool(weighted)) => weighted,
        Some(weight) if matches!(weight.as_f64(), Some(0.0 | 1.0)) => weight.as_f64() == Some(1.0),
        Some(weight) => return Err(invalid(format!("has the weight {}", quote(&weight.to_string())), "Use 0 or 1")),
    };
    Ok(Message { role, content: text(content)?, reasoning: text(reasoning)?, calls, weighted, other: object })
}

/// A string, or a list of parts, which are joined.
fn text(content: Option<Value>) -> Result<String, Finding> {
    let not_text = || invalid("has content that is not text", "Write it as a string");
    let part = |part: Value| match part {
        Value::String(text) => Ok(text),
        _ => match part["type"].as_str().unwrap_or("text") {
            "text" | "input_text" | "output_text" => part["text"].as_str().map(str::to_owned).ok_or_else(not_text),
            kind => {
                let cause = format!("has a part of type {}, and only text can be trained", quote(kind));
                Err(invalid_row("unsupported_content", cause, "Remove the part"))
            }
        },
    };
    match content {
        None => Ok(String::new()),
        Some(Value::Array(parts)) => parts.into_iter().map(part).collect(),
        Some(Value::String(text)) => Ok(text),
        Some(Value::Number(number)) => Ok(number.to_string()),
        Some(_) => Err(not_text()),
    }
}

/// One call or a list of them, perhaps as JSON text.
fn tool_calls(calls: Value) -> Result<Vec<ToolCall>, Finding> {
    match parsed(calls, "a tool call")? {
        Value::Array(calls) => calls.into_iter().map(tool_call).collect(),
        call => Ok(vec![tool_call(call)?]),
    }
}

fn tool_call(call: Value) -> Result<ToolCall, Finding> {
    const SHAPE: &str = r#"Write each call as {"type": "function", "function": {"name": ..., "arguments": {...}}}"#;
    let function = call.get("function").unwrap_or(&call);
    let name = function["name"].as_str().filter(|name| !name.trim().is_empty());
    let name = name.ok_or_else(|| invalid("has a tool call without a name", SHAPE))?.to_owned();
    let arguments = match function.get("arguments").or(function.get("parameters")).or(function.get("args")) {
        Some(arguments) if !arguments.is_null() && arguments != "" => parsed(arguments.clone(), "tool arguments")?,
        _ => Map::new().into(),
    };
    if !arguments.is_object() {
        return Err(invalid("has tool arguments that are not a JSON object", SHAPE));
    }
    if has_rounded_integer(&arguments) {
        return Err(invalid("has a tool argument with more digits than 64 bits hold", "Write it as a string"));
    }
    Ok(ToolCall { id: call.get("id").filter(|id| !id.is_null()).cloned(), name, arguments })
}

/// An integer past 64 bits is read as a float. One that was written as a float, such as 6.022e23, has few digits.
fn has_rounded_integer(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_rounded_integer),
        Value::Object(fields) => fields.values().any(has_rounded_integer),
        _ => value
            .as_f64()
            .filter(|_| value.is_f64())
            .is_some_and(|number| number.abs() >= i64::MAX as f64 && format!("{number:.11e}").parse() != Ok(number)),
    }
}

fn parsed(value: Value, what: &str) -> Result<Value, Finding> {
    let Value::String(text) = value else { return Ok(value) };
    serde_json::from_str(&text).map_err(|error| invalid(format!("has invalid JSON in {what}: {error}"), "Correct it"))
}
