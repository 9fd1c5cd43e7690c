use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::builder::FalseyValueParser;
use futures::TryStreamExt;
use luthier_client::{Client, JobFilter};
use luthier_spec::wire::{Checkpoint, Event, Job};
use luthier_spec::{Status, printable};
use luthier_worker::local::TENSORBOARD_FILE;
use serde_json::json;

use crate::connection::Connection;
use crate::follow::{describe_event, ensure_succeeded};
use crate::progress::{self, describe};
use crate::source::checkpoint;
use crate::terminal::{Format, facts, print_bytes, print_json, print_text, time};

const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const SPARKLINE_WIDTH: usize = 12;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List jobs, newest first
    List {
        /// How many
        #[arg(long, env = "LUTHIER_LIMIT", default_value_t = 20)]
        limit: usize,
        /// Only those with this status, such as running or failed
        #[arg(long, env = "LUTHIER_STATUS", value_parser = crate::spelled::<Status>)]
        status: Option<Status>,
        /// Only those with this text in their id, name or model
        #[arg(long, env = "LUTHIER_SEARCH", value_name = "TEXT")]
        search: Option<String>,
    },
    /// Show a job's status, checkpoints and resolved settings
    Show { id: String },
    /// Print a job's events
    Logs {
        id: String,
        /// Keep printing until the job ends, and fail unless it succeeds
        #[arg(long, short, env = "LUTHIER_FOLLOW", value_parser = FalseyValueParser::new())]
        follow: bool,
    },
    /// Print a job's metrics as CSV
    Metrics {
        id: String,
        /// Write them as TensorBoard's events in DIR/ID/ instead
        #[arg(long, env = "LUTHIER_TENSORBOARD", value_name = "DIR")]
        tensorboard: Option<PathBuf>,
    },
    /// Save a checkpoint and free the job's device
    Pause { id: String },
    /// Carry on with a paused, failed or cancelled job
    Resume { id: String },
    /// End a job at once. Its checkpoints stay
    Cancel { id: String },
    /// Save a job's adapter and tokenizer as a zip
    Download {
        id: String,
        /// The checkpoint's step [default: the job's result, or its newest]
        #[arg(long, env = "LUTHIER_STEP")]
        step: Option<u64>,
        /// The file to write [default: ID-step-STEP.zip]
        #[arg(long, short, env = "LUTHIER_OUTPUT", value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Delete a paused or ended job for good, with its checkpoints and exports
    Delete {
        id: String,
        /// Do not ask first. Only a terminal is ever asked
        #[arg(long, short)]
        yes: bool,
    },
}

pub async fn run(Args { command, connection, format }: Args) -> anyhow::Result<()> {
    let client = connection.client()?;
    let print_status = |job: Job| format.print(&job, format_args!("{}  {}", job.id, status(&job)));
    match command {
        Command::List { limit, status, search } => {
            list(client.jobs(&JobFilter { status, search }, limit).await?, format)
        }
        Command::Show { id } => show(&client, &id, format).await,
        Command::Logs { id, follow } => logs(&client, &id, follow, format).await,
        Command::Metrics { id, tensorboard } => metrics(&client, &id, tensorboard, format).await,
        Command::Pause { id } => print_status(client.pause(&id).await?),
        Command::Resume { id } => print_status(client.resume(&id).await?),
        Command::Cancel { id } => print_status(client.cancel(&id).await?),
        Command::Download { id, step, output } => {
            let chosen = checkpoint(&client, &id, step).await?;
            let path = output.unwrap_or_else(|| format!("{id}-step-{}.zip", chosen.step_number).into());
            client.download(&chosen.download_url, &path, progress::bytes()).await?;
            format.print(&json!({"checkpoint": chosen.id, "path": path}), path.display())
        }
        Command::Delete { id, yes } => {
            ensure!(yes || !io::stdin().is_terminal() || confirms(&client.job(&id).await?)?, "Nothing was deleted.");
            format.print(&client.delete_job(&id).await?, format_args!("{id}  deleted"))
        }
    }
}

fn confirms(job: &Job) -> io::Result<bool> {
    let name = printable(job.spec.suffix.as_ref().unwrap_or(&job.spec.model));
    eprint!("Delete {} ({name}) and all its checkpoints? [y/N] ", job.id);
    let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}

fn status(job: &Job) -> String {
    match job.queue_position {
        _ if job.pause_requested => "pausing".into(),
        Some(position) => format!("{} #{position}", job.status),
        None => job.status.to_string(),
    }
}

