//! Files, folders and globs on this machine.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use luthier_spec::Finding;

use super::{DataFile, MAX_LISTED, check_one_split, check_size, is_hidden, matches, no_file, selects, too_many_files};
use crate::access::unreadable;
use crate::{Access, Error};

/// The file at `path`, the data below a folder, or the matches of a glob: in the order of their names, at least one,
/// and none that is hidden unless it is named. A relative `path` starts from `base`.
pub fn find_files(base: &Path, path: &Path) -> Result<Vec<PathBuf>, Finding> {
    find_allowed(&Access::unrestricted(), base, path)
}

fn find_allowed(access: &Access, base: &Path, path: &Path) -> Result<Vec<PathBuf>, Finding> {
    let whole = base.join(path);
    access.admit_path(&whole)?;
    let mut paths = if whole.is_file() { vec![whole.clone()] } else { walk(access, &whole)? };
    if paths.is_empty() {
        return Err(no_file(&whole.to_string_lossy()));
    }
    paths.sort();
    let below: Vec<&str> = paths.iter().filter_map(|file| file.strip_prefix(&whole).ok()?.to_str()).collect();
    check_one_split(&path.to_string_lossy(), &below)?;
    Ok(paths)
}

/// A project's files are copied, so that the job keeps the very bytes that were allowed and checked.
pub fn fetch(access: &Access, base: &Path, path: &Path, into: &Path) -> Result<Vec<DataFile>, Error> {
    let name = |path: &Path| path.strip_prefix(base).unwrap_or(path).to_string_lossy().into_owned();
    let paths = find_allowed(access, base, path)?.into_iter();
    let mut files: Vec<_> = paths.map(|path| DataFile { name: name(&path), path, slice: None }).collect();
    if access.is_restricted() {
        let sizes = files.iter().map(|file| file.path.metadata().map_or(0, |metadata| metadata.len()));
        check_size(&path.to_string_lossy(), sizes)?;
        fs::create_dir_all(into)?;
        for (index, file) in files.iter_mut().enumerate() {
            let original = std::mem::replace(&mut file.path, into.join(index.to_string()));
            copy(access, &original, &file.path)?;
        }
    }
    Ok(files)
}

pub fn copy(access: &Access, from: &Path, to: &Path) -> Result<(), Error> {
    io::copy(&mut access.open(from)?, &mut File::create(to)?)?;
    Ok(())
}

/// Enters only the folders that can hold a match, each once, and only after `access` has allowed it.
fn walk(access: &Access, whole: &Path) -> Result<Vec<PathBuf>, Finding> {
    // The part that exists is taken literally, whatever characters it has.
    let Some(root) = whole.ancestors().find(|folder| folder.is_dir()) else { return Ok(Vec::new()) };
    access.admit_path(root).map_err(|_| no_file(&whole.to_string_lossy()))?;
    let wanted = whole.strip_prefix(root).unwrap_or(whole).to_string_lossy();
    let parts: Vec<&str> = wanted.split('/').filter(|part| !part.is_empty()).collect();
    let fixed = parts.iter().position(|part| *part == "**");
    let can_hold_a_match = |below: &str| {
        let depth = below.split('/').count();
        let agrees =
            below.split('/').zip(&parts[..fixed.unwrap_or(parts.len())]).all(|(name, part)| matches(part, name));
        agrees && (parts.is_empty() || fixed.is_some() || depth < parts.len())
    };

    let (mut files, mut folders, mut entered) = (Vec::new(), vec![root.to_owned()], HashSet::new());
    let mut listed = 0;
    while let Some(folder) = folders.pop() {
        if !entered.insert(folder.canonicalize().map_err(|error| unreadable(&folder, &error))?) {
            continue;
        }
        let entries = fs::read_dir(&folder)
            .and_then(|entries| entries.take(MAX_LISTED + 1).map(|entry| Ok(entry?.path())).collect());
        let mut entries: Vec<PathBuf> = entries.map_err(|error| unreadable(&folder, &error))?;
        listed += entries.len();
        if listed > MAX_LISTED {
            return Err(too_many_files(&root.to_string_lossy()));
        }
        entries.sort();
        for path in entries {
            let below = path.strip_prefix(root).unwrap_or(&path).to_string_lossy().into_owned();
            let is_folder = path.is_dir();
            if is_hidden(&below) || !if is_folder { can_hold_a_match(&below) } else { selects(&wanted, &below) } {
                continue;
            }
            access.admit_path(&path)?;
            if is_folder {
                folders.push(path);
            } else if fs::metadata(&path).map_err(|error| unreadable(&path, &error))?.is_file() {
                files.push(path);
            }
        }
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn names(access: &Access, base: &Path, path: &str) -> Result<String, Finding> {
        let found = find_allowed(access, base, path.as_ref())?;
        Ok(found.iter().map(|file| file.strip_prefix(base).unwrap().to_str().unwrap()).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn folders_and_globs_give_visible_files_in_order() {
        let dir = tempfile::tempdir().unwrap();
        let base = dir.path().join(".runs [1]");
        fs::create_dir_all(base.join("d/more")).unwrap();
        for name in ["b.jsonl", "a.jsonl", ".hidden", "README.md", "_SUCCESS", "more/c.txt"] {
            fs::write(base.join("d").join(name), "").unwrap();
        }
        symlink(base.join("d"), base.join("d/more/loop")).unwrap();
        let find = |path| names(&Access::unrestricted(), &base, path);
        assert_eq!(find("d").unwrap(), "d/a.jsonl d/b.jsonl d/more/c.txt");
        assert_eq!(find("d/*.jsonl").unwrap(), "d/a.jsonl d/b.jsonl");
        assert_eq!(find("*/m*/*").unwrap(), "d/more/c.txt");
        assert_eq!(find("**/[ac].*").unwrap(), "d/a.jsonl d/more/c.txt");
        assert_eq!(find("d/.hidden").unwrap(), "d/.hidden");
        assert!(find("d/*.csv").unwrap_err().message.contains("d/*.csv"));

        fs::remove_file(base.join("d/more/loop")).unwrap();
        fs::write(base.join("d/more/train.csv"), "").unwrap();
        assert_eq!(find("d/more").unwrap(), "d/more/c.txt d/more/train.csv");
        fs::write(base.join("d/more/test.csv"), "").unwrap();
        assert_eq!(find("d/more").unwrap_err().code, "several_splits");
        assert_eq!(find("d/more/**/*.csv").unwrap(), "d/more/test.csv d/more/train.csv");
    }

    #[test]
    fn a_link_inside_a_folder_cannot_leave_the_roots_or_show_what_lies_there() {
        let dir = tempfile::tempdir().unwrap();
        let (root, outside) = (dir.path().join("root"), dir.path().join("outside"));
        for file in [root.join("a/rows.csv"), root.join("b/rows.csv"), outside.join("secret.csv")] {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "").unwrap();
        }
        symlink(&outside, root.join("a/folder")).unwrap();
        symlink(outside.join("secret.csv"), root.join("b/file.csv")).unwrap();
        let access = Access::project(vec![root.display().to_string()], None, &[]);
        assert_eq!(names(&access, &root, "a/*.csv").unwrap(), "a/rows.csv");
        for path in ["a", "a/*/*.csv", "b", "b/*.csv"] {
            let finding = names(&access, &root, path).unwrap_err();
            assert!(finding.code == "source_not_allowed" && !finding.message.contains("secret"), "{finding}");
        }
    }
}
