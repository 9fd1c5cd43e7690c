//! Files going up and coming down, streamed. Each tells `progress` the bytes so far, and their total if it is known.

use std::path::Path;

use futures::TryStreamExt;
use luthier_spec::wire::{Deleted, File};
use reqwest::multipart::{Form, Part};
use reqwest::{Body, Method};
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use crate::{Client, Error, Result, fetch, retrying, send};

const CHUNK_BYTES: usize = 256 << 10;

impl Client {
    /// Uploads a file for fine-tuning. Findings call it `name`, whose extension tells its format.
    pub async fn upload(&self, path: &Path, name: &str) -> Result<File> {
        self.upload_showing(path, name, |_, _| {}).await
    }

    pub async fn upload_showing(
        &self,
        path: &Path,
        name: &str,
        progress: impl Fn(u64, Option<u64>) + Clone + Send + 'static,
    ) -> Result<File> {
        let unreadable = |error| Error::File(path.to_owned(), error);
        retrying(|| async {
            let file = tokio::fs::File::open(path).await.map_err(unreadable)?;
            let (length, mut sent, progress) = (file.metadata().await.map_err(unreadable)?.len(), 0, progress.clone());
            let chunks = ReaderStream::with_capacity(file, CHUNK_BYTES).inspect_ok(move |chunk| {
                sent += chunk.len() as u64;
                progress(sent, Some(length));
            });
            let part = Part::stream_with_length(Body::wrap_stream(chunks), length).file_name(name.to_owned());
            let form = Form::new().percent_encode_noop().text("purpose", "fine-tune").part("file", part);
            Ok(send(self.request(Method::POST, &["v1", "files"]).multipart(form)).await?.json().await?)
        })
        .await
    }

    pub async fn delete_file(&self, id: &str) -> Result<Deleted> {
        fetch(|| self.request(Method::DELETE, &["v1", "files", id])).await
    }

    /// Saves what a `download_url` gives as `to`, which appears only when it is whole.
    pub async fn download(&self, url: &str, to: &Path, progress: impl Fn(u64, Option<u64>)) -> Result<()> {
        let unwritable = |error| Error::File(to.to_owned(), error);
        let partial = to.with_added_extension("part");
        let downloaded = retrying(|| async {
            let mut response = self.promptly(send(self.http.get(url))).await??;
            let mut file = tokio::fs::File::create(&partial).await.map_err(unwritable)?;
            let (length, mut received) = (response.content_length(), 0);
            while let Some(chunk) = self.promptly(response.chunk()).await?? {
                file.write_all(&chunk).await.map_err(unwritable)?;
                received += chunk.len() as u64;
                progress(received, length);
            }
            file.flush().await.map_err(unwritable)?;
            tokio::fs::rename(&partial, to).await.map_err(unwritable)
        })
        .await;
        if downloaded.is_err() {
            let _ = tokio::fs::remove_file(&partial).await;
        }
        downloaded
    }
}
