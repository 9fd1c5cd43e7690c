//! A stand-in for the Hub on loopback. It has the tiny model under a few names, and the datasets that a test adds.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use safetensors::SafeTensors;
use serde_json::{Value, json};

use super::tiny_model;
use super::workspace::Workspace;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const TOKEN: &str = "token-for-the-gated-model";

type Files = BTreeMap<String, Vec<u8>>;

#[derive(Default)]
pub struct StandIn {
    /// Oldest first. A name that starts with `gated` needs [`TOKEN`] for its files, though not for their list.
    commits: Mutex<Vec<Commit>>,
    /// The files that were asked for with GET.
    pub downloads: Mutex<Vec<String>>,
    /// Every request's Authorization header.
    pub authorizations: Mutex<Vec<Option<String>>>,
    /// How many requests for a file have named the branch, and not a commit.
    pub branch_requests: AtomicUsize,
    pub fault: Mutex<Option<Fault>>,
}

#[derive(Clone)]
struct Commit {
    /// `test/NAME` or `datasets/test/NAME`.
    repository: String,
    branch: String,
    id: String,
    /// The README's header.
    card: Value,
    files: Files,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// Every request gets an error page, which repeats the token.
    Down,
    /// A download of weights gets an error page, though the request before it was answered.
    NoWeights,
}

impl StandIn {
    /// Starts serving, and points the workspace's commands here with an empty cache.
    pub async fn serve(workspace: &mut Workspace) -> Arc<Self> {
        let hub = Arc::new(Self::default());
        hub.add_model("tiny", |_| {});
        hub.add_model("gated", |_| {});
        hub.add_model("weightless", |files| files.retain(|name, _| !name.ends_with(".safetensors")));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        workspace.set("HF_ENDPOINT", format!("http://{}", listener.local_addr().unwrap()));
        workspace.set("HF_HOME", workspace.path("hf").display());
        workspace.set("HF_HUB_CACHE", workspace.path("hf/hub").display());
        workspace.set("HF_HUB_OFFLINE", "0");
        workspace.set("HF_TOKEN", "token-for-nothing");
        let routes = axum::Router::new()
            .route("/test/{name}/resolve/{revision}/{*file}", get(resolve))
            .route("/datasets/test/{name}/resolve/{revision}/{*file}", get(resolve))
            .route("/api/datasets/test/{name}/{question}/{revision}", get(describe))
            .layer(middleware::from_fn_with_state(hub.clone(), watch));
        tokio::spawn(axum::serve(listener, routes.with_state(hub.clone())).into_future());
        hub
    }

    /// The tiny model in two shards, as `edit` changes it.
    pub fn add_model(&self, name: &str, edit: impl FnOnce(&mut Files)) {
        let mut files = sharded_model();
        edit(&mut files);
        let (repository, branch) = (format!("test/{name}"), "main".into());
        self.commits.lock().unwrap().push(Commit { repository, branch, id: COMMIT.into(), card: Value::Null, files });
    }

    /// Moves a dataset's branch to a new commit, and gives its id.
    pub fn push(&self, name: &str, branch: &str, card: Value, files: &[(&str, &[u8])]) -> String {
        let mut commits = self.commits.lock().unwrap();
        let (repository, id) = (format!("datasets/test/{name}"), format!("{:040x}", commits.len()));
        let files = files.iter().map(|(name, bytes)| (name.to_string(), bytes.to_vec())).collect();
        commits.push(Commit { repository, branch: branch.into(), id: id.clone(), card, files });
        id
    }

    fn find(&self, repository: &str, revision: &str) -> Result<Commit, Refusal> {
        let commits = self.commits.lock().unwrap();
        let mut own = commits.iter().rev().filter(|commit| commit.repository == repository).peekable();
        own.peek().ok_or(refusal(StatusCode::UNAUTHORIZED, "RepoNotFound"))?;
        let found = own.find(|commit| commit.branch == revision || commit.id == revision);
        found.cloned().ok_or(refusal(StatusCode::NOT_FOUND, "RevisionNotFound"))
    }
}

type Refusal = (StatusCode, [(&'static str, &'static str); 1]);

fn refusal(status: StatusCode, code: &'static str) -> Refusal {
    (status, [("x-error-code", code)])
}

async fn watch(State(hub): State<Arc<StandIn>>, request: Request, next: Next) -> Response {
    let authorization = request.headers().get("authorization").map(|value| value.to_str().unwrap().to_owned());
    hub.authorizations.lock().unwrap().push(authorization.clone());
    let gets_weights = request.uri().path().ends_with(".safetensors") && request.method() == Method::GET;
    let fault = *hub.fault.lock().unwrap();
    if fault == Some(Fault::Down) || fault == Some(Fault::NoWeights) && gets_weights {
        let page = format!("Bad gateway for {}", authorization.unwrap_or_default());
        return (StatusCode::BAD_GATEWAY, [("x-error-message", page.clone())], page).into_response();
    }
    next.run(request).await
}

async fn resolve(
    State(hub): State<Arc<StandIn>>,
    Path((name, revision, file)): Path<(String, String, String)>,
    headers: HeaderMap,
    request: Request,
) -> Result<Response, Refusal> {
    hub.branch_requests.fetch_add(usize::from(revision == "main"), Ordering::Relaxed);
    let repository = request.uri().path()[1..].split_once("/resolve/").unwrap().0;
    let commit = hub.find(repository, &revision)?;
    if name.starts_with("gated") && headers.get("authorization").is_none_or(|value| *value != format!("Bearer {TOKEN}"))
    {
        return Err(refusal(StatusCode::FORBIDDEN, "GatedRepo"));
    }
    let bytes = commit.files.get(&file).ok_or(refusal(StatusCode::NOT_FOUND, "EntryNotFound"))?;
    if request.method() == Method::GET {
        hub.downloads.lock().unwrap().push(file.clone());
    }
    let etag = format!("\"{}-{}\"", commit.id, file.replace('/', "-"));
    Ok(([("x-repo-commit", commit.id), ("etag", etag)], bytes.clone()).into_response())
}

async fn describe(
    State(hub): State<Arc<StandIn>>,
    Path((name, question, revision)): Path<(String, String, String)>,
) -> Result<Json<Value>, Refusal> {
    let commit = hub.find(&format!("datasets/test/{name}"), &revision)?;
    let entry =
        |(path, bytes): (&String, &Vec<u8>)| json!({"type": "file", "oid": "0", "size": bytes.len(), "path": path});
    Ok(Json(match question.as_str() {
        "tree" => commit.files.iter().map(entry).collect(),
        _ => json!({"id": format!("test/{name}"), "sha": commit.id, "cardData": commit.card}),
    }))
}

fn sharded_model() -> Files {
    let entries = fs::read_dir(tiny_model()).unwrap().map(Result::unwrap).filter(|entry| entry.path().is_file());
    let mut files: Files =
        entries.map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())).collect();
    let whole = files.remove("model.safetensors").unwrap();
    let tensors = SafeTensors::deserialize(&whole).unwrap().tensors();
    let mut weight_map = HashMap::new();
    for (index, shard) in tensors.chunks(tensors.len().div_ceil(2)).enumerate() {
        let file = format!("model-0000{}-of-00002.safetensors", index + 1);
        weight_map.extend(shard.iter().map(|(name, _)| (name, file.clone())));
        files.insert(file, safetensors::serialize(shard.iter().map(|(name, view)| (name, view)), None).unwrap());
    }
    files.insert("model.safetensors.index.json".into(), json!({"weight_map": weight_map}).to_string().into());
    files
}
