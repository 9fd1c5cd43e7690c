use luthier_kernels::{LinearShape, Precision, Reservation, Saturation, Sizes};

use crate::ops::{attention, linear};
use crate::simd::Word;

/// The same for every instruction set and number of threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuSizes {
    pub precision: Precision,
}

impl Sizes for CpuSizes {
    fn precision(&self) -> Precision {
        self.precision
    }

    fn separate_host_memory(&self) -> bool {
        false
    }

    fn saturation(&self) -> Saturation {
        // These shape the sums, so they must not follow the number of threads.
        Saturation { tokens: 768, logit_rows: 192 }
    }

    fn overhead_bytes(&self) -> usize {
        0
    }

    fn margin(&self, shape: &LinearShape) -> usize {
        linear::margin(shape)
    }

    fn linear_bytes(&self, shape: &LinearShape) -> usize {
        linear::expected_bytes(shape, self.precision.activation())
    }

    fn scratch_bytes(&self, Reservation { tokens, attention }: Reservation, layers: &[LinearShape]) -> usize {
        let act = self.precision.activation();
        let per_word = size_of::<Word>() / act.size();
        let attention = attention::scratch_bytes(tokens, attention.kv_heads, attention.head_size, per_word);
        layers.iter().map(|shape| linear::scratch_bytes(tokens, shape, act)).fold(attention, usize::max)
    }
}
