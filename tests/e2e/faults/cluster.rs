//! A server, two workers, Postgres and SeaweedFS, and a supply of jobs for them.

use luthier_db::PrivatePostgres;
use luthier_spec::Status;
use luthier_spec::wire::Job;
use nix::sys::signal::Signal;
use serde_json::json;

use super::wire::Wire;
use crate::support::eventually;
use crate::support::process::{Process, Run};
use crate::support::s3::{self, S3};
use crate::support::service::Service;
use crate::support::workspace::{Workspace, rows};

pub const STEPS: u64 = 200;
const WORKERS: usize = 2;

/// The fields are dropped in this order.
pub struct Cluster {
    pub workers: Vec<Process>,
    pub service: Service,
    pub postgres: Option<PrivatePostgres>,
    pub wire: Wire,
    pub s3: S3,
    pub workspace: Workspace,
    /// Every job that was accepted. Its place says which kind of job it is.
    pub jobs: Vec<String>,
    unfinished: Vec<String>,
}

/// Writes the spec of one of two kinds of job. The second has more state that a checkpoint must carry.
pub fn choose_kind(workspace: &Workspace, number: usize) {
    let mut spec = json!({"hyperparameters": {"max_steps": STEPS}, "checkpoint": {"every_steps": 20}});
    if number % 2 == 1 {
        spec["hyperparameters"]["optimizer"] = json!("adamw_8bit");
        spec["lora"] = json!({"dropout": 0.1});
        spec["evaluation"] = json!({"holdout": 0.01, "every_steps": 30});
    }
    workspace.spec(spec);
}

impl Cluster {
    pub async fn start() -> Option<Self> {
        let mut workspace = Workspace::new();
        workspace.write("train.jsonl", rows(0..700));
        let s3 = s3::serve(&mut workspace).await?;
        let (wire, endpoint) = Wire::lay(s3.port).await;
        let postgres = PrivatePostgres::start(&workspace.path("postgres")).await.unwrap();
        workspace.set("AWS_ENDPOINT", endpoint);
        workspace.set("DATABASE_URL", postgres.url());
        workspace.set("LUTHIER_LEASE_SECONDS", 2);
        workspace.set("LUTHIER_LOG", "error");
        let service = serve(&workspace).await;
        let workers = (0..WORKERS).map(|_| workspace.luthier("worker").start()).collect();
        let (jobs, unfinished) = Default::default();
        Some(Self { workers, service, postgres: Some(postgres), wire, s3, workspace, jobs, unfinished })
    }

    /// Submits jobs until there is one for each worker, and gives those that have not succeeded.
    pub async fn supply(&mut self) -> Vec<Job> {
        let mut jobs = Vec::new();
        for id in &self.unfinished {
            let job = self.service.client.job(id).await.unwrap();
            assert!(!matches!(job.status, Status::Failed | Status::Cancelled), "{job:#?}");
            jobs.extend((job.status != Status::Succeeded).then_some(job));
        }
        self.unfinished = jobs.iter().map(|job| job.id.clone()).collect();
        while self.unfinished.len() < WORKERS {
            choose_kind(&self.workspace, self.jobs.len());
            let id = self.service.submit(&self.workspace).await;
            self.jobs.push(id.clone());
            self.unfinished.push(id);
        }
        jobs
    }

    /// Waits until a living worker trains a job, and gives both.
    pub async fn training(&mut self, first_choice: usize) -> (String, usize) {
        eventually("a job trains", async || {
            let mut jobs = self.supply().await;
            let turn = first_choice.checked_rem(jobs.len())?;
            jobs.rotate_left(turn);
            jobs.retain(|job| job.status == Status::Running && job.estimated_finish.is_some());
            jobs.into_iter().find_map(|job| Some((job.id.clone(), self.holder(&job)?)))
        })
        .await
    }

    /// A job's `worker` is `HOST:PID/DEVICE`.
    pub fn holder(&self, job: &Job) -> Option<usize> {
        let name = job.worker.as_ref()?;
        self.workers.iter().position(|worker| name.contains(&format!(":{}/", worker.pid())))
    }

    pub async fn kill_worker(&mut self, worker: usize) {
        let killed = std::mem::replace(&mut self.workers[worker], self.workspace.luthier("worker").start());
        killed.signal(Signal::SIGKILL);
        killed.wait().await;
    }

    pub async fn kill_server(&mut self) {
        self.service.process.signal(Signal::SIGKILL);
        self.service = serve(&self.workspace).await;
    }
}

async fn serve(workspace: &Workspace) -> Service {
    Service::start(workspace, &mut workspace.luthier("serve --no-worker")).await
}
