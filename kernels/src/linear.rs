//! Frozen linear layers and the adapters on them.

use std::borrow::Cow;
use std::ops::Range;

use crate::{DType, HostMatrix, Nf4Matrix};

/// A frozen layer in the back end's own packing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinearId(pub usize);

/// One adapted projection of a possibly fused layer: `y[:, outputs] += scale * (x A^T) B^T`.
///
/// Offsets count f32 elements of the flat parameter vector, and are multiples of 8.
#[derive(Clone, Debug, PartialEq)]
pub struct LoraPart {
    /// Both ends are multiples of 8. Parts are in order and do not overlap, but may leave gaps.
    pub outputs: Range<usize>,
    /// A is `[R, K]`, dense.
    pub a_offset: usize,
    /// B is `[outputs.len(), R]`, dense.
    pub b_offset: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    /// Any rank from 1 to [`Lora::MAX_RANK`].
    pub rank: usize,
    pub scale: f32,
    /// From 0 to below 1: the share of each part's inputs that its [`Mask`](crate::Mask) drops, where an operation
    /// has keys.
    pub dropout: f32,
    /// One to three parts. Each part's A directly follows the one before, so together they are `[parts * R, K]`.
    pub parts: Vec<LoraPart>,
}

impl Lora {
    pub const MAX_RANK: usize = 512;
}

/// How a layer's frozen weights are kept. A head is never quantized, and nothing is in FP8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// At the back end's precision. The type is the one that the weights are expected to come in, and serves only
    /// to predict memory where a back end keeps them narrower than its precision.
    Dense(DType),
    /// An [`Nf4Matrix`] with double quantization for each block, of which there are at most three.
    Nf4,
    /// The same with plain scales. Only for [`Blocks::Nf4`].
    Nf4Plain,
    /// An [`Int8Matrix`](crate::Int8Matrix) for each of at most three blocks. Activations are not quantized.
    Int8,
}

/// All that a layer's memory needs depend on.
#[derive(Clone, Debug, PartialEq)]
pub struct LinearShape {
    /// `K`, a multiple of 8.
    pub inputs: usize,
    /// `N`, a multiple of 8 unless `is_head`.
    pub outputs: usize,
    pub storage: Storage,
    pub lora: Option<Lora>,
    /// The output head: it writes f32, has no adapter, never runs in FP8, and can serve `embed`.
    pub is_head: bool,
}

/// Stacked by rows, they are W, `[N, K]`.
#[derive(Clone, Copy, Debug)]
pub enum Blocks<'a> {
    /// Any float type. They are quantized while loading, if the storage asks for it.
    Float(&'a [HostMatrix<'a>]),
    /// Each with the layer's own [`Nf4Matrix::storage`].
    Nf4(&'a [Nf4Matrix]),
}

impl<'a> Blocks<'a> {
    /// For a layer that is not kept in four bits.
    pub fn floats(self, shape: &LinearShape) -> &'a [HostMatrix<'a>] {
        let Self::Float(blocks) = self else { panic!("{shape:?} cannot take 4-bit weights") };
        assert_eq!(blocks.iter().map(|block| block.rows).sum::<usize>(), shape.outputs);
        assert!(blocks.iter().all(|block| block.cols == shape.inputs));
        blocks
    }

    /// For a layer that is.
    pub fn to_nf4(self, shape: &LinearShape) -> Cow<'a, [Nf4Matrix]> {
        let blocks: Cow<[Nf4Matrix]> = match self {
            Self::Float(blocks) => blocks.iter().map(|&block| Nf4Matrix::quantize(block)).collect(),
            Self::Nf4(blocks) => blocks.into(),
        };
        assert_eq!(blocks.iter().map(|block| block.rows).sum::<usize>(), shape.outputs);
        assert!(blocks.iter().all(|block| block.cols == shape.inputs && block.storage() == shape.storage));
        assert!(blocks.len() <= 3 && blocks.iter().all(Nf4Matrix::is_whole));
        blocks
    }
}

#[derive(Clone, Copy, Debug)]
pub struct LinearWeights<'a> {
    pub blocks: Blocks<'a>,
    /// `[N]`
    pub bias: Option<&'a [f32]>,
}
