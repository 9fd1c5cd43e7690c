//! `hf://datasets/OWNER/NAME[@REVISION][/PATH][?subset=NAME&split=SPLIT[FROM:TO]+...]`

use luthier_spec::Finding;

use super::is_plain;

/// Where the Hub keeps the Parquet copy that it makes of every public dataset.
pub const CONVERTED: &str = "refs/convert/parquet";
const PREFIX: &str = "hf://datasets/";
/// The revision with slashes, as other tools spell it in such URLs.
const CONVERTED_SPELLINGS: [&str; 3] = [CONVERTED, "refs%2Fconvert%2Fparquet", "~parquet"];
const MAX_TERMS: usize = 16;

#[derive(Debug, PartialEq)]
pub(crate) struct DatasetUrl {
    pub id: String,
    pub revision: Option<String>,
    /// A file, a folder or a glob in the repository.
    pub path: Option<String>,
    pub subset: Option<String>,
    /// Splits to join, each with what stands between its brackets. Empty if the URL names none.
    pub splits: Vec<(String, Option<String>)>,
    /// The URL's text after the revision.
    tail: String,
}

impl DatasetUrl {
    pub fn is_one(url: &str) -> bool {
        url.starts_with("hf://")
    }

    pub fn parse(url: &str) -> Result<Self, Finding> {
        Self::read(url).map_err(|cause| {
            let remedy = "Write hf://datasets/OWNER/NAME, or more fully \
                          hf://datasets/OWNER/NAME@REVISION?subset=SUBSET&split=train[:10%].";
            Finding::error("invalid_source", format!("The dataset's URL {cause}."), remedy)
        })
    }

    fn read(url: &str) -> Result<Self, String> {
        let (owner, rest) = url.strip_prefix(PREFIX).and_then(|rest| rest.split_once('/')).ok_or("names no dataset")?;
        let (name, mut tail) = rest.split_at(rest.find(['@', '/', '?']).unwrap_or(rest.len()));
        let mut revision = None;
        if let Some(rest) = tail.strip_prefix('@') {
            let converted =
                CONVERTED_SPELLINGS.iter().find_map(|spelling| Some((CONVERTED, rest.strip_prefix(spelling)?)));
            let (named, after) = converted.unwrap_or(rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len())));
            (revision, tail) = (Some(named.replace("%2F", "/")), after);
        }
        if ![owner, name].into_iter().chain(revision.iter().flat_map(|revision| revision.split('/'))).all(is_plain) {
            return Err("has an owner, name or revision that the Hub cannot have".into());
        }
        let (path, query) = tail.split_once('?').unwrap_or((tail, ""));
        let path = Some(path.trim_matches('/').to_owned()).filter(|path| !path.is_empty());
        let (mut subset, mut splits) = (None, Vec::new());
        for setting in query.split('&').filter(|setting| !setting.is_empty()) {
            match setting.split_once('=') {
                Some(("subset" | "config" | "name", value)) if path.is_none() => subset = Some(value.to_owned()),
                Some(("split", value)) => splits = value.split('+').map(term).collect::<Result<_, _>>()?,
                _ => return Err("takes only `split`, and `subset` unless it has a path".into()),
            }
        }
        if splits.len() > MAX_TERMS {
            return Err(format!("joins more than {MAX_TERMS} splits"));
        }
        Ok(Self { id: format!("{owner}/{name}"), revision, path, subset, splits, tail: tail.to_owned() })
    }

    pub fn pinned(&self, commit: &str) -> String {
        format!("{PREFIX}{}@{commit}{}", self.id, self.tail)
    }
}

fn term(term: &str) -> Result<(String, Option<String>), String> {
    let Some((split, slice)) = term.split_once('[') else { return Ok((term.trim().to_owned(), None)) };
    let slice = slice.trim_end().strip_suffix(']').ok_or("has a slice that does not end with ]")?;
    Ok((split.trim().to_owned(), Some(slice.to_owned())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_is_read_and_survives_pinning() {
        let url = DatasetUrl::parse("hf://datasets/a/b@~parquet?subset=en&split=train[:1%] + test").unwrap();
        assert_eq!((&*url.id, url.revision.as_deref(), url.subset.as_deref()), ("a/b", Some(CONVERTED), Some("en")));
        assert_eq!(url.splits, [("train".into(), Some(":1%".into())), ("test".into(), None)]);
        assert_eq!(DatasetUrl::parse(&url.pinned("f00")).unwrap(), DatasetUrl { revision: Some("f00".into()), ..url });
        let url = DatasetUrl::parse("hf://datasets/a/b@refs%2Fpr%2F1/data/*.csv").unwrap();
        assert_eq!((url.revision.as_deref(), url.path.as_deref()), (Some("refs/pr/1"), Some("data/*.csv")));
        for wrong in ["a/b", "datasets/a", "datasets/../b", "datasets/a/b?splits=x", "datasets/a/b?split=x[:1"] {
            assert_eq!(DatasetUrl::parse(&format!("hf://{wrong}")).unwrap_err().code, "invalid_source");
        }
    }
}
