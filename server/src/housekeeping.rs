//! Chores that every server does. Each is safe to do twice, and on several servers at once.

use std::time::Duration;

use crate::{App, sweep};

const SECOND: Duration = Duration::from_secs(1);

/// Each chore has its own loop, so that slow storage delays no other.
pub(crate) async fn run(app: &App) {
    tokio::join!(
        app.feeds.run(&app.db),
        repeat(SECOND, "cut revoked keys' streams", || app.open_replies.cut_revoked(&app.db)),
        // Workers do this when they look for work, but a job whose only worker died must not go on showing `running`.
        repeat(2 * SECOND, "release lapsed leases", || app.db.release_lapsed_leases()),
        repeat(10 * SECOND, "forget abandoned calls", || app.db.forget_abandoned_calls()),
        repeat(600 * SECOND, "forget expired workers and uploads", || app.db.forget_expired()),
        repeat(2 * SECOND, "sweep the storage", || sweep::run(app, None)),
    );
}

async fn repeat<F: Future<Output = luthier_db::Result<()>>>(interval: Duration, what: &str, chore: impl Fn() -> F) {
    let mut failing = false;
    loop {
        let outcome = chore().await;
        if let Err(error) = &outcome
            && !failing
        {
            tracing::warn!(%error, "cannot {what} for now");
        }
        failing = outcome.is_err();
        tokio::time::sleep(interval).await;
    }
}
