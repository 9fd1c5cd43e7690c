//! Standard output: the results of commands, as text or as JSON Lines.

use std::fmt::{self, Display};
use std::io::{self, Write};

use chrono::{DateTime, Local};
use clap::builder::FalseyValueParser;
use luthier_spec::printable;
use serde::Serialize;

#[derive(Clone, Copy, clap::Args)]
pub struct Format {
    /// Print JSON Lines on standard output
    #[arg(long, env = "LUTHIER_JSON", global = true, value_parser = FalseyValueParser::new())]
    pub json: bool,
}

impl Format {
    /// Prints `value` as JSON, or else `text`.
    pub fn print(self, value: &impl Serialize, text: impl Display) -> anyhow::Result<()> {
        if self.json { print_json(value) } else { print_text(text) }
    }

    /// Prints each item as JSON, or else a table with each item's rows.
    pub fn print_all<T: Serialize, const N: usize, Rows: IntoIterator<Item = [String; N]>>(
        self,
        items: Vec<T>,
        header: [&str; N],
        rows: impl Fn(T) -> Rows,
    ) -> anyhow::Result<()> {
        if self.json {
            return items.iter().try_for_each(print_json);
        }
        print_text(table([header.map(String::from)].into_iter().chain(items.into_iter().flat_map(rows))))
    }
}

/// Whoever read standard output has stopped, as `head` does.
#[derive(Debug)]
pub struct OutputClosed;

impl Display for OutputClosed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output was closed")
    }
}

pub fn print_json(value: &impl Serialize) -> anyhow::Result<()> {
    print_line(&serde_json::to_string(value)?)
}

/// Prints a line with control characters escaped, since most text comes from users.
pub fn print_text(text: impl Display) -> anyhow::Result<()> {
    print_line(&printable(&text.to_string()))
}

fn print_line(line: &str) -> anyhow::Result<()> {
    print_bytes(format!("{line}\n").as_bytes())
}

/// At once, and as they are.
pub fn print_bytes(bytes: &[u8]) -> anyhow::Result<()> {
    let mut output = io::stdout().lock();
    output.write_all(bytes).and_then(|()| output.flush()).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => anyhow::Error::msg(OutputClosed),
        _ => error.into(),
    })
}

/// Names beside their values, for those that have one.
pub fn facts<const N: usize>(facts: [(&str, Option<String>); N]) -> String {
    table(facts.into_iter().filter_map(|(name, value)| Some([name.to_owned(), value?])))
}

pub fn time(unix_seconds: i64) -> String {
    let time = DateTime::from_timestamp(unix_seconds, 0).unwrap_or_default();
    time.with_timezone(&Local).format("%F %T").to_string()
}

/// Rows in left-aligned columns.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
