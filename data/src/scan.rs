//! Runs files' rows through a function, a batch at a time on every core, and keeps the rows' order.

use std::ops::{ControlFlow, Range};

use luthier_spec::{Finding, InvalidRows, Severity};
use rayon::prelude::*;

use crate::length::TOO_LONG;
use crate::read::{self, InputFile, Row};
use crate::report::Report;
use crate::shape::Shapes;
use crate::template::TOO_MUCH_WORK;

const BATCH_ROWS: usize = 2048;
const BATCH_BYTES: usize = 2 << 20;

/// Turns a row into a `T`, and may add warnings about it.
type Convert<'a, T> = &'a (dyn Fn(Row, &mut Vec<Finding>) -> Result<T, Finding> + Sync);

pub struct Scan<'a, T> {
    pub shapes: &'a Shapes,
    pub invalid_rows: InvalidRows,
    pub convert: Convert<'a, T>,
    /// Takes each sound row, with its number through all the files. Its error ends the scan.
    pub keep: &'a mut dyn FnMut(u64, T) -> Result<(), Finding>,
    /// Told how many rows have been read, after each batch.
    pub progress: &'a mut dyn FnMut(u64),
}

#[derive(Default)]
pub struct Scanned {
    pub report: Report,
    pub rows: u64,
}

impl<T: Send> Scan<'_, T> {
    pub fn run(mut self, files: &[InputFile]) -> Scanned {
        let (mut scanned, shapes) = (Scanned::default(), self.shapes);
        let outcome = read::selections(files, &|name| shapes.knows_column(name)).and_then(|selections| {
            files.iter().zip(selections).try_for_each(|(file, rows)| self.file(file, rows, &mut scanned))
        });
        if let Err(fatal) = outcome {
            scanned.report.add(fatal);
        }
        scanned
    }

    /// Fails on a fault that makes reading on pointless.
    fn file(&mut self, file: &InputFile, rows: Range<u64>, scanned: &mut Scanned) -> Result<(), Finding> {
        let (mut batch, mut bytes, mut outcome) = (Vec::new(), 0, Ok(()));
        let shapes = self.shapes;
        let findings = read::rows(file, rows, &|name| shapes.knows_column(name), &mut |row| {
            bytes += row.bytes();
            batch.push(row);
            if batch.len() == BATCH_ROWS || bytes >= BATCH_BYTES {
                outcome = self.batch(file, std::mem::take(&mut batch), scanned);
                bytes = 0;
            }
            if outcome.is_err() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        outcome?;
        self.batch(file, batch, scanned)?;
        findings.into_iter().for_each(|finding| scanned.report.add(finding.file(&file.name)));
        Ok(())
    }

    fn batch(&mut self, file: &InputFile, rows: Vec<Row>, scanned: &mut Scanned) -> Result<(), Finding> {
        let place = |finding: Finding, line| finding.file(&file.name).line(line);
        let convert = self.convert;
        let outcomes = rows.into_par_iter().map(|row| {
            let (line, mut notes) = (row.line, Vec::new());
            match convert(row, &mut notes) {
                Err(fatal) if fatal.code == TOO_MUCH_WORK => Err(place(fatal, line)),
                converted => Ok((line, converted, notes)),
            }
        });
        for (line, converted, notes) in outcomes.collect::<Result<Vec<_>, _>>()? {
            scanned.rows += 1;
            match converted {
                Ok(converted) => {
                    notes.into_iter().for_each(|note| scanned.report.add(place(note, line)));
                    (self.keep)(scanned.rows, converted)?;
                }
                Err(fault) => scanned.report.add(place(self.skip_if_asked(fault), line)),
            }
        }
        (self.progress)(scanned.rows);
        Ok(())
    }

    fn skip_if_asked(&self, mut fault: Finding) -> Finding {
        if self.invalid_rows == InvalidRows::Skip && fault.code != TOO_LONG {
            fault.severity = Severity::Warning;
            fault.message.insert_str(0, "Skipped: ");
            fault.remedy = "Correct such rows, to train on them too.".into();
        }
        fault
    }
}
