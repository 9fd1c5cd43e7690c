//! Which template a job uses: the model's, the spec's, or one of ours.

use std::path::Path;
use std::{fs, io};

use luthier_spec::{ChatTemplate, Finding};
use serde_json::{Value, json};

use crate::report::quote;
use crate::tokenizer::{JOINS_MESSAGES, Tokenizer};

pub const TEMPLATE_FILE: &str = "chat_template.jinja";

/// Each built-in template is one of these headings, then builtin.jinja.
const PLAIN: &str = r#"{%- macro begin(role) %}{{ role | capitalize ~ ":\n" }}{% endmacro -%}
{%- macro end(role) %}{{ (eos_token if role == "assistant" else "") ~ "\n\n" }}{% endmacro -%}
{%- set call_begin, call_end = "Tool call: ", "" -%}
"#;
const CHATML: &str = r#"{%- macro begin(role) %}{{ "<|im_start|>" ~ role ~ "\n" }}{% endmacro -%}
{%- macro end(role) %}{{ "<|im_end|>\n" }}{% endmacro -%}
{%- set call_begin, call_end = "<tool_call>\n", "\n</tool_call>" -%}
"#;
const JOINED: &str = "{% for message in messages %}{{ message.content }}{% endfor %}";

pub struct Source {
    pub default: String,
    /// Some models keep a second template for rows with tools.
    pub tool_use: Option<String>,
    /// `chat_template: none`: the texts as they are, after the tokenizer's own BOS.
    pub joined: bool,
}

impl Source {
    pub fn choose(choice: &ChatTemplate, model_dir: &Path, tokenizer: &Tokenizer) -> Result<Self, Finding> {
        let only = |default: String| Self { default, tool_use: None, joined: false };
        let builtin = |heading: &str| {
            let bos = if tokenizer.prefix.is_empty() { "" } else { "{{- bos_token -}}\n" };
            only([heading, bos, include_str!("builtin.jinja")].concat())
        };
        let joined = || Self { joined: true, ..only(JOINED.into()) };
        Ok(match choice {
            ChatTemplate::None => joined(),
            ChatTemplate::Source(name) if name == "plain" => builtin(PLAIN),
            ChatTemplate::Source(name) if name == "chatml" => builtin(CHATML),
            ChatTemplate::Source(source) if source.contains("{{") => only(source.clone()),
            ChatTemplate::Source(name) => {
                let message = format!("{} is neither Jinja source nor a built-in template", quote(name));
                return Err(super::invalid_template(message));
            }
            ChatTemplate::Model => {
                let read = |name, file| {
                    from_model(model_dir, tokenizer, name, file)
                        .map_err(|error| super::invalid_template(format!("{file} cannot be read: {error}")))
                };
                let tool_use = read("tool_use", "additional_chat_templates/tool_use.jinja")?;
                let lacking = || if tokenizer.config.contains_key(JOINS_MESSAGES) { joined() } else { builtin(PLAIN) };
                Self { tool_use, ..read("default", TEMPLATE_FILE)?.map_or_else(lacking, only) }
            }
        })
    }

    /// As tokenizer_config.json holds it, with `prelude` before each template.
    pub fn to_config(&self, prelude: &str) -> Option<Value> {
        let default = [prelude, &self.default].concat();
        (!self.joined).then(|| match self.tool_use.as_ref().map(|tool_use| [prelude, tool_use].concat()) {
            None => json!(default),
            Some(tool_use) => {
                json!([{"name": "default", "template": default}, {"name": "tool_use", "template": tool_use}])
            }
        })
    }
}

/// The built-in template that is nearest to what the model knows.
pub fn nearest_builtin(tokenizer: &Tokenizer) -> &'static str {
    let ends_turns = tokenizer.first_stop("<|im_end|>").is_some();
    if ends_turns && tokenizer.special_tokens("<|im_start|>").next().is_some() { "chatml" } else { "plain" }
}

/// A template's own file wins over tokenizer_config.json.
fn from_model(model_dir: &Path, tokenizer: &Tokenizer, name: &str, file: &str) -> io::Result<Option<String>> {
    match fs::read_to_string(model_dir.join(file)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        source => return source.map(Some),
    }
    let source = match tokenizer.config.get("chat_template") {
        Some(Value::Array(list)) => list.iter().find(|entry| entry["name"] == name).map(|entry| &entry["template"]),
        single => single.filter(|_| name == "default"),
    };
    Ok(source.and_then(Value::as_str).map(str::to_owned))
}
