//! Chat templates: a conversation's text as transformers renders it, and where the answers lie in it.

mod answers;
mod defaults;
pub mod jinja;
mod marks;
mod source;

use std::cell::Cell;
use std::path::Path;
use std::{fs, io};

use chrono::NaiveDate;
use luthier_spec::{DataSpec, Finding};
use minijinja::{Environment, ErrorKind, Value};
use serde_json::json;

use crate::conversation::{Conversation, Message, Role, THINK_CLOSE, THINK_OPEN};
use crate::limits;
use crate::tokenizer::{Tokenizer, named_tokens};
use jinja::{Dumps, to_value};
use source::{Source, TEMPLATE_FILE};

pub use answers::Rendered;

/// A template that runs out of fuel on one row would do so on the rest, so this finding ends the reading.
pub const TOO_MUCH_WORK: &str = "template_too_slow";

pub struct Template {
    jinja: Environment<'static>,
    source: Source,
    /// Makes the exported template read the job's `chat_template_kwargs`.
    prelude: String,
    /// Whether an answer's own `<think>` block must be handed over as `reasoning_content` to come out once.
    lifts_reasoning: bool,
    nearest_builtin: &'static str,
}

/// The ways in which templates expect a message, in the order that they are tried. The first is transformers' own.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Standard,
    /// A tool call without text has `content: ""`.
    EmptyContent,
    /// Besides, its arguments are JSON text.
    TextArguments,
    /// The same, with `content: null`.
    NullContent,
    /// Content is a list of parts.
    Parts,
}

impl Template {
    pub fn open(model_dir: &Path, tokenizer: &Tokenizer, spec: &DataSpec, date: NaiveDate) -> Result<Self, Finding> {
        let source = Source::choose(&spec.chat_template, model_dir, tokenizer)?;
        let mut jinja = jinja::environment(date);
        for (name, token) in named_tokens(&tokenizer.config) {
            jinja.add_global(name.to_owned(), token);
        }
        for (name, value) in &spec.chat_template_kwargs {
            jinja.add_global(name.clone(), to_value(value));
        }
        for (name, text) in [("default", Some(&source.default)), ("tool_use", source.tool_use.as_ref())] {
            if let Some(text) = text {
                jinja
                    .add_template_owned(name, jinja::without_generation_tags(text))
                    .map_err(|error| invalid_template(format!("The chat template does not parse: {error}")))?;
            }
        }
        let nearest_builtin = source::nearest_builtin(tokenizer);
        let prelude = defaults::prelude(&spec.chat_template_kwargs, tokenizer);
        let mut template = Self { jinja, source, prelude, lifts_reasoning: false, nearest_builtin };
        template.lifts_reasoning = template.needs_lifted_reasoning();
        Ok(template)
    }

    /// True for `chat_template: none`.
    pub fn is_joined(&self) -> bool {
        self.source.joined
    }

    pub fn sources(&self) -> [Option<&String>; 2] {
        [Some(&self.source.default), self.source.tool_use.as_ref()]
    }

    pub fn export(&self, tokenizer: &Tokenizer, to: &Path) -> io::Result<()> {
        let template = self.source.to_config(&self.prelude);
        if let Some(source) = template.as_ref().and_then(|template| template.as_str()) {
            fs::write(to.join(TEMPLATE_FILE), source)?;
        }
        tokenizer.export(to, template)
    }

    /// Fails unless everything that the row supplies reaches the text.
    pub fn render(
        &self,
        mut conversation: Conversation,
        tokenizer: &Tokenizer,
        notes: &mut Vec<Finding>,
    ) -> Result<Rendered, Finding> {
        Ok(self.render_in_some_form(&mut conversation, tokenizer, notes)?.1)
    }

    /// The text that asks for an answer, with the messages in the form in which they would be trained.
    pub fn prompt(&self, mut conversation: Conversation, tokenizer: &Tokenizer) -> Result<String, Finding> {
        conversation.messages.push(Message::new(Role::Assistant, "The answer"));
        let (form, _) = self.render_in_some_form(&mut conversation, tokenizer, &mut Vec::new())?;
        conversation.messages.pop();
        let fuel = Cell::new(limits::ROW_FUEL);
        let renderer = Renderer { template: self, form, tools: tools_value(&conversation), fuel: &fuel };
        renderer.render(&renderer.values(&conversation.messages), true)
    }

    fn render_in_some_form(
        &self,
        conversation: &mut Conversation,
        tokenizer: &Tokenizer,
        notes: &mut Vec<Finding>,
    ) -> Result<(Form, Rendered), Finding> {
        if self.lifts_reasoning {
            conversation.messages.iter_mut().for_each(Message::lift_reasoning);
        }
        let fuel = Cell::new(limits::ROW_FUEL);
        let mut attempt = |form| {
            let renderer = Renderer { template: self, form, tools: tools_value(conversation), fuel: &fuel };
            Ok::<_, Finding>((form, answers::find(&renderer, conversation, tokenizer, notes)?))
        };
        let mut failure = match attempt(Form::Standard) {
            Err(failure) if failure.code != TOO_MUCH_WORK => failure,
            outcome => return outcome,
        };
        for form in [Form::EmptyContent, Form::TextArguments, Form::NullContent, Form::Parts] {
            match attempt(form) {
                Ok(rendered) => return Ok(rendered),
                // What a template leaves out says more than the error that it gave on a missing `content`.
                Err(other) if form == Form::EmptyContent => failure = other,
                Err(_) => {}
            }
        }
        Err(failure)
    }

