//! Every activation of a pass, laid out in one allocation before step 1.
//!
//! The memory plan measures a workspace by laying it out, so the prediction cannot drift from the use.

use luthier_kernels::{Backend, BufferId, DType, LinearShape, Matrix, Place, Reservation, Result, Sizes};

use super::inputs::Inputs;
use crate::model::{Architecture, PerProjection, Projection};
use crate::plan::Plan;

const ALIGNMENT: usize = 256;

/// What a workspace's size depends on, besides the plan.
#[derive(Clone, Copy)]
pub struct Bounds<'a> {
    pub model: &'a Architecture,
    pub activation: DType,
    pub margins: PerProjection<usize>,
    /// The most trained tokens that a step can have, or 0 if nothing is trained or scored.
    pub targets: usize,
}

impl<'a> Bounds<'a> {
    pub fn new(sizes: &dyn Sizes, model: &'a Architecture, layer: &PerProjection<LinearShape>, targets: usize) -> Self {
        let margins = PerProjection::from_fn(|projection| sizes.margin(&layer[projection]));
        Self { model, activation: sizes.precision().activation(), margins, targets }
    }

    pub fn reservation(self, plan: Plan) -> Reservation {
        Reservation { tokens: plan.tokens_per_pass, attention: self.model.attention(0) }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub device: usize,
    pub host: usize,
}

#[derive(Clone, Copy)]
pub(super) struct SavedNorm {
    pub unit: Matrix,
    pub inverse_rms: Matrix,
    pub y: Matrix,
}

impl SavedNorm {
    pub fn first_rows(self, rows: usize) -> Self {
        let [unit, inverse_rms, y] = [self.unit, self.inverse_rms, self.y].map(|matrix| matrix.first_rows(rows));
        Self { unit, inverse_rms, y }
    }
}

/// What backward needs of one layer.
#[derive(Clone, Copy)]
pub(super) struct Saved {
    pub attention_norm: SavedNorm,
    pub qkv: Matrix,
    pub raw_qk: Option<Matrix>,
    pub statistics: Matrix,
    pub attended: Matrix,
    /// The output projection's result, if a norm follows it.
    pub raw_output: Option<Matrix>,
    pub mlp_norm: SavedNorm,
}

/// What it needs of one chunk of that layer's MLP.
#[derive(Clone, Copy)]
pub(super) struct SavedMlp {
    pub gate_up: Matrix,
    pub hidden: Matrix,
    pub raw_output: Option<Matrix>,
}

pub struct Workspace {
    /// For the layers from `layer_inputs.len()` up. The recomputed layers below them all use the first.
    saved: Vec<(Saved, SavedMlp)>,
    /// The residual stream entering each recomputed layer, on the device or the host.
    layer_inputs: Vec<Matrix>,
    pub(super) indices: Matrix,
    pub(super) residual: Matrix,
    pub(super) delta: Matrix,
    /// In a parallel block, where attention's output waits for the MLP's.
    pub(super) parallel_delta: Option<Matrix>,
    /// The last layer's, at predictors only.
    pub(super) tail_residual: Matrix,
    pub(super) tail_attended: Matrix,
    pub(super) final_norm: SavedNorm,
    pub(super) logits: Matrix,
    pub(super) d_logits: Matrix,
    pub(super) d_residual: Matrix,
    pub(super) d_tail_residual: Matrix,
    pub(super) d_delta: Matrix,
    pub(super) d_normed: Matrix,
    pub(super) d_hidden: Matrix,
    pub(super) d_attended: Matrix,
    pub(super) d_qkv: Matrix,
    pub(super) attention_scratch: Matrix,
    /// f32 `[1 + targets, 2]`, a step's one read-back: the gradient's norm, then each target's scores.
    pub results: Matrix,
}

struct Arena {
    buffer: BufferId,
    bytes: usize,
}

impl Arena {
    fn take(&mut self, dtype: DType, rows: usize, cols: usize, margin: usize) -> Matrix {
        let matrix = Matrix::dense(self.buffer, self.bytes, dtype, rows, cols + margin);
        self.bytes += matrix.bytes().next_multiple_of(ALIGNMENT);
        matrix.slice_cols(0..cols)
    }
}

impl Workspace {
    pub fn footprint(bounds: Bounds, plan: Plan) -> Footprint {
        Self::lay_out(bounds, plan, BufferId(0), BufferId(0)).1
    }

    /// What each recomputed layer keeps.
    pub fn layer_input_bytes(model: &Architecture, plan: Plan) -> usize {
        (size_of::<f32>() * plan.tokens_per_pass * model.width).next_multiple_of(ALIGNMENT)
    }

    /// Leaves nothing allocated if it fails.
    pub fn allocate(backend: &mut dyn Backend, bounds: Bounds, plan: Plan) -> Result<Self> {
        let size = Self::footprint(bounds, plan);
        backend.reserve(bounds.reservation(plan))?;
        let device = backend.allocate(size.device, Place::Device)?;
        let host = if plan.offload { backend.allocate(size.host, Place::Host) } else { Ok(device) };
        match host {
            Ok(host) => Ok(Self::lay_out(bounds, plan, device, host).0),
            Err(error) => backend.free(device).and(Err(error)),
        }
    }

    pub fn free(&self, backend: &mut dyn Backend) -> Result<()> {
        let device = self.residual.buffer;
        let host = self.layer_inputs.first().map(|input| input.buffer).filter(|&buffer| buffer != device);
        host.into_iter().chain([device]).try_for_each(|buffer| backend.free(buffer))
    }

