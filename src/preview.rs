use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use clap::builder::FalseyValueParser;
use indicatif::{HumanBytes, HumanCount, HumanDuration};
use luthier_data::{Dataset, Sequence};
use luthier_engine::{Device, Prepared};
use luthier_spec::device::{DeviceProfile, Estimate};
use luthier_spec::preview::{DataSummary, LengthBucket, Preview, SampleRow, TextSpan};
use luthier_spec::{Finding, Severity, printable};
use luthier_worker::devices::DeviceChoice;
use luthier_worker::local::SpecFile;
use serde::Serialize;

use crate::terminal::{Format, print_json, print_text, table};

/// The label of a token that has no loss, as transformers writes it.
const UNTRAINED: i64 = -100;
const LONGEST_BAR: u64 = 40;

#[derive(clap::Args)]
pub struct Args {
    /// The job, as a YAML or JSON file
    spec: PathBuf,
    /// Show this many rows in full. By default the first three, shortened
    #[arg(long, env = "LUTHIER_ROWS")]
    rows: Option<usize>,
    /// The device to estimate memory and time for: auto, cpu or cuda:N
    #[arg(long, env = "LUTHIER_DEVICE", default_value = "auto")]
    device: DeviceChoice,
    /// Print the report as one JSON object, as the API gives it. --json prints every sequence's tokens
    #[arg(long, env = "LUTHIER_REPORT", value_parser = FalseyValueParser::new())]
    report: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Tokens<'a> {
    row: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    side: Option<&'a str>,
    input_ids: &'a [u32],
    labels: Vec<i64>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let spec = SpecFile::read(&args.spec)?;
    let tokens_only = args.format.json && !args.report;
    let (preview, prepared) = spec.preview(if tokens_only { Vec::new() } else { profiles(args.device)? }).await?;
    match &prepared {
        _ if args.report => print_json(&preview)?,
        Some(prepared) if tokens_only => print_tokens(&prepared.training)?,
        Some(prepared) => print_text(describe(&preview, prepared, args.rows))?,
        None => {}
    }
    // Last, where they are seen however long the samples are.
    preview.findings.iter().for_each(|finding| eprintln!("{}", printable(&explain(finding))));
    let mut codes: Vec<&str> = preview.errors().map(|error| error.code.as_str()).collect();
    codes.dedup();
    ensure!(codes.is_empty(), "The job would be refused: {}.", codes.join(", "));
    Ok(())
}

fn profiles(choice: DeviceChoice) -> anyhow::Result<Vec<DeviceProfile>> {
    Ok(match choice {
        DeviceChoice::Only(device) => vec![device.profile()?],
        // The data can be previewed on a machine whose GPU is out of order. Training will say what is wrong with it.
        DeviceChoice::Auto => Device::detect().into_iter().flatten().flat_map(Device::profile).collect(),
    })
}

fn print_tokens(dataset: &Dataset) -> anyhow::Result<()> {
    (0..dataset.len()).flat_map(|index| dataset.sides_of(index)).try_for_each(|(side, sequence)| {
        let Sequence { row, tokens, trained } = sequence;
        let label = |(&token, &trained)| if trained { i64::from(token) } else { UNTRAINED };
        print_json(&Tokens { row, side, input_ids: tokens, labels: tokens.iter().zip(trained).map(label).collect() })
    })
}

fn describe(preview: &Preview, prepared: &Prepared, rows: Option<usize>) -> String {
    let training = preview.training.clone().unwrap_or_default();
    let samples = rows.map_or(training.samples, |rows| prepared.training.samples(&prepared.encoder, rows));
    let sections = [histogram(&training.histogram), overview(preview, prepared)];
    samples.iter().map(sample).chain(sections).collect::<Vec<_>>().join("\n\n")
}

fn sample(SampleRow { row, side, spans }: &SampleRow) -> String {
    let side = side.as_ref().map(|side| format!(", {side}")).unwrap_or_default();
    let marked = |TextSpan { text, trained }: &TextSpan| if *trained { format!("⟦{text}⟧") } else { text.clone() };
    let text: String = spans.iter().map(marked).collect();
    format!("Row {row}{side}, with the trained text in ⟦ ⟧\n  │ {}", text.replace('\n', "\n  │ "))
}

