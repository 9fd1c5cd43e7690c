//! Deletes from storage what the database has noted as garbage.

use std::collections::HashSet;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use luthier_db::{Garbage, GarbageKind};
use luthier_storage::{CheckpointFiles, keys};
use serde::Deserialize;

use crate::App;

const BATCH: u32 = 32;
/// How long the reply to a delete waits for the storage to be freed.
const PATIENCE: Duration = Duration::from_secs(2);

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

/// Sweeps what a request has just made garbage. If the storage is slow, that goes on after the reply.
pub(crate) async fn hasten(app: &Arc<App>, project: &str) {
    let (app, project) = (app.clone(), project.to_owned());
    let sweep = tokio::spawn(async move { run(&app, Some(&project)).await });
    tokio::time::timeout(PATIENCE, sweep).await.ok();
}

/// Sweeps all that is due, of one project or of all. What fails is given out again later.
pub(crate) async fn run(app: &App, project: Option<&str>) -> luthier_db::Result<()> {
    loop {
        let due = app.db.take_garbage(project, BATCH).await?;
        for garbage in &due {
            if let Err(error) = remove(app, garbage).await {
                tracing::warn!(kind = ?garbage.kind, name = garbage.name, %error, "garbage stays in storage for now");
            }
        }
        if due.len() < BATCH as usize {
            return Ok(());
        }
    }
}

async fn remove(app: &App, garbage: &Garbage) -> Outcome {
    let Garbage { project, name, .. } = garbage;
    match garbage.kind {
        GarbageKind::File => app.storage.delete_prefix(&keys::upload(project, name)).await?,
        GarbageKind::Parts => app.storage.delete_prefix(&keys::parts(project, name)).await?,
        GarbageKind::Content => app.storage.delete_prefix(&keys::content(project, name)).await?,
        GarbageKind::Job => app.storage.delete_prefix(&keys::job(project, name)).await?,
        GarbageKind::Attempts => remove_leftovers(app, project, name).await?,
    }
    Ok(app.db.forget_garbage(garbage).await?)
}

/// Deletes what the job's ended attempts stored and no checkpoint names.
async fn remove_leftovers(app: &App, project: &str, job_id: &str) -> Outcome {
    let Some(ended) = app.db.ended_attempts(job_id).await? else { return Ok(()) };
    let mut needed = HashSet::new();
    for files in &ended.checkpoint_files {
        let CheckpointFiles { adapter, training_state } = CheckpointFiles::deserialize(files)?;
        needed.extend(adapter.into_iter().chain(training_state).map(|file| file.object.key));
    }
    let through = ended.through;
    let leftover =
        move |key: &str| keys::attempt_of(key).is_some_and(|attempt| attempt <= through) && !needed.contains(key);
    Ok(app.storage.sweep(&keys::job(project, job_id), leftover).await?)
}
