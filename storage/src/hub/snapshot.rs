//! One repository at one revision.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFError, HFRepository, RepoType, RepoTypeAny};
use luthier_spec::Finding;
use sha2::{Digest, Sha256};
use tokio::sync::watch;
use tokio::time::timeout;

use super::{CONFIG, Hub, NO_TOKEN, is_plain};
use crate::{Error, OnDownload};

/// hf-hub sets no timeouts of its own.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
const STALL_TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) struct Snapshot {
    pub(super) hub: Hub,
    pub(super) repo: HFRepository<RepoTypeAny>,
    kind: RepoTypeAny,
    /// The repository's folder in the cache.
    folder: PathBuf,
    /// Why the Hub has just failed to answer. It is not asked again.
    outage: Option<String>,
    pub id: String,
    pub revision: String,
}

impl Snapshot {
    pub fn new(hub: &Hub, kind: RepoTypeAny, id: &str, revision: &str) -> Result<Self, Error> {
        // Both become parts of a URL and of a path in the cache.
        if id.matches('/').count() > 1 || !id.split('/').chain(revision.split('/')).all(is_plain) {
            let message = format!("The {} {id:?} at {revision:?} is neither a folder nor a Hub id.", kind.singular());
            return Err(refusal(kind, "not_found", message, "Write OWNER/NAME, OWNER/NAME@REVISION or a folder."));
        }
        let client = hub.client()?;
        let (owner, name) = hf_hub::split_id(id);
        Ok(Self {
            hub: hub.clone(),
            repo: client.repository(kind, owner, name),
            kind,
            folder: client.cache_dir().join(format!("{}--{}", kind.plural(), id.replace('/', "--"))),
            outage: None,
            id: id.to_owned(),
            revision: revision.to_owned(),
        })
    }

    /// The same repository at the commit that the Hub has named.
    pub(super) fn at(self, commit: String) -> Result<Self, Error> {
        Ok(Self { outage: self.outage, ..Self::new(&self.hub, self.kind, &self.id, &commit)? })
    }

    /// Goes on with what is `cached`, if `error` says only that the Hub is out of reach and the caller may.
    pub(super) fn fall_back<T>(self, error: Error, cached: Option<T>) -> Result<(Self, T), Error> {
        match (error, cached.filter(|_| self.may_use_cache())) {
            (_, Some(cached)) if self.hub.offline => Ok((self, cached)),
            (Error::Unavailable(cause), Some(cached)) => {
                tracing::warn!("{cause}; using the cached revision");
                Ok((Self { outage: Some(cause), ..self }, cached))
            }
            (error, _) => Err(error),
        }
    }

    /// Whether the caller may read cached files without the Hub's word: it had that word before, or the operator's.
    pub(super) fn may_use_cache(&self) -> bool {
        let tokens = [self.hub.token.as_deref().unwrap_or(NO_TOKEN), NO_TOKEN];
        self.hub.trusts(&Path::new(self.kind.url_prefix()).join(&self.id))
            || tokens.iter().any(|token| self.note("grant", token).exists())
    }

    /// Remembers whether the Hub let a project's token read a file of the repository.
    fn note_grant<T>(&self, answer: Result<T, HFError>) -> Result<T, Error> {
        match (&answer, self.hub.token.as_ref().map(|token| self.note("grant", token))) {
            (Ok(_), Some(grant)) => write_note(&grant, b""),
            (Err(HFError::AuthRequired { .. } | HFError::Forbidden { .. }), Some(grant)) => {
                drop(fs::remove_file(grant))
            }
            _ => {}
        }
        answer.map_err(|error| self.explain(error))
    }

    /// A file of Luthier's own in the repository's cache folder.
    pub(super) fn note(&self, kind: &str, about: &str) -> PathBuf {
        self.folder.join(".luthier").join(format!("{kind}-{}", hex::encode(Sha256::digest(about))))
    }

    pub async fn fetch(&self, file: &str, on_download: Option<&OnDownload>) -> Result<PathBuf, Error> {
        self.download(file, on_download).await.map_err(|error| self.explain(error))
    }

