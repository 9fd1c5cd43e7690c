//! Each test runs on a private Postgres of its own.

mod jobs;
mod leases;
mod migration;
mod private;
mod queue;

use std::sync::LazyLock;
use std::time::Duration;

use luthier_db::{Acceptance, Action, Caller, Db, EventCursor, Lease, NewJob, PrivatePostgres, Repeat, Task};
use luthier_spec::device::{DeviceClass, DeviceProfile, Needs};
use luthier_spec::preview::Preview;
use luthier_spec::wire::{Event, Job};
use luthier_spec::{JobSpec, Metrics};
use serde_json::json;
use tempfile::TempDir;

const LONG: Duration = Duration::from_secs(600);
const GIB: u64 = 1 << 30;
static CPU: LazyLock<DeviceProfile> = LazyLock::new(|| device("cpu", DeviceClass::Cpu, 16));

fn device(device: &str, class: DeviceClass, gib: u64) -> DeviceProfile {
    DeviceProfile { device: device.into(), name: format!("a {class}"), class, memory_bytes: gib * GIB, flops: 1e9 }
}

fn train() -> Task<'static> {
    Task::Train(&CPU)
}

struct Fixture {
    db: Db,
    caller: Caller,
    _postgres: (PrivatePostgres, TempDir),
}

impl Fixture {
    async fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let postgres = PrivatePostgres::start(dir.path()).await.unwrap();
        // As two servers that start at once do.
        let (db, _) = tokio::try_join!(Db::connect(postgres.url()), Db::connect(postgres.url())).unwrap();
        let caller = caller(&db, "a").await;
        Self { db, caller, _postgres: (postgres, dir) }
    }

    async fn create(&self) -> String {
        let request = NewJob { caller: &self.caller, spec: &JobSpec::new("owner/model@v1", "f"), repeat: Repeat::No };
        self.db.create_job(&request, &[]).await.unwrap().id
    }

    /// A job that has passed preflight.
    async fn queue(&self) -> String {
        let id = self.create().await;
        let lease = self.claim(Task::Preflight, LONG).await;
        accept(&lease).await.unwrap();
        id
    }

    /// Waits out any back-off.
    async fn claim(&self, task: Task<'_>, duration: Duration) -> Lease {
        let mut work = self.db.watch_work();
        for _ in 0..30 {
            match self.db.claim(task, "worker", duration).await.unwrap() {
                Some(lease) => return lease,
                None => work.changed().await,
            }
        }
        panic!("no job to claim");
    }

    async fn job(&self, id: &str) -> Job {
        self.db.job(&self.caller.project, id).await.unwrap().unwrap()
    }

    async fn control(&self, id: &str, action: Action) -> Job {
        self.db.control_job(&self.caller.project, id, action).await.unwrap().unwrap()
    }

    async fn events(&self, id: &str) -> Vec<Event> {
        self.db.events_after(id, EventCursor::default(), 1000).await.unwrap().events
    }
}

async fn caller(db: &Db, project: &str) -> Caller {
    db.set_key(&db.ensure_project(project).await.unwrap(), "test", project, false).await.unwrap();
    db.authenticate(project).await.unwrap().unwrap()
}

async fn accept(lease: &Lease) -> luthier_db::Result<()> {
    accept_with(lease, &[(DeviceClass::Cpu, 1)], &Preview::default()).await
}

async fn accept_with(lease: &Lease, gib: &[(DeviceClass, u64)], preview: &Preview) -> luthier_db::Result<()> {
    let needs = Needs(gib.iter().map(|&(class, gib)| (class, gib * GIB)).collect());
    let inputs = json!({ "z": 1, "a": 2 });
    lease
        .accept(&Acceptance {
            spec: &lease.spec,
            model_revision: Some("commit"),
            inputs: &inputs,
            needs: &needs,
            preview,
        })
        .await
}

fn step(step: u64) -> Metrics {
    Metrics { step, total_steps: 6, tokens: 10, ..Metrics::default() }
}
