//! A running `luthier serve`.

use std::fs;
use std::io::{self, Cursor};

use luthier_client::Client;
use luthier_spec::wire::Job;
use luthier_spec::{Metrics, Status};
use reqwest::{Method, RequestBuilder};
use serde_json::Value;
use tokio::process::Command;
use zip::ZipArchive;

use super::process::{Process, Run, has_ended};
use super::workspace::{Trained, WEIGHTS, Workspace};
use super::{PATIENCE, eventually};

pub struct Service {
    pub process: Process,
    pub url: String,
    pub key: String,
    pub client: Client,
}

impl Service {
    /// Runs `serve`, a command of the workspace, until it takes requests.
    pub async fn start(workspace: &Workspace, serve: &mut Command) -> Self {
        let addresses = workspace.path("data/service.json");
        fs::remove_file(&addresses).ok();
        let process = serve.start();
        let url = eventually("the service listens", async || {
            assert!(!has_ended(process.pid()), "the service did not start");
            Some(serde_json::from_slice::<Value>(&fs::read(&addresses).ok()?).ok()?["url"].as_str()?.to_owned())
        })
        .await;
        let key =
            fs::read_to_string(workspace.path("data").join(luthier_server::API_KEY_FILE)).unwrap().trim().to_owned();
        let client = Client::new(&url, &key).unwrap();
        client.ready().await.unwrap();
        Self { process, url, key, client }
    }

    /// A request with the admin key, for what the client would hide or retry.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        reqwest::Client::new().request(method, format!("{}{path}", self.url)).bearer_auth(&self.key)
    }

    pub async fn get(&self, path: &str) -> (u16, Value) {
        reply(self.request(Method::GET, path)).await
    }

    pub async fn post(&self, path: &str, body: Value) -> (u16, Value) {
        reply(self.request(Method::POST, path).json(&body)).await
    }

    /// Submits the workspace's job, and gives its id.
    pub async fn submit(&self, workspace: &Workspace) -> String {
        workspace.luthier("submit job.json").succeeds().await.stdout.trim().to_owned()
    }

    pub async fn until(&self, id: &str, status: Status) -> Job {
        self.watch(id, &format!("the job is {status}"), |job| job.status == status).await
    }

    /// Waits until a running job is `steps` further than it has ever been. Gives its step.
    pub async fn progress(&self, id: &str, steps: u64) -> u64 {
        let step = |job: &Job| job.metrics.as_ref().map_or(0, |metrics| metrics.step);
        let goal = step(&self.client.job(id).await.unwrap()) + steps;
        step(&self.watch(id, "the job makes progress", |job| job.status == Status::Running && step(job) >= goal).await)
    }

    async fn watch(&self, id: &str, what: &str, reached: impl Fn(&Job) -> bool) -> Job {
        eventually(what, async || {
            let job = self.client.job(id).await.unwrap();
            assert!(reached(&job) || !job.status.is_terminal(), "waited until {what}, but: {job:#?}");
            reached(&job).then_some(job)
        })
        .await
    }

    /// The job's events but its metrics, a line each.
    pub async fn messages(&self, id: &str) -> String {
        let events = self.client.events(id).await.unwrap();
        events.iter().filter(|event| event.metrics().is_none()).map(|event| format!("{}\n", event.message)).collect()
    }

    /// Waits for the job to succeed.
    pub async fn result(&self, id: &str) -> Trained {
        self.until(id, Status::Succeeded).await;
        let history: Vec<Metrics> = self.client.events(id).await.unwrap().iter().filter_map(|e| e.metrics()).collect();
        let mut archive = download(&self.client.checkpoints(id).await.unwrap()[0].download_url).await;
        let mut adapter = Vec::new();
        io::copy(&mut archive.by_name(WEIGHTS).unwrap(), &mut adapter).unwrap();
        Trained::new(&history, adapter)
    }
}

pub async fn reply(request: RequestBuilder) -> (u16, Value) {
    let response = request.timeout(PATIENCE).send().await.unwrap();
    (response.status().as_u16(), response.json().await.unwrap())
}

/// Follows a download link, with no key.
pub async fn download(url: &str) -> ZipArchive<Cursor<Vec<u8>>> {
    let response = reqwest::get(url).await.unwrap().error_for_status().unwrap();
    ZipArchive::new(Cursor::new(response.bytes().await.unwrap().into())).unwrap()
}
