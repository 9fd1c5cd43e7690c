//! A user's folder, with data and a spec in it.

use std::ffi::OsStr;
use std::fs;
use std::path::PathBuf;

use luthier_spec::Metrics;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;
use tokio::sync::OnceCell;

use super::process::Run;
use super::tiny_model;

pub const BINARY: &str = env!("CARGO_BIN_EXE_luthier");
pub const WEIGHTS: &str = "adapter_model.safetensors";
/// Enough for a job to run for some seconds, so that it can be interrupted.
pub const LONG_JOB_STEPS: u64 = 2000;
pub const TAUGHT_ANSWER: &str = "Spruce";

pub struct Workspace {
    dir: TempDir,
    variables: Vec<(String, String)>,
}

/// What a job gives, less the timings.
#[derive(PartialEq)]
pub struct Trained {
    pub losses: Vec<(u64, f64)>,
    pub adapter: Vec<u8>,
}

impl Trained {
    pub fn new(history: &[Metrics], adapter: Vec<u8>) -> Self {
        Self { losses: history.iter().map(|metrics| (metrics.step, metrics.train_loss)).collect(), adapter }
    }

    #[track_caller]
    pub fn assert_same(&self, unbroken: &Self) {
        assert_eq!(self.losses, unbroken.losses);
        assert!(self.adapter == unbroken.adapter, "the adapters differ");
    }
}

/// Conversations of uneven length, as JSON Lines.
pub fn rows(numbers: impl Iterator<Item = usize>) -> String {
    numbers.map(|n| row(n, &format!("{n} ").repeat(1 + n % 7))).collect()
}

fn row(n: usize, answer: &str) -> String {
    let question = format!("Say {n} again.");
    let messages = json!([{"role": "user", "content": question}, {"role": "assistant", "content": answer}]);
    format!("{}\n", json!({"messages": messages}))
}

impl Workspace {
    /// Six steps on the tiny model.
    pub fn new() -> Self {
        let workspace = Self { dir: tempfile::tempdir().unwrap(), variables: Vec::new() };
        workspace.write("train.jsonl", rows(0..24));
        workspace.spec(json!({}));
        workspace
    }

    /// A job with epochs of 750 steps, and a checkpoint every 50.
    pub fn long() -> Self {
        let workspace = Self::new();
        workspace.write("train.jsonl", rows(0..6000));
        workspace.spec(json!({"hyperparameters": {"max_steps": LONG_JOB_STEPS}, "checkpoint": {"every_steps": 50}}));
        workspace
    }

    /// A job that teaches the model in `model/` to give [`TAUGHT_ANSWER`] to everything.
    pub fn teaching() -> Self {
        let workspace = Self::new();
        workspace.write("train.jsonl", (0..24).map(|n| row(n, TAUGHT_ANSWER)).collect::<String>());
        workspace.copy_model();
        let hyperparameters = json!({"n_epochs": 25, "learning_rate": 0.01});
        workspace.spec(json!({"model": "model", "hyperparameters": hyperparameters}));
        workspace
    }

    /// Writes `job.json`, with `fields` in place of the usual ones.
    pub fn spec(&self, fields: Value) {
        let mut spec =
            json!({"model": tiny_model(), "training_file": "train.jsonl", "hyperparameters": {"n_epochs": 2}});
        spec.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        self.write("job.json", spec.to_string());
    }

    /// Copies the tiny model to `model/`.
    pub fn copy_model(&self) {
        for name in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
            self.write(&format!("model/{name}"), fs::read(tiny_model().join(name)).unwrap());
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// Sets a variable for every later command.
    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.variables.push((name.to_owned(), value.to_string()));
    }

    /// A command that none of the developer's own settings reach.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        for (name, _) in std::env::vars_os() {
            if ["LUTHIER_", "AWS_", "DATABASE_URL"].iter().any(|own| name.to_string_lossy().starts_with(own)) {
                command.env_remove(name);
            }
        }
        command.current_dir(self.dir.path()).env("LUTHIER_DATA_DIR", self.path("data"));
        command.env("LUTHIER_DEVICE", "cpu").env("LUTHIER_LISTEN", "127.0.0.1:0").env("LUTHIER_LOG", "warn");
        // Tests run side by side, and the tiny model gains nothing from more.
        command.env("LUTHIER_THREADS", "1");
        command.envs(self.variables.iter().cloned());
        command
    }

    /// `luthier`, with arguments that hold no spaces.
    pub fn luthier(&self, arguments: &str) -> Command {
        let mut command = self.command(BINARY);
        command.args(arguments.split(' '));
        command
    }

    /// Runs `luthier train` to its end.
    pub async fn train(&self, output: &str) -> Trained {
        let printed = self.luthier(&format!("train job.json --json --output {output}")).succeeds().await;
        Trained::new(&printed.json_lines(), self.read(&format!("{output}/adapter/{WEIGHTS}")))
    }
}

/// What the job of [`Workspace::long`] gives when nothing disturbs it.
pub async fn unbroken_long_job() -> &'static Trained {
    static TRAINED: OnceCell<Trained> = OnceCell::const_new();
    TRAINED.get_or_init(async || Workspace::long().train("out").await).await
}
