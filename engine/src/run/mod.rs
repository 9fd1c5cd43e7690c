//! A job on a device: setting it up or resuming it, and keeping it within the memory that the device grants.

mod evaluate;
mod step;
mod untrained;

use luthier_kernels::Backend;
use luthier_kernels::Error::OutOfMemory;
use luthier_spec::{Finding, Metrics};

pub use step::Stepped;

use crate::checkpoint::{Best, Checkpoint, Progress, Snapshot, Verified};
use crate::decoder::Halt;
use crate::identity::Identity;
use crate::loss_scale::LossScale;
use crate::model::ModelFiles;
use crate::optimizer::Learned;
use crate::plan::{Plan, Planner};
use crate::preference::Reference;
use crate::trainer::Trainer;
use crate::{Error, OpenDevice, Prepared, Result, Sink, Start, TrainOptions};

/// Why a run ends before its last step.
pub enum Interruption {
    /// By the sink.
    Stopped,
    Diverged(Finding),
    Failed(Error),
}

impl<E: Into<Error>> From<E> for Interruption {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

pub type Running<T> = std::result::Result<T, Interruption>;

pub struct Run<'a> {
    prepared: &'a Prepared,
    planner: Planner<'a>,
    trainer: Trainer<'a>,
    progress: Progress,
    reference: Reference,
}

impl<'a> Run<'a> {
    pub fn set_up(
        device: OpenDevice,
        prepared: &'a Prepared,
        options: &TrainOptions,
        sink: &mut dyn Sink,
    ) -> Running<Self> {
        let precision = device.precision();
        let OpenDevice { name, backend } = device;
        let mut identity = Identity::new(prepared);
        let (learned, earlier) = starting_point(prepared, options, &identity)?;
        let (earlier, reference) = earlier.unzip();

        // The same plan, loss scale and reference scores on the same kind of device give the same bits.
        let alike = earlier.as_ref().filter(|earlier| earlier.precision == precision);
        let loss_scale = alike.map_or(LossScale::new(backend.precision()), |earlier| earlier.loss_scale);
        let reference = alike.and(reference).filter(|reference| reference.0.len() == prepared.pairs());
        let reference = reference.unwrap_or_else(|| Reference::unknown(prepared.pairs()));
        let planner = Planner::new(backend.as_ref(), prepared, options)?;
        let plan = planner.choose(backend.as_ref(), alike.map(|earlier| earlier.plan))?;

        let weights = ModelFiles::open(&prepared.job.model_dir)?;
        let trainer = Trainer::load(
            backend,
            &prepared.model,
            &prepared.adapter,
            &weights,
            prepared.demand(),
            plan.host_embedding,
            learned,
        )?;
        identity.add_weights(trainer.weights_fingerprint());

        let (metrics, best) = match earlier {
            Some(earlier) if options.resume.is_some() => {
                identity.check_against(&earlier.identity)?;
                (earlier.metrics, earlier.best)
            }
            // The best checkpoint of another job is not this one's to end with.
            _ => (Metrics { step: prepared.first_step() - 1, ..Metrics::default() }, Best::default()),
        };
        let progress = Progress { metrics, best, device: name, precision, plan, loss_scale, identity };
        let mut run = Self { prepared, planner, trainer, progress, reference };
        run.adopt(plan, sink)?;
        if options.resume.is_none() {
            let origin = prepared.origin.as_ref().and_then(|origin| origin.other_weights(&run.progress.identity));
            origin.iter().try_for_each(|warning| sink.notice(warning))?;
            run.check_template_tokens(&weights, sink)?;
        }
        sink.started(&Start {
            device: run.progress.device.clone(),
            precision,
            finished_steps: run.finished_steps(),
            total_steps: prepared.schedule.total_steps(),
            trainable_parameters: prepared.trainable_parameters(),
            planned_bytes: run.planned_bytes(),
            tokens_per_pass: run.progress.plan.tokens_per_pass,
        })?;
        Ok(run)
    }

