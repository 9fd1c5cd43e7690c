use std::io::IsTerminal;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Context;
use clap::builder::FalseyValueParser;
use futures::future::OptionFuture;
use luthier_db::{Db, PrivatePostgres};
use luthier_server::{API_KEY_FILE, Config};
use luthier_worker::pool;
use tokio::net::TcpListener;

use crate::data_dir::Addresses;
use crate::{pairing, signals, worker};

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:8080";

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The address of the API. Port 0 takes any free one
    #[arg(long, env = "LUTHIER_LISTEN", value_name = "HOST:PORT", default_value = DEFAULT_ADDRESS)]
    listen: String,
    /// The service's address as users see it, for download links behind a proxy [default: each request's Host]
    #[arg(long, env = "LUTHIER_PUBLIC_URL", value_name = "URL")]
    public_url: Option<String>,
    /// The first admin key [default: a random one, kept in the data folder]
    #[arg(long, env = "LUTHIER_API_KEY", value_name = "KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// The largest upload, such as 500MB [default: 8GiB]
    #[arg(long, env = "LUTHIER_MAX_UPLOAD", value_name = "SIZE", value_parser = crate::size)]
    max_upload: Option<u64>,
    /// A folder or bucket URL under which the default project's jobs may name files. Replaces its stored roots
    #[arg(long = "root", env = "LUTHIER_ROOTS", value_name = "FOLDER|URL", value_delimiter = ',')]
    roots: Option<Vec<String>>,
    /// Leave all jobs to `luthier worker` processes
    #[arg(long, env = "LUTHIER_NO_WORKER", value_parser = FalseyValueParser::new())]
    no_worker: bool,
    #[command(flatten)]
    worker: worker::Args,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let Args { listen, worker, .. } = &args;
    // Each open stream is a socket, and the usual limit is 1,024 files.
    rlimit::increase_nofile_limit(u64::MAX)?;
    let listener =
        TcpListener::bind(listen).await.with_context(|| format!("Cannot listen on {listen}; pass --listen"))?;
    worker.data_dir.create()?;
    let pool_config = async { OptionFuture::from((!args.no_worker).then(|| worker.pool_config())).await.transpose() };
    let ((postgres, db), storage, pool_config) =
        tokio::try_join!(open_database(worker), worker.open_storage(), pool_config)?;
    pairing::check(&db, &storage).await?;
    let key = luthier_server::install_admin_key(&db, args.api_key.as_deref(), &worker.data_dir.path).await?;
    if let Some(roots) = &args.roots {
        luthier_server::install_roots(&db, roots.iter().filter(|root| !root.is_empty()).cloned().collect()).await?;
    }

    let shutdown = signals::shutdown()?;
    let url = local_url(listener.local_addr()?);
    let private_postgres = postgres.as_ref().map(|postgres| postgres.url().to_owned());
    worker.data_dir.announce(&Addresses { url: Some(url.clone()), private_postgres })?;
    tracing::info!("the API is at {url}/v1");
    let key_file = worker.data_dir.path.join(API_KEY_FILE);
    let key_place = if args.api_key.is_some() { "LUTHIER_API_KEY".as_ref() } else { key_file.as_path() };
    tracing::info!("the dashboard is at {url}/, and the key to both is in {}", key_place.display());
    // Only for a person's eyes: a log may be kept or shipped.
    if args.api_key.is_none() && std::io::stderr().is_terminal() {
        eprintln!("\n    Open {url}/#key={key}\n");
    }

    let usual = Config::default();
    let max_upload_bytes = args.max_upload.unwrap_or(usual.max_upload_bytes);
    let reserved = vec![worker.data_dir.path.canonicalize()?.display().to_string()];
    let config = Config { public_url: args.public_url.clone(), max_upload_bytes, ask_hub: true, reserved, ..usual };
    // If either half fails, the other shuts down in good order.
    let serving = async {
        let _both = shutdown.drop_guard_ref();
        luthier_server::serve(listener, db.clone(), storage.clone(), config, shutdown.clone()).await
    };
    let working = async {
        let Some(config) = pool_config else { return Ok(()) };
        let _both = shutdown.drop_guard_ref();
        pool::run(db.clone(), storage.clone(), config, shutdown.clone()).await
    };
    let (served, worked) = tokio::join!(serving, working);
    served?;
    worked
}

async fn open_database(args: &worker::Args) -> anyhow::Result<(Option<PrivatePostgres>, Db)> {
    if let Some(url) = &args.database_url {
        return Ok((None, Db::connect(url).await?));
    }
    let postgres = PrivatePostgres::start(&args.data_dir.path.join("postgres")).await?;
    let db = Db::connect(postgres.url()).await?;
    Ok((Some(postgres), db))
}

/// The address at which this machine reaches the listener.
fn local_url(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    format!("http://{address}")
}
