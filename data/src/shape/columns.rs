//! `data.columns`: small templates that say what a row's own columns mean.

use chrono::NaiveDate;
use luthier_spec::{Columns, Finding};
use minijinja::{Environment, ErrorKind, UndefinedBehavior, Value};

use super::fields::{Field, Fields, normalise};
use super::{
    ANSWER, BOOKKEEPING, CHOSEN, Example, LABELS, MESSAGES, REJECTED, SYSTEM, TEXT, is_for_training, is_metadata,
};
use crate::conversation::{Conversation, Message, Role};
use crate::report::{invalid_row, quote, quote_all};
use crate::template::{jinja, too_much_work};

/// The variable that holds every column by its exact name, for names that Jinja cannot spell.
const ROW: &str = "row";

pub struct Mapping {
    jinja: Environment<'static>,
    /// (as the templates spell it, the column's key)
    variables: Vec<(String, String)>,
}

impl Mapping {
    pub fn new(columns: &Columns, pairs: bool, date: NaiveDate) -> Result<Self, Finding> {
        let mut jinja = jinja::environment(date);
        jinja.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        let mut variables = Vec::new();
        let parts = [
            ("system", &columns.system),
            ("prompt", &columns.prompt),
            ("completion", &columns.completion),
            ("text", &columns.text),
            ("chosen", &columns.chosen),
            ("rejected", &columns.rejected),
        ];
        check_parts(&parts.iter().filter(|part| part.1.is_some()).map(|part| part.0).collect::<Vec<_>>(), pairs)?;
        for (part, source) in parts.into_iter().filter_map(|(part, source)| Some((part, source.as_ref()?))) {
            let invalid = |cause: String| {
                let remedy = format!("Write it like `{part}: \"{{{{ column_name }}}}\"`.");
                Finding::error("invalid_columns", format!("data.columns.{part} {cause}"), remedy)
                    .param(format!("data.columns.{part}"))
            };
            // Jinja drops a template's last line end, which here would be the user's.
            let names = jinja
                .add_template_owned(part, format!("{source}\n"))
                .and_then(|()| Ok(jinja.get_template(part)?.undeclared_variables(false)))
                .map_err(|error| invalid(format!("does not parse: {error}")))?;
            if names.is_empty() && part != "system" {
                return Err(invalid(format!("reads no column, so every row would get {}", quote(source))));
            }
            variables.extend(names.into_iter().map(|name| (name.clone(), normalise(&name))));
        }
        variables.retain(|(name, _)| jinja.globals().all(|(global, _)| global != name));
        variables.sort();
        Ok(Self { jinja, variables })
    }

    pub fn reads(&self, key: &str) -> bool {
        self.variables.iter().any(|variable| variable.1 == key)
    }

    pub fn apply(&self, fields: &mut Fields) -> Result<Example, Finding> {
        let context = self.context(fields)?;
        let render = |part: &str| {
            let Ok(template) = self.jinja.get_template(part) else { return Ok(None) };
            template.render(context.clone()).map(Some).map_err(|error| {
                if error.kind() == ErrorKind::OutOfFuel {
                    return too_much_work();
                }
                let message = format!("data.columns.{part} fails on this row: {}", error.to_string().escape_debug());
                invalid_row("columns_failed", message, "Correct the template or the row")
            })
        };
        if let Some(text) = render("text")? {
            return Ok(Example::Text(text));
        }
        let system = render("system")?.filter(|system| !system.trim().is_empty());
        if let Some(name) = system.as_ref().filter(|system| fields.has(&[&normalise(system)])) {
            let message = format!("data.columns.system is the bare name of the column {}", quote(name));
            return Err(
                Finding::error("invalid_columns", message, "Put the name in {{ }}.").param("data.columns.system")
            );
        }
        let mut messages = Vec::from_iter(system.map(|system| Message::new(Role::System, system)));
        messages.push(super::prompt(render("prompt")?.unwrap_or_default())?);
        if let (Some(chosen), Some(rejected)) = (render("chosen")?, render("rejected")?) {
            let answers = [chosen, rejected].map(|answer| vec![Message::new(Role::Assistant, answer)]);
            return super::pairs::answered(Conversation { messages, tools: Vec::new() }, answers);
        }
        messages.push(Message::new(Role::Assistant, render("completion")?.unwrap_or_default()));
        Ok(Example::Conversation(Conversation { messages, tools: Vec::new() }))
    }