fn sparkline(losses: &[f32]) -> String {
    let stretches = losses.chunks(losses.len().div_ceil(SPARKLINE_WIDTH).max(1));
    let means: Vec<f32> = stretches.map(|stretch| stretch.iter().sum::<f32>() / stretch.len() as f32).collect();
    let (low, high) = means.iter().fold((f32::MAX, f32::MIN), |(low, high), &mean| (low.min(mean), high.max(mean)));
    // A flat line divides zero by zero, which the cast makes the lowest bar.
    means.iter().map(|mean| BARS[(((mean - low) / (high - low) * 7.0).round() as usize).min(7)]).collect()
}

fn list(jobs: Vec<Job>, format: Format) -> anyhow::Result<()> {
    format.print_all(jobs, ["ID", "CREATED", "STATUS", "STEP", "LOSS", "", "NAME", "MODEL"], |job| {
        let (status, curve) = (status(&job), sparkline(&job.loss_sparkline));
        let progress = job.metrics.map(|m| (format!("{}/{}", m.step, m.total_steps), format!("{:.4}", m.train_loss)));
        let (step, loss) = progress.unwrap_or_default();
        [[job.id, time(job.created_at), status, step, loss, curve, job.spec.suffix.unwrap_or_default(), job.spec.model]]
    })
}

async fn show(client: &Client, id: &str, format: Format) -> anyhow::Result<()> {
    let job = client.job(id).await?;
    if format.json {
        return print_json(&job);
    }
    let checkpoints = client.checkpoints(id).await?;
    let step =
        |checkpoint: &Checkpoint| format!("{}{}", checkpoint.step_number, if checkpoint.best { " (best)" } else { "" });
    let result = checkpoints.iter().find(|checkpoint| checkpoint.result);
    let early = result.filter(|result| result.step_number < result.metrics.total_steps);
    print_text(facts([
        ("Status", Some(status(&job))),
        ("Error", job.error.map(|error| error.message)),
        ("Waiting", job.waiting_for),
        ("Stopped early", early.map(|result| format!("the result is step {}", result.step_number))),
        ("Worker", job.worker),
        ("Created", Some(time(job.created_at))),
        ("Ended", job.finished_at.map(time)),
        ("Expected to end", job.estimated_finish.map(time)),
        ("Progress", job.metrics.as_ref().map(describe)),
        ("Loss", job.metrics.as_ref().map(|_| sparkline(&job.loss_sparkline))),
        ("Model commit", job.model_revision),
        ("Tuned model", job.fine_tuned_model),
        ("Checkpoints", checkpoints.iter().rev().map(step).reduce(|list, step| format!("{list}, {step}"))),
        ("Download", result.or(checkpoints.first()).map(|checkpoint| checkpoint.download_url.clone())),
    ]))?;
    print_text(format_args!("\n{}", serde_saphyr::to_string(&job.spec)?.trim_end()))
}

async fn logs(client: &Client, id: &str, follow: bool, format: Format) -> anyhow::Result<()> {
    let print =
        |event: Event| format.print(&event, format_args!("{}  {}", time(event.created_at), describe_event(&event)));
    if !follow {
        return client.events(id).await?.into_iter().try_for_each(print);
    }
    client.follow(id).err_into().try_for_each(|event| std::future::ready(print(event))).await?;
    ensure_succeeded(client.job(id).await?)
}

async fn metrics(client: &Client, id: &str, tensorboard: Option<PathBuf>, format: Format) -> anyhow::Result<()> {
    let Some(runs) = tensorboard else {
        return if format.json {
            print_json(&client.metrics(id).await?)
        } else {
            print_bytes(&client.metrics_file(id, "csv").await?)
        };
    };
    let (events, folder) = (client.metrics_file(id, "tensorboard").await?, runs.join(id));
    let path = folder.join(TENSORBOARD_FILE);
    let written = std::fs::create_dir_all(&folder).and_then(|()| std::fs::write(&path, events));
    written.with_context(|| format!("{} cannot be written", path.display()))?;
    format.print(&json!({"path": path}), path.display())
}

#[cfg(test)]
mod tests {
    use super::sparkline;

    #[test]
    fn a_sparkline_spans_the_losses() {
        assert_eq!(sparkline(&[7.0, 3.0, 1.0, 0.0]), "█▄▂▁");
        assert_eq!(sparkline(&[2.0; 64]).chars().count(), 11);
        assert_eq!([sparkline(&[]), sparkline(&[1.0])], ["", "▁"]);
    }
}
