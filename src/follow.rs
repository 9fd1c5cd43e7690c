//! A service's job, shown as `train` shows a local one.

use std::time::Duration;

use anyhow::bail;
use futures::TryStreamExt;
use luthier_client::Client;
use luthier_spec::wire::{Event, Job, Level};
use luthier_spec::{Finding, Sample, Status};
use serde::Deserialize;

use crate::progress::{Steps, describe, describe_finding, describe_samples};
use crate::source::checkpoint;
use crate::terminal::{Format, print_json};

/// After this long without an event, the job is asked what it waits for.
const SILENCE: Duration = Duration::from_secs(3);

/// Shows a job's events until it ends, and then its adapter's link.
pub async fn follow(client: &Client, id: &str, format: Format) -> anyhow::Result<()> {
    let (mut events, mut steps, mut waiting_for) = (client.follow(id), Steps::default(), None);
    loop {
        let Ok(next) = tokio::time::timeout(SILENCE, events.try_next()).await else {
            // The stream is what reports an outage.
            let now = client.job(id).await.ok().and_then(|job| job.waiting_for);
            now.iter().filter(|_| now != waiting_for).for_each(|reason| steps.note(reason));
            waiting_for = now;
            continue;
        };
        let Some(event) = next? else { break };
        match event.metrics() {
            _ if format.json => print_json(&event)?,
            Some(metrics) => steps.advance(&metrics),
            None if event.status() == Some(Status::Failed) || event.data.get("checkpoint_id").is_some() => {}
            None => steps.note(describe_event(&event)),
        }
    }
    drop(steps);
    ensure_succeeded(client.job(id).await?)?;
    let result = checkpoint(client, id, None).await?;
    if !format.json {
        eprintln!("Try it with `luthier generate {id}`.");
        eprintln!("Download the adapter with `luthier jobs download {id}`, or from this link:");
    }
    format.print(&result, &result.download_url)
}

pub fn describe_event(event: &Event) -> String {
    if let Some(metrics) = event.metrics() {
        describe(&metrics)
    } else if let (Some(step), Ok(samples)) =
        (event.data["step"].as_u64(), Vec::<Sample>::deserialize(&event.data["samples"]))
    {
        describe_samples(step, &samples)
    } else if event.level == Level::Warn {
        let finding = Finding::deserialize(&event.data["finding"]);
        finding.map_or_else(|_| format!("warning: {}", event.message), |finding| describe_finding(&finding))
    } else {
        event.message.clone()
    }
}

pub fn ensure_succeeded(job: Job) -> anyhow::Result<()> {
    match job.error {
        _ if job.status == Status::Succeeded => Ok(()),
        Some(error) => bail!("The job has failed.\n{}", error.message),
        None => bail!("The job is {}.", job.status),
    }
}
