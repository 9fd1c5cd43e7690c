use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::builder::FalseyValueParser;
use luthier_db::Db;
use luthier_storage::Storage;
use luthier_worker::devices::{self, DeviceChoice};
use luthier_worker::pool;

use crate::data_dir::DataDir;
use crate::{pairing, signals};

/// The arguments of `worker`, which `serve` has too.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub data_dir: DataDir,
    /// Postgres 14 or later [default: the private one in the data folder]
    #[arg(long, env = "DATABASE_URL", value_name = "URL", hide_env_values = true)]
    pub database_url: Option<String>,
    /// s3://, gs://, az:// or file:// [default: files in the data folder]
    #[arg(long, env = "LUTHIER_STORAGE_URL", value_name = "URL", hide_env_values = true)]
    storage_url: Option<String>,
    /// auto (every GPU that passes its self-test, one job on each; the CPU if there is no GPU), cpu or cuda:N
    #[arg(long, env = "LUTHIER_DEVICE", default_value = "auto")]
    device: DeviceChoice,
    /// How long a job waits for a silent worker before another may take it
    #[arg(long, env = "LUTHIER_LEASE_SECONDS", value_name = "N", default_value_t = 20, value_parser = seconds())]
    lease_seconds: u32,
    /// How long a trainer may go without finishing a layer before it is replaced
    #[arg(long, env = "LUTHIER_STALL_SECONDS", value_name = "N", default_value_t = 600, value_parser = seconds())]
    stall_seconds: u32,
    /// Take every kind of task but training: checks, previews, chats and exports
    #[arg(long, env = "LUTHIER_NO_TRAINING", value_parser = FalseyValueParser::new())]
    no_training: bool,
    /// The most tokens in a chat's prompt and answer together, if the model takes as many
    #[arg(long, env = "LUTHIER_CHAT_CONTEXT", value_name = "N", default_value = "4096")]
    chat_context: NonZeroUsize,
    /// How long a model stays loaded after its last answer
    #[arg(long, env = "LUTHIER_CHAT_IDLE_SECONDS", value_name = "N", default_value_t = 300)]
    chat_idle_seconds: u32,
    /// Where the worker answers /healthz and /readyz [default: nowhere]
    #[arg(long, env = "LUTHIER_HEALTH_LISTEN", value_name = "HOST:PORT")]
    health_listen: Option<String>,
}

/// Signs of life come up to a second apart.
fn seconds() -> clap::builder::RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(2..)
}

impl Args {
    fn local_storage(&self) -> PathBuf {
        self.data_dir.path.join("storage")
    }

    pub async fn open_storage(&self) -> anyhow::Result<Storage> {
        let storage = match &self.storage_url {
            Some(url) => Storage::open(url),
            None => Storage::local(&self.local_storage()),
        }?;
        storage.check().await.context("The storage cannot be used; check LUTHIER_STORAGE_URL and its credentials")?;
        Ok(storage)
    }

    /// Tests the devices, which can take minutes, and so first starts to answer health checks.
    pub async fn pool_config(&self) -> anyhow::Result<pool::Config> {
        let health = pool::Health::default();
        if let Some(address) = &self.health_listen {
            health
                .listen(address)
                .await
                .with_context(|| format!("Cannot listen on {address}; change --health-listen"))?;
        }
        Ok(pool::Config {
            devices: devices::usable(self.device).await?,
            training: !self.no_training,
            data_dir: std::path::absolute(&self.data_dir.path)?,
            lease: Duration::from_secs(self.lease_seconds.into()),
            stall_timeout: Duration::from_secs(self.stall_seconds.into()),
            chat_context: self.chat_context.get(),
            chat_idle: Duration::from_secs(self.chat_idle_seconds.into()),
            health,
        })
    }
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let url = args.database_url.clone().or_else(|| args.data_dir.addresses().private_postgres).with_context(|| {
        let folder = args.data_dir.path.display();
        format!(
            "There is no pool to join. Set DATABASE_URL, or first start `luthier serve` with the data folder {folder}."
        )
    })?;
    // Were it the first to start, it would tie the database to a folder that no server reads.
    anyhow::ensure!(
        args.storage_url.is_some() || args.local_storage().is_dir(),
        "No server keeps its files in {}. Set LUTHIER_STORAGE_URL to the storage that the servers use.",
        args.local_storage().display()
    );
    args.data_dir.create()?;
    let connect = async { Ok(Db::connect(&url).await?) };
    let (db, storage, config) = tokio::try_join!(connect, args.open_storage(), args.pool_config())?;
    pairing::check(&db, &storage).await?;
    pool::run(db, storage, config, signals::shutdown()?).await
}
