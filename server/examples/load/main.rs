//! The load benchmark: a real `luthier serve` on a full database, with simulated workers and clients around it.
//!
//! ```sh
//! cargo build --release
//! cargo run --release -p luthier-server --example load -- target/release/luthier FOLDER
//! ```
//!
//! The first run fills a private Postgres in `FOLDER` with about 6 GB, which later runs reuse. Files go there too,
//! unless `LUTHIER_STORAGE_URL` is set. The exit status says whether every goal was met.

mod fill;
mod samples;
mod traffic;
mod transfer;

use std::path::PathBuf;
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use luthier_client::Client;
use luthier_db::{Db, PrivatePostgres};
use tokio::process::{Child, Command};

const KEY: &str = "load-benchmark";

#[derive(Parser)]
struct Args {
    /// The `luthier` binary
    binary: PathBuf,
    /// Keeps the database between runs
    folder: PathBuf,
    /// Ended jobs to store, of 100 steps each
    #[arg(long, default_value_t = 100_000)]
    jobs: u32,
    /// Jobs that wait throughout
    #[arg(long, default_value_t = 1000)]
    queued: u32,
    /// Each trains a job at one step a second
    #[arg(long, default_value_t = 200)]
    workers: u32,
    #[arg(long, default_value_t = 1000)]
    streams: u32,
    /// Lists and gets a second
    #[arg(long, default_value_t = 50)]
    reads: u32,
    /// How long to measure the traffic. 0 skips it
    #[arg(long, default_value_t = 30)]
    seconds: u32,
    /// The size of the file to upload and download. 0 skips it
    #[arg(long, default_value_t = 2000)]
    megabytes: u64,
}

/// The server under test.
struct Service {
    client: Client,
    database_url: String,
    process: Child,
}

impl Service {
    async fn start(args: &Args, database_url: &str) -> Result<Self> {
        let address = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
        let process = Command::new(&args.binary)
            .args(["serve", "--no-worker", "--listen", &address, "--data-dir"])
            .arg(args.folder.join("service"))
            .envs([("DATABASE_URL", database_url), ("LUTHIER_API_KEY", KEY), ("LUTHIER_LOG", "warn")])
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("{} does not start", args.binary.display()))?;
        let client = Client::new(&format!("http://{address}"), KEY)?;
        let ready = async {
            while client.ready().await.is_err() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), ready).await.context("the server did not become ready")?;
        Ok(Self { client, database_url: database_url.to_owned(), process })
    }

    fn peak_megabytes(&self) -> Result<u64> {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.process.id().context("the server ended")?))?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("Linux shows no peak memory")?;
        Ok(line.trim_end_matches("kB").trim().parse::<u64>()? * 1024 / 1_000_000)
    }
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let args = Args::parse();
    rlimit::increase_nofile_limit(u64::MAX)?;
    let postgres = PrivatePostgres::start(&args.folder.join("postgres")).await?;
    let db = Db::connect(postgres.url()).await?;
    luthier_server::install_admin_key(&db, Some(KEY), &args.folder).await?;
    let stored = fill::prepare(&args, &db, postgres.url()).await?;
    drop(db);

    let service = Service::start(&args, postgres.url()).await?;
    let mut met = true;
    if args.seconds > 0 {
        met &= traffic::run(&args, &service, &stored).await?;
    }
    if args.megabytes > 0 {
        met &= transfer::run(&service, args.megabytes).await?;
    }
    Ok(if met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
