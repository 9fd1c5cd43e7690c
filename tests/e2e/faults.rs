//! A seeded run of faults. Each kind comes once, unless `LUTHIER_TEST_FAULTS` asks for more, and `LUTHIER_TEST_SEED`
//! changes their order and timing.

mod cluster;
mod wire;

use std::collections::BTreeMap;
use std::io::Write;
use std::process::Stdio;
use std::time::Duration;
use std::{env, fs};

use luthier_db::PrivatePostgres;
use luthier_spec::Status;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use serde_json::json;
use tokio::time::sleep;

use self::cluster::{Cluster, STEPS, choose_kind};
use crate::support::process::{Run, has_ended};
use crate::support::{assert_mentions, eventually};

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillWorker,
    KillWorkerMidUpload,
    KillServer,
    KillServerMidUpload,
    FreezeWorker,
    RestartPostgres,
    CutStorage,
    CorruptCheckpoint,
    CancelRace,
}

use Fault::*;

const FAULTS: [Fault; 9] = [
    KillWorker,
    KillWorkerMidUpload,
    KillServer,
    KillServerMidUpload,
    FreezeWorker,
    RestartPostgres,
    CutStorage,
    CorruptCheckpoint,
    CancelRace,
];

struct Storm {
    cluster: Cluster,
    random: StdRng,
    /// Jobs and the steps of their corrupted checkpoints.
    corrupted: Vec<(String, u64)>,
    /// A job for each cancel that came first.
    cancelled: Vec<String>,
}

#[tokio::test]
async fn under_faults_no_job_is_lost_or_finished_twice_and_every_adapter_is_an_unbroken_runs() {
    let setting = |name, usual| env::var(name).map_or(usual, |value| value.parse().unwrap());
    let (count, seed) = (setting("LUTHIER_TEST_FAULTS", FAULTS.len()), setting("LUTHIER_TEST_SEED", 1));
    let Some(cluster) = Cluster::start().await else { return };
    let mut random = StdRng::seed_from_u64(seed as u64);
    let mut faults: Vec<Fault> = FAULTS.into_iter().cycle().take(count).collect();
    faults.shuffle(&mut random);

    let mut storm = Storm { cluster, random, corrupted: Vec::new(), cancelled: Vec::new() };
    let mut counts = BTreeMap::<String, usize>::new();
    for fault in faults {
        // A fault that misses, because its job has just ended, does not count.
        while !storm.strike(fault).await {}
        eprintln!("{fault:?}");
        *counts.entry(format!("{fault:?}")).or_default() += 1;
    }
    let attempts = storm.verify().await;
    let (jobs, cancels) = (storm.cluster.jobs.len(), storm.cancelled.len());
    let outcome = format!("{jobs} jobs in {attempts} attempts; {cancels} cancels came before completion");
    // Not `eprintln!`, whose output the harness hides for a test that passes.
    writeln!(std::io::stderr(), "{count} faults from seed {seed}: {counts:?}; {outcome}").unwrap();
}

impl Storm {
    async fn pause(&mut self, longest_ms: u64) {
        sleep(Duration::from_millis(self.random.random_range(0..=longest_ms))).await;
    }

    async fn strike(&mut self, fault: Fault) -> bool {
        self.pause(200).await;
        let (job, worker) = self.cluster.training(self.random.random_range(0..2)).await;
        match fault {
            KillWorker => {
                self.cluster.kill_worker(worker).await;
                return self.cluster.service.client.job(&job).await.unwrap().status != Status::Succeeded;
            }
            KillWorkerMidUpload => self.kill_worker_mid_upload().await,
            KillServer => self.cluster.kill_server().await,
            KillServerMidUpload => self.kill_server_mid_upload().await,
            FreezeWorker => return self.freeze(&job, worker).await,
            RestartPostgres => self.restart_postgres().await,
            CutStorage => return self.cut_storage().await,
            CorruptCheckpoint => return self.corrupt(job).await,
            CancelRace => self.race(job).await,
        }
        true
    }

    async fn kill_worker_mid_upload(&mut self) {
        let cluster = &mut self.cluster;
        cluster.wire.change(|state| (state.trap, state.trapped) = (Some(".safetensors"), None));
        let path = eventually("a checkpoint is uploaded", async || {
            cluster.supply().await;
            cluster.wire.state().trapped.clone()
        })
        .await;
        let job = cluster.supply().await.into_iter().find(|job| path.contains(&job.id));
        // On a busy machine the job may have changed hands since. The uploader is then one of the two.
        let holder = job.and_then(|job| cluster.holder(&job));
        for worker in holder.map_or(0..cluster.workers.len(), |worker| worker..worker + 1) {
            cluster.kill_worker(worker).await;
        }
    }

    async fn kill_server_mid_upload(&mut self) {
        let cluster = &mut self.cluster;
        let files = cluster.service.get("/v1/files").await;
        cluster.wire.change(|state| (state.trap, state.trapped) = (Some("/uploads/"), None));
        let submit = cluster.workspace.luthier("submit job.json").stderr(Stdio::null()).start();
        cluster.wire.until(|state| state.trapped.clone()).await;
        // Frozen first, so that the server dies with the request open, and the client does not report it.
        submit.signal(Signal::SIGSTOP);
        cluster.kill_server().await;
        submit.signal(Signal::SIGKILL);
        assert_eq!(cluster.service.get("/v1/files").await, files, "half a file is listed");
    }

    /// The worker wakes when its job has been taken from it, and often when another trains it already.
    async fn freeze(&mut self, id: &str, worker: usize) -> bool {
        let cluster = &self.cluster;
        cluster.workers[worker].signal(Signal::SIGSTOP);
        let status = eventually("the lease lapses", async || {
            let job = cluster.service.client.job(id).await.unwrap();
            (cluster.holder(&job) != Some(worker)).then_some(job.status)
        })
        .await;
        self.pause(1000).await;
        self.cluster.workers[worker].signal(Signal::SIGCONT);
        status != Status::Succeeded
    }

