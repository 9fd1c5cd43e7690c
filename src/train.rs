use std::path::PathBuf;

use clap::builder::FalseyValueParser;
use luthier_engine::{Device, Outcome};
use luthier_spec::printable;
use luthier_worker::devices::{self, DeviceChoice};
use luthier_worker::local::{Run, RunOptions, SpecFile};
use luthier_worker::{Report, describe_start};
use serde_json::json;

use crate::progress::{self, Steps, describe_finding, describe_samples};
use crate::signals::{self, Interrupted};
use crate::terminal::{Format, print_json, print_text, table};

#[derive(clap::Args)]
pub struct Args {
    /// The job, as a YAML or JSON file
    spec: PathBuf,
    /// The folder for checkpoints, metrics and the adapter
    #[arg(long, short, env = "LUTHIER_OUTPUT", value_name = "DIR")]
    output: PathBuf,
    /// auto (the first GPU that passes its self-test; the CPU if there is no GPU), cpu or cuda:N
    #[arg(long, env = "LUTHIER_DEVICE", default_value = "auto")]
    device: DeviceChoice,
    /// Plan for at most this much of the device's memory, such as 6GiB, 500MB or a number of bytes
    #[arg(long, env = "LUTHIER_MEMORY_LIMIT", value_name = "SIZE", value_parser = crate::size)]
    memory_limit: Option<u64>,
    /// Time every kernel from the third step on, and print the totals at the end. Slows a GPU down
    #[arg(long, env = "LUTHIER_PROFILE", value_parser = FalseyValueParser::new())]
    profile: bool,
    #[command(flatten)]
    format: Format,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let spec = SpecFile::read(&args.spec)?;
    let downloads = progress::downloads();
    let (device, mut run) =
        tokio::try_join!(one_device(args.device), Run::prepare(&spec, &args.output, &downloads, progress::rows()))?;
    let mut steps = Steps::default();
    run.prepared.warnings().iter().for_each(|warning| steps.note(format_args!("warning: {warning}")));

    let stop = signals::shutdown()?;
    let memory_limit = args.memory_limit.map(usize::try_from).transpose()?;
    let options = RunOptions { device, profile: args.profile, memory_limit };
    let mut unprinted = Ok(());
    // The runtime's other threads listen for signals while this one trains.
    let outcome = run.train(
        options,
        || stop.is_cancelled(),
        |report| {
            match report {
                Report::Started(start) => steps.note(describe_start(&start)),
                Report::Warning(warning) => steps.note(describe_finding(&warning)),
                Report::Samples { step, samples } if !args.format.json => steps.note(describe_samples(step, &samples)),
                // Standard output holds only metrics objects.
                Report::Samples { step, samples } => eprintln!("{}", json!({"step": step, "samples": samples})),
                Report::Metrics(metrics) if !args.format.json => steps.advance(&metrics),
                // With nobody left to read, stop as for Ctrl-C and keep the work done.
                Report::Metrics(metrics) => {
                    if let Err(error) = print_json(&metrics) {
                        unprinted = Err(error);
                        stop.cancel();
                    }
                }
            }
        },
    )?;
    drop(steps);
    unprinted?;

    if args.profile {
        print_profile(&outcome, args.format)?;
    }
    if !outcome.finished {
        let message = run.saved_step().map_or("Stopped before the first step.".into(), |step| {
            format!("Stopped, with step {step} saved. Run the same command to resume.")
        });
        anyhow::bail!(Interrupted(message));
    }
    let done = format!("The adapter is in {}", run.adapter().display());
    if args.format.json {
        eprintln!("{done}");
        return Ok(());
    }
    print_text(done)?;
    eprintln!("To try it: luthier generate {}", printable(&args.output.display().to_string()));
    Ok(())
}

pub async fn one_device(choice: DeviceChoice) -> anyhow::Result<Device> {
    match choice {
        DeviceChoice::Auto => Ok(devices::usable(DeviceChoice::Auto).await?[0]),
        DeviceChoice::Only(device) => Ok(device),
    }
}

fn print_profile(Outcome { profile, .. }: &Outcome, format: Format) -> anyhow::Result<()> {
    if format.json {
        return print_json(&json!({ "profile": profile }));
    }
    let total: f64 = profile.iter().map(|kernel| kernel.seconds).sum();
    let header = ["kernel", "calls", "seconds", "share", "GFLOP/s", "GB/s"].map(String::from);
    let rows = profile.iter().map(|kernel| {
        let rate = |amount: f64| format!("{:.1}", amount / kernel.seconds / 1e9);
        let (seconds, share) = (format!("{:.3}", kernel.seconds), format!("{:.1}%", 100.0 * kernel.seconds / total));
        [kernel.name.to_owned(), kernel.calls.to_string(), seconds, share, rate(kernel.flops), rate(kernel.bytes)]
    });
    eprintln!("{}", table([header].into_iter().chain(rows)));
    Ok(())
}
