//! A job's memory and time on a device that is not at hand, by the same plans as training.

use luthier_kernels::{Precision, Sizes};
use luthier_spec::device::{DeviceClass, DeviceProfile, Estimate, Needs};
use luthier_spec::{Finding, MethodType};

use crate::decoder::Footprint;
use crate::model::Projection;
use crate::pass::Pass;
use crate::plan::{self, Costs, Plan};
use crate::{Prepared, device};

/// Attention's share of the rate that the layers' products reach.
const ATTENTION_EFFICIENCY: f64 = 0.5;

impl Prepared {
    /// Offloading counts on as much host memory as this machine has.
    pub fn needs(&self) -> Needs {
        let least = |class| {
            let sizes = device::sizes(class, &self.model, self.job.spec.precision).ok()?;
            let costs = self.costs(sizes.as_ref());
            Some((class, (costs.least(host_bytes()) + sizes.overhead_bytes()) as u64))
        };
        Needs(device::CLASSES.into_iter().filter_map(least).collect())
    }

    /// Succeeds exactly where the device meets [`Self::needs`]. The error names a change that would fit.
    pub fn estimate(&self, device: &DeviceProfile) -> Result<Estimate, Finding> {
        let sizes = device::sizes(device.class, &self.model, self.job.spec.precision)?;
        let (costs, precision) = (self.costs(sizes.as_ref()), sizes.precision());
        let overhead = sizes.overhead_bytes();
        let room = Footprint { device: (device.memory_bytes as usize).saturating_sub(overhead), host: host_bytes() };
        let mut plans = costs.plans(plan::training_pass(self, sizes.saturation().tokens));
        let plan = plans.find_map(|plan| costs.fit(plan, room));
        let plan = plan.ok_or_else(|| plan::too_large(costs, &self.job, room, &device.name))?;
        Ok(Estimate {
            device: device.name.clone(),
            precision: device::setting(precision),
            memory_bytes: (costs.footprint(plan).device + overhead) as u64,
            device_memory_bytes: device.memory_bytes,
            seconds: self.operations(plan) / (device.flops * relative_speed(device.class, precision)),
        })
    }

    fn costs<'a>(&'a self, sizes: &'a dyn Sizes) -> Costs<'a> {
        Costs { sizes, model: &self.model, adapter: &self.adapter, demand: self.demand() }
    }

    /// Of all steps and evaluations, scaled up from a few steps.
    fn operations(&self, plan: Plan) -> f64 {
        let (mut forward, mut training, mut steps) = (0.0, 0.0, 0.0);
        for step in plan::sampled_steps(self) {
            for pass in self.passes(step, plan.tokens_per_pass) {
                let [scoring, further] = self.pass_operations(&pass, plan);
                (forward, training) = (forward + scoring, training + scoring + further);
            }
            steps += 1.0;
        }
        let (total, batch) = (self.schedule.total_steps(), self.job.spec.hyperparameters.batch_size as f64);
        let epochs = self.schedule.epoch(total);
        let evaluations =
            self.job.spec.evaluation.every_steps.map_or(epochs, |every| total as f64 / every as f64).ceil();
        let validation_rows = self.validation_items().len();
        // DPO scores each pair once more, for its reference.
        let references =
            if self.job.spec.method.kind == MethodType::Dpo { total as f64 / epochs.max(1.0) } else { 0.0 };
        (training * total as f64 + forward * (evaluations * validation_rows as f64 / batch + references)) / steps
    }

    /// Of forward, and of all that training adds to it.
    fn pass_operations(&self, pass: &Pass, plan: Plan) -> [f64; 2] {
        let model = &self.model;
        let product = |projection| 2.0 * (model.inputs(projection) * model.outputs(projection)) as f64;
        let (tokens, predictors) = (pass.tokens.len() as f64, pass.predictors.len() as f64);
        let head = 2.0 * (model.vocabulary * model.width) as f64 * predictors;
        let (mut forward, mut further) = (head, head);
        for (layer, &window) in model.windows.iter().enumerate() {
            let tail = if layer + 1 == model.layers() { predictors } else { tokens };
            let products = tokens * product(Projection::Qkv)
                + tail * (product(Projection::Out) + product(Projection::GateUp) + product(Projection::Down));
            let attention = 4.0 * (model.query_width() * pass.tree.visible_pairs(window)) as f64 / ATTENTION_EFFICIENCY;
            let again = if layer < plan.recomputed_layers { products + attention } else { 0.0 };
            (forward, further) = (forward + products + attention, further + products + 2.5 * attention + again);
        }
        [forward, further]
    }
}

fn host_bytes() -> usize {
    plan::pinnable(luthier_cpu::total_memory())
}

/// Against the class's default precision.
fn relative_speed(class: DeviceClass, precision: Precision) -> f64 {
    match (class, precision) {
        (DeviceClass::Cpu, _) => 1.0,
        (DeviceClass::CpuBf16, Precision::F32) => 0.5,
        // Without tensor cores.
        (_, Precision::F32) => 0.125,
        (_, Precision::Fp8) => 1.3,
        (_, Precision::Bf16 | Precision::F16) => 1.0,
    }
}
