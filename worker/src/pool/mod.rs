//! A worker of the pool: it claims tasks, runs each under a lease and publishes what comes of it.
//!
//! Each kind of task has slots of its own, so that none waits behind a training job.

mod attempt;
mod base;
mod calls;
mod chat;
mod checkpoints;
mod export;
mod health;
mod inputs;
mod preflight;
mod retry;
mod scratch;
mod seat;
mod training;

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Context;
use futures::future::{join_all, try_join_all};
use luthier_db::{Db, Ending, Grants, Task, Watch};
use luthier_engine::Device;
use luthier_spec::device::DeviceProfile;
use luthier_storage::{Access, Storage};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::devices;
use attempt::Halt;
pub use health::Health;
use retry::{database_call, persist};
use scratch::Scratch;
use seat::Seat;

/// For jobs and for previews each. More than one, so that a small job does not wait for the check of a large one.
const PREFLIGHT_SLOTS: usize = 2;
const RETEST_INTERVAL: Duration = Duration::from_secs(60);
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Config {
    /// They have passed [`devices::usable`].
    pub devices: Vec<Device>,
    /// Whether each device trains, one job at a time. If not, they serve chats only.
    pub training: bool,
    /// Holds the files of tasks in progress, and the token cache. Workers can share it.
    pub data_dir: PathBuf,
    /// How long a job waits for a silent worker before another may take it.
    pub lease: Duration,
    /// How long a trainer may go without finishing a layer before it counts as hung.
    pub stall_timeout: Duration,
    /// The most tokens in a chat's prompt and answer together.
    pub chat_context: usize,
    /// How long a model stays loaded after its last answer.
    pub chat_idle: Duration,
    pub health: Health,
}

impl Config {
    /// Tokenizing the data and loading the weights give no sign of life, so they are allowed longer.
    fn preparation_timeout(&self) -> Duration {
        self.stall_timeout * 12
    }
}

struct Worker {
    db: Db,
    storage: Storage,
    config: Config,
    name: String,
    /// The chosen devices, and the CPU for chats if it is not among them.
    seats: Vec<Seat>,
    scratch: Scratch,
    shutdown: CancellationToken,
}

/// Works until `shutdown`, and then until every running job is checkpointed and handed back.
pub async fn run(db: Db, storage: Storage, config: Config, shutdown: CancellationToken) -> anyhow::Result<()> {
    let scratch = config.data_dir.join("scratch");
    let scratch =
        Scratch::create(&scratch).with_context(|| format!("The worker cannot write to {}", scratch.display()))?;
    let name = format!("{}:{}", sysinfo::System::host_name().unwrap_or_default(), std::process::id());
    let chosen = config.devices.iter().map(|&device| Seat::new(device, config.training));
    let spare = (!config.devices.contains(&Device::Cpu)).then(|| Seat::new(Device::Cpu, false));
    let seats = try_join_all(chosen.chain(spare)).await?;
    let worker = Worker { db, storage, config, name, seats, scratch, shutdown };

    // Before any claim, so that this worker's first preflight finds its devices in the pool.
    worker.register().await;
    let offered = worker.seats.iter().filter(|seat| seat.offered.load(Relaxed));
    tokio::join!(
        worker.stay_registered(),
        join_all((0..PREFLIGHT_SLOTS).map(|_| worker.check_jobs())),
        join_all(offered.map(|seat| worker.train_jobs(seat))),
        join_all((0..PREFLIGHT_SLOTS).map(|_| calls::preview_jobs(&worker))),
        chat::answer_chats(&worker),
        export::export_checkpoints(&worker),
    );
    Ok(())
}

impl Worker {
    async fn register(&self) {
        let offered = self.seats.iter().filter(|seat| seat.offered.load(Relaxed));
        let devices: Vec<_> = offered.map(|seat| seat.profile.clone()).collect();
        let registered = database_call(self.db.register_worker(&self.name, &devices, self.config.lease)).await;
        self.config.health.note_round(registered.is_ok(), self.config.lease);
    }

    async fn stay_registered(&self) {
        while self.shutdown.run_until_cancelled(sleep(self.config.lease / 4)).await.is_some() {
            self.register().await;
        }
        self.config.health.note_leaving();
        // If this does not get through, the registration expires.
        timeout(FAREWELL_TIMEOUT, self.db.retire_worker(&self.name)).await.ok();
    }

    async fn check_jobs(&self) {
        let claim = async || self.db.claim(Task::Preflight, &self.name, self.config.lease).await;
        while let Some(lease) = self.wait_for(self.db.watch_work(), claim).await {
            attempt::run(self, lease, preflight::run).await;
        }
    }

    async fn train_jobs(&self, seat: &Seat) {
        let device = seat.device;
        tracing::info!("worker {}/{device} is waiting for jobs", self.name);
        let claim = async || self.db.claim(Task::Train(&seat.profile), &self.name, self.config.lease).await;
        while let Some(lease) = self.wait_for(self.db.watch_work(), claim).await {
            tracing::info!(job = lease.job_id, attempt = lease.attempt, "training on {device}");
            seat.training.store(true, Relaxed);
            let ending = attempt::run(self, lease, async |attempt| training::run(attempt, seat).await).await;
            // A GPU that has broken would otherwise fail every job in the queue, one after another.
            if let Some(Ending::Crashed(_)) = ending {
                let recovery = async {
                    while !devices::passes_test(device).await {
                        seat.offered.store(false, Relaxed);
                        sleep(RETEST_INTERVAL).await;
                    }
                    seat.offered.store(true, Relaxed);
                };
                self.shutdown.run_until_cancelled(recovery).await;
            }
            seat.training.store(false, Relaxed);
        }
    }

    /// Claims until there is a task. `None` means that the worker is shutting down.
    async fn wait_for<T>(&self, mut work: Watch, claim: impl AsyncFn() -> luthier_db::Result<Option<T>>) -> Option<T> {
        while !self.shutdown.is_cancelled() {
            match database_call(claim()).await {
                Ok(Some(task)) => return Some(task),
                Ok(None) => {}
                Err(error) => tracing::warn!("no work can be claimed for now: {error}"),
            }
            self.shutdown.run_until_cancelled(work.changed()).await;
        }
        None
    }

    /// What the job's project may read now.
    async fn access(&self, job_id: &str) -> Result<Access, Halt> {
        Ok(self.granted(persist(|| self.db.job_grants(job_id)).await?))
    }

    fn granted(&self, Grants { roots, hub_token, operator }: Grants) -> Access {
        let own = [self.storage.location().to_owned(), self.config.data_dir.display().to_string()];
        Access::project(roots, hub_token, &own).or_process_token(operator)
    }

    fn token_cache(&self) -> PathBuf {
        self.config.data_dir.join("tokens")
    }

    async fn pool_devices(&self) -> Result<Vec<DeviceProfile>, Halt> {
        Ok(persist(|| self.db.pool_devices()).await?)
    }
}
