mod sweep;

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use std::{env, future, io};

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use luthier_spec::Finding;
use object_store::buffered::BufWriter;
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use object_store::{GetResultPayload, ObjectStore, ObjectStoreExt};
use tokio::fs::File;
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;
use url::Url;

use crate::object::Checksum;
use crate::{Error, Object, keys};

const CHUNK_BYTES: usize = 1 << 20;
/// S3 takes 10,000 parts, so an object can have 100 GB. A folder takes parts of any size.
const BUCKET_PART_BYTES: usize = 10 << 20;
/// With the size of a part, this bounds the memory of an upload.
const PARTS_IN_FLIGHT: usize = 2;
const CHECK_TIMEOUT: Duration = Duration::from_secs(10);
/// object_store's default of 30 seconds covers the whole body. A transfer may take any time while it moves.
const TIMEOUTS: [(&str, &str); 2] = [("timeout", "24h"), ("read_timeout", "2m")];
const CLOUD_VARIABLES: [&str; 4] = ["AWS_", "GOOGLE_", "AZURE_", "IDENTITY_ENDPOINT"];

/// A bucket or a folder. Writes are atomic and durable, and reads are checked against the checksum of the write.
#[derive(Clone, Debug)]
pub struct Storage {
    store: Arc<dyn ObjectStore>,
    location: String,
    /// Set if the store is a folder.
    folder: Option<PathBuf>,
}

impl Storage {
    /// Opens `s3://`, `gs://`, `az://` or `file://`, with the cloud's usual environment variables as credentials.
    pub fn open(url: &str) -> Result<Self, Error> {
        let refuse = |cause: &dyn std::fmt::Display| {
            Finding::error(
                "invalid_storage_url",
                format!("The storage URL cannot be used: {cause}."),
                "Use s3://BUCKET/PREFIX, gs://BUCKET/PREFIX, az://CONTAINER/PREFIX or file:///FOLDER.",
            )
        };
        let url = Url::parse(url).map_err(|error| refuse(&error))?;
        match url.scheme() {
            "file" => Self::local(&url.to_file_path().map_err(|()| refuse(&"its path is not absolute"))?),
            "s3" | "gs" | "az" => {
                let (store, prefix) = open_bucket(&url).map_err(|error| refuse(&error))?;
                Ok(Self { store: Arc::new(PrefixStore::new(store, prefix)), location: url.into(), folder: None })
            }
            other => Err(refuse(&format!("{other}:// is not a kind of store")).into()),
        }
    }

    /// Opens a folder, creating it for its owner alone if it is not there.
    pub fn local(folder: &Path) -> Result<Self, Error> {
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let store = LocalFileSystem::new_with_prefix(folder)?.with_fsync(true).with_automatic_cleanup(true);
        let folder = folder.canonicalize()?;
        Ok(Self { store: Arc::new(store), location: folder.display().to_string(), folder: Some(folder) })
    }

    /// The bucket's URL, or the absolute folder.
    pub fn location(&self) -> &str {
        &self.location
    }

    /// Fails unless the store answers promptly, accepts the credentials and has the bucket.
    pub async fn check(&self) -> Result<(), Error> {
        let empty_folder = "health".into();
        tokio::time::timeout(CHECK_TIMEOUT, self.store.list_with_delimiter(Some(&empty_folder)))
            .await
            .map_err(|_| Error::Unavailable(format!("storage did not answer within {CHECK_TIMEOUT:?}")))?
            .map_err(|error| Error::Unavailable(format!("storage failed: {error}")))?;
        Ok(())
    }

    /// Stores `body` whole or not at all. An error of the body comes back as [`Error::Io`].
    pub async fn put(&self, key: &str, body: impl Stream<Item = io::Result<Bytes>>) -> Result<Object, Error> {
        let part_bytes = if self.folder.is_some() { CHUNK_BYTES } else { BUCKET_PART_BYTES };
        let mut writer =
            BufWriter::with_capacity(self.store.clone(), key.into(), part_bytes).with_max_concurrency(PARTS_IN_FLIGHT);
        let mut checksum = Checksum::default();
        let mut body = pin!(body);
        let written: Result<(), Error> = async {
            while let Some(chunk) = body.try_next().await? {
                checksum.update(&chunk);
                writer.put(chunk).await?;
            }
            writer.shutdown().await.map_err(|error| Error::store_failure(&error))
        }
        .await;
        if written.is_err()
            && let Err(error) = writer.abort().await
        {
            tracing::warn!(key, %error, "parts of a failed upload stay in storage");
        }
        written.map(|()| checksum.object(key))
    }