    pub fn backend(&mut self) -> &mut dyn Backend {
        self.trainer.backend.as_mut()
    }

    pub fn finished_steps(&self) -> u64 {
        self.progress.metrics.step
    }

    pub fn is_best(&self) -> bool {
        self.progress.is_best()
    }

    /// The best step, once `early_stopping_patience` evaluations in a row have not bettered it and steps are left.
    pub fn out_of_patience(&self) -> Option<u64> {
        let (best, patience) = (self.progress.best, self.prepared.job.spec.evaluation.early_stopping_patience?);
        let is_early = self.finished_steps() < self.prepared.schedule.total_steps();
        best.step.filter(|_| is_early && best.stale_evaluations >= patience)
    }

    pub fn checkpoint(&mut self) -> Result<Checkpoint> {
        let (progress, reference) = (self.progress.clone(), self.reference.clone());
        Ok(Checkpoint::new(self.prepared, Snapshot { progress, learned: self.trainer.learned()?, reference }))
    }

    fn planned_bytes(&self) -> u64 {
        self.planner.footprint(self.trainer.backend.as_ref(), self.progress.plan).device as u64
    }

    /// Allocates for `plan`, or for the largest smaller one that the device grants.
    fn adopt(&mut self, plan: Plan, sink: &mut dyn Sink) -> Result<()> {
        self.progress.plan = plan;
        match self.trainer.set_plan(plan) {
            Err(OutOfMemory { requested_bytes }) => self.shrink(requested_bytes, sink),
            other => {
                other?;
                self.progress.metrics.memory_bytes = self.planned_bytes();
                Ok(())
            }
        }
    }

    fn shrink(&mut self, requested_bytes: usize, sink: &mut dyn Sink) -> Result<()> {
        let plan = self.planner.smaller(self.trainer.backend.as_ref(), self.progress.plan, requested_bytes)?;
        let message = format!(
            "the device has less memory than it offered; going on with {} tokens a pass and {} layers recomputed",
            plan.tokens_per_pass, plan.recomputed_layers
        );
        sink.notice(&Finding::warning("replanned", message, "Stop other programs on the device for full speed."))?;
        self.adopt(plan, sink)
    }

    /// Does `work`, which is given the most tokens of a pass and a way to ask whether to stop. Whenever memory runs
    /// out, it plans smaller and starts over.
    fn within_memory<T>(
        &mut self,
        sink: &mut dyn Sink,
        mut work: impl FnMut(&mut Trainer, usize, &mut dyn FnMut() -> bool) -> std::result::Result<T, Halt>,
    ) -> Running<T> {
        loop {
            match work(&mut self.trainer, self.progress.plan.tokens_per_pass, &mut || sink.should_stop()) {
                Ok(done) => return Ok(done),
                Err(Halt::Stopped) => return Err(Interruption::Stopped),
                Err(Halt::Failed(OutOfMemory { requested_bytes })) => self.shrink(requested_bytes, sink)?,
                Err(Halt::Failed(error)) => return Err(error.into()),
            }
        }
    }
}

/// What training goes on from: the job's own checkpoint, else `resume_from`, else its start. The rest is given only
/// where it was made under this job's settings and data.
fn starting_point(
    prepared: &Prepared,
    options: &TrainOptions,
    identity: &Identity,
) -> Result<(Learned, Option<(Progress, Reference)>)> {
    let optimizer = prepared.job.spec.hyperparameters.optimizer;
    Ok(match (&options.resume, &prepared.origin) {
        (Some(dir), _) => {
            let checkpoint = Verified::open(dir)?;
            identity.check_against(checkpoint.identity())?;
            let Snapshot { progress, learned, reference } = checkpoint.load(&prepared.adapter)?;
            (learned, Some((progress, reference)))
        }
        (None, Some(origin)) => {
            let same = origin.of_same_job(identity).map(|same| (same.progress.clone(), same.reference.clone()));
            (origin.learned(optimizer), same)
        }
        (None, None) => (Learned::start(prepared.starting_parameters(), optimizer), None),
    })
}
