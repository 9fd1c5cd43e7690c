//! The boundary between the engine and a device. It knows no model.
//!
//! Shapes in comments: `T` tokens of a pass, `K` input and `N` output features, `R` LoRA rank.

mod backend;
mod codebook;
mod dropout;
mod error;
mod host;
mod int8;
mod linear;
mod matrix;
mod moments;
mod nf4;
mod ops;
mod profile;
mod sizes;
mod tree;

pub use backend::{Backend, Capacity};
pub use codebook::Codebook;
pub use dropout::Mask;
pub use error::{Error, Result};
pub use host::HostMatrix;
pub use int8::Int8Matrix;
pub use linear::{Blocks, LinearId, LinearShape, LinearWeights, Lora, LoraPart, Storage};
pub use matrix::{BufferId, DType, Matrix, Place, Precision};
pub use moments::{Moment, MomentFormat};
pub use nf4::{Nf4Matrix, Nf4Scales};
pub use ops::{
    Activation, AdamW, Attention, AttentionGradients, AttentionShape, CachedAttention, CrossEntropy, Embed, HeadNorm,
    Linear, LinearBackward, Nonlinearity, Norm, NormBackward, NormKind, OutputNorm, Rope, RowMove, Targets,
};
pub use profile::{KernelTime, Profile};
pub use sizes::{Reservation, Saturation, Sizes};
pub use tree::TokenTree;

#[cfg(test)]
mod tests;
