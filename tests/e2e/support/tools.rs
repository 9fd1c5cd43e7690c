//! Programs that some tests need and that a machine may lack.

use std::env;
use std::io::Write;
use std::path::PathBuf;

use tokio::process::Command;

use super::repository;

/// A script of `tests/python`.
pub fn python(script: &str) -> Option<Command> {
    let mut command = Command::new(required(env::var_os("LUTHIER_TEST_PYTHON"), "LUTHIER_TEST_PYTHON is not set")?);
    command.arg(repository("tests/python").join(script));
    Some(command)
}

/// A program on `PATH`.
pub fn program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path).map(|folder| folder.join(name)).find(|file| file.is_file());
    required(found, &format!("`{name}` is not on PATH"))
}

fn required<T>(found: Option<T>, lack: &str) -> Option<T> {
    if found.is_none() {
        assert!(env::var_os("CI").is_none(), "{lack}");
        announce_skip(lack);
    }
    found
}

pub fn announce_skip(reason: &str) {
    let line = format!("SKIPPED {}: {reason}\n", std::thread::current().name().unwrap_or_default());
    // Not `eprintln!`, whose output the harness hides for a test that passes.
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}
