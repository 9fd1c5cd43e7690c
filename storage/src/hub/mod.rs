//! Files of the Hugging Face Hub, through the cache that Hugging Face's own tools use.

mod dataset;
mod layout;
mod snapshot;
mod url;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use hf_hub::{HFClient, RepoTypeAny};
use luthier_spec::Finding;

use crate::Error;

pub(crate) use layout::by_names;
pub(crate) use snapshot::Snapshot;
pub(crate) use url::DatasetUrl;

pub(crate) const CONFIG: &str = "config.json";
/// hf-hub takes the process's token unless it is given one. It sends none that cannot stand in a header.
const NO_TOKEN: &str = "\n";

/// Follows `HF_ENDPOINT`, `HF_HOME`, `HF_HUB_CACHE` and `HF_HUB_OFFLINE`.
#[derive(Clone)]
pub(crate) struct Hub {
    /// None for the process's own, which may use all that is cached. A project must be allowed each repository.
    token: Option<String>,
    /// The owners and repositories whose cached files the operator has opened to the project.
    trusted: Arc<[PathBuf]>,
    offline: bool,
}

impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hub").field("trusted", &self.trusted).finish_non_exhaustive()
    }
}

impl Hub {
    pub fn with_process_token() -> Self {
        let offline = std::env::var("HF_HUB_OFFLINE").unwrap_or_default().to_ascii_lowercase();
        Self { token: None, trusted: Arc::default(), offline: matches!(offline.as_str(), "1" | "true" | "yes" | "on") }
    }

    pub fn for_project(token: Option<String>, trusted: Arc<[PathBuf]>) -> Self {
        let token = token.filter(|token| !token.is_empty()).unwrap_or_else(|| NO_TOKEN.into());
        Self { token: Some(token), trusted, ..Self::with_process_token() }
    }

    pub fn has_token(&self) -> bool {
        self.token.as_ref().is_some_and(|token| token != NO_TOKEN)
    }

    /// Asks whether the model `id[@revision]` exists and may be read, unless that is known. Downloads nothing.
    pub async fn check(&self, name: &str) -> Result<(), Error> {
        let named = self.named(name)?;
        if named.may_use_cache() && named.cached(CONFIG).await.is_ok() {
            return Ok(());
        }
        named.current_commit().await.map(drop)
    }

    /// The commit that the model `id[@revision]` names now or, if the Hub is out of reach, named when it was cached.
    pub async fn resolve(&self, name: &str) -> Result<Snapshot, Error> {
        let named = self.named(name)?;
        let config = named.cached(CONFIG).await.ok();
        let cached = config.and_then(|config| Some(config.parent()?.file_name()?.to_string_lossy().into_owned()));
        match named.current_commit().await {
            Ok(commit) => {
                if cached.as_ref() != Some(&commit) {
                    named.refresh(CONFIG).await?;
                }
                named.at(commit)
            }
            Err(error) => {
                let (named, commit) = named.fall_back(error, cached)?;
                named.at(commit)
            }
        }
    }

    fn named(&self, name: &str) -> Result<Snapshot, Error> {
        let (id, revision) = name.split_once('@').unwrap_or((name, "main"));
        Snapshot::new(self, RepoTypeAny::Model, id, revision)
    }

    /// Made on first use and kept: it loads the system's certificates, which takes a while.
    fn client(&self) -> Result<HFClient, Finding> {
        static CLIENTS: Mutex<BTreeMap<Option<String>, HFClient>> = Mutex::new(BTreeMap::new());
        let mut clients = CLIENTS.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(client) = clients.get(&self.token) {
            return Ok(client.clone());
        }
        let builder = self.token.iter().fold(HFClient::builder(), |builder, token| builder.token(token));
        let client = builder.retry_max_attempts(3).build().map_err(|error| {
            let remedy = "Check HF_ENDPOINT, and that the system has CA certificates.";
            Finding::error("hub_misconfigured", format!("The Hub cannot be used: {error}."), remedy)
        })?;
        clients.insert(self.token.clone(), client.clone());
        Ok(client)
    }

    fn trusts(&self, name: &Path) -> bool {
        self.token.is_none() || self.trusted.iter().any(|root| name.starts_with(root))
    }

    /// An error's text may repeat what the Hub was sent.
    fn redact(&self, text: String) -> String {
        let secrets = [self.token.clone(), std::env::var("HF_TOKEN").ok()].into_iter().flatten();
        secrets.filter(|secret| !secret.trim().is_empty()).fold(text, |text, secret| text.replace(&secret, "***"))
    }

    /// Where this caller's token is set, in a remedy's words.
    fn token_setting(&self) -> &'static str {
        if self.token.is_none() { "HF_TOKEN" } else { "the project's hub_token" }
    }
}

/// Whether a part of an id or a revision is safe in a URL and in the cache, where `--` stands for `/`.
pub(crate) fn is_plain(part: &str) -> bool {
    !part.is_empty()
        && !part.starts_with('.')
        && !part.contains("--")
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}
