//! The parent's side.

use std::num::NonZero;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;
use std::{env, io, thread};

use nix::sys::signal::Signal;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{ChildStdin, ChildStdout, Command};
use tokio::time::timeout;

use super::{Failure, Message, Order, SUBCOMMAND, Task};

const THREADS_VARIABLE: &str = "LUTHIER_THREADS";
/// A process that is stuck in a GPU's driver or on a dead mount may never end, and its job must not wait for it.
const KILL_PATIENCE: Duration = Duration::from_secs(30);

/// A running task. Dropping it kills the process.
pub(crate) struct Child {
    subject: &'static str,
    process: tokio::process::Child,
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
}

/// Runs a task that reports nothing but its end.
pub(crate) async fn run<T: DeserializeOwned>(task: &Task, patience: Duration) -> Result<T, Failure> {
    let mut child = Child::spawn(task).await?;
    loop {
        if let Message::Ended(result) = timeout(patience, child.next()).await.map_err(|_| child.hung(patience))? {
            return result;
        }
    }
}

impl Child {
    pub async fn spawn(task: &Task) -> io::Result<Self> {
        // The link leads to the running build even after an upgrade has replaced the file.
        let binary = if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { env::current_exe()? };
        let mut command = Command::new(binary);
        command.arg0("luthier").arg(SUBCOMMAND).stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        if let Task::Chat(_) = task {
            // So that a chat leaves cores to the API and to a trainer.
            command.env(THREADS_VARIABLE, threads().div_ceil(2).to_string());
        }
        let mut process = command.spawn()?;
        let input = process.stdin.take().expect("the input is piped");
        let output = BufReader::new(process.stdout.take().expect("the output is piped")).lines();
        let mut child = Self { subject: task.subject(), process, input, output };
        child.write(task).await?;
        Ok(child)
    }

    async fn write(&mut self, line: &impl Serialize) -> io::Result<()> {
        self.input.write_all(format!("{}\n", serde_json::to_string(line)?).as_bytes()).await
    }

    /// The next message; a process that dies ends with [`Failure::Crashed`]. Cancelling the call loses nothing.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Message<T> {
        let cause = match self.output.next_line().await {
            Ok(Some(line)) => match serde_json::from_str(&line) {
                Ok(message) => return message,
                Err(error) => format!("wrote {line:?}, which cannot be read: {error}"),
            },
            Ok(None) => self.process.wait().await.map_or_else(|error| format!("was lost: {error}"), describe),
            Err(error) => format!("was lost: {error}"),
        };
        Message::Ended(Err(Failure::Crashed(format!("{} {cause}", self.subject))))
    }

    /// If the process is gone, [`Self::next`] says why.
    pub async fn order(&mut self, order: &Order) {
        self.write(order).await.ok();
    }

    pub fn hung(&self, silence: Duration) -> Failure {
        Failure::Crashed(format!("{} made no progress for {} seconds", self.subject, silence.as_secs()))
    }

    /// Returns once the process has given its memory back, so that the next one can plan with all of it.
    pub async fn kill(mut self) -> io::Result<()> {
        timeout(KILL_PATIENCE, self.process.kill()).await.unwrap_or_else(|_| {
            tracing::error!(pid = self.process.id(), "{} was killed, and has not ended", self.subject);
            Ok(())
        })
    }
}

fn threads() -> usize {
    let given = env::var(THREADS_VARIABLE).ok().and_then(|text| text.parse().ok());
    given.or_else(|| thread::available_parallelism().ok()).map_or(1, NonZero::get)
}

fn describe(status: ExitStatus) -> String {
    if status.signal() == Some(Signal::SIGKILL as i32) {
        "was killed, as happens when the machine runs out of memory".into()
    } else {
        format!("ended unexpectedly ({status}); the worker's log has its last words")
    }
}
