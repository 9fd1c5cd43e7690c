//! How AdamW's moments are kept.

use crate::{BufferId, Codebook, DType, Matrix};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    First,
    Second,
}

impl Moment {
    pub fn codebook(self) -> &'static Codebook {
        match self {
            Self::First => Codebook::signed(),
            Self::Second => Codebook::unsigned(),
        }
    }
}

/// In either format, a moment of zero bytes holds zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MomentFormat {
    F32,
    /// bitsandbytes' 8 bits: a byte of [`Moment::codebook`] for each parameter, then an f32 scale for each
    /// [`Self::BLOCK`] of them. Decoding and encoding again can change it, so an exact resume needs these bytes.
    Blockwise,
}

impl MomentFormat {
    pub const BLOCK: usize = 256;

    /// Of one moment. `parameters` is a multiple of 8.
    pub const fn bytes(self, parameters: usize) -> usize {
        match self {
            Self::F32 => 4 * parameters,
            Self::Blockwise => parameters + 4 * parameters.div_ceil(Self::BLOCK),
        }
    }

    /// One moment as [`AdamW`](crate::AdamW) takes it. `offset` is a multiple of 16.
    pub const fn matrix(self, buffer: BufferId, offset: usize, parameters: usize) -> Matrix {
        let dtype = if matches!(self, Self::F32) { DType::F32 } else { DType::U32 };
        Matrix::dense(buffer, offset, dtype, 1, self.bytes(parameters) / 4)
    }

    pub fn encode(self, moment: Moment, values: &[f32]) -> Vec<u8> {
        if self == Self::F32 {
            return bytemuck::cast_slice(values).to_vec();
        }
        let mut bytes = vec![0; self.bytes(values.len())];
        let (codes, scales) = bytes.split_at_mut(values.len());
        let blocks = values.chunks(Self::BLOCK).zip(codes.chunks_mut(Self::BLOCK));
        for ((values, codes), scale) in blocks.zip(scales.as_chunks_mut().0) {
            *scale = moment.codebook().encode(values, codes).to_le_bytes();
        }
        bytes
    }

    pub fn decode(self, moment: Moment, bytes: &[u8], parameters: usize) -> Vec<f32> {
        assert_eq!(bytes.len(), self.bytes(parameters));
        if self == Self::F32 {
            return bytemuck::pod_collect_to_vec(bytes);
        }
        let (book, (codes, scales)) = (moment.codebook(), bytes.split_at(parameters));
        let blocks = codes.chunks(Self::BLOCK).zip(scales.as_chunks().0.iter().copied().map(f32::from_le_bytes));
        blocks.flat_map(|(codes, scale)| codes.iter().map(move |&code| book.decode(code, scale))).collect()
    }
}