    /// In good order or as in a crash, and for less than a lease or for more.
    async fn restart_postgres(&mut self) {
        let folder = self.cluster.workspace.path("postgres");
        if self.random.random() {
            let lock = fs::read_to_string(folder.join("cluster/data/postmaster.pid")).unwrap();
            let postgres = Pid::from_raw(lock.lines().next().unwrap().parse().unwrap());
            kill(postgres, Signal::SIGQUIT).unwrap();
            eventually("Postgres ends", async || has_ended(postgres).then_some(())).await;
        }
        self.cluster.postgres = None;
        self.pause(2500).await;
        self.cluster.postgres = Some(PrivatePostgres::start(&folder).await.unwrap());
        eventually("the server is ready", async || self.cluster.service.client.ready().await.ok()).await;
    }

    async fn cut_storage(&mut self) -> bool {
        self.cluster.wire.change(|state| (state.cut, state.refused) = (true, 0));
        sleep(Duration::from_millis(500)).await;
        self.pause(2000).await;
        self.cluster.wire.change(|state| state.cut = false);
        self.cluster.wire.state().refused > 0
    }

    /// Flips a bit of the checkpoint that the job must resume from.
    async fn corrupt(&mut self, id: String) -> bool {
        let Cluster { service, wire, s3, .. } = &self.cluster;
        service.post(&format!("/v1/fine_tuning/jobs/{id}/pause"), json!({})).await;
        let at_rest = |status: &Status| matches!(status, Status::Paused | Status::Succeeded);
        let status = async || Some(service.client.job(&id).await.unwrap().status).filter(at_rest);
        if eventually("the job pauses", status).await == Status::Succeeded {
            return false;
        }
        let step = service.client.checkpoints(&id).await.unwrap().first().map(|newest| newest.step_number);
        if let Some(step) = step {
            let (mut copies, folder) = (wire.state().uploads.clone(), format!("/step-{step}/"));
            copies.retain(|path| path.contains(&id) && path.contains(&folder));
            let (_, name) = copies.choose(&mut self.random).unwrap().rsplit_once('/').unwrap();
            let mut flipped = 0;
            for url in copies.iter().filter(|path| path.ends_with(name)).map(|path| format!("{}{path}", s3.buckets)) {
                // The copy of an attempt that died may never have arrived, or have been swept.
                let Ok(found) = reqwest::get(&url).await.unwrap().error_for_status() else { continue };
                let mut bytes = found.bytes().await.unwrap().to_vec();
                let place = self.random.random_range(0..bytes.len());
                bytes[place] ^= 1;
                reqwest::Client::new().put(url).body(bytes).send().await.unwrap().error_for_status().unwrap();
                flipped += 1;
            }
            assert!(flipped > 0, "{folder}{name} of {id} is not in storage");
        }
        service.client.resume(&id).await.unwrap();
        self.corrupted.extend(step.map(|step| (id, step)));
        step.is_some()
    }

    /// Cancels while the last checkpoint is being published. Whichever comes first must stand.
    async fn race(&mut self, id: String) {
        let last = format!("/step-{STEPS}/");
        let is_last = |path: &String| path.contains(&id) && path.contains(&last);
        self.cluster.wire.until(|state| state.uploads.iter().any(is_last).then_some(())).await;
        self.pause(60).await;
        let service = &self.cluster.service;
        let (status, reply) = service.post(&format!("/v1/fine_tuning/jobs/{id}/cancel"), json!({})).await;
        if status != 200 {
            assert_eq!(reply["error"]["code"], "job_ended");
            assert_eq!(service.client.job(&id).await.unwrap().status, Status::Succeeded);
            return;
        }
        sleep(Duration::from_millis(400)).await;
        assert_eq!(service.client.job(&id).await.unwrap().status, Status::Cancelled);
        service.client.resume(&id).await.unwrap();
        self.cancelled.push(id);
    }

    /// Gives the number of attempts at training.
    async fn verify(&self) -> usize {
        let Cluster { service, workspace, jobs, .. } = &self.cluster;
        let mut unbroken = Vec::new();
        for kind in 0..2 {
            choose_kind(workspace, kind);
            unbroken.push(workspace.train(&format!("unbroken-{kind}")).await);
            assert!(unbroken[kind].losses.iter().map(|(step, _)| *step).eq(1..=STEPS));
        }
        let mut attempts = 0;
        for (number, id) in jobs.iter().enumerate() {
            service.result(id).await.assert_same(&unbroken[number % 2]);
            let events = service.client.events(id).await.unwrap();
            let times = |status| events.iter().filter(|event| event.status() == Some(status)).count();
            let cancels = self.cancelled.iter().filter(|cancelled| *cancelled == id).count();
            assert_eq!([Status::Succeeded, Status::Cancelled, Status::Failed].map(times), [1, cancels, 0], "{id}");
            assert_eq!(events.last().unwrap().status(), Some(Status::Succeeded), "{id} went on after its end");
            attempts += times(Status::Running);
        }
        for (id, step) in &self.corrupted {
            assert_mentions(&service.messages(id).await, &[&format!("step {step} cannot be used")]);
        }
        assert!(!workspace.path("data/storage").exists() && !workspace.path("data/postgres").exists());
        let (_, listed) = service.get("/v1/fine_tuning/jobs?limit=10000").await;
        let listed = listed["data"].as_array().unwrap().iter().rev().map(|job| job["id"].as_str().unwrap());
        assert_eq!(listed.collect::<Vec<_>>(), *jobs);
        attempts
    }
}
