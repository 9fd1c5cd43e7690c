//! Preflight in the pool: as a preview, and as the task that accepts a job and keeps a copy of its inputs.

use std::path::Path;

use luthier_db::{Acceptance, Ending};
use luthier_spec::preview::Preview;
use luthier_spec::{Finding, Findings, JobSpec};
use luthier_storage::{Access, CheckpointFiles, Object, Source, StoredFile};
use serde_json::json;

use super::Worker;
use super::attempt::{Attempt, Halt};
use super::inputs::{Inputs, StoredFiles};
use super::retry::persist;
use crate::child::{self, Checked, Task};
use crate::pins::Pins;
use crate::sources::{Resolved, Sources, Stored, folder_files, with_faults};

pub(super) async fn run(attempt: &Attempt<'_>) -> Result<Halt, Halt> {
    attempt.unless_stopped(accept(attempt)).await
}

/// What a job with this spec would be told. The user's faults are among its findings.
pub(super) async fn preview(
    worker: &Worker,
    project: &str,
    access: &Access,
    spec: &JobSpec,
    folder: &Path,
) -> Result<Preview, Halt> {
    Ok(check(worker, &resolve(worker, project, access, spec, folder).await?).await?.preview)
}

async fn accept(attempt: &Attempt<'_>) -> Result<Halt, Halt> {
    let Attempt { worker, lease, folder, .. } = attempt;
    let access = worker.access(&lease.job_id).await?;
    let resolved = resolve(worker, &lease.project, &access, &lease.spec, folder).await?;
    // Taken first, so that a model which changes during the check is not accepted unchecked.
    let fingerprint = match &resolved.pins {
        Some(pins) => pins.model.fingerprint(&access).await?,
        None => None,
    };
    let Checked { preview, needs } = check(worker, &resolved).await?;
    let (Some(pins), Some(needs), Some(spec)) = (resolved.pins, needs, &preview.spec) else {
        return Ok(Halt::End(Ending::Failed(Findings(preview.findings))));
    };

    let files = StoredFiles::store(&resolved.job, attempt).await?;
    let inputs = json!(Inputs::V2 { pins: Pins { fingerprint, ..pins }, files });
    let model_revision = resolved.job.model_revision.as_deref();
    let acceptance = Acceptance { spec, model_revision, inputs: &inputs, needs: &needs, preview: &preview };
    persist(|| lease.accept(&acceptance)).await?;
    Ok(Halt::Released)
}

async fn resolve(
    worker: &Worker,
    project: &str,
    access: &Access,
    spec: &JobSpec,
    folder: &Path,
) -> Result<Resolved, Halt> {
    let mut stored = Stored::new();
    for (param, source) in spec.sources() {
        stored.insert(param, find(worker, project, param, source).await?);
    }
    let sources = Sources { access, base: "".as_ref(), folder, stored: Some((&worker.storage, stored)) };
    Ok(sources.resolve(spec.clone(), &spec.model, None, Some(worker.token_cache())).await?)
}

async fn check(worker: &Worker, resolved: &Resolved) -> Result<Checked, Halt> {
    let task = Task::Preflight { job: Box::new(resolved.job.clone()), devices: worker.pool_devices().await? };
    let Checked { preview, needs } = child::run(&task, worker.config.preparation_timeout()).await?;
    Ok(Checked { preview: with_faults(preview, resolved.faults.clone()), needs })
}

/// The project's stored files that the field `param` names: none for a path or a URL.
async fn find(
    worker: &Worker,
    project: &str,
    param: &str,
    source: &str,
) -> Result<Result<Vec<StoredFile>, Finding>, Halt> {
    let gone = |id: &str| Finding::error("file_not_found", format!("{id} does not exist."), "Name another.");
    let mut files = Vec::new();
    match Source::parse(source) {
        Source::Uploads(ids) => {
            for id in ids {
                let Some(upload) = persist(|| worker.db.upload(project, &id)).await? else { return Ok(Err(gone(&id))) };
                let object = Object { key: upload.key, bytes: upload.bytes, sha256: upload.sha256 };
                files.push(StoredFile { name: upload.filename, object });
            }
        }
        Source::Checkpoint(id) if folder_files(param).is_none() => {
            let message = format!("{id} is a checkpoint, and holds no data.");
            return Ok(Err(Finding::error("unsupported_source", message, "Give the id of an uploaded file.")));
        }
        Source::Checkpoint(id) => {
            let Some(found) = persist(|| worker.db.checkpoint(project, &id)).await? else { return Ok(Err(gone(&id))) };
            let CheckpointFiles { adapter, training_state } = serde_json::from_value(found.files)?;
            files = [adapter, training_state].concat();
        }
        Source::Local(_) | Source::Url(_) => {}
    }
    Ok(Ok(files))
}
