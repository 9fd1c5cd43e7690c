use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use tempfile::TempDir;

const PREFIX: &str = "worker-";

/// A worker's own folder. It is locked while the worker lives, which is how the next one knows a dead worker's.
pub(super) struct Scratch {
    folder: TempDir,
    _lock: File,
}

impl Scratch {
    pub fn create(root: &Path) -> io::Result<Self> {
        create_private(root)?;
        // Held so that no other worker sees the new folder before it is locked.
        let turn = lock_file(root)?;
        turn.lock()?;
        for entry in fs::read_dir(root)? {
            let entry = entry?;
            let is_free = || lock_file(&entry.path()).is_ok_and(|lock| lock.try_lock().is_ok());
            if entry.file_name().to_string_lossy().starts_with(PREFIX) && is_free() {
                fs::remove_dir_all(entry.path())?;
            }
        }
        let folder = TempDir::with_prefix_in(PREFIX, root)?;
        let lock = lock_file(folder.path())?;
        lock.lock()?;
        Ok(Self { folder, _lock: lock })
    }

    /// A new folder, which is deleted when dropped.
    pub fn folder(&self) -> io::Result<TempDir> {
        // If somebody has cleaned up too well, every job that this worker takes would otherwise fail.
        create_private(self.folder.path())?;
        TempDir::with_prefix_in("task-", self.folder.path())
    }
}

fn create_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// On NFS, other machines see the lock of a file that is open for writing, but not that of a folder.
fn lock_file(folder: &Path) -> io::Result<File> {
    File::create(folder.join("lock"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dead_workers_folder_is_removed_and_a_living_ones_is_not() {
        let root = tempfile::tempdir().unwrap();
        let living = Scratch::create(root.path()).unwrap();
        let dead = Scratch::create(root.path()).unwrap().folder.keep();
        Scratch::create(root.path()).unwrap();
        assert!(living.folder.path().exists() && !dead.exists());
        fs::remove_dir_all(root.path()).unwrap();
        living.folder().unwrap();
    }
}
