//! `data.columns`: small templates that say what a row's own columns mean.

use chrono::NaiveDate;
use luthier_spec::{Columns, Finding};
use minijinja::{Environment, ErrorKind, UndefinedBehavior, Value};

use super::Example;
use super::fields::{Fields, normalise};
use crate::conversation::{Conversation, Message, Role};
use crate::report::{invalid_row, quote, quote_all};
use crate::template::{jinja, too_much_work};

/// The variable that holds every column by its exact name, for names that Jinja cannot spell.
pub const ROW: &str = "row";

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
            } else if self.jinja.globals().any(|(global, _)| global == name) {
                // A column may be named `range` or `namespace`. Where none is, Jinja's function is meant.
                continue;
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
