//! The dashboard's files, which `build.rs` makes from `web/`.

use std::sync::Arc;

use axum::Router;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{StatusCode, Uri};
use axum::response::IntoResponse;
use axum::routing::get;
use include_dir::{Dir, include_dir};

use crate::App;

static FILES: Dir = include_dir!("$OUT_DIR/dashboard");

/// The page holds an API key. So it runs only its own scripts, talks only to this server, makes no HTML from a string,
/// and cannot be framed.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; font-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

pub(crate) fn routes() -> Router<Arc<App>> {
    Router::new().route("/", get(file)).route("/licenses.txt", get(file)).route("/assets/{name}", get(file))
}

async fn file(uri: Uri) -> Result<impl IntoResponse, StatusCode> {
    let path = if uri.path() == "/" { "index.html" } else { &uri.path()[1..] };
    let file = FILES.get_file(path).ok_or(StatusCode::NOT_FOUND)?;
    // An asset's name holds the hash of its content. The page names the assets, so a new build shows at once.
    let caching = if path.starts_with("assets/") { "public, max-age=31536000, immutable" } else { "no-cache" };
    let headers = [
        (CONTENT_TYPE, mime_guess::from_path(path).first_raw().unwrap_or("application/octet-stream")),
        (CACHE_CONTROL, caching),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
    ];
    Ok((headers, file.contents()))
}
