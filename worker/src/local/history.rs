//! A local run's metrics, a step at a time: as JSON Lines, and derived from those as CSV and as TensorBoard's events.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::Path;

use chrono::Utc;
use luthier_spec::Metrics;
use luthier_storage::history::{csv_header, csv_row, tensorboard_event, tensorboard_header};
use serde::{Deserialize, Serialize};

pub const NAMES: [&str; 3] = ["metrics.jsonl", "metrics.csv", "tensorboard"];
pub const TENSORBOARD_FILE: &str = "events.out.tfevents.luthier";

#[derive(Serialize, Deserialize)]
struct Line {
    /// Unix seconds.
    time: f64,
    #[serde(flatten)]
    metrics: Metrics,
}

pub struct History {
    lines: File,
    csv: BufWriter<File>,
    events: BufWriter<File>,
}

impl History {
    /// Forgets the steps after `finished_steps`, which are about to be trained again, so each step is there once.
    pub fn open(output: &Path, finished_steps: u64) -> io::Result<Self> {
        let [lines, csv, tensorboard] = NAMES.map(|name| output.join(name));
        fs::create_dir_all(&tensorboard)?;
        let create = |path| File::create(path).map(BufWriter::new);
        let lines = OpenOptions::new().read(true).append(true).create(true).open(lines)?;
        let mut history = Self { lines, csv: create(csv)?, events: create(tensorboard.join(TENSORBOARD_FILE))? };
        history.csv.write_all(csv_header().as_bytes())?;
        history.events.write_all(&tensorboard_header(now()))?;

        let (mut earlier, mut text, mut kept) = (BufReader::new(history.lines.try_clone()?), Vec::new(), 0);
        // A run that was killed may have left half a line.
        while earlier.read_until(b'\n', &mut text)? > 0 && text.ends_with(b"\n") {
            let line = serde_json::from_slice::<Line>(&text).ok();
            let Some(line) = line.filter(|line| line.metrics.step <= finished_steps) else { break };
            history.derive(&line)?;
            kept += text.len() as u64;
            text.clear();
        }
        history.lines.set_len(kept)?;
        history.flush().map(|()| history)
    }

    pub fn append(&mut self, metrics: &Metrics) -> io::Result<()> {
        let line = Line { time: now(), metrics: metrics.clone() };
        self.lines.write_all((serde_json::to_string(&line)? + "\n").as_bytes())?;
        self.derive(&line)?;
        self.flush()
    }

    fn derive(&mut self, Line { time, metrics }: &Line) -> io::Result<()> {
        self.csv.write_all(csv_row(metrics).as_bytes())?;
        self.events.write_all(&tensorboard_event(metrics, *time))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.csv.flush().and_then(|()| self.events.flush())
    }
}

fn now() -> f64 {
    Utc::now().timestamp_millis() as f64 / 1e3
}
