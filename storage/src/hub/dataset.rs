//! A dataset on the Hub, from its URL to files in the cache.

use std::collections::BTreeMap;
use std::pin::pin;

use futures::{StreamExt, TryStreamExt, stream};
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFError, RepoTypeAny};
use luthier_spec::Finding;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::layout::{self, Splits};
use super::snapshot::write_note;
use super::url::CONVERTED;
use super::{DatasetUrl, Hub, Snapshot};
use crate::Error;
use crate::source::{Data, DataFile, MAX_LISTED, TRANSFERS_AT_ONCE, check_size, selects, too_many_files};

const LISTING: &str = "listing-1";

/// A repository at one commit.
#[derive(Serialize, Deserialize)]
struct Listing {
    commit: String,
    /// From the README's header.
    configs: Vec<Value>,
    /// With their bytes.
    files: BTreeMap<String, u64>,
}

impl Hub {
    /// `usual_split` is taken if the URL names none.
    pub async fn fetch_dataset(&self, url: &DatasetUrl, usual_split: &str) -> Result<Data, Error> {
        let (mut snapshot, mut listing) = self.list(&url.id, url.revision.as_deref().unwrap_or("main")).await?;
        // No script is ever run. For such a dataset, and for formats that cannot be read, the Hub's copy serves.
        let script = format!("{}.py", hf_hub::split_id(&url.id).1);
        let may_convert = url.revision.is_none() && url.path.is_none();
        if may_convert && (listing.files.contains_key(&script) || listing.splits(url, usual_split)?.is_empty()) {
            (snapshot, listing) = self.list(&url.id, CONVERTED).await.map_err(|error| match error {
                Error::Refused(finding) if finding.code == "dataset_not_found" => no_files(url).into(),
                other => other,
            })?;
        }
        let splits = listing.splits(url, usual_split)?;
        if splits.is_empty() {
            return Err(no_files(url).into());
        }
        let whole = [(usual_split.to_owned(), None)];
        let mut wanted = Vec::new();
        for (term, (split, slice)) in if url.splits.is_empty() { &whole[..] } else { &url.splits }.iter().enumerate() {
            let slice = slice.clone().map(|slice| (term, slice));
            wanted.extend(layout::split(&splits, split)?.into_iter().map(|file| (file, slice.clone())));
        }
        check_size(&url.id, wanted.iter().map(|(file, _)| listing.files[*file]))?;

        if let Err(error) = snapshot.check_grant(wanted[0].0).await {
            (snapshot, ()) = snapshot.fall_back(error, Some(()))?;
        }
        let fetch = async |(file, slice): (&str, _)| {
            snapshot.fetch(file, None).await.map(|path| DataFile { path, name: format!("{}/{file}", url.id), slice })
        };
        let files = stream::iter(wanted).map(fetch).buffered(TRANSFERS_AT_ONCE).try_collect().await?;
        Ok(Data { files, pinned: Some(url.pinned(&listing.commit)) })
    }

    /// The repository as it is now or, if the Hub is out of reach, as it was last seen.
    async fn list(&self, id: &str, revision: &str) -> Result<(Snapshot, Listing), Error> {
        let named = Snapshot::new(self, RepoTypeAny::Dataset, id, revision)?;
        let (named, listing) = match ask_for_listing(&named).await {
            Ok(listing) => {
                let text = serde_json::to_vec(&listing).expect("it is plain data");
                [revision, &listing.commit].iter().for_each(|name| write_note(&named.note(LISTING, name), &text));
                (named, listing)
            }
            Err(error) => {
                let noted = tokio::fs::read(named.note(LISTING, revision)).await.ok();
                named.fall_back(error, noted.and_then(|text| serde_json::from_slice::<Listing>(&text).ok()))?
            }
        };
        Ok((named.at(listing.commit.clone())?, listing))
    }
}

async fn ask_for_listing(named: &Snapshot) -> Result<Listing, Error> {
    const WHAT: &str = "The list of files";
    let explain = |error| named.explain(error);
    let (owner, name) = hf_hub::split_id(&named.id);
    let repo = named.hub.client()?.dataset(owner, name);
    let info = repo.info().revision(&named.revision).expand(vec!["sha".into(), "cardData".into()]).send();
    let info = named.ask(WHAT, info).await.map_err(explain)?;
    let commit = info.sha.ok_or_else(|| explain(HFError::Other("it named no commit".into())))?;
    let configs = info.card_data.and_then(|card| card.get("configs")?.as_array().cloned()).unwrap_or_default();

    let mut entries = pin!(named.repo.list_tree().revision(&commit).recursive(true).send().map_err(explain)?);
    let mut files = BTreeMap::new();
    for _ in 0..MAX_LISTED {
        match named.ask(WHAT, entries.try_next()).await.map_err(explain)? {
            // The names become paths in the cache.
            Some(RepoTreeEntry::File { path, size, .. }) if path.split('/').all(|part| !["", ".."].contains(&part)) => {
                files.insert(path, size);
            }
            Some(_) => {}
            None => return Ok(Listing { commit, configs, files }),
        }
    }
    Err(too_many_files(&named.id).into())
}

impl Listing {
    /// The files under a path are one split, whatever the URL calls it, unless their names tell several apart.
    /// A glob is divided so only if the URL names a split.
    fn splits(&self, url: &DatasetUrl, usual_split: &str) -> Result<Splits<'_>, Finding> {
        let mut files: Vec<&str> = self.files.keys().map(String::as_str).collect();
        let Some(path) = &url.path else { return layout::splits(&files, &self.configs, url.subset.as_deref()) };
        files.retain(|file| selects(path, file));
        let is_folder = files.iter().all(|file| file.starts_with(&format!("{path}/")));
        let by_names = layout::by_names(&files, &if is_folder { format!("{path}/") } else { String::new() });
        if files.len() > 1 && by_names.len() > 1 && (is_folder || !url.splits.is_empty()) {
            return Ok(by_names);
        }
        let name = url.splits.first().map_or(usual_split, |(name, _)| name);
        Ok(Splits::from_iter((!files.is_empty()).then(|| (name.to_owned(), files))))
    }
}

fn no_files(url: &DatasetUrl) -> Finding {
    let message = match &url.path {
        Some(path) => format!("The dataset {} has no file at {path}.", url.id),
        None => format!("The dataset {} has no data files that can be read, and no converted Parquet copy.", url.id),
    };
    Finding::error("file_not_found", message, "Name JSON, CSV, text or Parquet files. A dataset's script is never run.")
}
