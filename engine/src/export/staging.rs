//! An output folder in which no file appears until all are whole.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use luthier_spec::Finding;

use crate::Result;

/// Within the output, which may be a mount point that nothing can be renamed onto.
const NAME: &str = ".partial";

/// Dropped without a commit, it leaves nothing behind.
pub struct Staging {
    output: PathBuf,
    /// The open output, which holds the lock.
    folder: File,
    is_new: bool,
    path: PathBuf,
}

impl Staging {
    /// Refuses an output that holds anything but what an interrupted export left.
    pub fn open(output: &Path) -> Result<Self> {
        let refusal = |cause: &str| {
            Finding::error("unusable_output", format!("{} {cause}", output.display()), "Choose another output folder.")
        };
        let is_new = !output.exists();
        let folder = fs::create_dir_all(output).and_then(|()| File::open(output));
        let folder = folder.map_err(|error| refusal(&format!("cannot be made a folder: {error}")))?;
        if matches!(folder.try_lock(), Err(TryLockError::WouldBlock)) {
            return Err(refusal("is being written by another command").into());
        }
        if fs::read_dir(output)?.any(|entry| !entry.is_ok_and(|entry| entry.file_name() == NAME)) {
            return Err(refusal("is not empty").into());
        }
        let path = output.join(NAME);
        if path.exists() {
            fs::remove_dir_all(&path)?;
        }
        fs::create_dir(&path)?;
        Ok(Self { output: output.to_owned(), folder, is_new, path })
    }

    /// Where to write the files.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Replaces a zip of an export that was made elsewhere with its files.
    pub fn unpack(&self, archive: &Path) -> io::Result<()> {
        zip::ZipArchive::new(File::open(archive)?)?.extract(&self.path)?;
        fs::remove_file(archive)
    }

    pub fn commit(self) -> io::Result<()> {
        let files = fs::read_dir(&self.path)?.collect::<io::Result<Vec<_>>>()?;
        files.iter().try_for_each(|file| File::open(file.path())?.sync_all())?;
        files.iter().try_for_each(|file| fs::rename(file.path(), self.output.join(file.file_name())))?;
        self.folder.sync_all()
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.path).ok();
        if self.is_new {
            // Succeeds only if it is still empty.
            fs::remove_dir(&self.output).ok();
        }
    }
}