fn histogram(buckets: &[LengthBucket]) -> String {
    let most = buckets.iter().map(|bucket| bucket.sequences).max().unwrap_or(1);
    let count = |number: u64| HumanCount(number).to_string();
    let (length_width, count_width) = (buckets.last().map_or(0, |last| count(last.to).len()), count(most).len());
    let line = |&LengthBucket { from, to, sequences }: &LengthBucket| {
        let bar = "█".repeat((sequences * LONGEST_BAR).div_ceil(most) as usize);
        let (from, to, sequences) = (count(from), count(to), count(sequences));
        format!("\n  {from:>length_width$} to {to:>length_width$}  {sequences:>count_width$} {bar}")
            .trim_end()
            .to_owned()
    };
    format!("Sequences by their tokens{}", buckets.iter().map(line).collect::<String>())
}

fn overview(preview: &Preview, Prepared { job, training, schedule, .. }: &Prepared) -> String {
    let (spec, steps, held_out) = (&job.spec, schedule.total_steps(), schedule.held_out().len());
    let items = if training.is_pairs() { "pairs" } else { "sequences" };
    let revision = job.model_revision.as_ref().map(|commit| format!("@{commit}")).unwrap_or_default();
    let data = |source: &str, summary: &DataSummary| {
        let DataSummary { rows, tokens, trained_tokens, longest, .. } = *summary;
        let [rows, tokens, trained, longest] = [rows, tokens, trained_tokens, longest].map(HumanCount);
        [
            source.to_owned(),
            format!("{rows} rows; {tokens} tokens, of which {trained} are trained; at most {longest} in a sequence"),
        ]
    };
    let mut lines = vec![("Model", format!("{}{revision}", job.model_id))];
    lines.extend(
        preview
            .trainable_parameters
            .map(|count| ("Adapter", format!("rank {}, {} parameters", spec.lora.r, HumanCount(count)))),
    );
    let sets = [
        ("Training", Some(&spec.training_file), &preview.training),
        ("Validation", spec.validation_file.as_ref(), &preview.validation),
    ];
    for (name, source, summary) in sets {
        lines.extend(
            source
                .zip(summary.as_ref())
                .into_iter()
                .flat_map(|(source, summary)| [name, ""].into_iter().zip(data(source, summary))),
        );
    }
    let [trained, held_out] = [training.len() - held_out, held_out].map(|count| HumanCount(count as u64));
    let held_out = if held_out.0 > 0 { format!(", and {held_out} held out") } else { String::new() };
    lines.push((if training.is_pairs() { "Pairs" } else { "Sequences" }, format!("{trained} to train on{held_out}")));
    let (batch, epochs) = (spec.hyperparameters.batch_size, (schedule.epoch(steps) * 100.0).round() / 100.0);
    let unit = if epochs == 1.0 { "epoch" } else { "epochs" };
    lines.push(("Steps", format!("{} of up to {batch} {items} each, making {epochs} {unit}", HumanCount(steps))));
    if let Some(Estimate { device, precision, memory_bytes, device_memory_bytes, seconds }) = &preview.estimate {
        let time = HumanDuration(Duration::try_from_secs_f64(seconds.max(1.0)).unwrap_or_default());
        lines.push(("Device", format!("{device}, in {precision}")));
        lines.push(("Memory", format!("{} of {}", HumanBytes(*memory_bytes), HumanBytes(*device_memory_bytes))));
        lines.push(("Time", format!("about {time}, by calculation")));
    }
    table(lines.into_iter().map(|(name, value)| [name.to_owned(), value]))
}

fn explain(Finding { code, severity, message, remedy, param, file, line }: &Finding) -> String {
    let severity = if *severity == Severity::Error { "error" } else { "warning" };
    let line = line.map(|line| format!(":{line}")).unwrap_or_default();
    let place = file.as_ref().or(param.as_ref()).map(|place| format!(" in {place}{line}")).unwrap_or_default();
    format!("\n{severity}[{code}]{place}\n  {message}\n  → {remedy}")
}
