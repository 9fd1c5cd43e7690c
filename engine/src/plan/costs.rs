//! The plans for a job on a kind of device, and the memory that each takes.

use std::iter::{once, successors};

use luthier_kernels::Sizes;

use super::{Demand, Plan};
use crate::adapter::AdapterLayout;
use crate::decoder::{Bounds, Cache, Footprint, Frozen, Workspace};
use crate::model::Architecture;

/// Under pressure, logits shrink to this many rows before any layer is recomputed.
const FEW_LOGIT_ROWS: usize = 128;
const FEWEST_MLP_ROWS: usize = 64;
/// A checkpoint's copy of the parameters and moments, and the moments once more as a file.
const SNAPSHOT_BYTES_PER_PARAMETER: usize = 20;

#[derive(Clone, Copy)]
pub struct Costs<'a> {
    pub sizes: &'a dyn Sizes,
    pub model: &'a Architecture,
    pub adapter: &'a AdapterLayout,
    pub demand: Demand,
}

impl Costs<'_> {
    pub fn footprint(self, plan: Plan) -> Footprint {
        let Self { sizes, model, adapter, demand } = self;
        let bounds = Bounds::new(sizes, model, &adapter.layers[0], demand.step_tokens);
        let workspace = Workspace::footprint(bounds, plan);
        let frozen = Frozen::footprint(sizes, model, adapter, demand.positions(), plan.host_embedding);
        let device = frozen.device
            + demand.state_bytes
            + sizes.scratch_bytes(bounds.reservation(plan), &Frozen::shapes(model, adapter))
            + workspace.device
            + Cache::bytes(sizes, model, demand.cache_tokens);
        let snapshot = SNAPSHOT_BYTES_PER_PARAMETER * adapter.parameters();
        if sizes.separate_host_memory() {
            Footprint { device, host: frozen.host + workspace.host + snapshot }
        } else {
            Footprint { device: device + snapshot, host: 0 }
        }
    }

    /// `plan`, if it fits, offloading no more layers than it must.
    pub fn fit(self, plan: Plan, room: Footprint) -> Option<Plan> {
        let needed = self.footprint(plan);
        let spare = room.device.checked_sub(needed.device)?;
        let kept_inputs =
            if plan.offload { (spare / self.input_bytes(plan)).min(plan.recomputed_layers - 1) } else { 0 };
        let host = needed.host - kept_inputs * self.input_bytes(plan);
        (host <= room.host || !(plan.offload || plan.host_embedding)).then_some(Plan { kept_inputs, ..plan })
    }

    /// The device memory of the smallest plan that this much host memory allows.
    pub fn least(self, host: usize) -> usize {
        let sizes = self.plans(0).filter_map(|plan| {
            let (needed, input) = (self.footprint(plan), self.input_bytes(plan));
            let kept_inputs = if plan.offload { needed.host.saturating_sub(host).div_ceil(input) } else { 0 };
            let device = needed.device + kept_inputs * input;
            self.fit(plan, Footprint { device, host }).map(|_| device)
        });
        sizes.min().expect("some plan needs nothing of the host")
    }

    fn input_bytes(self, plan: Plan) -> usize {
        Workspace::layer_input_bytes(self.model, plan)
    }

    /// From the fastest, with passes of `tokens` or the least that the job allows, to the smallest.
    pub fn plans(self, tokens: usize) -> impl Iterator<Item = Plan> {
        let (least, many_rows) = (self.demand.least_pass, self.sizes.saturation().logit_rows);
        let keeping_all = |tokens_per_pass: usize, logit_rows: usize| Plan {
            tokens_per_pass,
            logit_rows: logit_rows.min(tokens_per_pass),
            mlp_rows: None,
            host_embedding: false,
            recomputed_layers: 0,
            offload: false,
            kept_inputs: 0,
        };
        let passes = successors(Some(tokens.max(least)), move |&size| (size > least).then(|| least.max(size * 3 / 4)));
        let smallest = self.sparing(keeping_all(least, many_rows.min(FEW_LOGIT_ROWS)));
        let mut plans: Vec<Plan> = passes.map(|size| keeping_all(size, many_rows)).collect();
        plans.extend(self.recomputing(smallest));

        // Each chunk reads the MLP's weights again, so offloading costs less than chunks that leave the device idle.
        let halves = successors(Some(least), |&rows| Some(rows.div_ceil(2)).filter(|&half| half >= FEWEST_MLP_ROWS));
        let (large, small): (Vec<_>, Vec<_>) = halves.partition(|&rows| rows == least || rows >= 2 * many_rows);
        for chunks in [large, small] {
            let recomputed_layers = self.model.layers() - 1;
            let chunked = chunks.iter().map(|&rows| Plan {
                mlp_rows: (rows < least).then_some(rows),
                recomputed_layers,
                ..smallest
            });
            plans.extend(chunked.clone().chain(chunked.filter_map(|plan| self.offloading(plan))));
        }
        plans.into_iter()
    }

    /// The plans that give `plan`'s bits, from the fastest.
    pub fn rounding_like(self, plan: Plan) -> impl Iterator<Item = Plan> {
        let fastest = Plan { host_embedding: false, recomputed_layers: 0, offload: false, kept_inputs: 0, ..plan };
        let sparing = self.sparing(fastest);
        once(fastest).chain(self.recomputing(sparing)).chain(self.offloading(sparing))
    }

    fn sparing(self, plan: Plan) -> Plan {
        Plan { host_embedding: Frozen::can_host_embedding(self.sizes, self.model), ..plan }
    }

    fn recomputing(self, plan: Plan) -> impl Iterator<Item = Plan> {
        (0..self.model.layers()).map(move |recomputed_layers| Plan { recomputed_layers, ..plan })
    }

    fn offloading(self, plan: Plan) -> Option<Plan> {
        let recomputed_layers = self.model.layers() - 1;
        let helps = self.sizes.separate_host_memory() && recomputed_layers > 0;
        helps.then_some(Plan { recomputed_layers, offload: true, ..plan })
    }
}
