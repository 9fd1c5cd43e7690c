//! The models that a worker keeps warm.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use luthier_db::tasks::Capacity;
use luthier_engine::Device;
use luthier_engine::generate::{Generator, Setup};
use luthier_spec::Precision;
use tempfile::TempDir;
use tokio::sync::{Mutex, OnceCell};

use super::host::Host;
use crate::child::{Failure, Hosting};
use crate::pool::Worker;
use crate::pool::attempt::Halt;
use crate::pool::base::{Base, fetch_checkpoint};
use crate::pool::checkpoints::is_adapter;

/// More than one, so that two jobs can be compared side by side.
const WARM_MODELS: usize = 2;

pub(super) struct Models<'a> {
    worker: &'a Worker,
    warm: RefCell<Vec<Rc<Warm>>>,
}

struct Warm {
    job_id: String,
    host: OnceCell<Host>,
    /// Holds a folder for each of the checkpoints in `adapters`.
    folder: TempDir,
    adapters: Mutex<HashSet<String>>,
    last_used: Cell<Instant>,
}

/// Keeps a model from counting as idle.
pub(super) struct Use(Rc<Warm>);

impl Use {
    pub fn host(&self) -> &Host {
        self.0.host.get().expect("only a loaded model is given out")
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        self.0.last_used.set(Instant::now());
    }
}

pub(super) enum Unloaded {
    NoRoom(String),
    Halted(Halt),
}

impl<E: Into<Halt>> From<E> for Unloaded {
    fn from(error: E) -> Self {
        Self::Halted(error.into())
    }
}

fn is_idle(model: &Rc<Warm>) -> bool {
    Rc::strong_count(model) == 1
}

impl<'a> Models<'a> {
    pub fn new(worker: &'a Worker) -> Self {
        Self { worker, warm: RefCell::default() }
    }

    pub fn capacity(&self) -> Capacity {
        self.evict_expired();
        let warm = self.warm.borrow();
        let room = warm.len() < WARM_MODELS || warm.iter().any(is_idle);
        Capacity { warm: warm.iter().map(|model| model.job_id.clone()).collect(), room }
    }

    fn evict_expired(&self) {
        self.warm.borrow_mut().retain(|model| match model.host.get() {
            Some(host) if !host.is_open() => false,
            Some(_) => !is_idle(model) || model.last_used.get().elapsed() < self.worker.config.chat_idle,
            None => !is_idle(model),
        });
    }

    /// The job's model, loaded or not. A new one takes the place of the one that has been idle longest.
    fn take(&self, job_id: &str) -> io::Result<Use> {
        self.evict_expired();
        let mut warm = self.warm.borrow_mut();
        if let Some(model) = warm.iter().find(|model| model.job_id == job_id) {
            return Ok(Use(model.clone()));
        }
        warm.sort_by_key(|model| model.last_used.get());
        if let Some(place) = warm.iter().position(is_idle).filter(|_| warm.len() >= WARM_MODELS) {
            warm.remove(place);
        }
        let model = Rc::new(Warm {
            job_id: job_id.to_owned(),
            host: OnceCell::new(),
            folder: self.worker.scratch.folder()?,
            adapters: Mutex::default(),
            last_used: Instant::now().into(),
        });
        warm.push(model.clone());
        Ok(Use(model))
    }

    /// The folder of a checkpoint of the model's job.
    pub async fn adapter(&self, Use(model): &Use, project: &str, checkpoint_id: &str) -> Result<PathBuf, Halt> {
        let (mut fetched, folder) = (model.adapters.lock().await, model.folder.path().join(checkpoint_id));
        if !fetched.contains(checkpoint_id) {
            fetch_checkpoint(self.worker, project, checkpoint_id, is_adapter, &folder).await?;
            fetched.insert(checkpoint_id.to_owned());
        }
        Ok(folder)
    }

    pub async fn loaded(&self, project: &str, job_id: &str) -> Result<Use, Unloaded> {
        let model = self.take(job_id)?;
        let load = async || {
            let base = Base::of_job(self.worker, project, job_id).await?;
            match self.load(&base).await {
                Err(Unloaded::NoRoom(_)) if self.evict_idle().await => self.load(&base).await,
                loaded => loaded,
            }
        };
        model.0.host.get_or_try_init(load).await?;
        Ok(model)
    }

    /// Returns once their memory is free, with whether there were any.
    async fn evict_idle(&self) -> bool {
        let idle: Vec<_> = self.warm.borrow_mut().extract_if(.., |model| is_idle(model)).collect();
        let any = !idle.is_empty();
        for host in idle.into_iter().filter_map(|model| Rc::into_inner(model)?.host.into_inner()) {
            host.close().await;
        }
        any
    }

    /// Loads on the first device that has the memory: an idle GPU, a GPU beside its job, or the CPU.
    async fn load(&self, base: &Base) -> Result<Host, Unloaded> {
        let (config, spec) = (&self.worker.config, &base.spec);
        let setup = Setup {
            model_dir: base.folder.clone(),
            lora: Some(spec.lora.clone()),
            // Every device has f32. The narrower precisions are each device's own affair.
            precision: if spec.precision == Precision::F32 { Precision::F32 } else { Precision::Auto },
            quantization: spec.quantization,
            context: config.chat_context,
        };
        let mut seats: Vec<_> = self.worker.seats.iter().collect();
        seats.sort_by_key(|seat| (seat.device == Device::Cpu, seat.training.load(Relaxed)));
        let mut causes = Vec::new();
        for seat in seats {
            let bytes = Generator::memory_bytes(&setup, seat.profile.class).map_err(Failure::from)?;
            if bytes > seat.profile.memory_bytes {
                let (needed, has) = (bytes.div_ceil(1 << 20), seat.profile.memory_bytes >> 20);
                causes.push(format!("it needs {needed} MiB, and {} has {has}", seat.device));
                continue;
            }
            base.fetch_weights().await?;
            let Some(share) = seat.share(bytes) else {
                causes.push(format!("a job is starting on {}", seat.device));
                continue;
            };
            let hosting =
                Hosting { device: seat.device, setup: setup.clone(), data: spec.data.clone(), date: base.pins.date };
            match Host::start(hosting, share, config).await {
                Err(Failure::Busy(cause)) => causes.push(cause),
                started => return Ok(started?),
            }
        }
        Err(Unloaded::NoRoom(causes.join("; ")))
    }
}
