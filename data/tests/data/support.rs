use std::fs;
use std::path::{Path, PathBuf};

use chrono::NaiveDate;
use luthier_data::{Dataset, Encoder, InputFile, ModelLimits, Sequence};
use luthier_spec::{Finding, JobSpec};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role + '\n' + m.content }}<|im_end|>\n{% endfor %}\
                          {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub fn template(name: &str) -> String {
    fs::read_to_string(fixture(&format!("templates/{name}.jinja"))).unwrap()
}

/// Alternate user and assistant messages.
pub fn chat(texts: &[&str]) -> Value {
    let roles = ["user", "assistant"].into_iter().cycle();
    json!({"messages": roles.zip(texts).map(|(role, text)| json!({"role": role, "content": text})).collect::<Value>()})
}

pub fn call(name: &str, arguments: Value) -> Value {
    let call = json!({"type": "function", "function": {"name": name, "arguments": arguments}});
    json!({"messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "content": null, "tool_calls": [call]}]})
}

pub fn json_lines(rows: &[Value]) -> String {
    rows.iter().map(|row| format!("{row}\n")).collect()
}

pub fn spec(mut settings: Value) -> JobSpec {
    settings["model"] = "unused".into();
    settings["training_file"] = "unused".into();
    JobSpec::from_value(settings).unwrap()
}

/// A copy of a fixture model, and a job's settings.
pub struct Job {
    pub model: TempDir,
    pub limits: ModelLimits,
    pub date: NaiveDate,
    settings: Value,
}

impl Job {
    /// The byte-level tokenizer, which adds BOS, with a ChatML template.
    pub fn new() -> Self {
        Self::on("byte_level").config("chat_template", CHATML)
    }

    pub fn on(model: &str) -> Self {
        let folder = TempDir::new().unwrap();
        for name in ["tokenizer.json", "tokenizer_config.json"] {
            fs::copy(fixture(model).join(name), folder.path().join(name)).unwrap();
        }
        Self {
            model: folder,
            limits: ModelLimits { embedding_rows: 512, context: 4096, extrapolates: false },
            date: NaiveDate::from_ymd_opt(2024, 2, 29).unwrap(),
            settings: json!({}),
        }
    }

    pub fn edit(self, file: &str, key: &str, value: impl Into<Value>) -> Self {
        let path = self.model.path().join(file);
        let mut object: Value = serde_json::from_slice(&fs::read(&path).unwrap_or(b"{}".into())).unwrap();
        object[key] = value.into();
        fs::write(path, object.to_string()).unwrap();
        self
    }

    pub fn config(self, key: &str, value: impl Into<Value>) -> Self {
        self.edit("tokenizer_config.json", key, value)
    }

    pub fn data(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.settings["data"][key] = value.into();
        self
    }

    pub fn method(mut self, kind: &str) -> Self {
        self.settings["method"]["type"] = kind.into();
        self
    }

    pub fn max_seq_len(mut self, limit: usize) -> Self {
        self.settings["hyperparameters"]["max_seq_len"] = limit.into();
        self
    }

    /// Takes the `data:` setting that a remedy offers for all findings, or else its first.
    pub fn paste(mut self, finding: &Finding) -> Self {
        let offer = finding.remedy.rsplit("together").next().unwrap();
        let yaml = offer.split('`').find(|part| part.starts_with("data: ")).unwrap();
        let method = json!(spec(self.settings.clone()).method);
        let pasted = JobSpec::from_yaml(&format!("model: m\ntraining_file: t\nmethod: {method}\n{yaml}")).unwrap();
        self.settings["data"] = serde_json::to_value(pasted.data).unwrap();
        self
    }

    pub fn open(&self) -> Result<Encoder, Finding> {
        Encoder::open(self.model.path(), &spec(self.settings.clone()), self.limits, self.date)
    }

    pub fn read(&self, name: &str, bytes: impl AsRef<[u8]>) -> Result<Dataset, Vec<Finding>> {
        let file = InputFile::new(self.model.path().join("upload"), name);
        fs::write(&file.path, bytes).unwrap();
        self.open().map_err(|finding| vec![finding])?.encode(&[file], None, &mut |_| {}).map_err(|findings| findings.0)
    }

    pub fn encode(&self, rows: &[Value]) -> Dataset {
        self.read("train.jsonl", json_lines(rows)).unwrap()
    }

    pub fn refusal(&self, rows: &[Value]) -> Finding {
        self.file_refusal("train.jsonl", json_lines(rows))
    }

    pub fn file_refusal(&self, name: &str, bytes: impl AsRef<[u8]>) -> Finding {
        let mut findings = self.read(name, bytes).unwrap_err();
        assert_eq!(findings.len(), 1, "{findings:?}");
        findings.remove(0)
    }

    /// Each sequence's text, with the trained parts in «».
    pub fn show_all(&self, dataset: &Dataset) -> Vec<String> {
        let encoder = self.open().unwrap();
        let show = |sequence: Sequence| {
            let mut rest = sequence.tokens;
            let runs = sequence.trained.chunk_by(|a, b| a == b).map(|run| {
                let text = encoder.chat().decode(rest.split_off(..run.len()).unwrap()).unwrap();
                if run[0] { format!("«{text}»") } else { text }
            });
            runs.collect()
        };
        (0..dataset.len()).flat_map(|index| dataset.item(index)).map(show).collect()
    }

    pub fn show(&self, row: Value) -> String {
        self.show_all(&self.encode(&[row])).concat()
    }
}

pub fn codes(findings: &[Finding]) -> Vec<&str> {
    findings.iter().map(|finding| finding.code.as_str()).collect()
}

pub fn place(finding: &Finding) -> (&str, u64) {
    (&finding.code, finding.line.unwrap_or(0))
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{text:?} lacks {part:?}");
}
