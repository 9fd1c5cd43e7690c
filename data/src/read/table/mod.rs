//! CSV and TSV, as spreadsheets save them. A cell's text is never retyped.

mod layout;
mod quotes;

use std::io::{self, Read};

use luthier_spec::Finding;

use super::source::Text;
use super::{Content, KnowsColumn, Row, Sink, count_lines, not_utf8, read_line, unreadable};
use crate::report::{invalid_row, quote};
use layout::is_blank;
use quotes::Quotes;

pub use layout::Layout;

fn parser<R: Read>(delimiter: u8, text: R) -> csv::Reader<R> {
    csv::ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text)
}

/// Returns warnings about the file as a whole.
pub fn read(head: &str, mut text: Text, knows_column: KnowsColumn, sink: Sink) -> Result<Vec<Finding>, Finding> {
    let layout = Layout::find(head, knows_column);
    let skipped = layout.header_line as u64;
    if layout.doubtful {
        let message = "This line reads as the header, but the lines above it are shaped as rows are";
        let remedy = "If they are a title, remove it. If the first is the header, name its columns in data.columns.";
        return Err(Finding::error("ambiguous_header", message, remedy).line(skipped + 1));
    }
    for line in 1..=skipped {
        read_line(&mut text, &mut Vec::new(), line)?;
    }
    let mut parser = parser(layout.delimiter, Quotes::new(text.chain(&b"\n"[..]), &layout));
    let mut padded = None;
    let mut header: Option<Vec<String>> = None;
    let mut record = csv::ByteRecord::new();
    while parser.read_byte_record(&mut record).map_err(read_failed)? {
        // The parser stands after the record's line end.
        let line = skipped + parser.position().line() - 1 - count_lines(record.as_slice());
        let cells: Result<Vec<&str>, _> = record.iter().map(str::from_utf8).collect();
        let content = match (cells, &header) {
            (Err(_), None) => return Err(not_utf8().line(line)),
            (Err(_), Some(_)) => Content::Invalid(not_utf8()),
            (Ok(cells), _) if cells.iter().all(|cell| cell.trim().is_empty()) => continue,
            (Ok(cells), Some(header)) => {
                padded = padded.or_else(|| padding_warning(&cells, line));
                row(header, &cells)
            }
            (Ok(cells), None) => {
                header = Some(column_names(&cells));
                continue;
            }
        };
        if sink(Row { line, content }).is_break() {
            break;
        }
    }
    let mut above = head.lines().take(layout.header_line).filter(|line| !is_blank(line) && !line.starts_with("sep="));
    let title = above.next().map(|title| {
        let message = format!("This line is read as the header, and what stands above it as a title: {}", quote(title));
        Finding::warning("title_skipped", message, "If those lines are data, put a header above them.")
            .line(skipped + 1)
    });
    Ok(title.into_iter().chain(padded).collect())
}

/// A first column without a name is pandas' index. Any other gets a name, so that it is not passed over.
fn column_names(cells: &[&str]) -> Vec<String> {
    let name = |(index, cell): (usize, &&str)| match cell.trim() {
        "" if index > 0 => format!("column {}", index + 1),
        name => name.to_owned(),
    };
    cells[..filled(cells)].iter().enumerate().map(name).collect()
}

/// Spreadsheets add empty cells at the end.
fn filled(cells: &[&str]) -> usize {
    cells.iter().rposition(|cell| !cell.trim().is_empty()).map_or(0, |last| last + 1)
}

fn padding_warning(cells: &[&str], line: u64) -> Option<Finding> {
    let cell = cells.iter().find(|cell| !cell.trim().is_empty() && cell.trim_matches(' ') != **cell)?;
    let message = format!("Spaces around a cell's text are trained as they stand, first in {}", quote(cell));
    Some(Finding::warning("padded_cell", message, "Remove them, unless they are meant.").line(line))
}

fn row(header: &[String], cells: &[&str]) -> Content {
    let (filled, named) = (filled(cells), header.len());
    if filled > named {
        let message = format!("The row has {filled} cells, and the header names {named}");
        return Content::Invalid(invalid_row("ragged_row", message, "Put cells that hold the delimiter in quotes"));
    }
    if header.iter().zip(cells).all(|(name, cell)| name == cell.trim()) {
        return Content::Invalid(invalid_row("repeated_header", "The row repeats the header", "Remove it"));
    }
    let padded = cells.iter().copied().chain(std::iter::repeat(""));
    let fields = header.iter().zip(padded).map(|(name, cell)| (name.clone(), cell.into())).collect();
    Content::Fields { fields, bytes: cells.iter().map(|cell| cell.len()).sum() }
}

fn read_failed(error: csv::Error) -> Finding {
    match error.into_kind() {
        csv::ErrorKind::Io(error) => unreadable(error),
        other => unreadable(io::Error::other(format!("{other:?}"))),
    }
}
