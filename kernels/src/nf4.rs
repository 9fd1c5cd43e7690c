//! QLoRA's 4-bit NormalFloat, in the layout and with the values of bitsandbytes.

use std::ops::Range;

use rayon::prelude::*;

use crate::codebook::{inverse, largest_magnitude};
use crate::{Codebook, HostMatrix, Storage};

/// One module's weights. Element `i`, counted row by row, is `VALUES[code i] * scale(i / BLOCK)`.
///
/// Blocks run on across rows. Rows are whole eights, so eight aligned elements always share a scale.
#[derive(Clone, Debug, PartialEq)]
pub struct Nf4Matrix {
    pub rows: usize,
    pub cols: usize,
    /// Two elements a byte, the earlier in the upper half.
    pub codes: Vec<u8>,
    pub scales: Nf4Scales,
}

/// The scale of each `BLOCK` elements.
#[derive(Clone, Debug, PartialEq)]
pub enum Nf4Scales {
    /// bitsandbytes' `absmax`.
    Plain(Vec<f32>),
    /// Double quantization: its `absmax`, `nested_absmax` and `nested_offset`.
    Double {
        /// Of [`Codebook::signed`].
        codes: Vec<u8>,
        /// For each `GROUP` blocks.
        group_scales: Vec<f32>,
        offset: f32,
    },
}

impl Nf4Matrix {
    pub const BLOCK: usize = 64;
    pub const GROUP: usize = 256;
    /// Quantiles of the normal distribution, scaled to end at -1 and 1.
    pub const VALUES: [f32; 16] = [
        -1.0,
        -0.696_192_8,
        -0.525_073_05,
        -0.394_917_5,
        -0.284_441_38,
        -0.184_773_43,
        -0.091_050_036,
        0.0,
        0.079_580_3,
        0.160_930_2,
        0.246_112_3,
        0.337_915_24,
        0.440_709_83,
        0.562_617,
        0.722_956_84,
        1.0,
    ];

    /// The numbers of bytes of `codes`, of blocks and of groups.
    pub const fn lengths(elements: usize) -> [usize; 3] {
        let blocks = elements.div_ceil(Self::BLOCK);
        [elements / 2, blocks, blocks.div_ceil(Self::GROUP)]
    }

    /// Whether every list has the length that the shape asks for.
    pub fn is_whole(&self) -> bool {
        let [code_bytes, blocks, groups] = Self::lengths(self.rows * self.cols);
        let scales_are = match &self.scales {
            Nf4Scales::Plain(scales) => scales.len() == blocks,
            Nf4Scales::Double { codes, group_scales, .. } => codes.len() == blocks && group_scales.len() == groups,
        };
        self.codes.len() == code_bytes && scales_are
    }

    pub fn storage(&self) -> Storage {
        if matches!(self.scales, Nf4Scales::Plain(_)) { Storage::Nf4Plain } else { Storage::Nf4 }
    }

    /// With double quantization, on every core. The result does not depend on their number.
    pub fn quantize(weights: HostMatrix) -> Self {
        assert!(weights.cols.is_multiple_of(8), "{} columns", weights.cols);
        let [code_bytes, blocks, _] = Self::lengths(weights.rows * weights.cols);
        let (mut codes, mut scales) = (vec![0; code_bytes], vec![0.0; blocks]);
        let (span, size) = (Self::BLOCK * Self::GROUP, weights.dtype.size());
        let spans = weights.bytes.par_chunks(span * size).zip(codes.par_chunks_mut(span / 2));
        spans.zip(scales.par_chunks_mut(Self::GROUP)).for_each(|((bytes, codes), scales)| {
            let values = HostMatrix { rows: 1, cols: bytes.len() / size, bytes, ..weights }.to_f32();
            let blocks = values.chunks(Self::BLOCK).zip(codes.chunks_mut(Self::BLOCK / 2));
            blocks.zip(scales).for_each(|((block, codes), scale)| *scale = quantize_block(block, codes));
        });

        let offset = (scales.iter().copied().map(f64::from).sum::<f64>() / blocks as f64) as f32;
        scales.iter_mut().for_each(|scale| *scale -= offset);
        let mut scale_codes = vec![0; blocks];
        let groups = scales.par_chunks(Self::GROUP).zip(scale_codes.par_chunks_mut(Self::GROUP));
        let group_scales = groups.map(|(scales, codes)| Codebook::signed().encode(scales, codes)).collect();
        let scales = Nf4Scales::Double { codes: scale_codes, group_scales, offset };
        Self { rows: weights.rows, cols: weights.cols, codes, scales }
    }

    pub fn scale(&self, block: usize) -> f32 {
        match &self.scales {
            Nf4Scales::Plain(scales) => scales[block],
            // The product is rounded before the offset is added.
            Nf4Scales::Double { codes, group_scales, offset } => {
                Codebook::signed().decode(codes[block], group_scales[block / Self::GROUP]) + offset
            }
        }
    }

    /// The values of some rows, which a back end then rounds to its activations' type.
    pub fn dequantize(&self, rows: Range<usize>) -> Vec<f32> {
        let value = |element: usize| {
            let code = self.codes[element / 2] >> if element.is_multiple_of(2) { 4 } else { 0 } & 15;
            Self::VALUES[usize::from(code)] * self.scale(element / Self::BLOCK)
        };
        (rows.start * self.cols..rows.end * self.cols).map(value).collect()
    }
}

/// Gives the block's scale.
fn quantize_block(values: &[f32], codes: &mut [u8]) -> f32 {
    let scale = largest_magnitude(values);
    let inverse = inverse(scale);
    // Counting the midpoints below each value vectorizes, where a search would not.
    let mut nearest = [0u32; Nf4Matrix::BLOCK];
    for (nearest, value) in nearest.iter_mut().zip(values) {
        let below = |pair: &[f32]| u32::from((pair[0] + pair[1]) / 2.0 < value * inverse);
        *nearest = Nf4Matrix::VALUES.windows(2).map(below).sum();
    }
    codes.iter_mut().zip(nearest.chunks(2)).for_each(|(byte, pair)| *byte = (pair[0] << 4 | pair[1]) as u8);
    scale
}
