//! Forward and backward through the decoder, written once over the Backend trait.

mod backward;
mod cache;
mod embedding;
mod forward;
mod frozen;
mod head;
mod inputs;
mod load;
mod workspace;

use std::ops::Range;

use luthier_kernels::{Activation, Attention, Backend, HeadNorm, Matrix, NormKind, OutputNorm, Rope};

pub use cache::{Cache, generation_bytes};
pub use frozen::Frozen;
pub use workspace::{Bounds, Footprint, Workspace};

use crate::model::{Architecture, Norms};
use crate::pass::Pass;
use inputs::Inputs;
use workspace::{Saved, SavedMlp};

/// Why a pass ended early.
#[derive(Debug)]
pub enum Halt {
    Stopped,
    Failed(luthier_kernels::Error),
}

impl From<luthier_kernels::Error> for Halt {
    fn from(error: luthier_kernels::Error) -> Self {
        Self::Failed(error)
    }
}

type Step = Result<(), Halt>;

/// Asks for the gradient of `weight` times the sum of a pass's losses, added to `into`.
#[derive(Clone, Copy)]
pub struct Gradient<'a> {
    pub weight: f32,
    pub into: Matrix,
    /// A further factor, of either sign, for each of the pass's targets.
    pub target_weights: Option<&'a [f32]>,
}

/// Chooses the masks of LoRA dropout. Its rate is the adapter's.
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    pub seed: u64,
    pub step: u64,
}

#[derive(Clone, Copy)]
pub struct Decoder<'a> {
    pub model: &'a Architecture,
    pub frozen: &'a Frozen,
    pub workspace: &'a Workspace,
    pub dropout: Option<Dropout>,
}

impl<'a> Decoder<'a> {
    /// Queues one pass. `scores`, f32 `[targets, 2]`, receives each target's loss and whether it was the top choice.
    pub fn run(
        self,
        backend: &mut dyn Backend,
        pass: &Pass,
        scores: Matrix,
        gradient: Option<Gradient>,
        should_stop: &mut dyn FnMut() -> bool,
    ) -> Step {
        backend.set_tree(&pass.tree)?;
        let mut run = self.start(backend, pass, gradient, should_stop)?;
        run.forward(gradient.is_some())?;
        run.head(scores, gradient, false)?;
        gradient.map_or(Ok(()), |gradient| run.backward(gradient.into))
    }

    /// The first half of [`Self::run`], for a gradient that depends on the scores.
    pub fn forward(
        self,
        backend: &mut dyn Backend,
        pass: &Pass,
        scores: Matrix,
        should_stop: &mut dyn FnMut() -> bool,
    ) -> Step {
        backend.set_tree(&pass.tree)?;
        let mut run = self.start(backend, pass, None, should_stop)?;
        run.forward(true)?;
        run.head(scores, None, false)
    }

    /// The second half. The workspace must be as [`Self::forward`] left it for this pass.
    pub fn backward(
        self,
        backend: &mut dyn Backend,
        pass: &Pass,
        scores: Matrix,
        gradient: Gradient,
        should_stop: &mut dyn FnMut() -> bool,
    ) -> Step {
        let mut run = self.start(backend, pass, Some(gradient), should_stop)?;
        run.head(scores, Some(gradient), true)?;
        run.backward(gradient.into)
    }

    fn start<'r>(
        self,
        backend: &'r mut dyn Backend,
        pass: &'r Pass,
        gradient: Option<Gradient>,
        should_stop: &'r mut dyn FnMut() -> bool,
    ) -> Result<Run<'r>, Halt>
    where
        'a: 'r,
    {
        let Self { model, frozen, workspace, dropout } = self;
        let target_weights = gradient.and_then(|gradient| gradient.target_weights);
        let inputs = Inputs::upload(backend, workspace.indices, pass, dropout, target_weights)?;
        Ok(Run { backend, model, frozen, workspace, pass, inputs, cache: None, should_stop })
    }
}

