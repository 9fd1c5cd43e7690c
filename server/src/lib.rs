//! The HTTP API. It keeps no state of its own, and loads neither data nor weights.

mod admission;
mod auth;
mod checkpoints;
mod dashboard;
mod error;
mod events;
mod files;
mod health;
mod housekeeping;
mod jobs;
mod keys;
mod links;
mod metrics;
mod paging;
mod projects;
mod revocation;
mod routes;
mod sweep;
mod tasks;
mod telemetry;
mod uploads;
mod workers;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::serve::ListenerExt;
use luthier_db::Db;
use luthier_storage::Storage;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

pub use auth::{API_KEY_FILE, install_admin_key, install_roots};

/// How long requests in flight may go on after a shutdown begins.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Config {
    /// What download links start with. By default, the host that the request named.
    pub public_url: Option<String>,
    pub max_upload_bytes: u64,
    /// How long a download link works.
    pub link_lifetime: Duration,
    /// Whether to ask the Hub at create if the model exists. Otherwise an unknown model fails the job's preflight.
    pub ask_hub: bool,
    /// Luthier's own folders besides the storage, which no root opens to a project.
    pub reserved: Vec<String>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            public_url: None,
            max_upload_bytes: 8 << 30,
            link_lifetime: Duration::from_secs(24 * 3600),
            ask_hub: false,
            reserved: Vec::new(),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Db(#[from] luthier_db::Error),
    #[error("the API key cannot be kept in {0}: {1}")]
    KeyFile(PathBuf, io::Error),
    #[error("the API key in {0} is empty, or holds a space or a character outside ASCII. Choose another")]
    InvalidKey(String),
    #[error("{0} holds a key that the API made for a client, which cannot be the server's own. Unset or change it")]
    ProjectKey(String),
    #[error("the public URL {0:?} is not absolute. Write it like https://luthier.example.com")]
    InvalidPublicUrl(String),
    #[error(transparent)]
    InvalidRoot(#[from] Box<luthier_spec::Finding>),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// What every handler shares.
struct App {
    db: Db,
    storage: Storage,
    config: Config,
    links: links::Links,
    feeds: events::Feeds,
    open_replies: revocation::OpenReplies,
    telemetry: telemetry::Telemetry,
    shutdown: CancellationToken,
}

type AppState = axum::extract::State<Arc<App>>;

/// Serves until `shutdown`, which ends event streams at once and other requests within five seconds.
pub async fn serve(
    listener: TcpListener,
    db: Db,
    storage: Storage,
    config: Config,
    shutdown: CancellationToken,
) -> Result<(), StartError> {
    let links = links::Links::new(&db, &config, listener.local_addr()?).await?;
    let app = Arc::new(App {
        db,
        storage,
        config,
        links,
        feeds: Default::default(),
        open_replies: Default::default(),
        telemetry: Default::default(),
        shutdown: shutdown.clone(),
    });
    // Nagle's algorithm would hold an event back until the one before it is acknowledged.
    let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
    // Given a plain router, axum builds every route anew for each connection.
    let service = routes::router(&app).into_make_service();
    let server = axum::serve(listener, service).with_graceful_shutdown(shutdown.clone().cancelled_owned());
    let chores = async {
        shutdown.run_until_cancelled(housekeeping::run(&app)).await;
        tokio::time::sleep(SHUTDOWN_GRACE).await;
    };
    tokio::select! {
        served = server => Ok(served?),
        () = chores => Ok(()),
    }
}
