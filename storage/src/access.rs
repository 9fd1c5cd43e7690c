//! What a caller may read: which folders and buckets, and the Hub under which token.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use luthier_spec::Finding;

use crate::hub::{DatasetUrl, Hub};
use crate::source::BucketUrl;
use crate::{Error, Source};

const FILE: &str = "file";
const HUB: &str = "hf";

#[derive(Clone, Debug)]
pub struct Access {
    /// None for a user on their own machine.
    limits: Option<Arc<Limits>>,
    pub(crate) hub: Hub,
}

#[derive(Debug)]
struct Limits {
    roots: Vec<Place>,
    /// Luthier's own places, which no root opens.
    reserved: Vec<Place>,
}

/// A folder with its links resolved, a prefix in a bucket, or a name on the Hub.
#[derive(Debug)]
struct Place {
    scheme: String,
    path: PathBuf,
}

impl Access {
    /// All that this process can read, with the Hub token of its environment.
    pub fn unrestricted() -> Self {
        Self { limits: None, hub: Hub::with_process_token() }
    }

    /// `reserved` are the paths and URLs of Luthier's storage and data folder.
    pub fn project(roots: Vec<String>, hub_token: Option<String>, reserved: &[String]) -> Self {
        let roots: Vec<Place> = roots.iter().filter_map(|root| Place::root(root)).collect();
        // /proc holds the process's environment, and the Hub's home its token.
        let always = [hf_hub::hf_home(), hf_hub::resolve_cache_dir(), "/proc".into()].map(|path| Place::folder(&path));
        let own = reserved.iter().map(|place| match place.split_once("://") {
            Some((FILE, path)) => Place::folder(path.as_ref()),
            Some(_) => {
                BucketUrl::parse_own(place).map_or_else(|| Place::folder("/".as_ref()), |url| Place::bucket(&url))
            }
            None => Place::folder(place.as_ref()),
        });
        let trusted = roots.iter().filter(|root| root.scheme == HUB).map(|root| root.path.clone()).collect();
        let limits = Limits { reserved: own.chain(always).collect(), roots };
        Self { limits: Some(Arc::new(limits)), hub: Hub::for_project(hub_token, trusted) }
    }

    /// Lets the operator's own project use the Hub as this process does, unless it has a token.
    pub fn or_process_token(self, operator: bool) -> Self {
        if operator && !self.hub.has_token() { Self { hub: Hub::with_process_token(), ..self } } else { self }
    }

    pub fn check_root(root: &str) -> Result<(), Finding> {
        Place::root(root).map(drop).ok_or_else(|| {
            let remedy = "Give an absolute folder, s3://, gs:// or az://BUCKET/PREFIX, or hf://OWNER/NAME.";
            Finding::error("invalid_root", format!("{root:?} cannot be a root."), remedy).param("roots")
        })
    }

    /// Refuses a path or URL that is malformed or may not be read. Does not tell whether anything is there.
    pub fn admit(&self, source: &str) -> Result<(), Finding> {
        match Source::parse(source) {
            Source::Uploads(_) | Source::Checkpoint(_) => Ok(()),
            Source::Local(path) => self.admit_path(&path),
            Source::Url(url) if DatasetUrl::is_one(&url) => DatasetUrl::parse(&url).map(drop),
            Source::Url(url) => self.admit_object(&BucketUrl::parse(&url)?),
        }
    }

    /// The same for a model. Unless it is cached, the Hub is asked whether it exists and may be read.
    pub async fn admit_model(&self, name: &str) -> Result<(), Error> {
        if name.starts_with(['/', '.']) {
            return Ok(self.admit_path(name.as_ref()).map_err(|finding| finding.param("model"))?);
        }
        self.hub.check(name).await
    }

    pub(crate) fn is_restricted(&self) -> bool {
        self.limits.is_some()
    }

    pub(crate) fn admit_path(&self, path: &Path) -> Result<(), Finding> {
        let is_plain = path.is_absolute() && path.components().all(|part| part != Component::ParentDir);
        if !self.is_restricted() || (is_plain && self.allows(&Place::folder(path))) {
            return Ok(());
        }
        Err(not_allowed(&path.to_string_lossy()))
    }

    pub(crate) fn admit_object(&self, url: &BucketUrl) -> Result<(), Finding> {
        if self.allows(&Place::bucket(url)) { Ok(()) } else { Err(not_allowed(&url.to_string())) }
    }

