//! Files to rows. Every reader streams, and gives each row the line that it starts on.

mod json;
mod parquet;
mod slice;
mod source;
mod table;
mod text;

use std::io::{self, BufRead};
use std::ops::{ControlFlow, Range};
use std::path::PathBuf;

use luthier_spec::Finding;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::limits;
use source::Source;

pub use slice::{Slice, selections};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InputFile {
    pub path: PathBuf,
    /// The user's name for the file. Findings show it, and its extension tells the format.
    pub name: String,
    /// Takes only some of the rows.
    pub slice: Option<Slice>,
}

impl InputFile {
    pub fn new(path: impl Into<PathBuf>, name: impl Into<String>) -> Self {
        Self { path: path.into(), name: name.into(), slice: None }
    }
}

pub struct Row {
    /// From 1. In a Parquet file, the row's number.
    pub line: u64,
    content: Content,
}

enum Content {
    /// Left unparsed, so that parsing runs on every core.
    Json(Vec<u8>),
    Fields {
        fields: Vec<(String, Value)>,
        bytes: usize,
    },
    Invalid(Finding),
}

impl Row {
    pub fn bytes(&self) -> usize {
        match &self.content {
            Content::Json(text) => text.len(),
            Content::Fields { bytes, .. } => *bytes,
            Content::Invalid(_) => 0,
        }
    }

    pub fn into_fields(self) -> Result<Vec<(String, Value)>, Finding> {
        match self.content {
            Content::Json(text) => json::fields(&text),
            Content::Fields { fields, .. } => Ok(fields),
            Content::Invalid(finding) => Err(finding),
        }
    }
}

type Sink<'a> = &'a mut dyn FnMut(Row) -> ControlFlow<()>;
type KnowsColumn<'a> = &'a dyn Fn(&str) -> bool;

/// Hands the rows in `wanted`, counted from 0, to `sink`. Returns what is to be said of the file as a whole.
pub fn rows(file: &InputFile, wanted: Range<u64>, knows_column: KnowsColumn, sink: Sink) -> Vec<Finding> {
    if wanted.is_empty() {
        return Vec::new();
    }
    let (mut seen, mut flow) = (0, ControlFlow::Continue(()));
    let outcome = read(file, knows_column, &mut |row| {
        if seen >= wanted.start {
            flow = sink(row);
        }
        seen += 1;
        if seen == wanted.end {
            flow = ControlFlow::Break(());
        }
        flow
    });
    // A parser that is stopped in the middle of a document takes that for a fault.
    outcome.unwrap_or_else(|error| if flow.is_break() { Vec::new() } else { vec![error] })
}

fn read(file: &InputFile, knows_column: KnowsColumn, sink: Sink) -> Result<Vec<Finding>, Finding> {
    let name = file.name.to_lowercase();
    let mut extensions = name.rsplit('.').skip_while(|extension| ["gz", "gzip", "zst", "zstd"].contains(extension));
    let extension = extensions.next().unwrap_or_default();
    let Source { head, text } = Source::open(&file.path).map_err(unreadable)?;

    // The contents decide where they can: Excel saves tables as .txt, and uploads come under any name.
    let start: String = head.chars().filter(|c| !c.is_whitespace()).take(3).collect();
    let is_json = start.starts_with("{\"") || start == "[{\"";
    let is_table = || table::Layout::find(&head, knows_column).is_certain();
    match extension {
        _ if extension == "parquet" || (head.starts_with(parquet::MAGIC) && head.contains('\0')) => {
            parquet::read(&file.path, sink)?
        }
        _ if head.starts_with("PK\x03\x04") => return Err(unknown_format("it is a workbook or a zip archive")),
        _ if let Some((before, _)) = head.split_once('\0') => {
            let reason = "it holds a NUL byte, as binary files and UTF-16 without a byte order mark do";
            return Err(unknown_format(reason).line(1 + count_lines(before.as_bytes())));
        }
        _ if is_json => json::read(&head, text, sink)?,
        "json" | "jsonl" | "ndjson" => json::read(&head, text, sink)?,
        _ if ["csv", "tsv", "tab"].contains(&extension) || is_table() => {
            return table::read(&head, text, knows_column, sink);
        }
        "txt" | "text" | "md" => text::read(text, sink)?,
        _ => return Err(unknown_format("neither its name nor its first line tells")),
    }
    Ok(Vec::new())
}

/// Reads one line, with its end, onto `row`. False at the end of the file.
fn read_line(text: &mut impl BufRead, row: &mut Vec<u8>, line: u64) -> Result<bool, Finding> {
    let room = (limits::ROW_BYTES + 1).saturating_sub(row.len());
    let read =
        io::Read::take(text, room as u64).read_until(b'\n', row).map_err(|error| unreadable(error).line(line))?;
    if row.len() > limits::ROW_BYTES {
        return Err(too_large().line(line));
    }
    Ok(read > 0)
}

fn count_lines(text: &[u8]) -> u64 {
    text.iter().filter(|&&byte| byte == b'\n').count() as u64
}

/// A reader may hide a finding in an `io::Error`, to pass it through a parser.
fn unreadable(error: io::Error) -> Finding {
    error.downcast::<Finding>().unwrap_or_else(|error| {
        let message = format!("The file cannot be read: {error}");
        Finding::error("unreadable_file", message, "Check that it is there and complete.")
    })
}

fn unknown_format(reason: &str) -> Finding {
    let remedy = "Save it as .jsonl, .json, .csv, .tsv, .txt or .parquet, with text in UTF-8 (in Excel: CSV UTF-8).";
    Finding::error("unknown_format", format!("The file's format is unknown: {reason}"), remedy)
}

fn too_large() -> Finding {
    let message = format!("The row is larger than the limit of {} MiB", limits::ROW_BYTES >> 20);
    Finding::error("row_too_large", message, "Split it, or look for a missing quote or line end.")
}

fn not_utf8() -> Finding {
    Finding::error("invalid_encoding", "The text is not UTF-8", "Save the file as UTF-8 (in Excel: CSV UTF-8).")
}
