//! A job that has passed preflight, and what follows from its spec and data.
//!
//! An item is a row, or for DPO a pair. The validation file's items are numbered after the training files'.

use luthier_data::{Dataset, Encoder, Schedule, Sequence};
use luthier_spec::{Finding, Hyperparameters, MethodType};

use crate::Job;
use crate::adapter::{AdapterLayout, PeftAdapter};
use crate::model::Architecture;
use crate::origin::Origin;
use crate::pass::{self, Packing, Pass};
use crate::plan::Demand;

/// A job of more epochs keeps the checkpoints of only this many, evenly spaced.
const KEPT_EPOCHS: u64 = 100;

pub struct Prepared {
    /// With its spec resolved. Preflight of this job gives the same again.
    pub job: Job,
    pub encoder: Encoder,
    pub training: Dataset,
    pub validation: Option<Dataset>,
    pub schedule: Schedule,
    pub(crate) model: Architecture,
    pub(crate) adapter: AdapterLayout,
    /// From `init_adapter`.
    pub(crate) start: Option<PeftAdapter>,
    pub(crate) origin: Option<Origin>,
    /// The tokens of each of `evaluation.sample_prompts`.
    pub(crate) sample_prompts: Vec<Vec<u32>>,
    pub(crate) demand: Demand,
    /// [`Demand::least_pass`] without the validation file.
    pub(crate) least_training_pass: usize,
    /// Of the spec alone.
    pub(crate) warnings: Vec<Finding>,
}

impl Prepared {
    pub fn warnings(&self) -> Vec<Finding> {
        let origin = self.origin.iter().flat_map(|origin| origin.warnings(self));
        let data = std::iter::once(&self.training).chain(&self.validation).flat_map(Dataset::warnings);
        let overlap = self.validation.as_ref().and_then(|validation| validation.overlap_with(&self.training));
        self.warnings.iter().chain(data).cloned().chain(overlap).chain(origin).collect()
    }

    pub fn trainable_parameters(&self) -> u64 {
        self.adapter.parameters() as u64
    }

    pub(crate) fn demand(&self) -> Demand {
        self.demand
    }

    pub(crate) fn starting_parameters(&self) -> Vec<f32> {
        self.start.as_ref().map_or_else(|| self.adapter.initial(self.job.spec.seed), |start| start.parameters.clone())
    }

    /// The first that this job takes itself.
    pub(crate) fn first_step(&self) -> u64 {
        self.origin.as_ref().map_or(0, Origin::step) + 1
    }

    /// None unless the method is DPO.
    pub(crate) fn beta(&self) -> Option<f64> {
        let (method, settings) = (self.job.spec.method.kind, &self.job.spec.hyperparameters);
        settings.beta.or(Hyperparameters::defaults(method).beta).filter(|_| method == MethodType::Dpo)
    }

    fn items(&self) -> usize {
        self.training.len() + self.validation.as_ref().map_or(0, Dataset::len)
    }

    pub(crate) fn pairs(&self) -> usize {
        if self.training.is_pairs() { self.items() } else { 0 }
    }

    /// Whether this step is checkpointed for good.
    pub(crate) fn is_milestone(&self, step: u64) -> bool {
        let (last, whole_epochs) = (self.schedule.total_steps(), |step| self.schedule.epoch(step) as u64);
        let spacing = whole_epochs(last).div_ceil(KEPT_EPOCHS);
        step == last || (self.schedule.ends_epoch(step) && whole_epochs(step).is_multiple_of(spacing))
    }

    /// Whether validation or sample answers follow this step.
    pub(crate) fn evaluates(&self, step: u64) -> bool {
        let due = match self.job.spec.evaluation.every_steps {
            Some(every) => step.is_multiple_of(every),
            None => self.schedule.ends_epoch(step),
        } || step == self.schedule.total_steps();
        due && (self.validation.is_some() || !self.schedule.held_out().is_empty() || !self.sample_prompts.is_empty())
    }

    /// The validation file's, then the held-out ones.
    pub(crate) fn validation_items(&self) -> Vec<usize> {
        (self.training.len()..self.items()).chain(self.schedule.held_out().iter().copied()).collect()
    }

    pub(crate) fn rows(&self, items: &[usize]) -> Vec<Sequence<'_>> {
        let rows = |&item: &usize| match &self.validation {
            Some(validation) if item >= self.training.len() => validation.item(item - self.training.len()),
            _ => self.training.item(item),
        };
        items.iter().flat_map(rows).collect()
    }

    /// For forward alone.
    pub(crate) fn packing(&self, limit: usize) -> Packing<'_> {
        Packing {
            rotary: &self.model.rotary,
            limit,
            share: true,
            together: if self.training.is_pairs() { 2 } else { 1 },
        }
    }

    /// Dropout gives each row masks of its own, and then no token can be shared.
    pub(crate) fn training_packing(&self, limit: usize) -> Packing<'_> {
        Packing { share: self.job.spec.lora.dropout == 0.0, ..self.packing(limit) }
    }

    pub(crate) fn passes(&self, step: u64, limit: usize) -> Vec<Pass> {
        pass::pack(&self.rows(&self.schedule.batch(step)), self.training_packing(limit))
    }
}
