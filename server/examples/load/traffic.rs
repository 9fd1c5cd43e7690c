//! Workers that train, streams that follow them, and readers, all at once.
//!
//! Requests start on a fixed schedule and are timed from when they were due, so a slow reply hides no later one.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use luthier_client::{Client, Method};
use luthier_db::{Db, Lease, Task};
use luthier_spec::Metrics;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, interval_at, sleep, sleep_until};

use crate::fill::{LEASE, Stored, gpu, metrics};
use crate::samples::Samples;
use crate::{Args, Service};

const SECOND: Duration = Duration::from_secs(1);
/// Workers share pools of connections, as the private Postgres takes only 200.
const POOLS: usize = 2;
const STEP_TO_CLIENT: &str = "step to client";

struct Traffic {
    client: Client,
    samples: Samples,
    /// Set once every stream is open. Steps are taken from then on.
    start: OnceLock<Instant>,
    steps: u32,
}

pub async fn run(args: &Args, service: &Service, stored: &Stored) -> Result<bool> {
    let client = service.client.clone();
    let traffic =
        Arc::new(Traffic { client, samples: Samples::default(), start: OnceLock::new(), steps: args.seconds });
    let (mut pools, mut job_ids) = (Vec::new(), Vec::new());
    for _ in 0..POOLS {
        pools.push(Db::connect(&service.database_url).await?);
    }
    let (mut endless, mut finite) = (JoinSet::new(), JoinSet::new());
    let mut leases = Vec::new();
    for (number, db) in (0..args.workers).zip(pools.iter().cycle()) {
        let (name, phase) = (format!("worker-{number}"), SECOND * number / args.workers);
        let lease = db.claim(Task::Train(&gpu()), &name, LEASE).await?.context("a worker found no job")?;
        job_ids.push(lease.job_id.clone());
        endless.spawn(stay_alive(db.clone(), name, lease.clone(), phase));
        leases.push((lease, phase));
    }
    for job_id in job_ids.iter().cycle().take(args.streams as usize) {
        let stream = traffic.get(&[job_id, "events", "stream"]).send().await?.error_for_status()?;
        finite.spawn(traffic.clone().follow(stream));
    }
    let start = *traffic.start.get_or_init(|| Instant::now() + SECOND);
    for (lease, phase) in leases {
        finite.spawn(traffic.clone().train(lease, start + phase));
    }
    let mut random = StdRng::seed_from_u64(1);
    for number in 0..args.reads * args.seconds {
        let (name, request) = traffic.choose_read(&mut random, stored, &job_ids)?;
        let (traffic, due) = (traffic.clone(), start + SECOND * number / args.reads);
        finite.spawn(async move {
            sleep_until(due).await;
            request.send().await?.error_for_status()?.bytes().await?;
            traffic.samples.add(name, due.elapsed());
            Ok(())
        });
    }
    let finished = tokio::time::timeout(SECOND * (args.seconds + 60), finite.join_all());
    finished.await.context("some streams never got their last step")?.into_iter().collect::<Result<()>>()?;
    endless.try_join_next().transpose()?.transpose()?;
    drop(endless);
    ensure!(traffic.samples.count(STEP_TO_CLIENT) == (args.streams * args.seconds) as usize);

    println!(
        "{} workers, {} streams, {} jobs queued, {} reads a second",
        args.workers, args.streams, args.queued, args.reads
    );
    let goals = [("list", 50), ("get", 50), (STEP_TO_CLIENT, 250)];
    let met = goals.map(|(group, goal)| traffic.samples.report(group, Duration::from_millis(goal)));
    let asked = Instant::now();
    let columns = traffic.get(&[&stored.long_run, "metrics"]).send().await?.error_for_status()?.bytes().await?;
    println!("the metrics of 100,000 steps, alone: {} bytes in {:.0?}", columns.len(), asked.elapsed());
    println!("the server's peak memory: {} MB", service.peak_megabytes()?);
    Ok(!met.contains(&false))
}

/// At a real worker's pace: four heartbeats and two looks for a job to check each second, and its registration.
async fn stay_alive(db: Db, name: String, lease: Lease, phase: Duration) -> Result<()> {
    sleep(phase).await;
    let mut beats = interval(SECOND / 4);
    beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
    for beat in 0u64.. {
        beats.tick().await;
        lease.heartbeat().await?;
        if beat % 2 == 0 {
            db.claim(Task::Preflight, &name, LEASE).await?;
        }
        if beat % 20 == 0 {
            db.register_worker(&name, &[gpu()], LEASE).await?;
        }
    }
    Ok(())
}

impl Traffic {
    fn get(&self, below_jobs: &[&str]) -> reqwest::RequestBuilder {
        self.client.request(Method::GET, &[&["v1", "fine_tuning", "jobs"], below_jobs].concat())
    }

    /// Each step carries the time at which it was due in place of its memory.
    async fn train(self: Arc<Self>, lease: Lease, first: Instant) -> Result<()> {
        let mut steps = interval_at(first, SECOND);
        for step in 1..=self.steps {
            let memory_bytes = self.since_start(steps.tick().await).as_micros() as u64;
            lease.metrics(&[Metrics { memory_bytes, ..metrics(step.into(), self.steps.into()) }]).await?;
        }
        Ok(())
    }

    fn since_start(&self, time: Instant) -> Duration {
        time - *self.start.get().expect("steps begin after the start")
    }

    /// Fails on a gap or a repeat.
    async fn follow(self: Arc<Self>, stream: reqwest::Response) -> Result<()> {
        let (mut chunks, mut unread, mut step) = (stream.bytes_stream(), String::new(), 0);
        while step < self.steps {
            unread += str::from_utf8(&chunks.try_next().await?.context("a stream ended early")?)?;
            let whole = unread.rfind("\n\n").map_or(0, |end| end + 2);
            for frame in unread.drain(..whole).as_str().split("\n\n") {
                let Some(due) = field(frame, "\"memory_bytes\":") else { continue };
                step += 1;
                ensure!(field(frame, "\"step\":") == Some(step.into()), "step {step} was expected: {frame}");
                self.samples
                    .add(STEP_TO_CLIENT, self.since_start(Instant::now()).saturating_sub(Duration::from_micros(due)));
            }
        }
        Ok(())
    }

    fn choose_read(
        &self,
        random: &mut StdRng,
        stored: &Stored,
        running: &[String],
    ) -> Result<(&'static str, reqwest::RequestBuilder)> {
        let (kind, team, run) =
            (random.random_range(0..10), random.random_range(0..100), random.random_range(1..stored.ended.len()));
        let mut one_of = |ids: &[String]| ids.choose(random).cloned().context("there is no such job to read");
        let list = |name: &str, value: String| self.get(&[]).query(&[(name, value)]);
        Ok(match kind {
            0 => ("list the newest", self.get(&[])),
            1 => ("list a deep page", list("after", one_of(&stored.ended)?)),
            2 => ("list by status", list("status", "running".into())),
            3 => ("list by metadata", list("metadata[team]", team.to_string())),
            4 => ("list by search", list("search", format!("run-{run}."))),
            5 => ("list events", self.get(&[&one_of(&stored.ended)?, "events"])),
            6 => ("get a queued job", self.get(&[&one_of(&stored.queued)?])),
            7 => ("get a running job", self.get(&[&one_of(running)?])),
            _ => ("get an ended job", self.get(&[&one_of(&stored.ended)?])),
        })
    }
}

/// Parsing each event as JSON would take the processor from the server.
fn field(frame: &str, name: &str) -> Option<u64> {
    frame.split_once(name)?.1.split([',', '}']).next()?.parse().ok()
}
