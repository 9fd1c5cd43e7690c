use crate::{
    Activation, AdamW, Attention, AttentionGradients, BufferId, CachedAttention, CrossEntropy, Embed, Linear,
    LinearBackward, LinearId, LinearShape, LinearWeights, Matrix, Norm, NormBackward, OutputNorm, Place, Precision,
    Profile, Reservation, Result, Rope, RowMove, Sizes, TokenTree,
};

/// The memory of an open device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// Device memory that an idle device has.
    pub total_bytes: usize,
    /// Device memory that can still be allocated.
    pub free_bytes: usize,
}

/// One device, opened at one precision.
///
/// Operations take effect in the order of their calls, but may still be running on return: only `read` waits.
/// Their results depend on the operands alone, bit for bit: not on threads, timing or what ran before.
/// Operands that break an operation's contract are a bug in the caller, and panic. No operand is empty.
pub trait Backend {
    fn sizes(&self) -> &dyn Sizes;
    fn precision(&self) -> Precision {
        self.sizes().precision()
    }
    fn capacity(&self) -> Result<Capacity>;

    /// Zeroed, and aligned to 256 bytes.
    fn allocate(&mut self, bytes: usize, place: Place) -> Result<BufferId>;
    fn free(&mut self, buffer: BufferId) -> Result<()>;
    /// `bytes` holds the matrix's rows without gaps, and may be dropped on return.
    fn write(&mut self, to: Matrix, bytes: &[u8]) -> Result<()>;
    fn read(&mut self, from: Matrix, bytes: &mut [u8]) -> Result<()>;
    /// Between matrices of one shape and type, in either place.
    fn copy(&mut self, from: Matrix, to: Matrix) -> Result<()>;
    fn zero(&mut self, to: Matrix) -> Result<()>;
    /// Between matrices of one width and type. `index` is u32 `[rows, 1]`.
    fn move_rows(&mut self, kind: RowMove, index: Matrix, from: Matrix, to: Matrix) -> Result<()>;

    fn load_linear(&mut self, shape: &LinearShape, weights: LinearWeights) -> Result<LinearId>;
    /// Sizes private scratch memory for the loaded layers, replacing any earlier.
    /// It comes before the operations below, which allocate nothing.
    fn reserve(&mut self, reservation: Reservation) -> Result<()>;
    /// Gives every loaded layer its adapter from `parameters`, f32 `[1, parameters]`. Due whenever they change.
    fn set_adapter(&mut self, parameters: Matrix) -> Result<()>;
    /// Sets the tree for the `embed`, `rope` and `attention` calls that follow.
    fn set_tree(&mut self, tree: &TokenTree) -> Result<()>;

    fn embed(&mut self, op: Embed) -> Result<()>;
    fn linear(&mut self, op: Linear) -> Result<()>;
    fn linear_backward(&mut self, op: LinearBackward) -> Result<()>;
    fn norm(&mut self, op: Norm) -> Result<()>;
    fn norm_backward(&mut self, op: NormBackward) -> Result<()>;
    fn output_norm(&mut self, op: OutputNorm) -> Result<()>;
    /// `op.y` is the output's gradient here, and is replaced with that of `op.x`.
    fn output_norm_backward(&mut self, op: OutputNorm) -> Result<()>;
    fn rope(&mut self, op: Rope) -> Result<()>;
    /// `op.qk` is the gradient here.
    fn rope_backward(&mut self, op: Rope) -> Result<()>;
    fn attention(&mut self, op: Attention) -> Result<()>;
    /// `op` is as forward left it.
    fn attention_backward(&mut self, op: Attention, gradients: AttentionGradients) -> Result<()>;
    fn cached_attention(&mut self, op: CachedAttention) -> Result<()>;
    fn activation(&mut self, op: Activation) -> Result<()>;
    /// `op.y` is the output's gradient here, and `op.x` is replaced with its own.
    fn activation_backward(&mut self, op: Activation) -> Result<()>;
    fn cross_entropy(&mut self, op: CrossEntropy) -> Result<()>;
    fn adamw(&mut self, op: AdamW) -> Result<()>;

    /// Times every kernel from now on, which may slow them.
    fn start_profile(&mut self);
    /// The times since `start_profile`, which this ends.
    fn finish_profile(&mut self) -> Result<Profile>;
}
