//! What a back end's memory and speed depend on, known without a device.

use crate::{AttentionShape, LinearShape, Precision};

/// The largest pass that scratch memory must serve.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reservation {
    /// Of a tree, and of any operand.
    pub tokens: usize,
    /// Any layer's: the window makes no difference.
    pub attention: AttentionShape,
}

/// Where a device stops getting faster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Saturation {
    /// A pass larger than this runs no faster per token.
    pub tokens: usize,
    /// Nor does a larger chunk of logits.
    pub logit_rows: usize,
}

/// All that the memory plan must know of a kind of device at one precision.
pub trait Sizes {
    fn precision(&self) -> Precision;
    /// Whether [`Place::Host`](crate::Place::Host) is other memory than the device's, so that offloading to it helps.
    fn separate_host_memory(&self) -> bool;
    fn saturation(&self) -> Saturation;
    /// What opening a back end takes of an idle device's total. An open one has already left it out of its free bytes.
    fn overhead_bytes(&self) -> usize;

    /// Spare columns that a layer needs beside its input and its output's gradient: a multiple of 8,
    /// and 0 without an adapter.
    fn margin(&self, shape: &LinearShape) -> usize;
    /// Device memory that `load_linear` will take.
    fn linear_bytes(&self, shape: &LinearShape) -> usize;
    /// Device memory that `reserve` will take.
    fn scratch_bytes(&self, reservation: Reservation, layers: &[LinearShape]) -> usize;
}