    /// A fault that a built-in template would not have.
    fn unsuited(&self, code: &str, message: String) -> Finding {
        let remedy = format!(
            "Set `data: {{chat_template: {}}}`, a built-in template that writes system prompts, reasoning, tools and \
             tool calls, and that is exported with the adapter.",
            self.nearest_builtin
        );
        Finding::error(code, message, remedy).param("data.chat_template")
    }

    fn needs_lifted_reasoning(&self) -> bool {
        const QUESTION: &str = "Which river?";
        const REASONING: &str = "It flows north.";
        let fuel = Cell::new(limits::ROW_FUEL);
        let renderer = Renderer { template: self, form: Form::Standard, tools: Value::from(()), fuel: &fuel };
        let comes_out_once = |answer: &Message| {
            let messages = renderer.values(&[Message::new(Role::User, QUESTION), answer.clone()]);
            let text = renderer.render(&messages, false).unwrap_or_default();
            let turn = text.rsplit(QUESTION).next().unwrap_or_default();
            turn.contains(REASONING) && [THINK_OPEN, THINK_CLOSE].iter().all(|tag| turn.matches(tag).count() <= 1)
        };
        let mut answer = Message::new(Role::Assistant, format!("{THINK_OPEN}\n{REASONING}\n{THINK_CLOSE}\n\nNile"));
        let inline = comes_out_once(&answer);
        answer.lift_reasoning();
        !inline && comes_out_once(&answer)
    }
}

pub fn too_much_work() -> Finding {
    let message = "The template does too much work, or writes too much text, for this row";
    Finding::error(TOO_MUCH_WORK, message, "Shorten the row, or simplify the template.")
}

fn invalid_template(message: String) -> Finding {
    let remedy = "Set data.chat_template to valid Jinja source, or to `plain`, `chatml` or `none`.";
    Finding::error("invalid_template", message, remedy).param("data.chat_template")
}

fn tools_value(conversation: &Conversation) -> Value {
    if conversation.tools.is_empty() { Value::from(()) } else { to_value(&conversation.tools) }
}

/// Renders one row's messages, and its first few, within the row's fuel.
struct Renderer<'a> {
    template: &'a Template,
    form: Form,
    tools: Value,
    fuel: &'a Cell<u64>,
}

impl Renderer<'_> {
    fn render(&self, messages: &[Value], generation_prompt: bool) -> Result<String, Finding> {
        let tool_use = self.template.source.tool_use.is_some() && !self.tools.is_none();
        let context = minijinja::context! {
            messages => messages,
            tools => self.tools.clone(),
            documents => (),
            add_generation_prompt => generation_prompt,
        };
        let template = self.template.jinja.get_template(if tool_use { "tool_use" } else { "default" });
        let output = template.and_then(|template| template.render_captured(context)).map_err(|error| {
            if error.kind() == ErrorKind::OutOfFuel {
                return too_much_work();
            }
            let message = format!("The chat template refuses the row: {}", error.to_string().escape_debug());
            self.template.unsuited("template_failed", message)
        })?;
        let (used, _) = output.state().fuel_levels().unwrap_or_default();
        self.fuel.set(self.fuel.get().checked_sub(used).ok_or_else(too_much_work)?);
        Some(output.into_output()).filter(|text| text.len() <= 2 * limits::ROW_BYTES).ok_or_else(too_much_work)
    }

    fn values(&self, messages: &[Message]) -> Vec<Value> {
        messages.iter().map(|message| self.value(message)).collect()
    }

    fn value(&self, message: &Message) -> Value {
        let mut fields = vec![("role", Value::from(message.role.name()))];
        let only_calls = message.content.is_empty() && !message.calls.is_empty();
        match self.form {
            Form::Standard if only_calls => {}
            Form::NullContent if only_calls => fields.push(("content", Value::from(()))),
            Form::Parts => fields.push(("content", to_value(&json!([{"type": "text", "text": message.content}])))),
            _ => fields.push(("content", Value::from(&message.content))),
        }
        if !message.reasoning.is_empty() {
            fields.extend(["reasoning_content", "thinking"].map(|name| (name, Value::from(&message.reasoning))));
        }
        if !message.calls.is_empty() {
            let calls = message.calls.iter().map(|call| {
                let arguments = match self.form {
                    Form::TextArguments | Form::NullContent => Dumps::default().text(&call.arguments).into(),
                    _ => call.arguments.clone(),
                };
                let mut value = json!({"type": "function", "function": {"name": call.name, "arguments": arguments}});
                if let Some(id) = &call.id {
                    value["id"] = id.clone();
                }
                to_value(&value)
            });
            fields.push(("tool_calls", calls.collect()));
        }
        fields.extend(message.other.iter().map(|(name, value)| (name.as_str(), to_value(value))));
        Value::from_pairs(fields)
    }
}
