//! The layout of the store. Users' files lie under their project, and no key holds a name that a user chose.
//!
//! ```text
//! marks/NAME                                               empty; says which database this store belongs to
//! projects/PROJECT/uploads/FILE_ID
//! projects/PROJECT/parts/UPLOAD_ID/PART_ID                 of a file that is still being uploaded
//! projects/PROJECT/content/SHA256-SUFFIX                   accepted jobs' data and starting adapters
//! projects/PROJECT/jobs/JOB/attempt-N/tokenizer/NAME
//! projects/PROJECT/jobs/JOB/attempt-N/step-S/NAME          a checkpoint
//! projects/PROJECT/jobs/JOB/exports/EXPORT_ID/...
//! ```

pub fn mark(name: &str) -> String {
    format!("marks/{name}")
}

pub fn upload(project: &str, file_id: &str) -> String {
    format!("projects/{project}/uploads/{file_id}")
}

pub fn parts(project: &str, upload_id: &str) -> String {
    format!("projects/{project}/parts/{upload_id}")
}

pub fn part(project: &str, upload_id: &str, part_id: &str) -> String {
    format!("{}/{part_id}", parts(project, upload_id))
}

pub fn content(project: &str, name: &str) -> String {
    format!("projects/{project}/content/{name}")
}

pub fn job(project: &str, job_id: &str) -> String {
    format!("projects/{project}/jobs/{job_id}")
}

/// An attempt writes only here, so a worker that outlives its lease overwrites nothing of its successor's.
pub fn attempt(project: &str, job_id: &str, attempt: u64) -> String {
    format!("{}/attempt-{attempt}", job(project, job_id))
}

/// The attempt whose folder holds `key`, if any does.
pub fn attempt_of(key: &str) -> Option<u64> {
    key.split('/').nth(4)?.strip_prefix("attempt-")?.parse().ok()
}

pub fn tokenizer(attempt_folder: &str) -> String {
    format!("{attempt_folder}/tokenizer")
}

pub fn checkpoint(attempt_folder: &str, step: u64) -> String {
    format!("{attempt_folder}/step-{step}")
}

pub fn export(project: &str, job_id: &str, export_id: &str) -> String {
    format!("{}/exports/{export_id}", job(project, job_id))
}
