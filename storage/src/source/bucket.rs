//! Objects, folders and globs in a user's bucket, read with the cloud's usual environment variables as credentials.

use std::fmt;
use std::path::Path;

use futures::{StreamExt, TryStreamExt, stream};
use luthier_spec::Finding;
use object_store::path::Path as Key;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use tokio::io::{AsyncWriteExt, BufWriter};

use super::{DataFile, MAX_LISTED, TRANSFERS_AT_ONCE, check_one_split, check_size, no_file, selects, too_many_files};
use crate::store::open_bucket;
use crate::{Access, Error};

#[derive(Clone)]
pub(crate) struct BucketUrl {
    pub scheme: String,
    pub bucket: String,
    /// Has no empty part, `.` or `..`.
    pub key: Key,
}

impl BucketUrl {
    /// Takes no host or credentials: those are the operator's to set. A refused URL may hold some, so it is not shown.
    pub fn parse(url: &str) -> Result<Self, Finding> {
        let is_name = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_.".contains(c);
        let is_bucket = |name: &str| name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(is_name);
        Self::split(url).filter(|url| is_bucket(&url.bucket)).ok_or_else(|| {
            let remedy = "Write s3://, gs:// or az://BUCKET/KEY, or hf://datasets/OWNER/NAME. Upload any other file.";
            Finding::error("invalid_source", "The URL names neither a bucket's key nor a Hub dataset.", remedy)
        })
    }

    /// The URL of Luthier's storage, which may name an Azure container as CONTAINER@HOST.
    pub fn parse_own(url: &str) -> Option<Self> {
        let url = Self::split(url)?;
        Some(Self { bucket: url.bucket.split('@').next()?.to_lowercase(), ..url })
    }

    fn split(url: &str) -> Option<Self> {
        let (scheme, rest) = url.split_once("://").filter(|(scheme, _)| ["s3", "gs", "az"].contains(scheme))?;
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        Some(Self { scheme: scheme.into(), bucket: bucket.into(), key: Key::from_url_path(key).ok()? })
    }

    fn with_key(&self, key: Key) -> Self {
        Self { key, ..self.clone() }
    }

    fn open(&self) -> Result<Box<dyn ObjectStore>, Error> {
        let url = format!("{}://{}", self.scheme, self.bucket).parse().map_err(|error| self.refusal(&error))?;
        Ok(open_bucket(&url).map_err(|error| self.refusal(&error))?.0)
    }

    fn refusal(&self, cause: &dyn fmt::Display) -> Finding {
        let remedy = "Check the bucket's name, and the AWS_, GOOGLE_ or AZURE_ variables where Luthier runs.";
        Finding::error("bucket_not_readable", format!("{self} cannot be read: {cause}."), remedy)
    }

    fn explain(&self, error: object_store::Error) -> Error {
        // For a listing, object_store keeps the status only in the text.
        let text = error.to_string();
        let statuses = ["400 Bad Request", "401 Unauthorized", "403 Forbidden", "404 Not Found"];
        match statuses.iter().find(|status| text.contains(**status)) {
            Some(status) => self.refusal(&format_args!("the store answered {status}")).into(),
            None => Error::store_failure(&error),
        }
    }
}

impl fmt::Display for BucketUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}/{}", self.scheme, self.bucket, self.key)
    }
}

/// Downloads an object, the data below a folder, or the matches of a glob, in the order of their keys.
pub async fn fetch(access: &Access, url: &BucketUrl, into: &Path) -> Result<Vec<DataFile>, Error> {
    let store = url.open()?;
    let mut objects = match head(&store, url).await? {
        // Some stores answer for a folder as for an empty object.
        Some(object) if object.size > 0 => vec![object],
        _ => list(&store, access, url).await?,
    };
    if objects.is_empty() {
        return Err(no_file(&url.to_string()).into());
    }
    check_size(&url.to_string(), objects.iter().map(|object| object.size))?;
    objects.sort_by(|a, b| a.location.cmp(&b.location));
    let prefix = if url.key.as_ref().is_empty() { String::new() } else { format!("{}/", url.key) };
    let below: Vec<&str> = objects.iter().filter_map(|object| object.location.as_ref().strip_prefix(&prefix)).collect();
    check_one_split(&url.to_string(), &below)?;
    tokio::fs::create_dir_all(into).await?;
    let fetch = async |(index, object): (usize, ObjectMeta)| {
        let (url, path) = (url.with_key(object.location), into.join(index.to_string()));
        download(&store, &url, &path).await.map(|()| DataFile { path, name: url.to_string(), slice: None })
    };
    stream::iter(objects).enumerate().map(fetch).buffered(TRANSFERS_AT_ONCE).try_collect().await
}

/// Downloads those of `names` that a folder has.
pub async fn fetch_named(access: &Access, folder: &BucketUrl, names: &[&str], into: &Path) -> Result<(), Error> {
    let store = folder.open()?;
    for name in names {
        let url = folder.with_key(folder.key.clone().join(*name));
        access.admit_object(&url)?;
        if let Some(object) = head(&store, &url).await? {
            check_size(&url.to_string(), [object.size].into_iter())?;
            download(&store, &url, &into.join(name)).await?;
        }
    }
    Ok(())
}

async fn head(store: &dyn ObjectStore, url: &BucketUrl) -> Result<Option<ObjectMeta>, Error> {
    if url.key.as_ref().is_empty() {
        return Ok(None);
    }
    match store.head(&url.key).await {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        found => found.map(Some).map_err(|error| url.explain(error)),
    }
}

async fn list(store: &dyn ObjectStore, access: &Access, url: &BucketUrl) -> Result<Vec<ObjectMeta>, Error> {
    let fixed: Key = url.key.parts().take_while(|part| !part.as_ref().contains(['*', '?', '['])).collect();
    access.admit_object(&url.with_key(fixed.clone()))?;
    let (mut listing, mut objects) = (store.list(Some(&fixed)), Vec::new());
    for _ in 0..MAX_LISTED {
        let Some(object) = listing.try_next().await.map_err(|error| url.explain(error))? else { return Ok(objects) };
        if object.size > 0 && selects(url.key.as_ref(), object.location.as_ref()) {
            // The refusal names what was asked for, since the key may be one of Luthier's own.
            let refusal = |_| crate::access::not_allowed(&format!("Part of {url}"));
            access.admit_object(&url.with_key(object.location.clone())).map_err(refusal)?;
            objects.push(object);
        }
    }
    Err(too_many_files(&url.to_string()).into())
}

async fn download(store: &dyn ObjectStore, url: &BucketUrl, to: &Path) -> Result<(), Error> {
    let mut body = store.get(&url.key).await.map_err(|error| url.explain(error))?.into_stream();
    let mut file = BufWriter::with_capacity(1 << 20, tokio::fs::File::create(to).await?);
    while let Some(chunk) = body.try_next().await.map_err(|error| url.explain(error))? {
        file.write_all(&chunk).await?;
    }
    Ok(file.flush().await?)
}
