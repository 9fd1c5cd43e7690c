//! Datasets kept under a hash of all that they were made from.
//!
//! An entry is one file: a header, then the entries, the ids, the masks, and the facts as JSON. It appears by a rename
//! and is never written again, so processes share the folder without locks. Whatever is wrong with one, it is a miss.

use std::cmp::Reverse;
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufReader, Read, Seek, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use bytemuck::{Pod, Zeroable};
use memmap2::MmapOptions;
use sha2::{Digest, Sha256};
use xxhash_rust::xxh3::Xxh3;

use super::Dataset;
use crate::read::InputFile;

const FORMAT: [u8; 8] = *b"LUTHTOK1";
const EXTENSION: &str = "tokens";
const PARTIAL: &str = "partial";
const MAX_BYTES: u64 = 16 << 30;
const MAX_IDLE: Duration = Duration::from_secs(7 * 24 * 3600);
/// A file that has not been written to for this long has lost its writer.
const MAX_PARTIAL_IDLE: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    format: [u8; 8],
    /// The four parts' bytes. Each part's items are no wider than those before it, so all stay aligned.
    lengths: [u64; 4],
    /// Of `lengths` and the parts.
    checksum: u64,
}

/// A name for the tokens that `settings` make of `files`. Another build may make others, so it enters too.
pub fn key(settings: &str, files: &[InputFile]) -> io::Result<String> {
    let program = fs::metadata(std::env::current_exe()?)?;
    let build = (env!("CARGO_PKG_VERSION"), program.len(), program.modified()?);
    let mut key = Sha256::new().chain_update(format!("{:?}", (build, settings)));
    for InputFile { path, name, slice } in files {
        let mut content = Sha256::new();
        each_chunk(File::open(path)?, |chunk| content.update(chunk))?;
        key.update(format!("{:?}", (name, slice, content.finalize().as_slice())));
    }
    Ok(hex::encode(key.finalize()))
}

pub fn load(folder: &Path, key: &str) -> io::Result<Dataset> {
    let mut file = File::open(folder.join(key).with_extension(EXTENSION))?;
    let mut header = Header::zeroed();
    file.read_exact(bytemuck::bytes_of_mut(&mut header))?;
    if header.format != FORMAT || header.checksum != checksum(&file, header.lengths)? {
        return Err(io::ErrorKind::InvalidData.into());
    }
    // The time of change is the time of last use. Another user's entry cannot be touched, and serves all the same.
    file.set_modified(SystemTime::now()).ok();
    let mut offset = size_of::<Header>() as u64;
    let [entries, ids, trained, facts] = header.lengths.map(|len| {
        offset += len;
        // SAFETY: an entry is replaced or deleted by name, and never changed in place.
        unsafe { MmapOptions::new().offset(offset - len).len(len as usize).map(&file) }
    });
    Ok(Dataset { entries: entries?, ids: ids?, trained: trained?, facts: serde_json::from_slice(&facts?)? })
}

/// `parts` are the files that `dataset` maps.
pub fn store(folder: &Path, key: &str, dataset: &Dataset, parts: [File; 3]) -> io::Result<()> {
    let facts = serde_json::to_vec(&dataset.facts)?;
    let lengths = [dataset.entries.len(), dataset.ids.len(), dataset.trained.len(), facts.len()].map(|len| len as u64);
    let room = MAX_BYTES.checked_sub(lengths.iter().sum()).ok_or(io::ErrorKind::FileTooLarge)?;
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    evict(folder, room)?;

    let mut staged = tempfile::Builder::new().suffix(&format!(".{PARTIAL}")).tempfile_in(folder)?;
    let file = staged.as_file_mut();
    file.write_all(bytemuck::bytes_of(&Header::zeroed()))?;
    for mut part in parts {
        part.rewind()?;
        io::copy(&mut part, file)?;
    }
    file.write_all(&facts)?;
    let header = Header { format: FORMAT, lengths, checksum: checksum(file, lengths)? };
    file.write_all_at(bytemuck::bytes_of(&header), 0)?;
    staged.persist(folder.join(key).with_extension(EXTENSION))?;
    Ok(())
}

fn checksum(mut file: &File, lengths: [u64; 4]) -> io::Result<u64> {
    let mut checksum = Xxh3::new();
    checksum.update(bytemuck::bytes_of(&lengths));
    file.seek(io::SeekFrom::Start(size_of::<Header>() as u64))?;
    each_chunk(file, |chunk| checksum.update(chunk))?;
    Ok(checksum.digest())
}

fn each_chunk(file: impl Read, mut take: impl FnMut(&[u8])) -> io::Result<()> {
    use io::BufRead;
    let mut reader = BufReader::with_capacity(1 << 18, file);
    while let chunk @ [_, ..] = reader.fill_buf()? {
        take(chunk);
        let len = chunk.len();
        reader.consume(len);
    }
    Ok(())
}

/// Deletes what has lain idle too long, then the least recently used entries until the rest fit in `room`.
fn evict(folder: &Path, room: u64) -> io::Result<()> {
    let described = |entry: io::Result<fs::DirEntry>| {
        let entry = entry.ok()?;
        let metadata = entry.metadata().ok()?;
        Some((Reverse(metadata.modified().ok()?), metadata.len(), entry.path()))
    };
    let mut files: Vec<_> = fs::read_dir(folder)?.filter_map(described).collect();
    files.sort();
    let mut total = 0;
    for (Reverse(used), bytes, path) in files {
        let idle = used.elapsed().unwrap_or_default();
        total += bytes;
        let expired = match path.extension().and_then(|extension| extension.to_str()) {
            Some(EXTENSION) => idle > MAX_IDLE || total > room,
            Some(PARTIAL) => idle > MAX_PARTIAL_IDLE,
            _ => false,
        };
        if expired {
            // Another process may have been quicker.
            fs::remove_file(path).ok();
        }
    }
    Ok(())
}
