use luthier_kernels::{DType, LinearShape, Matrix, Precision, Reservation, Saturation, Sizes};

use crate::carver::Carver;
use crate::device::OVERHEAD_BYTES;
use crate::linear::{self, Layer, adapter};
use crate::{attention, ops};

/// Memory depends on the precision alone, and is the same on every card that has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CudaSizes {
    pub precision: Precision,
    /// Only for [`Sizes::saturation`].
    pub multiprocessors: usize,
}

impl CudaSizes {
    /// For a card that is not at hand. It saturates as those from an A10 to an A100 do.
    pub const fn typical(precision: Precision) -> Self {
        Self { precision, multiprocessors: 64 }
    }
}

/// Private memory, besides attention's.
#[derive(Clone, Copy)]
pub(crate) struct Scratch {
    pub adapter_table: Matrix,
    pub adamw: ops::adamw::Scratch,
    pub linear: linear::Scratch,
}

impl Scratch {
    pub fn carve(carver: &mut Carver, tokens: usize, layers: &[LinearShape], precision: Precision) -> Self {
        let parts: usize = layers.iter().flat_map(|shape| &shape.lora).map(|lora| lora.parts.len()).sum();
        Self {
            adapter_table: carver.take(DType::U32, 1, parts * adapter::RECORD_WORDS),
            adamw: ops::adamw::Scratch::carve(carver),
            linear: linear::Scratch::carve(carver, tokens, layers, precision),
        }
    }
}

impl Sizes for CudaSizes {
    fn precision(&self) -> Precision {
        self.precision
    }

    fn separate_host_memory(&self) -> bool {
        true
    }

    fn saturation(&self) -> Saturation {
        // A row of tiles for every multiprocessor, so that even a narrow product leaves none idle.
        let tokens = 128 << self.multiprocessors.ilog2();
        Saturation { tokens, logit_rows: tokens / 8 }
    }

    fn overhead_bytes(&self) -> usize {
        OVERHEAD_BYTES
    }

    fn margin(&self, shape: &LinearShape) -> usize {
        linear::margin(shape, self.precision.activation())
    }

    fn linear_bytes(&self, shape: &LinearShape) -> usize {
        Carver::measure(|carver| Layer::carve(carver, shape, self.precision))
    }

    fn scratch_bytes(&self, Reservation { tokens, .. }: Reservation, layers: &[LinearShape]) -> usize {
        Carver::measure(|carver| Scratch::carve(carver, tokens, layers, self.precision))
            + attention::scratch_bytes(tokens)
    }
}
