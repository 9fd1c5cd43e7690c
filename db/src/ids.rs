//! Ids. Those of one kind sort in the order of their creation. They are not secrets.

pub(crate) const JOB_PREFIX: &str = "ftjob-";
const RESULTS_PREFIX: &str = "file-metrics";
/// No project's name may start with it, so either can name a project.
pub const PROJECT_PREFIX: &str = "proj-";

pub(crate) fn fresh(prefix: &str) -> String {
    format!("{prefix}{:013x}{:011x}", chrono::Utc::now().timestamp_micros(), rand::random::<u64>() >> 20)
}

pub(crate) fn project() -> String {
    fresh(PROJECT_PREFIX)
}

/// An id for a part that is about to be uploaded.
pub fn part_id() -> String {
    fresh("part_")
}

pub(crate) fn results_file(job_id: &str) -> String {
    format!("{RESULTS_PREFIX}{}", stem(job_id))
}

/// The job that has this file in its `result_files`, if it is such a file's id.
pub fn job_of_results(file_id: &str) -> Option<String> {
    Some(format!("{JOB_PREFIX}{}", file_id.strip_prefix(RESULTS_PREFIX)?))
}

pub(crate) fn job() -> String {
    fresh(JOB_PREFIX)
}

pub(crate) fn checkpoint(job_id: &str, step: u64) -> String {
    format!("ftckpt-{}{step:010}", stem(job_id))
}

pub(crate) fn event(job_id: &str, number: i64) -> String {
    format!("{}{number}", event_prefix(job_id))
}

pub(crate) fn event_number(job_id: &str, event_id: &str) -> Option<i64> {
    event_id.strip_prefix(&event_prefix(job_id))?.parse().ok()
}

fn event_prefix(job_id: &str) -> String {
    format!("ftevent-{}-", stem(job_id))
}

/// The part of a job's id that the ids and names of its events, checkpoints and model repeat.
pub(crate) fn stem(job_id: &str) -> &str {
    job_id.trim_start_matches(JOB_PREFIX)
}
