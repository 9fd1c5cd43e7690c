//! The `luthier` command: arguments and terminal output.

mod connection;
mod data_dir;
mod doctor;
mod export;
mod follow;
mod generate;
mod jobs;
mod keys;
mod pairing;
mod preview;
mod progress;
mod projects;
mod serve;
mod signals;
mod source;
mod submit;
mod terminal;
mod train;
mod worker;
mod workers;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand, ValueEnum};
use luthier_spec::printable;
use luthier_worker::child;
use serde::de::{DeserializeOwned, IntoDeserializer};
use tracing_subscriber::EnvFilter;

/// What a shell reports for a command that SIGPIPE or Ctrl-C ended.
const BROKEN_PIPE: u8 = 141;
const INTERRUPTED: u8 = 130;

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The form of the log on standard error
    #[arg(long, env = "LUTHIER_LOG_FORMAT", value_name = "FORMAT", global = true, default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Subcommand)]
enum Command {
    /// Run the API, the dashboard and a worker, with a private Postgres and local files unless others are given
    Serve(serve::Args),
    /// Join a service's pool and train its jobs
    Worker(worker::Args),
    /// Upload a job's files and send it to a service
    Submit(submit::Args),
    /// List, inspect, pause, resume, cancel, download and delete a service's jobs
    Jobs(jobs::Args),
    /// List, create and revoke a service's API keys
    Keys(keys::Args),
    /// List, create and change a service's projects
    Projects(projects::Args),
    /// List a service's workers and what their devices are doing
    Workers(workers::Args),
    /// Print the link that signs in to a service's dashboard. It holds the API key
    Dashboard {
        #[command(flatten)]
        connection: connection::Connection,
        #[command(flatten)]
        format: terminal::Format,
    },
    /// Train a job here, with no server. Run it again to resume
    Train(train::Args),
    /// Check a job and show what would be trained
    Preview(preview::Args),
    /// Ask a tuned model, from a folder or on a service
    Generate(generate::Args),
    /// Write an adapter as a merged model or as GGUF, from a folder or a service
    Export(export::Args),
    /// Show the devices and libraries, and test the kernels on them
    Doctor(doctor::Args),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    #[command(name = child::SUBCOMMAND, hide = true)]
    Task,
}

fn main() -> ExitCode {
    let Cli { command, log_format } = Cli::parse();
    let filter = EnvFilter::try_from_env("LUTHIER_LOG").unwrap_or_else(|_| "warn,luthier=info,hf_hub=off".into());
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(io::stderr);
    match log_format {
        LogFormat::Text => log.with_ansi(io::stderr().is_terminal()).init(),
        LogFormat::Json => log.json().flatten_event(true).with_span_list(false).init(),
    }

    let Err(error) = run(command) else { return ExitCode::SUCCESS };
    if error.is::<terminal::OutputClosed>() {
        return BROKEN_PIPE.into();
    }
    if error.is::<signals::Interrupted>() {
        eprintln!("{error}");
        return INTERRUPTED.into();
    }
    eprintln!("error: {}", printable(&format!("{error:#}")));
    ExitCode::FAILURE
}

fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Serve(args) => {
            release_large_buffers();
            block_on(serve::run(args))
        }
        Command::Worker(args) => block_on(worker::run(args)),
        Command::Submit(args) => block_on(submit::run(args)),
        Command::Jobs(args) => block_on(jobs::run(args)),
        Command::Keys(args) => block_on(keys::run(args)),
        Command::Projects(args) => block_on(projects::run(args)),
        Command::Workers(args) => block_on(workers::run(args)),
        Command::Dashboard { connection, format } => {
            connection.sign_in_link().and_then(|url| format.print(&serde_json::json!({"url": url}), &url))
        }
        Command::Train(args) => block_on(train::run(args)),
        Command::Preview(args) => block_on(preview::run(args)),
        Command::Generate(args) => block_on(generate::run(args)),
        Command::Export(args) => block_on(export::run(args)),
        Command::Doctor(args) => doctor::run(args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "luthier", &mut script);
            terminal::print_bytes(&script)
        }
        Command::Task => child::main(),
    }
}

/// glibc raises this threshold as large blocks are freed, unless it is set. Each thread's heap then keeps the buffers of
/// past uploads, and a server grows with every one.
fn release_large_buffers() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and no other thread has started.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}

fn block_on(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(command);
    // Dropping the runtime would wait for blocking work that a command has abandoned.
    runtime.shutdown_background();
    result
}

/// Parses a flag's value such as `6GiB`, `500MB` or a number of bytes.
fn size(text: &str) -> Result<u64, parse_size::Error> {
    parse_size::parse_size(text)
}

/// Parses a flag's value as a spec or the API spells it.
fn spelled<T: DeserializeOwned>(text: &str) -> Result<T, serde::de::value::Error> {
    T::deserialize(text.into_deserializer())
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_arguments_are_consistent() {
        super::Cli::command().debug_assert();
    }
}
