//! Weights in eight bits with a scale for each row, with the values of bitsandbytes' LLM.int8().

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use crate::HostMatrix;
use crate::codebook::largest_magnitude;

/// Element `(row, col)` is `codes[row * cols + col] * scales[row]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Int8Matrix {
    pub cols: usize,
    pub codes: Vec<i8>,
    /// A row's largest magnitude, over 127.
    pub scales: Vec<f32>,
}

impl Int8Matrix {
    /// On every core. As in bitsandbytes, the weights are first rounded to f16.
    pub fn quantize(weights: HostMatrix) -> Self {
        let mut codes = vec![0; weights.rows * weights.cols];
        let rows = codes.par_chunks_mut(weights.cols).enumerate();
        let scales = rows.map(|(row, codes)| {
            let mut values = weights.slice_rows(row..row + 1).to_f32();
            let mut halves = vec![f16::ZERO; values.len()];
            halves.convert_from_f32_slice(&values);
            halves.convert_to_f32_slice(&mut values);
            let largest = largest_magnitude(&values);
            let factor = if largest > 0.0 { largest.recip() * 127.0 } else { 0.0 };
            // Adding 1.5 * 2^23 leaves the nearest integer, ties to even, in the lowest bits.
            let round = |value: f32| (value + 12_582_912.0).to_bits() as i8;
            codes.iter_mut().zip(values).for_each(|(code, value)| *code = round(value * factor));
            largest / 127.0
        });
        let scales = scales.collect();
        Self { cols: weights.cols, codes, scales }
    }

    /// The values of some rows, which a back end then rounds to its activations' type.
    pub fn dequantize(&self, rows: Range<usize>) -> Vec<f32> {
        let codes = self.codes[rows.start * self.cols..].chunks(self.cols);
        codes
            .zip(&self.scales[rows])
            .flat_map(|(codes, scale)| codes.iter().map(move |&code| f32::from(code) * scale))
            .collect()
    }
}
