//! The change to a job that would make it fit. Each is planned before it is offered.

use std::iter::successors;

use luthier_kernels::Precision;
use luthier_spec::{Finding, LoraSpec, Quantization};

use super::{Costs, Demand};
use crate::Job;
use crate::adapter::AdapterLayout;
use crate::decoder::Footprint;

/// Rows shorter than this teach too little to suggest.
const SHORTEST_ROW: usize = 128;

/// Refuses a job that no plan fits into `room` on `device`.
pub fn too_large(costs: Costs, job: &Job, room: Footprint, device: &str) -> Finding {
    let (needed, rows) = (costs.least(room.host).div_ceil(1 << 20), costs.demand.longest_row);
    let mut message = format!(
        "the job needs {needed} MiB with rows of {rows} tokens, and can have {} MiB on {device}",
        room.device >> 20
    );
    if costs.least(usize::MAX) <= room.device {
        message += ", whose host has too little memory to offload to";
    }
    let remedy = match smallest_change(costs, job, room) {
        Some(settings) => format!("It fits with {}.", settings.join(" and ")),
        None => {
            "Choose a smaller model or a device with more memory: no quantization or max_seq_len makes it fit.".into()
        }
    };
    Finding::error("out_of_memory", message, remedy)
}

/// Settings as YAML. Whole rows count for more than the weights' precision or a high rank.
fn smallest_change(costs: Costs, job: &Job, room: Footprint) -> Option<Vec<String>> {
    let Job { spec, init_adapter, resume_from, .. } = job;
    let can_quantize = spec.quantization != Quantization::Nf4 && costs.sizes.precision() != Precision::Fp8;
    let usual_rank = LoraSpec::default().r;
    let can_narrow = spec.lora.r > usual_rank && init_adapter.is_none() && resume_from.is_none();
    let changes = [(false, false), (true, false), (false, true), (true, true)];
    let changes =
        changes.into_iter().filter(|&(quantize, narrow)| (can_quantize || !quantize) && (can_narrow || !narrow));

    let longest = costs.demand.longest_row;
    let shorter = |&rows: &usize| Some(rows.next_power_of_two() / 2).filter(|&rows| rows >= SHORTEST_ROW);
    let mut candidates =
        successors(Some(longest), shorter).flat_map(|rows| changes.clone().map(move |both| (rows, both)));
    candidates.find_map(|(rows, (quantize, narrow))| {
        let lora = LoraSpec { r: if narrow { usual_rank } else { spec.lora.r }, ..spec.lora.clone() };
        let quantization = if quantize { Quantization::Nf4 } else { spec.quantization };
        let adapter = &AdapterLayout::new(costs.model, &lora).ok()?.quantized(costs.model, quantization);
        let demand = Demand {
            longest_row: rows,
            // A pair is at most two whole rows.
            least_pass: costs.demand.least_pass.min(rows * costs.demand.least_pass.div_ceil(longest)),
            state_bytes: costs.demand.state_bytes.div_ceil(spec.lora.r) * lora.r,
            ..costs.demand
        };
        let settings = [
            quantize.then(|| "`quantization: nf4`".into()),
            narrow.then(|| format!("`lora: {{r: {usual_rank}}}`")),
            (rows < longest).then(|| format!("`hyperparameters: {{max_seq_len: {rows}}}`")),
        ];
        (Costs { adapter, demand, ..costs }.least(room.host) <= room.device)
            .then(|| settings.into_iter().flatten().collect())
    })
}