    /// None if the Hub says, or once said, that the file is absent. Offline, the cache is taken to be complete.
    pub async fn fetch_optional(&self, file: &str) -> Result<Option<PathBuf>, Error> {
        match if self.outage.is_some() { self.cached(file).await } else { self.download(file, None).await } {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => {
                self.note_absence(file);
                Ok(None)
            }
            Err(HFError::LocalEntryNotFound { .. }) if self.hub.offline => Ok(None),
            Err(error) => Err(self.explain(error)),
        }
    }

    /// Whether the Hub or the cache has the file. Without the Hub, only the cache counts.
    pub async fn has(&self, file: &str) -> Result<bool, Error> {
        match self.cached(file).await {
            Err(HFError::LocalEntryNotFound { .. }) if self.can_ask() => {}
            known => return Ok(known.is_ok()),
        }
        match self.exists(file).await {
            // A mirror may serve files only, and not the question about the revision that follows a 404.
            Ok(false) | Err(HFError::RevisionNotFound { .. }) => {
                self.note_absence(file);
                Ok(false)
            }
            answer => answer.map_err(|error| self.explain(error)),
        }
    }

    /// Fails if the Hub is out of reach, and has never said that a file which is not cached is absent.
    pub async fn vouch_for_absence(&self, file: &str) -> Result<(), Error> {
        match self.cached(file).await {
            Err(unknown @ HFError::LocalEntryNotFound { .. }) if !self.can_ask() => Err(self.explain(unknown)),
            _ => Ok(()),
        }
    }

    pub(super) fn can_ask(&self) -> bool {
        !self.hub.offline && self.outage.is_none()
    }

    /// In the place where Hugging Face's tools note it. They do so only if the answer names a commit.
    fn note_absence(&self, file: &str) {
        let note = self.folder.join(".no_exist").join(&self.revision).join(file);
        if !note.exists() {
            write_note(&note, b"");
        }
    }

    pub(super) async fn current_commit(&self) -> Result<String, Error> {
        let request = self.repo.get_file_metadata().filepath(CONFIG).revision(&self.revision).send();
        Ok(self.note_grant(self.ask(CONFIG, request).await)?.commit_hash)
    }

    /// Asks the Hub for a file whatever the cache holds, since a gated repository shows its listing to anybody.
    pub(super) async fn check_grant(&self, file: &str) -> Result<(), Error> {
        let missing = || HFError::Other(format!("it lists {file}, and does not have it"));
        self.note_grant(self.exists(file).await.and_then(|exists| exists.then_some(()).ok_or_else(missing)))
    }

    async fn exists(&self, file: &str) -> Result<bool, HFError> {
        self.ask(file, self.repo.file_exists().filename(file).revision(&self.revision).send()).await
    }

    /// A download by the revision's name is what notes its commit in the cache.
    pub(super) async fn refresh(&self, file: &str) -> Result<(), Error> {
        let download = self.repo.download_file().filename(file).revision(&self.revision).force_download(true);
        self.ask(file, download.send()).await.map(drop).map_err(|error| self.explain(error))
    }

    pub(super) async fn cached(&self, file: &str) -> Result<PathBuf, HFError> {
        self.repo.download_file().filename(file).revision(&self.revision).local_files_only(true).send().await
    }

    /// Sends a request about `file` that has a short answer.
    pub(super) async fn ask<T>(
        &self,
        file: &str,
        request: impl Future<Output = Result<T, HFError>>,
    ) -> Result<T, HFError> {
        if self.hub.offline {
            return Err(HFError::LocalEntryNotFound { path: file.to_owned() });
        }
        timeout(ANSWER_TIMEOUT, request).await.map_err(|_| HFError::Other("it did not answer in time".into()))?
    }

