//! Frozen layers with their adapters, forward and backward. `P` is the adapter's ranks, all parts side by side.

pub mod adapter;
pub mod dropout;
pub mod fp8;
mod layer;
pub mod lora;
mod product;
pub mod quantized;
mod scratch;

use std::ops::Range;

use luthier_kernels::{BufferId, DType, Linear, LinearBackward, LinearId, LinearShape, Matrix, Result};

use self::adapter::Adapter;
use self::layer::Frozen;
pub use self::layer::Layer;
use self::product::{Output, times, times_transpose};
pub use self::scratch::Scratch;
use crate::carver::LINE_BYTES;
use crate::gpu::Gpu;
use crate::ops::{expect, rows};

/// Whole cache lines, so that rows which were aligned stay so.
pub fn margin(shape: &LinearShape, act: DType) -> usize {
    shape.lora.as_ref().map_or(0, adapter::padded_ranks).next_multiple_of(LINE_BYTES / act.size())
}

impl Layer {
    /// W of a head.
    pub fn table(&self) -> Matrix {
        match self.frozen {
            Frozen::Dense(folded) if self.shape.is_head => folded.weights(),
            _ => panic!("{:?} is not a head", self.shape),
        }
    }

    /// A head's outputs: the last few, if any, and then those in whole eights. Together they would get a slow kernel.
    fn vocabulary_spans(&self) -> impl Iterator<Item = Range<usize>> {
        let whole = self.shape.outputs / 8 * 8;
        [whole..self.shape.outputs, 0..whole].into_iter().filter(|span| !span.is_empty())
    }

    /// Forward and backward on made-up operands, for [`Gpu::rehearse`].
    pub fn rehearse(&self, gpu: &mut Gpu, buffer: BufferId, tokens: usize, scratch: Scratch) -> Result<()> {
        let (act, layer, margin) = (gpu.target.act, LinearId(0), margin(&self.shape, gpu.target.act));
        let [x, dy] = [self.shape.inputs, self.shape.outputs].map(|cols| Matrix {
            stride: cols.next_multiple_of(8) + margin,
            ..Matrix::dense(buffer, 0, act, tokens, cols)
        });
        let y = if self.shape.is_head { Matrix { dtype: DType::F32, ..dy } } else { dy };
        let gradients = Matrix::dense(buffer, 0, DType::F32, 1, usize::MAX / 8);
        let dropout_keys = Some(Matrix::dense(buffer, 0, DType::U32, tokens, 1));
        self.forward(gpu, Linear { layer, x, y, dropout_keys }, scratch)?;
        self.backward(gpu, LinearBackward { layer, x, dy, dx: Some(x), gradients, dropout_keys }, scratch)
    }

    pub fn forward(&self, gpu: &mut Gpu, op: Linear, scratch: Scratch) -> Result<()> {
        let (act, n, k) = (gpu.target.act, self.shape.outputs, self.shape.inputs);
        expect(op.x, act, op.x.rows, k);
        expect(op.y, if self.shape.is_head { DType::F32 } else { act }, op.x.rows, n);
        if self.shape.is_head {
            for span in self.vocabulary_spans() {
                let output = Output::replace(op.y.slice_cols(span.clone()));
                times_transpose(gpu, "head", op.x, self.table().slice_rows(span), output)?;
            }
            let Some(bias) = self.bias else { return Ok(()) };
            return rows::scale_and_add(gpu, op.y.padded(), 1.0, Some(bias.padded()), None);
        }
        let maxima = match (scratch.dropout(self.adapter.as_ref(), op.dropout_keys), &self.adapter) {
            (Some(dropout), _) => dropout.project_input(gpu, op.x).map(|()| None)?,
            (None, Some(adapter)) => lora::project_input(gpu, adapter, op.x, scratch.room_for_maxima())?,
            (None, None) => None,
        };
        let mut output = Output { bias: self.bias, ..Output::replace(op.y) };
        let folded = match self.frozen {
            Frozen::Dense(folded) => folded,
            Frozen::Quantized(ref weights) if op.x.rows == 1 => {
                return weights.multiply_row(gpu, op.x, self.adapter.as_ref().map(|adapter| adapter.b), output);
            }
            Frozen::Quantized(ref weights) => {
                let folded = scratch.room_to_expand(&self.shape);
                weights.expand(gpu, folded.weights(), self.adapter.as_ref().map(|adapter| [adapter.b, folded.b()]))?;
                folded
            }
            Frozen::Fp8 { weights, .. } => {
                let x = scratch.quantize(gpu, op.x, maxima)?;
                if let Some(adapter) = &self.adapter {
                    times_transpose(gpu, "lora_expand", lora::margin_of(op.x, adapter), adapter.b, output)?;
                    output = Output::add(op.y);
                }
                return x.times_transpose(gpu, "linear_fp8", weights, output);
            }
        };
        times_transpose(gpu, "linear", op.x.with_margin(folded.b().cols), folded.upper, output)
    }

    pub fn backward(&self, gpu: &mut Gpu, op: LinearBackward, scratch: Scratch) -> Result<()> {
        let (act, n, k) = (gpu.target.act, self.shape.outputs, self.shape.inputs);
        expect(op.dy, act, op.dy.rows, n);
        let (mut maxima, dropout) = (None, scratch.dropout(self.adapter.as_ref(), op.dropout_keys));
        if let Some(adapter) = &self.adapter {
            expect(op.x, act, op.dy.rows, k);
            maxima = lora::project_gradient(gpu, adapter, op.dy, scratch.room_for_maxima())?;
            match dropout {
                Some(dropout) => dropout.add_gradients(gpu, op)?,
                None => lora::add_gradients(gpu, adapter, op)?,
            }
        }
        let Some(dx) = op.dx else { return Ok(()) };
        expect(dx, act, op.dy.rows, k);
        self.input_gradient(gpu, [op.dy, dx], self.adapter.as_ref().filter(|_| dropout.is_none()), maxima, scratch)?;
        dropout.map_or(Ok(()), |dropout| dropout.add_input_gradient(gpu, op.dy, dx))
    }

    /// `dx = dy W`, with the adapter's share if one is given.
    fn input_gradient(
        &self,
        gpu: &mut Gpu,
        [dy, dx]: [Matrix; 2],
        adapter: Option<&Adapter>,
        maxima: Option<Matrix>,
        scratch: Scratch,
    ) -> Result<()> {
        let mut output = Output::replace(dx);
        if self.shape.is_head {
            return self.vocabulary_spans().try_for_each(|span| {
                let output = std::mem::replace(&mut output, Output::add(dx));
                times(gpu, "head_backward", dy.slice_cols(span.clone()), self.table().slice_rows(span), output)
            });
        }
        let folded = match self.frozen {
            Frozen::Dense(folded) => folded,
            Frozen::Quantized(ref weights) => {
                let folded = scratch.room_to_expand(&self.shape);
                weights.expand(gpu, folded.weights(), adapter.map(|adapter| [adapter.a, folded.a()]))?;
                folded
            }
            Frozen::Fp8 { transposed, .. } => {
                let rounded = scratch.quantize(gpu, dy, maxima)?;
                if let Some(adapter) = adapter {
                    times(gpu, "lora_expand", lora::margin_of(dy, adapter), adapter.a, output)?;
                    output = Output::add(dx);
                }
                return rounded.times_transpose(gpu, "linear_backward_fp8", transposed, output);
            }
        };
        let dy = dy.with_margin(adapter.map_or(0, |adapter| adapter.a.rows));
        times(gpu, "linear_backward", dy, folded.left.first_rows(dy.cols), output)
    }
}
