//! How a frozen layer lies in device memory, and how it gets there.

use luthier_kernels::{DType, HostMatrix, LinearShape, LinearWeights, Matrix, Precision, Result, Storage};
use rayon::prelude::*;

use super::adapter::{Adapter, padded_ranks};
use super::fp8::{self, Fp8Matrix};
use super::quantized::Quantized;
use crate::carver::Carver;
use crate::gpu::Gpu;

/// Weights of another type are converted this many elements at a time on each thread.
const CONVERSION_ELEMENTS: usize = 1 << 20;

/// `[[W, scale B], [A, 0]]`, `[N + P, K + P]`. Its upper rows make the whole of forward one product with
/// `[x | x A^T]`, and its left columns the whole of backward one product with `[dy | dy scale B]`.
#[derive(Clone, Copy, Debug)]
pub struct Folded {
    pub upper: Matrix,
    pub left: Matrix,
}

impl Folded {
    pub fn carve(carver: &mut Carver, shape: &LinearShape, act: DType) -> Self {
        let p = shape.lora.as_ref().map_or(0, padded_ranks);
        let all = carver.take(act, shape.outputs + p, shape.inputs + p);
        Self { upper: all.first_rows(shape.outputs), left: all.slice_cols(0..shape.inputs) }
    }

    pub fn weights(self) -> Matrix {
        self.left.first_rows(self.upper.rows)
    }

    pub fn a(self) -> Matrix {
        self.left.slice_rows(self.upper.rows..self.left.rows)
    }

    pub fn b(self) -> Matrix {
        self.upper.slice_cols(self.left.cols..self.upper.cols)
    }
}

#[derive(Clone, Debug)]
pub enum Frozen {
    Dense(Folded),
    /// Expanded into a [`Folded`] in scratch memory before each product.
    Quantized(Quantized),
    /// W and its transpose. The adapter stays in bf16, and has products of its own.
    Fp8 {
        weights: Fp8Matrix,
        transposed: Fp8Matrix,
    },
}

#[derive(Clone, Debug)]
pub struct Layer {
    pub shape: LinearShape,
    pub frozen: Frozen,
    pub adapter: Option<Adapter>,
    /// act `[1, N]`; f32 for a head.
    pub bias: Option<Matrix>,
}

pub fn runs_in_fp8(shape: &LinearShape, precision: Precision) -> bool {
    precision == Precision::Fp8 && !shape.is_head
}

impl Layer {
    /// With room for a bias, of which a shape says nothing.
    pub fn carve(carver: &mut Carver, shape: &LinearShape, precision: Precision) -> Self {
        let (act, n, k) = (precision.activation(), shape.outputs, shape.inputs);
        let p = shape.lora.as_ref().map_or(0, padded_ranks);
        let frozen = match (shape.storage, runs_in_fp8(shape, precision)) {
            (Storage::Dense(_), false) => Frozen::Dense(Folded::carve(carver, shape, act)),
            (Storage::Dense(_), true) => {
                let weights = Fp8Matrix::carve(carver, n, k);
                Frozen::Fp8 { weights, transposed: weights.carve_transpose(carver, k) }
            }
            (_, in_fp8) => {
                assert!(!in_fp8 && !shape.is_head, "{shape:?} cannot be quantized in {precision:?}");
                Frozen::Quantized(Quantized::carve(carver, shape))
            }
        };
        let (a, b) = match frozen {
            Frozen::Dense(folded) => (folded.a(), folded.b()),
            _ => (carver.take(act, p, k), carver.take(act, n, p)),
        };
        let adapter = shape.lora.clone().map(|lora| Adapter { lora, a, b, b_transposed: carver.take(act, p, n) });
        let bias = Some(carver.take(if shape.is_head { DType::F32 } else { act }, 1, n));
        Self { shape: shape.clone(), frozen, adapter, bias }
    }

    pub fn load(gpu: &mut Gpu, shape: &LinearShape, weights: LinearWeights, precision: Precision) -> Result<Self> {
        let (buffer, mut layer) = Carver::allocate(gpu, |carver| Self::carve(carver, shape, precision))?;
        if let Err(error) = layer.fill(gpu, weights) {
            gpu.free(buffer)?;
            return Err(error);
        }
        Ok(layer)
    }

    fn fill(&mut self, gpu: &mut Gpu, source: LinearWeights) -> Result<()> {
        let (n, k) = (self.shape.outputs, self.shape.inputs);
        match source.bias {
            Some(bias) => upload(gpu, &[HostMatrix::from_f32(1, n, bias)], self.bias.expect("carved"))?,
            None => self.bias = None,
        }
        match self.frozen {
            Frozen::Dense(folded) => upload(gpu, source.blocks.floats(&self.shape), folded.weights()),
            Frozen::Quantized(ref mut weights) => weights.fill(gpu, &self.shape, source.blocks),
            Frozen::Fp8 { weights, transposed } => {
                let (buffer, (staged, room)) = Carver::allocate(gpu, |carver| {
                    (carver.take(DType::Bf16, n, k), carver.take(DType::F32, 1, fp8::MAXIMA_COUNT))
                })?;
                upload(gpu, source.blocks.floats(&self.shape), staged)?;
                let maxima = fp8::find_maxima(gpu, staged, room)?;
                weights.quantize(gpu, staged, maxima)?.transpose(gpu, transposed)?;
                gpu.free(buffer)
            }
        }
    }
}

/// Writes `blocks`, stacked by rows, as `to`'s type. The host holds no more than a few converted pieces at once.
fn upload(gpu: &mut Gpu, blocks: &[HostMatrix], to: Matrix) -> Result<()> {
    let pieces = blocks.iter().flat_map(|&block| {
        let rows = if block.dtype == to.dtype { block.rows } else { CONVERSION_ELEMENTS.div_ceil(block.cols) };
        (0..block.rows).step_by(rows).map(move |row| block.slice_rows(row..block.rows.min(row + rows)))
    });
    let mut row = 0;
    for batch in pieces.collect::<Vec<_>>().chunks(rayon::current_num_threads()) {
        let converted: Vec<_> = batch.par_iter().map(|piece| piece.to_bytes(to.dtype)).collect();
        for (piece, bytes) in batch.iter().zip(converted) {
            gpu.write(to.slice_rows(row..row + piece.rows), &bytes)?;
            row += piece.rows;
        }
    }
    Ok(())
}
