//! What a container's health checks ask of a worker.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use tokio::net::TcpListener;
use tokio::sync::watch;

/// How far past its time a worker's next round may be. A round waits for the database for a part of this at most.
const GRACE: Duration = Duration::from_secs(60);

#[derive(Clone, Default)]
pub struct Health(Arc<watch::Sender<Option<Round>>>);

/// A worker's latest try to tell the pool that it is there.
#[derive(Clone, Copy)]
struct Round {
    good_until: Instant,
    registered: bool,
}

impl Health {
    /// Answers `/healthz` and `/readyz` for as long as the process runs.
    pub async fn listen(&self, address: &str) -> io::Result<()> {
        let routes = Router::new().route("/healthz", get(liveness)).route("/readyz", get(readiness));
        tokio::spawn(axum::serve(TcpListener::bind(address).await?, routes.with_state(self.clone())).into_future());
        Ok(())
    }

    pub(super) fn note_round(&self, registered: bool, good_for: Duration) {
        self.0.send_replace(Some(Round { good_until: Instant::now() + good_for, registered }));
    }

    /// The worker makes no more rounds, as before its first.
    pub(super) fn note_leaving(&self) {
        self.0.send_replace(None);
    }
}

/// An outage of the database is no reason to restart a worker: its jobs train on.
async fn liveness(State(health): State<Health>) -> (StatusCode, &'static str) {
    match *health.0.borrow() {
        Some(round) if round.good_until.elapsed() > GRACE => (StatusCode::SERVICE_UNAVAILABLE, "stuck\n"),
        _ => (StatusCode::OK, "ok\n"),
    }
}

async fn readiness(State(health): State<Health>) -> (StatusCode, &'static str) {
    match *health.0.borrow() {
        Some(round) if round.registered && Instant::now() < round.good_until => (StatusCode::OK, "ok\n"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "not in the pool\n"),
    }
}