    fn context(&self, fields: &mut Fields) -> Result<Value, Finding> {
        let value = |json: &serde_json::Value| if json.is_null() { Value::from("") } else { jinja::to_value(json) };
        let mut context = Vec::new();
        for (name, key) in &self.variables {
            let found = if let Some(json) = fields.read(key) {
                value(json)
            } else if name == ROW {
                let all = Value::from_pairs(fields.iter().map(|field| (field.name.trim(), value(&field.value))));
                let sources: String =
                    self.jinja.templates().map(|(_, template)| template.source().to_owned()).collect();
                let named = fields.iter().filter(|field| sources.contains(field.name.trim()));
                for key in named.map(|field| field.key.clone()).collect::<Vec<_>>() {
                    fields.read(&key);
                }
                all
            } else {
                let names = quote_all(fields.iter().map(|field| &*field.name));
                let message = format!("data.columns reads {}, and the row's columns are {names}", quote(name));
                return Err(invalid_row("missing_column", message, "Use one of those names").param("data.columns"));
            };
            context.push((name.as_str(), found));
        }
        Ok(Value::from_pairs(context))
    }
}

/// The templates must make one whole row of the job's kind, and none may be left over.
fn check_parts(given: &[&str], pairs: bool) -> Result<(), Finding> {
    let exchange = given.strip_prefix(&["system"]).unwrap_or(given);
    let remedy = match (exchange, pairs) {
        (["prompt", "chosen", "rejected"], true) | (["prompt", "completion"], false) => return Ok(()),
        (_, false) if given == ["text"] => return Ok(()),
        (["prompt", "chosen", "rejected"], false) => "Set `method: {type: dpo}`.",
        (_, false) => "Give `prompt` and `completion` with an optional `system`, or `text` alone.",
        (_, true) => "For dpo, give `prompt`, `chosen` and `rejected` with an optional `system`.",
    };
    let message = format!("data.columns has [{}], which do not make a row for this job", given.join(", "));
    Err(Finding::error("invalid_columns", message, remedy).param("data.columns"))
}

/// A mapping to paste, guessed from the columns' names and order.
pub fn remedy(fields: &Fields) -> String {
    if fields.names(MESSAGES) || fields.names(&["input_ids"]) {
        return "Give each row a filled list of messages that holds all that should be trained, and remove the rest."
            .into();
    }
    let mut columns: Vec<&Field> = fields.iter().filter(|field| !BOOKKEEPING.contains(&&*field.key)).take(12).collect();
    if columns.iter().filter(|field| !is_metadata(&field.key)).count() > 1 || !fields.names(LABELS) {
        columns.retain(|field| !is_metadata(&field.key));
    }
    let system = system_setting(&mut columns);
    let named_answer = remove(&mut columns, ANSWER).or_else(|| remove(&mut columns, LABELS));
    if named_answer.is_some() && columns.iter().any(|field| is_for_training(&field.key)) {
        columns.retain(|field| is_for_training(&field.key));
    }
    let Some(answer) = named_answer.or_else(|| columns.pop()) else {
        return "Give each row `messages`, or `prompt` and `completion`, or `text`.".into();
    };
    let as_text = |field| format!("`data: {{columns: {{text: {}}}}}`", template(&[field]));
    if columns.is_empty() {
        return format!("Add the missing column, or train on this one as raw text with {}.", as_text(answer));
    }
    let (prompt, completion) = (template(&columns), template(&[answer]));
    let mapping = format!("`data: {{columns: {{{system}prompt: {prompt}, completion: {completion}}}}}`");
    let raw = fields.iter().find(|field| TEXT.contains(&&*field.key));
    let raw = raw.map(|field| format!("; or train on the raw text alone with {}", as_text(field))).unwrap_or_default();
    format!("Say in the spec what the columns mean, such as {mapping}{raw}.")
}

/// The same for DPO. Answers that have no telling names are taken to be the last two columns.
pub fn pair_remedy(fields: &Fields) -> String {
    let is_text = |field: &&Field| field.value.is_string() && !is_metadata(&field.key);
    let mut columns: Vec<&Field> = fields.iter().filter(is_text).take(12).collect();
    let system = system_setting(&mut columns);
    let (chosen, rejected) = (remove(&mut columns, CHOSEN), remove(&mut columns, REJECTED));
    match (rejected.or_else(|| columns.pop()), chosen.or_else(|| columns.pop())) {
        (Some(rejected), Some(chosen)) if !columns.is_empty() => {
            let (prompt, chosen, rejected) = (template(&columns), template(&[chosen]), template(&[rejected]));
            let mapping = format!("{system}prompt: {prompt}, chosen: {chosen}, rejected: {rejected}");
            format!("Say in the spec what the columns mean, such as `data: {{columns: {{{mapping}}}}}`.")
        }
        _ => "Give each row `prompt`, `chosen` and `rejected`, or set `method: {type: supervised}`.".into(),
    }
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
        if field.key.is_ascii() && field.key.starts_with(char::is_alphabetic) {
            format!("{{{{ {} }}}}", field.key)
        } else {
            format!("{{{{ {ROW}[{}] }}}}", serde_json::Value::from(field.name.trim()))
        }
    };
    serde_json::Value::from(columns.iter().map(expression).collect::<Vec<_>>().join("\n\n")).to_string()
}
