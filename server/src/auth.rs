//! API keys: checking them, and making the first one.

use std::io::{self, Write};
use std::path::Path;

use axum::extract::{FromRequestParts, Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use luthier_db::{Caller, DEFAULT_PROJECT, Db};
use luthier_spec::Finding;
use luthier_spec::wire::ProjectChange;

use crate::error::{ApiError, ApiResult};
use crate::{AppState, StartError, projects};

/// In the data folder.
pub const API_KEY_FILE: &str = "api_key";
pub(crate) const KEY_VARIABLE: &str = "LUTHIER_API_KEY";
const ADMIN_KEY_NAME: &str = "admin";
const FIRST_KEY_PREFIX: &str = "lk-";
/// Of the keys that the API makes. Clients read them from the same variable as a server reads its own.
pub(crate) const PROJECT_KEY_PREFIX: &str = "lk-proj-";

/// The caller, in a handler under `/v1`.
pub(crate) type Auth = axum::Extension<Caller>;

/// Among a handler's arguments, it refuses all but admin keys.
pub(crate) struct Admin;

impl<S: Sync> FromRequestParts<S> for Admin {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut Parts, _: &S) -> ApiResult<Self> {
        request.extensions.get::<Caller>().filter(|caller| caller.admin).map(|_| Self).ok_or_else(admin_only)
    }
}

pub(crate) fn admin_only() -> ApiError {
    let finding = Finding::error("admin_only", "Only an admin key may do this", "Ask the service's operator.");
    ApiError::new(StatusCode::FORBIDDEN, finding)
}

/// Makes `given` the admin key of the default project or, without it, the key in the data folder, which is generated if
/// it is not there. It replaces the one before it, wherever that came from.
pub async fn install_admin_key(db: &Db, given: Option<&str>, data_dir: &Path) -> Result<String, StartError> {
    let file = data_dir.join(API_KEY_FILE);
    let (source, key) = match given {
        Some(key) => (KEY_VARIABLE, key.trim().to_owned()),
        None => (API_KEY_FILE, read_or_generate(data_dir, &file).map_err(|error| StartError::KeyFile(file, error))?),
    };
    if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(StartError::InvalidKey(source.to_owned()));
    }
    // It would take the admin key's place, and one that has been revoked would come back as an admin key.
    if key.starts_with(PROJECT_KEY_PREFIX) {
        return Err(StartError::ProjectKey(source.to_owned()));
    }
    db.set_key(&db.ensure_project(DEFAULT_PROJECT).await?, ADMIN_KEY_NAME, &key, true).await?;
    Ok(key)
}

/// Replaces the roots of the default project.
pub async fn install_roots(db: &Db, roots: Vec<String>) -> Result<(), StartError> {
    projects::check_roots(&roots).map_err(Box::new)?;
    db.change_project(DEFAULT_PROJECT, &ProjectChange { roots: Some(roots), hub_token: None }).await?;
    Ok(())
}

pub(crate) fn generate_key(prefix: &str) -> String {
    format!("{prefix}{}", hex::encode(rand::random::<[u8; 24]>()))
}

fn read_or_generate(data_dir: &Path, file: &Path) -> io::Result<String> {
    if !file.try_exists()? {
        std::fs::create_dir_all(data_dir)?;
        // A temporary file is its owner's alone, and appears under the real name whole or not at all.
        let mut fresh = tempfile::NamedTempFile::new_in(data_dir)?;
        writeln!(fresh, "{}", generate_key(FIRST_KEY_PREFIX))?;
        fresh.as_file().sync_all()?;
        if let Err(failed) = fresh.persist_noclobber(file)
            && failed.error.kind() != io::ErrorKind::AlreadyExists
        {
            return Err(failed.error);
        }
    }
    Ok(std::fs::read_to_string(file)?.trim().to_owned())
}

pub(crate) fn needs_key(path: &str) -> bool {
    path.starts_with("/v1")
}

/// Goes by the path and not by the route, so that nothing added under `/v1` can be left open.
pub(crate) async fn require_key(State(app): AppState, mut request: Request, next: Next) -> ApiResult<Response> {
    if !needs_key(request.uri().path()) {
        return Ok(next.run(request).await);
    }
    let caller = match authenticate(&app.db, request.headers()).await {
        Ok(caller) => caller,
        Err(refusal) => return Err(refusal.before_reading(request)),
    };
    let key_id = caller.key_id.clone();
    tracing::Span::current().record("project", &caller.project).record("key_id", &key_id);
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await.map(|body| app.open_replies.guard(key_id, body)))
}

async fn authenticate(db: &Db, headers: &HeaderMap) -> ApiResult<Caller> {
    let credentials = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let bearer = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let (_, key) = bearer.ok_or_else(|| unauthorized("missing_api_key", "The request has no API key"))?;
    db.authenticate(key.trim()).await?.ok_or_else(|| unauthorized("invalid_api_key", "The API key is not valid"))
}

fn unauthorized(code: &str, message: &str) -> ApiError {
    let remedy = format!(
        "Send `Authorization: Bearer KEY`. The first key is the server's {KEY_VARIABLE}, or else the file \
         {API_KEY_FILE} in its data folder."
    );
    ApiError::new(StatusCode::UNAUTHORIZED, Finding::error(code, message, remedy))
}
