//! The task that trains a job. The child process never waits for the database or storage: its messages queue here.

use std::sync::Arc;
use std::time::Duration;

use luthier_db::{Ending, Lease};
use luthier_engine::Job;
use luthier_spec::{JobSpec, Metrics};
use luthier_storage::{Access, Model, OnDownload};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::attempt::{Attempt, Halt};
use super::checkpoints::Checkpoints;
use super::inputs::Inputs;
use super::retry::{database_call, persist};
use super::seat::{Cleared, Seat};
use crate::child::{Child, Failure, Message, Order, Task, Training};
use crate::trainer::{Report, Saved, describe_start};

/// The least time between two writes of metrics. A step after a quiet spell is written at once.
const BATCH_INTERVAL: Duration = Duration::from_millis(100);
const LARGEST_BATCH: usize = 10_000;
const DOWNLOAD_NEWS_INTERVAL: Duration = Duration::from_secs(10);

pub(super) async fn run(attempt: &Attempt<'_>, seat: &Seat) -> Result<Halt, Halt> {
    let job = attempt.unless_stopped(fetch_job(attempt)).await?;
    let mut checkpoints = attempt.unless_stopped(Checkpoints::load(attempt)).await?;
    loop {
        let training = Training {
            job: job.clone(),
            device: seat.device,
            resume: attempt.unless_stopped(checkpoints.fetch_newest()).await?,
            checkpoints: checkpoints.folder.clone(),
            tokenizer: checkpoints.tokenizer_folder.clone(),
        };
        let cleared = seat.clear().await;
        let child = Child::spawn(&Task::Train(Box::new(training))).await?;
        let (messages, unpublished) = mpsc::unbounded_channel();
        let (saved, unstored) = mpsc::unbounded_channel();
        // Whatever the child sent is published before its end counts, even if that end is a crash.
        let (end, (), ()) = tokio::try_join!(
            supervise(attempt, child, cleared, messages),
            publish(attempt.lease, unpublished, saved),
            checkpoints.publish(unstored),
        )?;
        match end {
            Ok(finished) => return Ok(Halt::End(if finished { Ending::Succeeded } else { Ending::Stopped })),
            Err(Failure::DamagedCheckpoint(cause)) => checkpoints.discard_newest(&cause).await?,
            Err(failure) => return Err(failure.into()),
        }
    }
}

async fn fetch_job(attempt: &Attempt<'_>) -> Result<Job, Halt> {
    let Attempt { worker, lease, .. } = attempt;
    let inputs = Inputs::deserialize(lease.inputs.clone().unwrap_or_default())?;
    let access = worker.access(&lease.job_id).await?;
    let weights = fetch_weights(attempt, &inputs.pins().model, &access);
    Ok(tokio::try_join!(inputs.job(attempt, &access), weights)?.0)
}

/// Tells the job's followers how a download is going.
async fn fetch_weights(attempt: &Attempt<'_>, model: &Model, access: &Access) -> Result<(), Halt> {
    let (sender, mut latest) = watch::channel(<(String, u64, u64)>::default());
    let ended = CancellationToken::new();
    let fetch = async {
        let _ending = ended.drop_guard_ref();
        let on_download: OnDownload = Arc::new(move |file, received, total| {
            sender.send_replace((file.to_owned(), received, total));
        });
        Ok(model.fetch_weights(access, &on_download).await?)
    };
    // Ends once the sender is dropped and its last value is told, however quick the download was.
    let news = async {
        while latest.changed().await.is_ok() {
            let (file, received, total) = latest.borrow_and_update().clone();
            let message = format!("Downloading {file}: {} of {} MiB", received >> 20, total >> 20);
            let data = json!({"download": {"file": file, "received": received, "total": total}});
            database_call(attempt.lease.message(&message, data)).await.ok();
            ended.run_until_cancelled(sleep(DOWNLOAD_NEWS_INTERVAL)).await;
        }
    };
    tokio::join!(fetch, news).0
}

/// Passes the child's messages on, asks it to stop, and kills it if it hangs. Gives its end.
async fn supervise(
    attempt: &Attempt<'_>,
    mut child: Child,
    cleared: Cleared<'_>,
    messages: UnboundedSender<Message<bool>>,
) -> Result<Result<bool, Failure>, Halt> {
    let config = &attempt.worker.config;
    let (mut cleared, mut stopping) = (Some(cleared), false);
    let end = loop {
        let started = cleared.is_none();
        let patience = if started { config.stall_timeout } else { config.preparation_timeout() };
        tokio::select! {
            // If this process was suspended, the timer is due, but so are the messages that refute it.
            biased;
            () = attempt.stop.cancelled(), if !stopping => {
                if !started {
                    break Ok(false);
                }
                stopping = true;
                child.order(&Order::Stop).await;
            }
            message = child.next() => match message {
                Message::Ended(end) => break end,
                Message::Alive => {}
                message => {
                    // By its start the trainer has all its memory, and chats may have what is left.
                    cleared.take_if(|_| matches!(message, Message::Report(Report::Started(_))));
                    messages.send(message).ok();
                }
            },
            () = sleep(patience) => break Err(child.hung(patience)),
        }
    };
    child.kill().await?;
    Ok(end)
}

/// Writes reports to the database in their order, and passes each checkpoint on once its metrics are there.
async fn publish(
    lease: &Lease,
    mut messages: UnboundedReceiver<Message<bool>>,
    saved: UnboundedSender<Saved>,
) -> Result<(), Halt> {
    let (mut batch, mut steps) = (Vec::new(), Vec::new());
    while messages.recv_many(&mut batch, LARGEST_BATCH).await > 0 {
        for message in batch.drain(..) {
            if let Message::Report(Report::Metrics(metrics)) = message {
                steps.push(metrics);
                continue;
            }
            write_steps(lease, &mut steps).await?;
            match message {
                Message::Report(Report::Started(start)) => {
                    let (spec, text) =
                        (JobSpec { precision: start.precision, ..lease.spec.clone() }, describe_start(&start));
                    persist(|| lease.started(start.finished_steps, &spec, &text, json!(start))).await?;
                }
                Message::Report(Report::Warning(warning)) => persist(|| lease.finding(&warning)).await?,
                Message::Report(Report::Samples { step, samples }) => {
                    let text = format!("Sample answers at step {step}");
                    persist(|| lease.message(&text, json!({"step": step, "samples": samples}))).await?;
                }
                Message::Saved(checkpoint) => drop(saved.send(checkpoint)),
                _ => {}
            }
        }
        if !steps.is_empty() {
            write_steps(lease, &mut steps).await?;
            sleep(BATCH_INTERVAL).await;
        }
    }
    Ok(())
}

async fn write_steps(lease: &Lease, steps: &mut Vec<Metrics>) -> Result<(), Halt> {
    if !steps.is_empty() {
        persist(|| lease.metrics(steps)).await?;
        steps.clear();
    }
    Ok(())
}
