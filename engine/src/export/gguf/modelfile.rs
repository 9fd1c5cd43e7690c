//! Ollama's Modelfile. Its template is in Go's language, so it is rebuilt from what the trained one writes around the
//! texts of a few conversations.

use luthier_data::Chat;
use luthier_spec::Finding;
use serde_json::{Value, json};

use super::unsupported;

/// What `chat_template: none` trains.
pub const JOINED: &str = "{% for message in messages %}{{ message.content }}{% endfor %}";
/// Texts that no template holds or changes.
const MARKS: [&str; 3] = ["Zq0xw", "Zq1xw", "Zq2xw"];

pub struct Turns {
    /// Before and after a system message, up to the first question. None if the template refuses one.
    system: Option<[String; 2]>,
    /// Up to the first question, when there is no system message.
    start: String,
    before_answer: String,
    /// Up to the next question.
    pub after_answer: String,
    /// After the last question.
    ask: String,
}

impl Turns {
    pub fn probe(chat: &Chat) -> Result<Self, Finding> {
        let [start, ask] =
            around(chat, ["user"]).ok_or_else(|| unsupported("a chat template that leaves the question out"))?;
        // A template that takes one turn only still ends it somehow.
        let [before_answer, after_answer] = match around(chat, ["user", "assistant", "user"]) {
            Some([_, before, after, _]) => [before, after],
            None => [ask.clone(), start.clone()],
        };
        let system = around(chat, ["system", "user"]).map(|[before, after, _]| [before, after]);
        Ok(Self { system, start, before_answer, after_answer, ask })
    }

    /// `added_bos` is put before the prompt by the tokenizer, so the template must not write it too.
    pub fn modelfile(&self, gguf: &str, added_bos: Option<&str>, stops: &[String]) -> String {
        let opening = |text: &str| literal(added_bos.and_then(|bos| text.strip_prefix(bos)).unwrap_or(text));
        let start = opening(&self.start);
        let [before_system, after_system] = match &self.system {
            Some([before, after]) => [opening(before), literal(after)],
            None => [start.clone(), literal("\n\n")],
        };
        let [before_answer, after_answer, ask] =
            [&self.before_answer, &self.after_answer, &self.ask].map(|text| literal(text));
        let lines = [
            ["{{- if .System }}", &before_system, "{{ .System }}", &after_system].concat(),
            ["{{- else }}", &start, "{{ end }}"].concat(),
            "{{- range .Messages }}".into(),
            r#"{{- if eq .Role "assistant" }}"#.to_owned() + &before_answer + "{{ .Content }}" + &after_answer,
            r#"{{- else if ne .Role "system" }}{{ .Content }}{{ end }}"#.into(),
            ["{{- end }}", &ask].concat(),
        ];
        // A Modelfile has no escapes. Such a token still stops the model, by its id.
        let plain = stops.iter().filter(|stop| !stop.contains(|c: char| c == '"' || c.is_control()));
        let stops: String = plain.map(|stop| format!("PARAMETER stop \"{stop}\"\n")).collect();
        format!("FROM ./{gguf}\nTEMPLATE \"\"\"{}\"\"\"\n{stops}", lines.join("\n"))
    }
}

/// The `N` texts before, between and after the messages of a prompt with these roles.
fn around<const ROLES: usize, const N: usize>(chat: &Chat, roles: [&str; ROLES]) -> Option<[String; N]> {
    let messages: Value = roles.iter().zip(MARKS).map(|(role, mark)| json!({"role": role, "content": mark})).collect();
    let text = chat.render(&messages).ok()?;
    let (mut parts, mut rest) = (Vec::new(), text.as_str());
    for mark in &MARKS[..ROLES] {
        let (before, after) = rest.split_once(mark)?;
        parts.push(before.to_owned());
        rest = after;
    }
    parts.push(rest.to_owned());
    parts.try_into().ok()
}

/// A JSON string is also one of Go's, and never holds the three quotes that would end the Modelfile's template.
fn literal(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("{{{{ {} }}}}", json!(text)) }
}
