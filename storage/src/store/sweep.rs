//! Deleting many objects, and in a folder also the halves that killed writers left.

use std::path::Path;
use std::{fs, future, io};

use futures::{StreamExt, TryStreamExt};
use object_store::ObjectStore;

use crate::source::blocking;
use crate::{Error, Storage};

impl Storage {
    /// Deletes the object `prefix` and every object below it. Succeeds if there is none.
    pub async fn delete_prefix(&self, prefix: &str) -> Result<(), Error> {
        self.sweep(prefix, |_| true).await?;
        // A folder's sweep has taken the object too.
        if self.folder.is_none() { self.delete(prefix).await } else { Ok(()) }
    }

    /// Deletes the objects below `prefix` whose keys are `unwanted`.
    pub async fn sweep(&self, prefix: &str, unwanted: impl Fn(&str) -> bool + Send + 'static) -> Result<(), Error> {
        if let Some(root) = self.folder.clone() {
            let path = root.join(prefix);
            return blocking(move || Ok(sweep_folder(&root, &path, &unwanted)?)).await;
        }
        let keys = self.store.list(Some(&prefix.into())).map_ok(|object| object.location);
        let keys = keys.try_filter(move |key| future::ready(unwanted(key.as_ref())));
        let mut deletions = self.store.delete_stream(keys.boxed());
        while let Some(deletion) = deletions.next().await {
            match deletion {
                Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

/// object_store writes `KEY` as `KEY#1`, or the next free number, and hides such files from its own lists.
fn sweep_folder(root: &Path, path: &Path, unwanted: &impl Fn(&str) -> bool) -> io::Result<()> {
    let halves = (1..).map(|number| format!("{}#{number}", path.display()).into());
    let mut pending: Vec<_> = halves.take_while(|half: &std::path::PathBuf| half.exists()).collect();
    pending.push(path.to_owned());
    while let Some(path) = pending.pop() {
        let swept = if path.is_dir() {
            fs::read_dir(&path)
                .and_then(|mut entries| entries.try_for_each(|entry| entry.map(|entry| pending.push(entry.path()))))
        } else if path.strip_prefix(root).is_ok_and(|key| unwanted(&key.to_string_lossy())) {
            fs::remove_file(&path)
        } else {
            continue;
        };
        // Another server may be sweeping too.
        swept.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
        for folder in path.ancestors().skip(1).take_while(|folder| *folder != root) {
            if fs::remove_dir(folder).is_err() {
                break;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use futures::stream;
    use object_store::memory::InMemory;

    use super::*;

    #[tokio::test]
    async fn a_sweep_takes_whole_names_and_halves_and_spares_the_rest() {
        let dir = tempfile::tempdir().unwrap();
        let bucket = Storage { store: Arc::new(InMemory::new()), location: String::new(), folder: None };
        let folder = Storage::local(dir.path()).unwrap();
        fs::create_dir_all(dir.path().join("a/1")).unwrap();
        for half in ["a/1/z#1", "b#1"] {
            fs::write(dir.path().join(half), "").unwrap();
        }
        for storage in [bucket, folder] {
            for key in ["a/1/x", "a/1/kept", "a/10/x", "b", "b2"] {
                storage.put(key, stream::empty()).await.unwrap();
            }
            storage.sweep("a/1", |key| key != "a/1/kept").await.unwrap();
            for prefix in ["b", "none"] {
                storage.delete_prefix(prefix).await.unwrap();
            }
            let keys = storage.store.list(None).map_ok(|object| object.location.to_string());
            let mut keys: Vec<_> = keys.try_collect().await.unwrap();
            keys.sort();
            assert_eq!(keys, ["a/1/kept", "a/10/x", "b2"]);
            for prefix in ["a", "b2"] {
                storage.delete_prefix(prefix).await.unwrap();
            }
        }
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
    }
}
