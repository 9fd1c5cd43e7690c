//! The dashboard in a real browser. The steps are Playwright's, in `web/tests`.

use std::env;
use std::path::PathBuf;

use reqwest::StatusCode;
use tokio::process::Command;

use crate::support::process::Run;
use crate::support::service::Service;
use crate::support::workspace::{BINARY, Workspace};
use crate::support::{assert_mentions, repository, tiny_model, tools};

#[tokio::test]
async fn a_csv_becomes_a_model_to_talk_to() {
    let chosen = env::var_os("LUTHIER_TEST_CHROMIUM").map(PathBuf::from);
    let Some(chromium) = chosen.or_else(|| tools::program("chromium")) else { return };
    let web = repository("web");
    if !web.join("node_modules/.bin/playwright").exists() {
        Command::new("npm").args(["ci", "--ignore-scripts"]).current_dir(&web).succeeds().await;
    }
    let mut workspace = Workspace::new();
    workspace.set("HF_HUB_OFFLINE", 1);
    let service = Service::start(&workspace, &mut workspace.luthier("serve")).await;

    let mut playwright = Command::new("npm");
    playwright.arg("test").current_dir(web).env("LUTHIER_URL", &service.url).env("LUTHIER_API_KEY", &service.key);
    playwright.env("LUTHIER_TEST_CHROMIUM", chromium).env("LUTHIER_TEST_MODEL", tiny_model());
    let printed = playwright.env("LUTHIER_TEST_BINARY", BINARY).succeeds().await;
    for skip in printed.stdout.lines().filter_map(|line| line.strip_prefix("SKIPPED ")) {
        tools::announce_skip(skip);
    }
}

#[tokio::test]
async fn the_page_is_never_stale_and_its_assets_are_kept() {
    let workspace = Workspace::new();
    let service = Service::start(&workspace, &mut workspace.luthier("serve --no-worker")).await;
    let get = async |path: &str| reqwest::get(format!("{}/{path}", service.url)).await.unwrap();

    let page = get("").await;
    assert_eq!(page.headers()["cache-control"], "no-cache");
    let policy = page.headers()["content-security-policy"].to_str().unwrap();
    assert_mentions(policy, &["default-src 'none'", "script-src 'self';", "frame-ancestors 'none'"]);

    let html = page.text().await.unwrap();
    let script = get(html.split('"').find(|part| part.ends_with(".js")).unwrap()).await;
    assert_eq!(script.headers()["content-type"], "text/javascript");
    assert_mentions(script.headers()["cache-control"].to_str().unwrap(), &["immutable"]);
    assert_eq!(get("assets/missing.js").await.status(), StatusCode::NOT_FOUND);
}