/// One pass in progress.
struct Run<'a> {
    backend: &'a mut dyn Backend,
    model: &'a Architecture,
    frozen: &'a Frozen,
    workspace: &'a Workspace,
    pass: &'a Pass,
    inputs: Inputs,
    /// In generation, the tokens that come before the pass's.
    cache: Option<&'a Cache>,
    should_stop: &'a mut dyn FnMut() -> bool,
}

/// `0..rows` in the fewest pieces of at most `limit`, all about as large.
fn chunks(rows: usize, limit: usize) -> impl Iterator<Item = Range<usize>> {
    let size = rows.div_ceil(rows.div_ceil(limit));
    (0..rows).step_by(size).map(move |start| start..rows.min(start + size))
}

impl Run<'_> {
    fn poll(&mut self) -> Step {
        if (self.should_stop)() { Err(Halt::Stopped) } else { Ok(()) }
    }

    fn tokens(&self) -> usize {
        self.inputs.tokens.rows
    }

    fn is_last(&self, layer: usize) -> bool {
        layer + 1 == self.model.layers()
    }

    /// Rows from a layer's output projection on. Nothing attends to the last layer's, so only predictors need them.
    fn tail_rows(&self, layer: usize) -> usize {
        if self.is_last(layer) { self.inputs.predictors.rows } else { self.tokens() }
    }

    /// The dropout keys of those rows.
    fn tail_keys(&self, layer: usize) -> Option<Matrix> {
        if self.is_last(layer) { self.inputs.predictor_keys } else { self.inputs.keys }
    }

    fn saved(&self, layer: usize) -> Saved {
        self.workspace.saved(layer, self.tokens(), self.tail_rows(layer))
    }

    /// The input of a layer's output projection.
    fn attended(&self, layer: usize) -> Matrix {
        if self.is_last(layer) {
            self.workspace.tail_attended.first_rows(self.tail_rows(layer))
        } else {
            self.saved(layer).attended
        }
    }

    /// A table with a row for each position, from the pass's first on.
    fn past_cache(&self, table: Matrix) -> Matrix {
        table.slice_rows(self.cache.map_or(0, Cache::len)..table.rows)
    }

    /// The rotation of the queries and keys in `qkv`, or in its gradient.
    fn rope(&self, layer: usize, qkv: Matrix) -> Option<Rope> {
        let model = self.model;
        let norm = self.frozen.layers[layer].head_norm.zip(self.saved(layer).raw_qk);
        Some(Rope {
            qk: qkv.slice_cols(0..model.query_width() + model.kv_width()),
            query_heads: model.query_heads,
            head_size: model.head_size,
            table: self.past_cache(self.frozen.rope_table(model.windows[layer].is_some(), self.pass.rope_table)?),
            norm: norm.map(|(weights, raw)| HeadNorm { weights, epsilon: model.norm_epsilon, raw }),
        })
    }

    fn attention(&self, layer: usize) -> Attention {
        let Saved { qkv, attended, statistics, .. } = self.saved(layer);
        Attention { shape: self.model.attention(layer), slopes: self.frozen.slopes, qkv, out: attended, statistics }
    }

    fn activation(&self, saved: SavedMlp, y: Matrix) -> Activation {
        Activation { function: self.model.activation, gated: saved.gate_up.cols > y.cols, x: saved.gate_up, y }
    }

    fn norm_kind(&self) -> NormKind {
        if matches!(self.model.norm, Norms::Layer { .. }) { NormKind::Layer } else { NormKind::Rms }
    }

    /// From a block's raw output to `y`, in a model that has such norms.
    fn output_norm(&self, weight: Option<Matrix>, raw: Option<Matrix>, y: Matrix) -> Option<OutputNorm> {
        Some(OutputNorm { x: raw?, weight: weight?, epsilon: self.model.norm_epsilon, y })
    }
}