    async fn download(&self, file: &str, on_download: Option<&OnDownload>) -> Result<PathBuf, HFError> {
        match self.cached(file).await {
            Err(HFError::LocalEntryNotFound { .. }) if !self.hub.offline => {}
            known => return known,
        }
        let (sender, mut transfer) = watch::channel(Transfer::default());
        let download =
            self.repo.download_file().filename(file).revision(&self.revision).progress(Watcher(sender.clone()));
        let watchdog = async {
            while timeout(STALL_TIMEOUT, transfer.changed()).await.is_ok() {
                let Transfer { received, total } = *transfer.borrow();
                on_download.inspect(|report| report(file, received, total));
            }
        };
        let path = tokio::select! {
            path = download.send() => path?,
            () = watchdog => return Err(HFError::Other(format!("the download of {file} stalled"))),
        };
        // hf-hub does not look at the status of the download itself, and would keep an error page as the file.
        let (size, total) = (tokio::fs::metadata(&path).await?.len(), sender.borrow().total);
        if total != 0 && size != total {
            tokio::fs::remove_file(tokio::fs::canonicalize(&path).await?).await?;
            return Err(HFError::Other(format!("it sent {size} bytes for {file}, which has {total}")));
        }
        on_download.inspect(|report| report(file, size, size));
        Ok(path)
    }

    pub(super) fn explain(&self, error: HFError) -> Error {
        let Self { id, revision, kind, .. } = self;
        let (noun, token) = (kind.singular(), self.hub.token_setting());
        match error {
            HFError::AuthRequired { context } | HFError::Forbidden { context }
                if context.error_code.as_deref() == Some("GatedRepo") =>
            {
                let message = format!("The {noun} {id} is gated, and access has not been granted.");
                let remedy = format!("Accept its terms on its Hub page, and set {token} to a token of that account.");
                refusal(*kind, "gated", message, &remedy)
            }
            // The Hub answers 401 for a repository that does not exist, so as not to reveal private ones.
            HFError::AuthRequired { .. }
            | HFError::Forbidden { .. }
            | HFError::RepoNotFound { .. }
            | HFError::RevisionNotFound { .. }
            | HFError::EntryNotFound { .. } => refusal(
                *kind,
                "not_found",
                format!("The {noun} {id} was not found on the Hub at revision {revision}."),
                &format!("Check the spelling. For a private {noun}, set {token} to a token that can read it."),
            ),
            HFError::LocalEntryNotFound { path } if let Some(cause) = &self.outage => {
                Error::Unavailable(format!("{cause}, and the cache does not tell whether it has {path}"))
            }
            HFError::LocalEntryNotFound { .. } if !self.may_use_cache() => refusal(
                *kind,
                "not_cached",
                format!("HF_HUB_OFFLINE forbids asking the Hub whether this project may read {id}."),
                &format!("Have the operator list hf://{}{id} among the project's roots.", kind.url_prefix()),
            ),
            HFError::LocalEntryNotFound { path } => refusal(
                *kind,
                "not_cached",
                format!("{path} of the {noun} {id} is not in the cache, and HF_HUB_OFFLINE forbids asking for it."),
                &format!("Run once without HF_HUB_OFFLINE, or name a folder that holds the {noun}."),
            ),
            HFError::Io(error) => {
                Error::Io(std::io::Error::new(error.kind(), format!("the Hub's cache cannot be written: {error}")))
            }
            other => Error::Unavailable(self.hub.redact(format!("the Hub failed to give {id}: {other}"))),
        }
    }
}

/// A note only spares a later question, so a cache that cannot be written is no fault.
pub(super) fn write_note(path: &Path, contents: &[u8]) {
    path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, contents)).ok();
}

fn refusal(kind: RepoTypeAny, what: &str, message: String, remedy: &str) -> Error {
    let finding = Finding::error(format!("{}_{what}", kind.singular()), message, remedy);
    if kind == RepoTypeAny::Model { finding.param("model") } else { finding }.into()
}

#[derive(Clone, Copy, Default)]
struct Transfer {
    received: u64,
    total: u64,
}

struct Watcher(watch::Sender<Transfer>);

impl ProgressHandler for Watcher {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        // Xet reports on a timer, so only a count that grows is progress.
        self.0.send_if_modified(|transfer| {
            let received = match event {
                DownloadEvent::Start { total_bytes, .. } => {
                    transfer.total = *total_bytes;
                    return true;
                }
                DownloadEvent::Progress { files } => files.iter().map(|file| file.bytes_completed).sum(),
                DownloadEvent::AggregateProgress { bytes_completed, .. } => *bytes_completed,
                DownloadEvent::Complete => return false,
            };
            let grew = received > transfer.received;
            transfer.received = transfer.received.max(received);
            grew
        });
    }
}
