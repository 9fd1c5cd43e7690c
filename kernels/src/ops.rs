//! The operands of each operation. `act` is [`Precision::activation`](crate::Precision::activation).
//!
//! Operands never overlap unless their comment says so, and outputs are written whole whatever they held.

use crate::{LinearId, Matrix, MomentFormat};

/// `to[i] = W[tokens[i]] * scale + positions[position of i]`, at the positions of the current tree.
#[derive(Clone, Copy, Debug)]
pub struct Embed {
    /// A layer shaped as a head.
    pub table: LinearId,
    /// u32 `[T, 1]`
    pub tokens: Matrix,
    pub scale: f32,
    /// f32 `[positions, K]`. As with [`Rope::table`], leaving out its first rows moves the tokens on.
    pub positions: Option<Matrix>,
    /// f32 `[T, K]`
    pub to: Matrix,
}

/// `y = x W^T + bias + LoRA(x)`.
///
/// `x` has [`Sizes::margin`](crate::Sizes::margin) spare columns to its right. The back end keeps the adapter's
/// `x A^T` there, so that one product over `K + margin` features does both terms, and reads it again in backward.
#[derive(Clone, Copy, Debug)]
pub struct Linear {
    pub layer: LinearId,
    /// act `[T, K]`
    pub x: Matrix,
    /// act `[T, N]`; f32 for the head.
    pub y: Matrix,
    /// u32 `[T, 1]`, dense: each token's [`Mask::token_key`](crate::Mask::token_key). Without them nothing is dropped.
    pub dropout_keys: Option<Matrix>,
}

/// `dx = dy (W + scale B A)`, and the adapter's gradients are added to `gradients`.
#[derive(Clone, Copy, Debug)]
pub struct LinearBackward {
    pub layer: LinearId,
    /// With its margin as forward left it.
    pub x: Matrix,
    /// act `[T, N]`, with a margin like `x`'s, which is overwritten.
    pub dy: Matrix,
    /// act `[T, K]`. None where nothing below is trained.
    pub dx: Option<Matrix>,
    /// f32 `[1, parameters]`, laid out like the parameters.
    pub gradients: Matrix,
    /// As in forward.
    pub dropout_keys: Option<Matrix>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Rms,
    /// LayerNorm: the same, after the row's mean is taken away.
    Layer,
}

/// `residual += delta + second_delta`, then `unit = (residual - mean) * inverse_rms` and `y = unit * weight + bias`.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub kind: NormKind,
    /// f32 `[T, D]`, updated in place.
    pub residual: Matrix,
    /// act `[T, D]`
    pub delta: Option<Matrix>,
    /// Of a block that ran beside `delta`'s, and so only with that.
    pub second_delta: Option<Matrix>,
    /// f32 `[1, D]`
    pub weight: Matrix,
    pub bias: Option<Matrix>,
    pub epsilon: f32,
    /// act `[T, D]`, kept for backward.
    pub unit: Matrix,
    /// f32 `[T, 1]`, dense, kept for backward.
    pub inverse_rms: Matrix,
    /// act `[T, D]`
    pub y: Matrix,
}

/// With `g = dy * weight`: `d_residual += inverse_rms * (g - unit * mean(g * unit))`.
/// LayerNorm also takes `mean(g)` from `g`.
#[derive(Clone, Copy, Debug)]
pub struct NormBackward {
    pub kind: NormKind,
    /// act `[T, D]`
    pub dy: Matrix,
    pub weight: Matrix,
    pub unit: Matrix,
    pub inverse_rms: Matrix,
    /// f32 `[T, D]`, updated in place.
    pub d_residual: Matrix,
    /// act `[T, D]`: the new `d_residual`, rounded.
    pub d_delta: Matrix,
}

/// RMS normalization of a block's output, before it joins the residual: `y = x * inverse_rms * weight`.
#[derive(Clone, Copy, Debug)]
pub struct OutputNorm {
    /// act `[T, D]`. Backward reads it again, and needs nothing else of forward.
    pub x: Matrix,
    /// f32 `[1, D]`
    pub weight: Matrix,
    pub epsilon: f32,
    /// act `[T, D]`
    pub y: Matrix,
}

/// RMS normalization of each query and key head, before it is rotated.
#[derive(Clone, Copy, Debug)]
pub struct HeadNorm {
    /// f32 `[2, head_size]`, dense: the queries' weight, then the keys'.
    pub weights: Matrix,
    pub epsilon: f32,
    /// act, shaped like `qk`: forward copies its input here, and backward reads it.
    pub raw: Matrix,
}