    /// Judges the file that was opened, so that a link swapped in meanwhile gains nothing.
    pub(crate) fn open(&self, path: &Path) -> Result<File, Finding> {
        let file = File::open(path).map_err(|error| unreadable(path, &error))?;
        let opened = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
        let place = Place::folder(if cfg!(target_os = "linux") { &opened } else { path });
        if self.allows(&place) { Ok(file) } else { Err(not_allowed(&path.to_string_lossy())) }
    }

    fn allows(&self, place: &Place) -> bool {
        let holds = |outer: &Place| outer.scheme == place.scheme && place.path.starts_with(&outer.path);
        self.limits.as_ref().is_none_or(|limits| limits.roots.iter().any(holds) && !limits.reserved.iter().any(holds))
    }
}

impl Place {
    fn root(root: &str) -> Option<Self> {
        match root.split_once("://") {
            Some((HUB, name)) => {
                let parts: Vec<&str> = name.trim_end_matches('/').split('/').collect();
                (parts.len() <= 3 && parts.iter().all(|part| crate::hub::is_plain(part)))
                    .then(|| Self { scheme: HUB.into(), path: name.into() })
            }
            Some(_) => BucketUrl::parse(root).ok().map(|url| Self::bucket(&url)),
            None => (root.starts_with('/') && !root.contains('\0')).then(|| Self::folder(root.as_ref())),
        }
    }

    /// Resolves the part that exists on this machine, and keeps the rest as it is.
    fn folder(path: &Path) -> Self {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        let resolved = |known: &Path| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?));
        Self { scheme: FILE.into(), path: path.ancestors().find_map(resolved).unwrap_or_else(|| path.clone()) }
    }

    fn bucket(url: &BucketUrl) -> Self {
        Self { scheme: url.scheme.clone(), path: Path::new(&url.bucket).join(url.key.as_ref()) }
    }
}

/// The same words whether or not anything is there.
pub(crate) fn not_allowed(source: &str) -> Finding {
    let message = format!("{source} does not lie under this project's roots, or is one of Luthier's own places.");
    let remedy = "Upload the files, or have the operator list their folder or bucket among the project's roots. \
                  A path is absolute, and its links must stay under a root.";
    Finding::error("source_not_allowed", message, remedy)
}

pub(crate) fn unreadable(path: &Path, error: &io::Error) -> Finding {
    let message = format!("{} cannot be read: {error}.", path.display());
    Finding::error("unreadable_file", message, "Check that it is there, and that Luthier's user may read it.")
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn paths_count_where_their_links_lead() {
        let dir = tempfile::tempdir().unwrap();
        let at = |name: &str| dir.path().join(name).display().to_string();
        for folder in ["root/own", "root-other"] {
            fs::create_dir_all(at(folder)).unwrap();
            fs::write(at(&format!("{folder}/rows")), "").unwrap();
        }
        fs::write(at("root/rows"), "").unwrap();
        for (target, link) in [("root-other", "root/out"), ("root/own", "root/in"), ("root", "alias")] {
            symlink(at(target), at(link)).unwrap();
        }
        let access = Access::project(vec![at("alias")], None, &[at("root/own")]);
        for allowed in ["root/rows", "alias/rows", "root/absent/*.csv"] {
            access.admit(&at(allowed)).unwrap();
        }
        access.open(at("alias/rows").as_ref()).unwrap();
        for refused in ["root-other/rows", "root/out/rows", "root/own/rows", "root/in/rows"] {
            assert_eq!(access.admit(&at(refused)).unwrap_err().code, "source_not_allowed", "{refused}");
            assert_eq!(access.open(at(refused).as_ref()).unwrap_err().code, "source_not_allowed", "{refused}");
        }
        for refused in [at("root/absent/../../root-other/rows"), at("root/out/absent"), "rows".into()] {
            assert_eq!(access.admit(&refused).unwrap_err().code, "source_not_allowed", "{refused}");
        }
    }

    #[test]
    fn buckets_count_by_whole_names() {
        let access = Access::project(vec!["s3://team/data/".into()], None, &["s3://team/data/own".into()]);
        for allowed in ["s3://team/data", "s3://team/data/a/*.csv", "s3://team/data/owner", "hf://datasets/a/b"] {
            access.admit(allowed).unwrap();
        }
        for refused in
            ["team/data2", "team", "team/*", "team/data/own/a", "team/data/%6Fwn", "team/data/../a", "a@team/data"]
        {
            access.admit(&format!("s3://{refused}")).unwrap_err();
        }
        for other in ["gs://team/data", "file:///team/data", "http://team/data"] {
            access.admit(other).unwrap_err();
        }
    }

    #[test]
    fn a_token_is_not_printed() {
        assert!(!format!("{:?}", Access::project(Vec::new(), Some("hf_secret".into()), &[])).contains("hf_secret"));
    }
}
