//! Parquet, a page at a time.

use std::fs::File;
use std::io::{self, Read};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use luthier_spec::Finding;
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use serde_json::Value;

use super::source::{decompressed, expands_too_far};
use super::{Content, Row, Sink, too_large, unreadable};
use crate::limits;

pub const MAGIC: &str = "PAR1";

pub fn read(path: &Path, sink: Sink) -> Result<(), Finding> {
    let limit = limits::expanded_bytes(path.metadata().map_err(unreadable)?.len());
    let file = open(path, limit).map_err(unreadable)?;
    let reader = guarded(|| SerializedFileReader::new(file))?;
    let pages = reader.metadata().row_groups().iter().map(|group| group.total_byte_size() as u64);
    if pages.fold(0, u64::saturating_add) > limit {
        return Err(expands_too_far(limit));
    }
    // Dictionaries and run lengths expand too, and the metadata does not say how far.
    let mut expanded = 0;
    let mut rows = guarded(|| reader.get_row_iter(None))?;
    for line in 1.. {
        let Some(row) = guarded(|| rows.next().transpose()).map_err(|finding| finding.line(line))? else { break };
        let mut bytes = 0;
        let fields = row.into_columns().into_iter().map(|(name, field)| (name, to_json(&field, &mut bytes))).collect();
        expanded += bytes as u64;
        if bytes > limits::ROW_BYTES {
            return Err(too_large().line(line));
        } else if expanded > limit {
            return Err(expands_too_far(limit));
        } else if sink(Row { line, content: Content::Fields { fields, bytes } }).is_break() {
            break;
        }
    }
    Ok(())
}

/// Parquet is read from its end, so a file that is compressed as a whole is first expanded into a temporary one.
fn open(path: &Path, limit: u64) -> io::Result<File> {
    let Some(bytes) = decompressed(path)? else { return File::open(path) };
    let mut file = tempfile::tempfile()?;
    if io::copy(&mut bytes.take(limit + 1), &mut file)? > limit {
        return Err(io::Error::other(expands_too_far(limit)));
    }
    Ok(file)
}

/// None unless the file is bare Parquet.
pub fn row_count(path: &Path) -> Option<u64> {
    let file = File::open(path).ok()?;
    guarded(|| SerializedFileReader::new(file)).ok()?.metadata().file_metadata().num_rows().try_into().ok()
}

/// Adds about the value's size to `bytes`.
fn to_json(field: &Field, bytes: &mut usize) -> Value {
    *bytes += 4;
    let mut text = |text: &str| {
        *bytes += text.len();
        Value::from(text)
    };
    match field {
        Field::Null => Value::Null,
        Field::Bool(value) => Value::from(*value),
        Field::Str(value) => text(value),
        // Older writers leave text columns unmarked. Other bytes, such as an image's, become a value that no shape takes.
        Field::Bytes(value) => value.as_utf8().map_or_else(|_| serde_json::json!({"bytes": value.len()}), text),
        Field::Float(value) => value.to_string().parse::<f64>().map_or(Value::Null, Value::from),
        Field::Double(value) => Value::from(*value),
        Field::ListInternal(list) => list.elements().iter().map(|item| to_json(item, bytes)).collect(),
        // A struct has every field that any row has. The others' are null here, and must not be trained.
        Field::Group(group) => {
            let present = group.get_column_iter().filter(|(_, field)| **field != Field::Null);
            present.map(|(name, field)| (name.clone(), to_json(field, bytes))).collect()
        }
        Field::MapInternal(map) => {
            let name = |key: &Field| if let Field::Str(name) = key { name.clone() } else { key.to_string() };
            map.entries().iter().map(|(key, field)| (name(key), to_json(field, bytes))).collect()
        }
        // Integers become numbers. Decimals and dates stay as they print.
        other => {
            let printed = other.to_string();
            printed.parse::<i64>().map_or_else(|_| text(&printed), Value::from)
        }
    }
}

/// The library panics on some damaged pages and rare types.
fn guarded<T>(read: impl FnOnce() -> Result<T, ParquetError>) -> Result<T, Finding> {
    let damaged = || ParquetError::General("a column is damaged or of an unknown type".into());
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| Err(damaged())).map_err(|error| {
        let remedy = "Check that the file is whole, and compressed inside with Snappy, gzip or zstd, or not at all.";
        Finding::error("invalid_parquet", format!("The file cannot be read as Parquet: {error}"), remedy)
    })
}