    fn lay_out(bounds: Bounds, plan: Plan, device: BufferId, host: BufferId) -> (Self, Footprint) {
        let Bounds { model, activation, margins, targets } = bounds;
        let [qkv_margin, out_margin, gate_up_margin, down_margin] = margins.0;
        let (tokens, width, query_width) = (plan.tokens_per_pass, model.width, model.query_width());
        let (mut arena, mut host) = (Arena { buffer: device, bytes: 0 }, Arena { buffer: host, bytes: 0 });
        let act = |arena: &mut Arena, cols, margin| arena.take(activation, tokens, cols, margin);
        let float = |arena: &mut Arena, cols| arena.take(DType::F32, tokens, cols, 0);
        let norm = |arena: &mut Arena, margin| SavedNorm {
            unit: act(arena, width, 0),
            inverse_rms: float(arena, 1),
            y: act(arena, width, margin),
        };
        let chunk =
            |arena: &mut Arena, cols, margin| arena.take(activation, plan.mlp_rows.unwrap_or(tokens), cols, margin);
        let has_output_norms = model.names.output_norms.is_some();
        let layer = |arena: &mut Arena| Saved {
            attention_norm: norm(arena, qkv_margin),
            qkv: act(arena, model.outputs(Projection::Qkv), 0),
            raw_qk: model.names.head_norms.map(|_| act(arena, query_width + model.kv_width(), 0)),
            statistics: float(arena, model.query_heads),
            attended: act(arena, query_width, out_margin),
            raw_output: has_output_norms.then(|| act(arena, width, 0)),
            mlp_norm: norm(arena, gate_up_margin),
        };
        let mlp = |arena: &mut Arena| SavedMlp {
            // Backward turns it into its own gradient, which needs the margin.
            gate_up: chunk(arena, model.outputs(Projection::GateUp), gate_up_margin),
            hidden: chunk(arena, model.mlp_width, down_margin),
            raw_output: has_output_norms.then(|| chunk(arena, width, 0)),
        };
        let logit_padding = model.vocabulary.next_multiple_of(64) - model.vocabulary;
        let logits = |arena: &mut Arena, dtype| arena.take(dtype, plan.logit_rows, model.vocabulary, logit_padding);

        let stored_rows = if targets > 0 { tokens } else { 0 };
        let offloaded = if plan.offload { plan.recomputed_layers - plan.kept_inputs } else { 0 };
        let layer_inputs = Vec::from_iter((0..plan.recomputed_layers).map(|layer| {
            if layer < offloaded { &mut host } else { &mut arena }.take(DType::F32, stored_rows, width, 0)
        }));
        let arena = &mut arena;
        // Each has two uses. The tail's stream and its gradient live from the last layer's gather to its scatter, while
        // the whole stream and its gradient are idle; and no block's output is alive along with a norm's gradient.
        let (residual, d_residual, delta) = (float(arena, width), float(arena, width), act(arena, width, 0));
        let workspace = Self {
            saved: (plan.recomputed_layers..model.layers()).map(|_| (layer(arena), mlp(arena))).collect(),
            layer_inputs,
            indices: arena.take(DType::U32, Inputs::words(tokens, targets), 1, 0),
            residual,
            delta,
            parallel_delta: model.is_parallel().then(|| act(arena, width, 0)),
            tail_residual: d_residual,
            tail_attended: act(arena, query_width, out_margin),
            final_norm: norm(arena, 0),
            logits: logits(arena, DType::F32),
            d_logits: logits(arena, activation),
            d_residual,
            d_tail_residual: residual,
            d_delta: act(arena, width, out_margin.max(down_margin)),
            d_normed: delta,
            d_hidden: chunk(arena, model.mlp_width, 0),
            d_attended: act(arena, query_width, 0),
            d_qkv: act(arena, model.outputs(Projection::Qkv), qkv_margin),
            attention_scratch: float(arena, model.query_heads),
            results: arena.take(DType::F32, 1 + targets, 2, 0),
        };
        (workspace, Footprint { device: arena.bytes, host: host.bytes })
    }

    /// A layer's activations: `tokens` rows through attention, `tail` rows after it.
    pub(super) fn saved(&self, layer: usize, tokens: usize, tail: usize) -> Saved {
        let (saved, _) = self.saved[layer.saturating_sub(self.layer_inputs.len())];
        Saved {
            attention_norm: saved.attention_norm.first_rows(tokens),
            qkv: saved.qkv.first_rows(tokens),
            raw_qk: saved.raw_qk.map(|raw| raw.first_rows(tokens)),
            statistics: saved.statistics.first_rows(tokens),
            attended: saved.attended.first_rows(tokens),
            raw_output: saved.raw_output.map(|raw| raw.first_rows(tail)),
            mlp_norm: saved.mlp_norm.first_rows(tail),
        }
    }

    pub(super) fn saved_mlp(&self, layer: usize, rows: usize) -> SavedMlp {
        let (_, saved) = self.saved[layer.saturating_sub(self.layer_inputs.len())];
        SavedMlp {
            gate_up: saved.gate_up.first_rows(rows),
            hidden: saved.hidden.first_rows(rows),
            raw_output: saved.raw_output.map(|raw| raw.first_rows(rows)),
        }
    }

    /// The most rows in a chunk of the MLP.
    pub(super) fn mlp_rows(&self) -> usize {
        self.d_hidden.rows
    }

    /// Where a layer's input is stored, if the layer is recomputed.
    pub(super) fn layer_input(&self, layer: usize, tokens: usize) -> Option<Matrix> {
        self.layer_inputs.get(layer).map(|input| input.first_rows(tokens))
    }
}