    pub async fn put_file(&self, key: &str, path: &Path) -> Result<Object, Error> {
        self.put(key, chunks(File::open(path).await?)).await
    }

    /// Stores a file, unless the project holds a sound copy already. `reserve` takes the file's hash, and gives the
    /// name under which that content is kept from now on.
    pub async fn put_content<E: From<Error>>(
        &self,
        project: &str,
        path: &Path,
        reserve: impl AsyncFnOnce(&str) -> Result<String, E>,
    ) -> Result<Object, E> {
        let checksum = checksum_of(path).await?;
        let name = reserve(&checksum.sha256()).await?;
        Ok(self.put_unless_sound(checksum.object(&keys::content(project, &name)), path).await?)
    }

    async fn put_unless_sound(&self, object: Object, path: &Path) -> Result<Object, Error> {
        let present: Result<(), Error> =
            async { Ok(self.get(&object).await?.try_for_each(|_| future::ready(Ok(()))).await?) }.await;
        if let Err(Error::Missing(_) | Error::Damaged(_)) = present {
            // Verified on the way, so that a file that changes meanwhile cannot land under another's hash.
            return self.put(&object.key, verified(chunks(File::open(path).await?), object.clone())).await;
        }
        present.map(|()| object)
    }

    /// Streams an object. If it is damaged, an error takes the place of its last chunk.
    pub async fn get(&self, object: &Object) -> Result<BoxStream<'static, io::Result<Bytes>>, Error> {
        let found = self.store.get(&object.key.as_str().into()).await?;
        if found.meta.size != object.bytes {
            return Err(Error::Damaged(object.key.clone()));
        }
        let body = match found.payload {
            // object_store's own stream of a file changes threads for every 8 KiB.
            GetResultPayload::File(file, _) => chunks(file.into()).boxed(),
            GetResultPayload::Stream(body) => body.map_err(|error| Error::from(error).into()).boxed(),
        };
        Ok(verified(body, object.clone()).boxed())
    }

    pub async fn get_file(&self, object: &Object, to: &Path) -> Result<(), Error> {
        let mut body = self.get(object).await?;
        let mut file = tokio::io::BufWriter::with_capacity(CHUNK_BYTES, File::create(to).await?);
        while let Some(chunk) = body.try_next().await? {
            file.write_all(&chunk).await?;
        }
        Ok(file.flush().await?)
    }

    pub async fn has(&self, key: &str) -> Result<bool, Error> {
        match self.store.head(&key.into()).await {
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            other => Ok(other.map(|_| true)?),
        }
    }

    /// Succeeds if the object is gone already.
    pub async fn delete(&self, key: &str) -> Result<(), Error> {
        match self.store.delete(&key.into()).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            other => Ok(other?),
        }
    }
}

/// The bucket and the path in it, with the cloud's usual environment variables as credentials.
pub(crate) fn open_bucket(url: &Url) -> object_store::Result<(Box<dyn ObjectStore>, object_store::path::Path)> {
    let variables = env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .filter(|(name, _)| CLOUD_VARIABLES.iter().any(|prefix| name.starts_with(prefix)));
    let options = TIMEOUTS.into_iter().map(|(name, value)| (name.into(), value.into())).chain(variables);
    object_store::parse_url_opts(url, options)
}

async fn checksum_of(path: &Path) -> Result<Checksum, Error> {
    let mut checksum = Checksum::default();
    let mut file = chunks(File::open(path).await?);
    while let Some(chunk) = file.try_next().await? {
        checksum.update(&chunk);
    }
    Ok(checksum)
}

fn chunks(file: File) -> ReaderStream<File> {
    ReaderStream::with_capacity(file, CHUNK_BYTES)
}

