//! An adapter or a checkpoint out of a user's zip. No name in the archive ever becomes a path.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use luthier_spec::Finding;
use zip::ZipArchive;

use super::{MAX_BYTES, blocking};
use crate::Error;

const MAX_ENTRIES: usize = 10_000;
/// What is taken out may grow to the larger of this many bytes and this multiple of the archive's size.
const EXPANDED_BYTES: u64 = 256 << 20;
const EXPANSION: u64 = 20;

pub fn is_archive(name: &str) -> bool {
    Path::new(name).extension().is_some_and(|extension| extension.eq_ignore_ascii_case("zip"))
}

/// Writes into a folder those of `names` that lie beside `names[0]`, in the archive's topmost folder that has it.
pub async fn unzip(archive: &Path, names: &[&str], into: &Path) -> Result<(), Error> {
    let (archive, into) = (archive.to_owned(), into.to_owned());
    let names: Vec<String> = names.iter().map(|name| (*name).to_owned()).collect();
    blocking(move || extract(&archive, &names, &into)).await
}

fn extract(archive: &Path, names: &[String], into: &Path) -> Result<(), Error> {
    let file = File::open(archive)?;
    let limit = file.metadata()?.len().saturating_mul(EXPANSION).clamp(EXPANDED_BYTES, MAX_BYTES);
    let mut zip = ZipArchive::new(BufReader::new(file)).map_err(invalid)?;
    if zip.len() > MAX_ENTRIES {
        return Err(invalid(format_args!("it has more than {MAX_ENTRIES} entries")));
    }
    let mut paths: Vec<(PathBuf, usize)> = Vec::new();
    for index in 0..zip.len() {
        let entry = zip.by_index_raw(index).map_err(invalid)?;
        let path = entry.enclosed_name().ok_or_else(|| invalid("an entry's name leads out of its folder"))?;
        if entry.is_file() {
            paths.push((path, index));
        }
    }
    let mut folders: Vec<&Path> =
        paths.iter().filter(|(path, _)| path.ends_with(&names[0])).filter_map(|(path, _)| path.parent()).collect();
    folders.sort_by_key(|folder| folder.iter().count());
    let folder = match folders[..] {
        [] => return Err(invalid(format_args!("it has no {}", names[0]))),
        [a, b, ..] if a.iter().count() == b.iter().count() => {
            return Err(invalid(format_args!("both {a:?} and {b:?} have {}", names[0])));
        }
        [first, ..] => first,
    };

    let mut room = limit;
    for name in names {
        let Some((_, index)) = paths.iter().find(|(path, _)| *path == folder.join(name)) else { continue };
        let entry = zip.by_index(*index).map_err(invalid)?;
        let size = entry.size();
        room = room.checked_sub(size).ok_or_else(|| invalid(format_args!("it expands past {} MiB", limit >> 20)))?;
        // Reading one byte further finds an entry that lies about its size, and lets the checksum be compared.
        match io::copy(&mut entry.take(size + 1), &mut File::create(into.join(name))?) {
            Ok(copied) if copied == size => {}
            Err(error) if error.raw_os_error().is_some() => return Err(error.into()),
            _ => return Err(invalid(format_args!("{name} is damaged"))),
        }
    }
    Ok(())
}

fn invalid(cause: impl std::fmt::Display) -> Error {
    let remedy = "Zip the one folder that holds the adapter or the checkpoint.";
    Finding::error("invalid_archive", format!("The zip cannot be used: {cause}."), remedy).into()
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;

    use zip::write::SimpleFileOptions;

    use super::*;

    /// The files that come out, or the refusal. An entry's text is its name, and one that ends in `@` is a link.
    fn outcome(entries: &[&str], edit: impl Fn(&mut Vec<u8>)) -> String {
        let dir = tempfile::tempdir().unwrap();
        let mut zip = zip::ZipWriter::new(io::Cursor::new(Vec::new()));
        for entry in entries {
            if let Some(link) = entry.strip_suffix('@') {
                zip.add_symlink(link, "../archive", SimpleFileOptions::DEFAULT).unwrap();
            } else {
                zip.start_file(*entry, SimpleFileOptions::DEFAULT).unwrap();
                zip.write_all(entry.as_bytes()).unwrap();
            }
        }
        let (archive, into, mut bytes) =
            (dir.path().join("archive"), dir.path().join("out"), zip.finish().unwrap().into_inner());
        edit(&mut bytes);
        fs::write(&archive, bytes).unwrap();
        fs::create_dir(&into).unwrap();
        let result = extract(&archive, &["config".into(), "weights".into()], &into);
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 2);
        let mut texts: Vec<_> =
            fs::read_dir(into).unwrap().map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect();
        texts.sort();
        result.map_or_else(|error| error.to_string(), |()| texts.join(" "))
    }

    #[test]
    fn only_known_files_of_the_topmost_folder_come_out() {
        assert_eq!(outcome(&["a/b/config", "a/config", "a/weights", "a/other"], |_| {}), "a/config a/weights");
        assert_eq!(outcome(&["config", "weights@"], |_| {}), "config");
        assert!(outcome(&["a/config", "b/config"], |_| {}).contains("both"));
        assert!(outcome(&["config", "../weights"], |_| {}).contains("leads out"));
    }

    #[test]
    fn an_entry_that_is_too_large_or_not_as_stated_is_refused() {
        let stating = |size: u32| {
            move |bytes: &mut Vec<u8>| {
                let record = bytes.windows(4).position(|start| start == b"PK\x01\x02").unwrap();
                bytes[record + 24..][..4].copy_from_slice(&size.to_le_bytes());
            }
        };
        assert!(outcome(&["config"], stating(1 << 30)).contains("expands past 256 MiB"));
        assert!(outcome(&["config"], stating(2)).contains("damaged"));
    }
}
