//! The memory plan: the fastest way to run a job in the memory at hand.

mod costs;
#[cfg(test)]
mod full_size;
mod remedy;

use luthier_kernels::Backend;
use serde::{Deserialize, Serialize};

pub use costs::Costs;
pub use remedy::too_large;

use crate::decoder::Footprint;
use crate::{Error, Prepared, Result, TrainOptions, pass};

/// A larger pass must save this share of the work to be worth its memory.
const WORTHWHILE_SAVING: f64 = 0.06;
const SAMPLED_STEPS: u64 = 8;

/// Only the sizes change a result, and only its rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    pub tokens_per_pass: usize,
    pub logit_rows: usize,
    /// The MLP takes this many rows at a time, and runs forward again during backward.
    #[serde(default)]
    pub mlp_rows: Option<usize>,
    /// Whether the embedding's rows are gathered on the host. It cannot change once the model is loaded.
    #[serde(default)]
    pub host_embedding: bool,
    /// The lowest layers keep only their input, and run forward again during backward.
    pub recomputed_layers: usize,
    /// Whether those inputs wait in host memory.
    pub offload: bool,
    /// If they do, how many stay on the device all the same.
    #[serde(default)]
    pub kept_inputs: usize,
}

/// What a job asks of a plan.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub longest_row: usize,
    /// The most tokens that must be in one pass: a row, or a preference pair.
    pub least_pass: usize,
    /// An upper bound on the tokens of a step.
    pub step_tokens: usize,
    /// The adapter's parameters, their gradients and the optimizer's moments, on the device.
    pub state_bytes: usize,
    /// The capacity of the cache for sample answers, or 0.
    pub cache_tokens: usize,
}

impl Demand {
    /// The longest sequence that the model reads.
    pub fn positions(&self) -> usize {
        self.longest_row.max(self.cache_tokens)
    }
}

/// The share of the host's memory that offloading may take. Pinned memory cannot be swapped.
pub fn pinnable(host_bytes: usize) -> usize {
    host_bytes / 4 * 3
}

/// The share of a device's memory that a job can count on, where nothing better is known.
pub fn dependable(total_bytes: usize) -> usize {
    total_bytes / 10 * 9
}

pub struct Planner<'a> {
    prepared: &'a Prepared,
    demand: Demand,
    /// Training steps are packed to no more than this, so that a long validation row changes no trained bit.
    pub training_pass: usize,
    budget: Footprint,
    /// A job that needs no more than this is worth waiting for.
    attainable_bytes: usize,
}

impl<'a> Planner<'a> {
    /// `backend` has nothing loaded yet.
    pub fn new(backend: &dyn Backend, prepared: &'a Prepared, options: &TrainOptions) -> Result<Self> {
        let (capacity, sizes) = (backend.capacity()?, backend.sizes());
        prepared.model.check_precision(crate::device::setting(sizes.precision()))?;
        let limit = options.memory_limit.unwrap_or(usize::MAX);
        // A job that has a checkpoint has fitted some device of the pool.
        let idle_bytes = if options.resume.is_some() { usize::MAX } else { dependable(capacity.total_bytes) };
        let on_a_card =
            sizes.separate_host_memory().then(|| capacity.total_bytes.saturating_sub(sizes.overhead_bytes()));
        let attainable_bytes = idle_bytes.max(on_a_card.unwrap_or(0)).max(capacity.free_bytes).min(limit);
        let budget =
            Footprint { device: capacity.free_bytes.min(limit), host: pinnable(luthier_cpu::available_memory()) };
        let training_pass = training_pass(prepared, sizes.saturation().tokens);
        Ok(Self { prepared, demand: prepared.demand(), training_pass, budget, attainable_bytes })
    }

    fn costs<'c>(&'c self, backend: &'c dyn Backend) -> Costs<'c> {
        let Prepared { model, adapter, .. } = self.prepared;
        Costs { sizes: backend.sizes(), model, adapter, demand: self.demand }
    }

    /// All that the job takes: weights, adapter, optimizer and activations.
    pub fn footprint(&self, backend: &dyn Backend, plan: Plan) -> Footprint {
        self.costs(backend).footprint(plan)
    }

    /// The next plan down, after the device refused `requested_bytes` under `plan`.
    pub fn smaller(&mut self, backend: &dyn Backend, plan: Plan, requested_bytes: usize) -> Result<Plan> {
        let needed = self.footprint(backend, plan).device;
        self.budget.device = needed.saturating_sub((requested_bytes / 8).max(needed / 100));
        let plans = self.costs(backend).plans(self.training_pass);
        self.first_fit(backend, plans.map(|next| Plan { host_embedding: plan.host_embedding, ..next }))
    }

    /// The first plan that fits, giving up speed only as far as needed. `earlier` is a resumed job's plan, whose
    /// rounding is kept if any amount of recomputation allows it.
    pub fn choose(&self, backend: &dyn Backend, earlier: Option<Plan>) -> Result<Plan> {
        let costs = self.costs(backend);
        let alike = earlier.into_iter().flat_map(|plan| costs.rounding_like(plan));
        self.first_fit(backend, alike.chain(costs.plans(self.training_pass)))
    }

    fn first_fit(&self, backend: &dyn Backend, mut plans: impl Iterator<Item = Plan>) -> Result<Plan> {
        let (costs, budget) = (self.costs(backend), self.budget);
        if let Some(plan) = plans.find_map(|plan| costs.fit(plan, budget)) {
            return Ok(plan);
        }
        let room = Footprint { device: self.attainable_bytes, ..budget };
        let least = costs.least(budget.host);
        if least <= room.device {
            let (needed, free) = (least.div_ceil(1 << 20), budget.device >> 20);
            return Err(Error::Busy(format!("the job needs {needed} MiB, and only {free} MiB of the device are free")));
        }
        Err(too_large(costs, &self.prepared.job, room, "this device").into())
    }
}

/// A few steps that stand for all.
pub fn sampled_steps(prepared: &Prepared) -> impl Iterator<Item = u64> {
    1..=SAMPLED_STEPS.min(prepared.schedule.total_steps())
}

/// The smallest pass that runs about as fast as any. That is past the device's saturation where a long common prefix
/// would otherwise be computed once for each pass.
pub fn training_pass(prepared: &Prepared, saturating_tokens: usize) -> usize {
    let step_tokens = prepared.demand().step_tokens;
    let cost =
        |limit| sampled_steps(prepared).map(|step| pass::cost(&prepared.passes(step, limit)) as f64).sum::<f64>();
    let least = cost(step_tokens);
    let mut tokens = saturating_tokens.clamp(prepared.least_training_pass, step_tokens);
    while cost(tokens) * (1.0 - WORTHWHILE_SAVING) > least {
        tokens = (tokens + tokens.div_ceil(2)).min(step_tokens);
    }
    tokens
}
