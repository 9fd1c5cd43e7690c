//! Commands under test.

use std::process::{ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tokio::time::timeout;

use super::PATIENCE;

pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

impl Printed {
    pub fn json_lines<T: DeserializeOwned>(&self) -> Vec<T> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

pub trait Run {
    async fn succeeds(&mut self) -> Printed;
    /// Gives standard error.
    async fn fails(&mut self) -> String;
    fn start(&mut self) -> Process;
}

impl Run for Command {
    async fn succeeds(&mut self) -> Printed {
        let (status, printed) = finish(self).await;
        assert!(status.success(), "{:?} failed:\n{}{}", self.as_std().get_args(), printed.stdout, printed.stderr);
        printed
    }

    async fn fails(&mut self) -> String {
        let (status, printed) = finish(self).await;
        assert_eq!(status.code(), Some(1), "{:?}:\n{}{}", self.as_std().get_args(), printed.stdout, printed.stderr);
        printed.stderr
    }

    fn start(&mut self) -> Process {
        let mut child = self.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        Process { stdout: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }
}

pub async fn finish(command: &mut Command) -> (ExitStatus, Printed) {
    // The example trains a real model, on what may be two busy cores.
    let output = timeout(PATIENCE * 5, command.kill_on_drop(true).output()).await.expect("the command hangs").unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status, Printed { stdout: text(output.stdout), stderr: text(output.stderr) })
}

/// Ended when dropped: by SIGTERM, so that a service stops its Postgres, and failing that by SIGKILL.
pub struct Process {
    child: Child,
    stdout: Lines<BufReader<ChildStdout>>,
}

impl Process {
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().expect("the process runs") as i32)
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    pub fn children(&self) -> Vec<Pid> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap();
        let lists = threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("children")).ok());
        lists.collect::<String>().split_whitespace().map(|pid| Pid::from_raw(pid.parse().unwrap())).collect()
    }

    /// The trainer of a worker that has one job.
    pub fn only_child(&self) -> Pid {
        let [child] = self.children().try_into().expect("there is one child");
        child
    }

    /// `None` once the output has ended.
    pub async fn line(&mut self) -> Option<String> {
        timeout(PATIENCE, self.stdout.next_line()).await.expect("the process prints nothing").unwrap()
    }

    pub async fn wait(mut self) -> ExitStatus {
        timeout(PATIENCE, self.child.wait()).await.expect("the process does not end").unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            self.signal(Signal::SIGTERM);
        }
        let since = Instant::now();
        while matches!(self.child.try_wait(), Ok(None)) && since.elapsed() < Duration::from_secs(20) {
            thread::sleep(Duration::from_millis(10));
        }
    }
}

/// Also true of a process that has ended and that nobody has waited for.
pub fn has_ended(pid: Pid) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status")).map_or(true, |status| status.contains("(zombie)"))
}