/// Passes `body` on, failing before its last chunk unless it is `expected`, so no reader sees a wrong whole.
fn verified(
    body: impl Stream<Item = io::Result<Bytes>> + Unpin,
    expected: Object,
) -> impl Stream<Item = io::Result<Bytes>> {
    let start = (body, Checksum::default(), expected);
    futures::stream::try_unfold(start, |(mut body, mut checksum, expected)| async move {
        let chunk = body.try_next().await?;
        checksum.update(chunk.as_deref().unwrap_or_default());
        if (chunk.is_none() || checksum.bytes() >= expected.bytes) && checksum.sha256() != expected.sha256 {
            return Err(Error::Damaged(expected.key).into());
        }
        Ok(chunk.map(|chunk| (chunk, (body, checksum, expected))))
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use futures::stream;

    use super::*;

    /// Longer than one part, so that it goes up as a multipart upload.
    fn long_body() -> Vec<io::Result<Bytes>> {
        (0..12).map(|n| Ok(vec![n; CHUNK_BYTES].into())).collect()
    }

    #[tokio::test]
    async fn a_changed_byte_or_length_is_found_and_a_deleted_object_is_missing() {
        let dir = tempfile::tempdir().unwrap();
        let storage = Storage::local(dir.path()).unwrap();
        let (stored, copy) = (dir.path().join("a/b"), dir.path().join("copy"));
        let object = storage.put("a/b", stream::iter(long_body())).await.unwrap();
        storage.get_file(&object, &copy).await.unwrap();
        let mut bytes = fs::read(&copy).unwrap();
        assert!(bytes == long_body().into_iter().flat_map(Result::unwrap).collect::<Vec<u8>>());

        bytes[5] ^= 1;
        for damaged in [&bytes[..], &bytes[..100]] {
            fs::write(&stored, damaged).unwrap();
            assert!(matches!(storage.get_file(&object, &copy).await, Err(Error::Damaged(_))));
            assert!(fs::read(&copy).unwrap().len() < bytes.len());
        }
        storage.delete("a/b").await.unwrap();
        storage.delete("a/b").await.unwrap();
        assert!(matches!(storage.get(&object).await, Err(Error::Missing(_))));
    }

    #[tokio::test]
    async fn a_body_that_fails_leaves_nothing_behind() {
        let dir = tempfile::tempdir().unwrap();
        let mut body = long_body();
        body.push(Err(io::ErrorKind::FileTooLarge.into()));
        let result = Storage::local(dir.path()).unwrap().put("cut", stream::iter(body)).await;
        assert!(matches!(result, Err(Error::Io(error)) if error.kind() == io::ErrorKind::FileTooLarge));
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
    }

    #[tokio::test]
    async fn content_is_stored_under_its_hash_and_a_damaged_copy_is_replaced() {
        let dir = tempfile::tempdir().unwrap();
        let storage = Storage::open(&format!("file://{}", dir.path().display())).unwrap();
        let file = dir.path().join("input");
        fs::write(&file, "abc").unwrap();
        let by_hash = async |sha256: &str| Ok::<_, Error>(sha256.to_owned());
        let object = storage.put_content("p", &file, by_hash).await.unwrap();
        assert_eq!(object.key, "projects/p/content/ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");

        fs::write(dir.path().join(&object.key), "abd").unwrap();
        assert_eq!(storage.put_content("p", &file, by_hash).await.unwrap(), object);
        assert_eq!(fs::read(dir.path().join(&object.key)).unwrap(), b"abc");
    }

    #[test]
    fn a_full_disk_is_told_from_an_outage() {
        let full = std::fs::write("/dev/full", "x").unwrap_err();
        let error = object_store::Error::Generic { store: "LocalFileSystem", source: full.into() };
        assert!(matches!(Error::from(error), Error::Full(cause) if cause.contains("No space")));
    }

    #[test]
    fn a_url_of_no_store_is_refused() {
        for url in ["ftp://host/x", "just/a/path", "file://relative/path"] {
            assert!(matches!(Storage::open(url), Err(Error::Refused(_))), "{url}");
        }
    }
}
