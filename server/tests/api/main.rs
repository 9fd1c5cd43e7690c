//! The API and its client over real HTTP, Postgres and storage. The tests play the worker, through the database.

mod access;
mod checkpoints;
mod events;
mod files;
mod jobs;
mod keys;
mod metrics;
mod openapi;
mod sweep;
mod uploads;

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use luthier_client::Client;
use luthier_db::{Acceptance, Db, Lease, PrivatePostgres, Task};
use luthier_server::Config;
use luthier_spec::device::{DeviceClass, DeviceProfile, Needs};
use luthier_spec::wire::ErrorBody;
use luthier_spec::{JobSpec, Metrics};
use luthier_storage::{Storage, StoredFile};
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use sqlx::{Connection, Executor, PgConnection};
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::process::Command;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

const KEY: &str = "admin-key";
const JOBS: &str = "/v1/fine_tuning/jobs";
const LEASE: Duration = Duration::from_secs(600);

struct Service {
    address: SocketAddr,
    client: Client,
    http: reqwest::Client,
    db: Db,
    storage: Storage,
    server: Option<(CancellationToken, JoinHandle<()>)>,
    postgres: Option<PrivatePostgres>,
    dir: TempDir,
}

impl Service {
    async fn start(config: Config) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let postgres = PrivatePostgres::start(&dir.path().join("postgres")).await.unwrap();
        let db = Db::connect(postgres.url()).await.unwrap();
        luthier_server::install_admin_key(&db, Some(KEY), dir.path()).await.unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let mut service = Self {
            address,
            client: Client::new(&format!("http://{address}/v1/"), KEY).unwrap(),
            http: reqwest::Client::builder().no_proxy().pool_max_idle_per_host(0).build().unwrap(),
            db,
            storage: Storage::local(&dir.path().join("storage")).unwrap(),
            server: None,
            postgres: Some(postgres),
            dir,
        };
        service.serve(listener, config);
        service
    }

    fn serve(&mut self, listener: TcpListener, config: Config) {
        let shutdown = CancellationToken::new();
        let server = luthier_server::serve(listener, self.db.clone(), self.storage.clone(), config, shutdown.clone());
        self.server = Some((shutdown, tokio::spawn(async { server.await.unwrap() })));
    }

    async fn restart(&mut self, config: Config) {
        let (shutdown, server) = self.server.take().unwrap();
        shutdown.cancel();
        server.await.unwrap();
        self.serve(TcpListener::bind(self.address).await.unwrap(), config);
    }

    fn anonymous(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("http://{}{path}", self.address))
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.anonymous(method, path).bearer_auth(KEY)
    }

    async fn get(&self, path: &str) -> Value {
        success(self.request(Method::GET, path)).await
    }

    /// The ids on a page, and whether more follow.
    async fn list(&self, path: &str) -> (Vec<String>, bool) {
        let page = self.get(path).await;
        let ids = page["data"].as_array().unwrap().iter().map(|item| item["id"].as_str().unwrap().to_owned());
        (ids.collect(), page["has_more"].as_bool().unwrap())
    }

    async fn upload(&self, name: &str, bytes: &[u8]) -> luthier_client::Result<luthier_spec::wire::File> {
        let path = self.dir.path().join("upload");
        std::fs::write(&path, bytes).unwrap();
        self.client.upload(&path, name).await
    }

    async fn spec(&self) -> JobSpec {
        JobSpec::new("owner/model", self.upload("train.jsonl", b"{}").await.unwrap().id)
    }

    /// Creates a job and takes it through preflight to training.
    async fn train(&self) -> Lease {
        self.client.create_job(&self.spec().await).await.unwrap();
        self.accept().await;
        self.claim().await
    }

    async fn claim(&self) -> Lease {
        self.db.claim(Task::Train(&cpu()), "test", LEASE).await.unwrap().unwrap()
    }

    async fn accept(&self) {
        let lease = self.db.claim(Task::Preflight, "test", LEASE).await.unwrap().unwrap();
        accept(&lease).await;
    }

    /// The key of a new project of this name.
    async fn project(&self, name: &str) -> String {
        success(self.post("/v1/projects", json!({ "name": name }))).await;
        let key = success(self.post("/v1/keys", json!({ "name": "first", "project": name }))).await;
        key["secret"].as_str().unwrap().to_owned()
    }

    fn post(&self, path: &str, body: Value) -> RequestBuilder {
        self.request(Method::POST, path).json(&body)
    }

    /// Puts an object in storage, as a worker does.
    async fn store(&self, key: &str) -> StoredFile {
        let name = key.rsplit('/').next().unwrap();
        let body = futures::stream::iter([Ok(format!("bytes of {name}").into())]);
        StoredFile { name: name.into(), object: self.storage.put(key, body).await.unwrap() }
    }

    /// The key of every file in storage, in order.
    fn stored(&self) -> Vec<String> {
        let root = self.dir.path().join("storage");
        let (mut keys, mut folders) = (Vec::new(), vec![root.clone()]);
        while let Some(folder) = folders.pop() {
            // A sweep may be removing it.
            for path in std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()) {
                if path.is_file() {
                    keys.push(path.strip_prefix(&root).unwrap().display().to_string());
                } else {
                    folders.push(path);
                }
            }
        }
        keys.sort();
        keys
    }

    /// Waits until the sweep has done all that is due, once `hours` more have passed.
    async fn swept_after(&self, hours: u32) {
        let mut sql = PgConnection::connect(self.postgres.as_ref().unwrap().url()).await.unwrap();
        let pass = format!(
            "UPDATE garbage SET due_at = due_at - interval '{hours} hours';
             UPDATE multipart_uploads SET expires_at = expires_at - interval '{hours} hours'"
        );
        sql.execute(sqlx::AssertSqlSafe(pass)).await.unwrap();
        for _ in 0..1200 {
            if sql.fetch_optional("SELECT FROM garbage WHERE taken OR due_at <= now()").await.unwrap().is_none() {
                return;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        panic!("the sweep did not finish");
    }
}

fn cpu() -> DeviceProfile {
    DeviceProfile {
        device: "cpu".into(),
        name: "CPU".into(),
        class: DeviceClass::Cpu,
        memory_bytes: 1 << 30,
        flops: 1e9,
    }
}

async fn accept(lease: &Lease) {
    let (inputs, needs, preview) = (&json!({}), &Needs([(DeviceClass::Cpu, 1)].into()), &Default::default());
    lease.accept(&Acceptance { spec: &lease.spec, model_revision: None, inputs, needs, preview }).await.unwrap();
}

/// Runs the Python that has `requirements-dev.txt` in `folder`, and gives its output. `None` means a skipped test.
async fn python(folder: &Path, arguments: &[&str]) -> Option<String> {
    let Some(python) = std::env::var_os("LUTHIER_TEST_PYTHON") else {
        assert!(std::env::var_os("CI").is_none(), "LUTHIER_TEST_PYTHON is not set");
        // The test harness hides what the print macros write.
        std::io::Write::write_all(&mut std::io::stderr(), b"skipped: LUTHIER_TEST_PYTHON is not set\n").unwrap();
        return None;
    };
    let run = Command::new(python).args(arguments).current_dir(folder).env("NO_PROXY", "*").output().await.unwrap();
    let [output, errors] = [run.stdout, run.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(run.status.success(), "{output}{errors}");
    Some(output)
}

async fn success(request: RequestBuilder) -> Value {
    let response = request.send().await.unwrap();
    let (status, body) = (response.status(), response.json::<Value>().await.unwrap());
    assert_eq!(status, 200, "{body}");
    body
}

/// The status and the code of a reply that must have the error body, as in "404 job_not_found".
async fn refusal(request: RequestBuilder) -> String {
    let response = request.send().await.unwrap();
    assert!(response.headers().contains_key("x-request-id"));
    format!("{} {}", response.status().as_u16(), response.json::<ErrorBody>().await.unwrap().error.code)
}

fn step(step: u64) -> Metrics {
    Metrics { step, total_steps: 2000, train_loss: 1.0 / step as f64, ..Metrics::default() }
}
