//! Preflight as a report: the same for the command line, the API and a job's first stage.

use luthier_data::{check_rows, first_rows};
use luthier_spec::device::{DeviceProfile, Estimate};
use luthier_spec::preview::Preview;
use luthier_spec::{Finding, Severity};

use crate::{Error, Job, Prepared, preflight};

/// Also gives the prepared job, unless a finding is an error. The estimate is for the fastest device that fits.
///
/// An empty `model_dir` stands for a model that could not be had. The rows are then checked alone.
pub fn preview(job: Job, devices: &[DeviceProfile]) -> (Preview, Option<Prepared>) {
    let first_rows = job.training_files.first().and_then(|file| first_rows(file, &job.spec, job.date));
    let mut preview = Preview { first_rows, ..Preview::default() };
    let prepared = match prepare(job) {
        Ok(prepared) => {
            describe(&prepared, devices, &mut preview);
            Some(prepared)
        }
        Err(findings) => {
            preview.findings = findings;
            None
        }
    };
    preview.group_findings();
    let accepted = preview.errors().next().is_none();
    (preview, prepared.filter(|_| accepted))
}

fn prepare(job: Job) -> Result<Prepared, Vec<Finding>> {
    if job.model_dir.as_os_str().is_empty() {
        let sets = [&job.training_files, &job.validation_files];
        return Err(sets.into_iter().flat_map(|files| check_rows(files, &job.spec, job.date)).collect());
    }
    preflight(job).map_err(|error| match error {
        Error::Refused(findings) => findings.0,
        other => {
            let remedy = "Check that the model's and the adapter's files can be read, and try again.";
            vec![Finding::error("preflight_failed", format!("The job cannot be checked: {other}"), remedy)]
        }
    })
}

fn describe(prepared: &Prepared, devices: &[DeviceProfile], preview: &mut Preview) {
    preview.findings = prepared.warnings();
    preview.spec = Some(prepared.job.spec.clone());
    preview.training = Some(prepared.training.summary(&prepared.encoder));
    preview.validation = prepared.validation.as_ref().map(|rows| rows.summary(&prepared.encoder));
    preview.total_steps = Some(prepared.schedule.total_steps());
    preview.trainable_parameters = Some(prepared.trainable_parameters());
    match fastest(prepared, devices) {
        Ok(estimate) => preview.estimate = estimate,
        Err(misfit) => preview.findings.push(misfit),
    }
}

/// A job that none of `devices` fits can wait for another device, so that is only a warning.
fn fastest(prepared: &Prepared, devices: &[DeviceProfile]) -> Result<Option<Estimate>, Finding> {
    let mut devices: Vec<&DeviceProfile> = devices.iter().collect();
    devices.sort_by_key(|device| std::cmp::Reverse(device.memory_bytes));
    let estimates: Vec<_> = devices.iter().map(|device| prepared.estimate(device)).collect();
    let best = estimates.iter().flatten().min_by(|a, b| a.seconds.total_cmp(&b.seconds)).cloned();
    let Some(Err(on_largest)) = estimates.into_iter().next().filter(|_| best.is_none()) else { return Ok(best) };
    if prepared.needs().0.is_empty() {
        return Err(on_largest);
    }
    Err(Finding { code: "no_device_fits".into(), severity: Severity::Warning, ..on_largest })
}
