//! Slices of a split, such as `train[:1%]`, with the meaning that the `datasets` library gives them.

use std::ops::{ControlFlow, Range};

use luthier_spec::{Finding, Severity};
use serde::{Deserialize, Serialize};

use super::{InputFile, KnowsColumn, parquet};
use crate::report::quote;

const ALL: Range<u64> = 0..u64::MAX;

/// Neighbouring files with equal slices are one split, and the slice counts rows through them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slice {
    /// Tells apart the terms of `train[:10]+test[:10]`.
    term: usize,
    /// A negative bound counts from the end.
    from: Option<i64>,
    to: Option<i64>,
    percent: bool,
}

impl Slice {
    /// Reads what stands between the brackets.
    pub fn parse(text: &str, term: usize) -> Result<Self, Finding> {
        let percent = text.contains('%');
        let bound = |bound: &str| {
            if bound.trim().is_empty() {
                return Some(None);
            }
            let number: i64 = bound.trim().trim_end_matches('%').replace('_', "").parse().ok()?;
            (!percent || (-100..=100).contains(&number)).then_some(Some(number))
        };
        let slice = text
            .split_once(':')
            .and_then(|(from, to)| Some(Self { term, from: bound(from)?, to: bound(to)?, percent }));
        slice.ok_or_else(|| {
            let remedy = "Give whole rows or percentages, such as train[:1000], train[10%:20%] or train[-5%:].";
            Finding::error("invalid_source", format!("{} is not a slice", quote(text)), remedy)
        })
    }

    fn range(self, rows: u64) -> Range<u64> {
        let place = |bound: i64| {
            let row = if self.percent { (bound as f64 * rows as f64 / 100.0).round_ties_even() as i64 } else { bound };
            if row < 0 { rows.saturating_add_signed(row) } else { rows.min(row as u64) }
        };
        self.from.map_or(0, place)..self.to.map_or(rows, place)
    }
}

/// The rows to take of each file, counted from 0.
pub fn selections(files: &[InputFile], knows_column: KnowsColumn) -> Result<Vec<Range<u64>>, Finding> {
    let mut selections = Vec::new();
    for split in files.chunk_by(|a, b| a.slice == b.slice) {
        let Some(slice) = split[0].slice else {
            selections.extend(split.iter().map(|_| ALL));
            continue;
        };
        let counts = split.iter().map(|file| count(file, knows_column)).collect::<Result<Vec<_>, _>>()?;
        let rows = counts.iter().copied().fold(0, u64::saturating_add);
        let mut wanted = slice.range(rows);
        if wanted.is_empty() {
            let message = format!("The slice takes none of the split's {rows} rows");
            return Err(Finding::error("no_rows", message, "Take a larger slice.").file(&split[0].name));
        }
        for count in counts {
            selections.push(wanted.start.min(count)..wanted.end.min(count));
            wanted = wanted.start.saturating_sub(count)..wanted.end.saturating_sub(count);
        }
    }
    Ok(selections)
}

fn count(file: &InputFile, knows_column: KnowsColumn) -> Result<u64, Finding> {
    if let Some(rows) = parquet::row_count(&file.path) {
        return Ok(rows);
    }
    let mut rows = 0;
    let findings = super::rows(file, ALL, knows_column, &mut |_| {
        rows += 1;
        ControlFlow::Continue(())
    });
    let fault = findings.into_iter().find(|finding| finding.severity == Severity::Error);
    fault.map_or(Ok(rows), |fault| Err(fault.file(&file.name)))
}
