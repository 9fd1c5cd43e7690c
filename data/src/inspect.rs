//! What can be told of the data without a model.

use std::ops::ControlFlow;

use chrono::NaiveDate;
use luthier_spec::preview::FirstRows;
use luthier_spec::{Finding, JobSpec};
use serde_json::Value;

use crate::read::{self, InputFile};
use crate::report::shorten;
use crate::scan::Scan;
use crate::shape::Shapes;

const SHOWN_ROWS: u64 = 5;
const SHOWN_COLUMNS: usize = 64;

/// The faults in the rows' syntax and fields, for a job whose tokenizer or template cannot be used.
pub fn check_rows(files: &[InputFile], spec: &JobSpec, date: NaiveDate) -> Vec<Finding> {
    // Opening the encoder has reported a faulty mapping, and without one the rows cannot be judged.
    let Ok(shapes) = Shapes::new(spec, date) else { return Vec::new() };
    let scan = Scan {
        shapes: &shapes,
        invalid_rows: spec.data.invalid_rows,
        convert: &|row, notes| shapes.recognise(row.into_fields()?, notes).map(drop),
        keep: &mut |_, ()| Ok(()),
        progress: &mut |_| {},
    };
    scan.run(files).report.finish()
}

/// The start of a file as a table, whatever its columns mean. None if no row there can be read.
pub fn first_rows(file: &InputFile, spec: &JobSpec, date: NaiveDate) -> Option<FirstRows> {
    let shapes = Shapes::new(spec, date).unwrap_or_default();
    let mut read = Vec::new();
    read::rows(file, 0..SHOWN_ROWS, &|name| shapes.knows_column(name), &mut |row| {
        read.extend(row.into_fields());
        ControlFlow::Continue(())
    });
    let mut names: Vec<&String> = Vec::new();
    for (name, _) in read.iter().flatten() {
        if names.len() < SHOWN_COLUMNS && !names.contains(&name) {
            names.push(name);
        }
    }
    let cell = |row: &[(String, Value)], name: &String| match row.iter().find(|field| field.0 == *name) {
        None | Some((_, Value::Null)) => String::new(),
        Some((_, Value::String(text))) => shorten(text),
        Some((_, other)) => shorten(&other.to_string()),
    };
    let rows = read.iter().map(|row| names.iter().map(|name| cell(row, name)).collect()).collect();
    (!read.is_empty()).then(|| FirstRows { columns: names.iter().map(|name| shorten(name)).collect(), rows })
}