/// Rotary positions, in place, at the positions of the current tree. Backward maps the gradient likewise.
///
/// With `H` half of `table`'s width, features `i` and `i + H` of a head turn together; those from `2H` on stay.
#[derive(Clone, Copy, Debug)]
pub struct Rope {
    /// act `[T, (query_heads + kv_heads) * head_size]`
    pub qk: Matrix,
    pub query_heads: usize,
    /// A multiple of 8, up to 256.
    pub head_size: usize,
    /// f32 `[positions, 2H]`, dense: H cosines, then H sines, possibly scaled. H is a multiple of 4.
    /// Without its first `P` rows, it turns each token as if it stood `P` positions later.
    pub table: Matrix,
    pub norm: Option<HeadNorm>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionShape {
    pub query_heads: usize,
    /// Query head `h` reads key and value head `h / (query_heads / kv_heads)`.
    pub kv_heads: usize,
    /// A multiple of 8, up to 256.
    pub head_size: usize,
    /// Multiplies `q . k`.
    pub scale: f32,
    /// A query sees only keys fewer than this many positions back.
    pub window: Option<u32>,
}

/// Softmax attention over the current tree.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub shape: AttentionShape,
    /// f32 `[1, query_heads]`. ALiBi: `slope * (key position - query position)` is added to the scaled score.
    pub slopes: Option<Matrix>,
    /// act `[T, (query_heads + 2 * kv_heads) * head_size]`: queries, keys, values.
    pub qkv: Matrix,
    /// act `[T, query_heads * head_size]`
    pub out: Matrix,
    /// f32 `[T, query_heads]`, dense: the softmax's statistics, in a form and order private to the back end.
    pub statistics: Matrix,
}

#[derive(Clone, Copy, Debug)]
pub struct AttentionGradients {
    /// Shaped like `out`.
    pub d_out: Matrix,
    /// Shaped like `qkv`.
    pub d_qkv: Matrix,
    /// Shaped like `statistics`; overwritten.
    pub scratch: Matrix,
}

/// Attention of the last `T` tokens of one sequence of `S`, each to itself and those before. It reads no tree.
#[derive(Clone, Copy, Debug)]
pub struct CachedAttention {
    pub shape: AttentionShape,
    /// As in [`Attention`].
    pub slopes: Option<Matrix>,
    /// act `[T, query_heads * head_size]`
    pub queries: Matrix,
    /// act `[S, kv_heads * head_size]`, already rotated, and ending with the queries' own.
    pub keys: Matrix,
    /// Shaped like `keys`.
    pub values: Matrix,
    /// Shaped like `queries`.
    pub out: Matrix,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nonlinearity {
    /// `x * sigmoid(x)`
    Silu,
    /// `x * (1 + erf(x / sqrt(2))) / 2`
    Gelu,
    /// `x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3))) / 2`
    GeluTanh,
}

/// `y = function(x)`; or if gated, with `x = [gate | up]`, `y = function(gate) * up`.
#[derive(Clone, Copy, Debug)]
pub struct Activation {
    pub function: Nonlinearity,
    pub gated: bool,
    /// act `[T, F]`; `[T, 2F]` if gated.
    pub x: Matrix,
    /// act `[T, F]`
    pub y: Matrix,
}

/// The tokens that rows of logits should predict. A row shared by several sequences has several.
#[derive(Clone, Copy, Debug)]
pub struct Targets {
    /// u32 `[rows + 1, 1]`: row `i` has the targets `starts[i]..starts[i + 1]`, at least one.
    /// `starts[0]` need not be 0.
    pub starts: Matrix,
    /// u32 `[targets, 1]`
    pub tokens: Matrix,
}

/// Each target's negative log-likelihood, and the gradient of `weight` times their weighted sum.
#[derive(Clone, Copy, Debug)]
pub struct CrossEntropy {
    /// f32 `[rows, vocabulary]`
    pub logits: Matrix,
    pub targets: Targets,
    pub weight: f32,
    /// f32, shaped like `targets.tokens` and dense, of either sign. Without them each is 1.
    pub target_weights: Option<Matrix>,
    /// f32 `[targets, 2]`, dense: the loss, and 1 if the target is the row's first largest logit, else 0.
    /// Only these rows' targets are written.
    pub scores: Matrix,
    /// act `[rows, vocabulary]`. The columns up to the next multiple of 8 exist in both matrices;
    /// here they are zeroed.
    pub d_logits: Option<Matrix>,
}

/// Which side of [`Backend::move_rows`](crate::Backend::move_rows) is indexed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowMove {
    /// `to[i] = from[index[i]]`
    Gather,
    /// `to[index[i]] = from[i]`, and every other row of `to` is zeroed. Indices rise strictly.
    Scatter,
}

/// One step of PyTorch's `clip_grad_norm_` and `AdamW`, which leaves the gradients zero.
///
/// With `g = gradients * unscale`, the norm of `g` goes to `norm`. If that is not finite, the parameters and moments
/// stay as they were. Otherwise `g` is multiplied by `min(1, max_norm / (norm + 1e-6))` and applied.
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    /// Each f32 `[1, parameters]`, a multiple of 8.
    pub parameters: Matrix,
    pub gradients: Matrix,
    /// The step uses the new moments before they are rounded to this.
    pub moments: MomentFormat,
    /// Each a [`MomentFormat::matrix`].
    pub first_moment: Matrix,
    pub second_moment: Matrix,
    /// f32 `[1, 1]`
    pub norm: Matrix,
    /// From 1.
    pub step: u64,
    pub learning_rate: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub epsilon: f64,
    pub weight_decay: f64,
    /// Infinity turns clipping off.
    pub max_norm: f32,
    pub unscale: f32,
}

impl AdamW {
    /// `[decay, step_size, second_correction]` in
    /// `p = p * decay - step_size * m / (sqrt(v) / second_correction + epsilon)`.
    pub fn factors(&self) -> [f32; 3] {
        let correction = |beta: f64| 1.0 - beta.powf(self.step as f64);
        let decay = 1.0 - self.learning_rate * self.weight_decay;
        [decay, self.learning_rate / correction(self.beta1), correction(self.beta2).sqrt()].map(|factor| factor as f32)
    }
}
