//! Standard error: progress bars on a terminal, and a line now and then anywhere else.

use std::fmt::Display;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use luthier_spec::{Finding, Metrics, Sample, printable};
use luthier_storage::OnDownload;

const LINE_INTERVAL: Duration = Duration::from_secs(5);

/// The progress of training, from the first step that is seen.
#[derive(Default)]
pub struct Steps {
    bar: Option<ProgressBar>,
    last_line: Option<Instant>,
}

impl Steps {
    pub fn advance(&mut self, metrics: &Metrics) {
        let bar = self.bar.get_or_insert_with(|| {
            let style = style("{bar:24.cyan/blue} {eta} left  {wide_msg}");
            let bar = ProgressBar::new(metrics.total_steps).with_style(style).with_position(metrics.step);
            bar.reset_eta();
            bar
        });
        let text = describe(metrics);
        let notable = metrics.valid_loss.is_some() || metrics.step == metrics.total_steps;
        if notable || bar.is_hidden() && self.last_line.is_none_or(|last| last.elapsed() >= LINE_INTERVAL) {
            bar.suspend(|| eprintln!("{text}"));
            self.last_line = Some(Instant::now());
        }
        bar.set_message(text);
        bar.set_position(metrics.step);
    }

    /// Prints a line above the bar.
    pub fn note(&self, text: impl Display) {
        let print = || eprintln!("{}", printable(&text.to_string()));
        self.bar.as_ref().map_or_else(print, |bar| bar.suspend(print));
    }
}

pub fn describe(metrics: &Metrics) -> String {
    let Metrics { step, total_steps, train_loss, tokens_per_second, .. } = metrics;
    let share = |name: &str, share: Option<f64>| share.map(|share| format!("{name} {:.0}%", 100.0 * share));
    let parts = [
        Some(format!("step {step}/{total_steps}  loss {train_loss:.4}")),
        metrics.reward_margin.map(|margin| format!("reward margin {margin:.3}")),
        metrics.valid_loss.map(|loss| format!("validation loss {loss:.4}")),
        share("exact match", metrics.valid_exact_match),
        share("reward accuracy", metrics.valid_reward_accuracy),
        Some(format!("{tokens_per_second:.0} tokens/s")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("  ")
}

pub fn describe_samples(step: u64, samples: &[Sample]) -> String {
    let heading = if step == 0 { "Answers before training:".into() } else { format!("Answers after step {step}:") };
    let indented = |text: &str| text.trim().replace('\n', "\n    ");
    let exchange = |Sample { prompt, answer }: &Sample| format!("\n  > {}\n    {}", indented(prompt), indented(answer));
    heading + &samples.iter().map(exchange).collect::<String>()
}

/// Stopping early is what was asked for, and no cause for a warning.
pub fn describe_finding(finding: &Finding) -> String {
    format!("{}: {finding}", if finding.code == "early_stopped" { "Stopped early" } else { "warning" })
}

/// Shows each file of a model while it downloads.
pub fn downloads() -> OnDownload {
    let current = Mutex::new(None);
    Arc::new(move |file, received, total| {
        let mut current = current.lock().expect("no holder panics");
        current.take_if(|(name, _)| name != file);
        let (_, show) = current.get_or_insert_with(|| {
            eprintln!("Downloading {}", printable(file));
            (file.to_owned(), bytes())
        });
        show(received, Some(total));
    })
}

/// Shows bytes so far, out of their total if that is known. The bar goes when it is full or dropped.
pub fn bytes() -> impl Fn(u64, Option<u64>) + Clone + Send {
    let style = style("{bar:24.cyan/blue} {bytes}/{total_bytes}  {bytes_per_sec}  {eta} left");
    let bar = ProgressBar::no_length().with_style(style);
    move |done, total| {
        total.inspect(|&total| bar.set_length(total));
        if Some(done) == total { bar.finish_and_clear() } else { bar.set_position(done) }
    }
}

/// Counts the rows of a job's data as they are prepared.
pub fn rows() -> impl FnMut(u64) + Send {
    let bar = ProgressBar::no_length().with_style(style("{spinner:.cyan} Preparing the data: {human_pos} rows"));
    move |rows| bar.set_position(rows)
}

/// Turns until it is dropped.
pub fn spinner(message: &'static str) -> ProgressBar {
    let spinner = ProgressBar::no_length().with_style(style("{spinner:.cyan} {msg}")).with_message(message);
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the templates are valid").progress_chars("━╸─")
}
