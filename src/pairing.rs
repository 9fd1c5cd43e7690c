//! Keeps out a server or worker whose storage is not its database's. It would find the jobs' files missing, fail the
//! jobs, and put checkpoints where no other process looks.

use luthier_db::{Db, StorageMark};
use luthier_storage::{Storage, keys};

/// The first process to start marks its storage. Every later one must find that mark in its own.
pub async fn check(db: &Db, storage: &Storage) -> anyhow::Result<()> {
    let mark = match db.storage_mark().await? {
        Some(mark) => mark,
        None => {
            // Stored before it is recorded, so that no process can look for it too early.
            let fresh = StorageMark::fresh(storage.location());
            storage.put(&keys::mark(&fresh.name), futures::stream::empty()).await?;
            db.record_storage_mark(&fresh).await?
        }
    };
    let key = keys::mark(&mark.name);
    anyhow::ensure!(
        storage.has(&key).await?,
        "The storage {} is not this database's: it lacks the object {key}, which was stored in {}. Set \
         LUTHIER_STORAGE_URL to the storage that the other servers and workers use. To move to a new storage, copy \
         every object there. To go on without the old files, create an empty {key}.",
        storage.location(),
        mark.location,
    );
    Ok(())
}
