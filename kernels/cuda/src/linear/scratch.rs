//! Memory that all layers share, for the forms that FP8, quantized weights and dropout need for a moment.

use luthier_kernels::{DType, LinearShape, Matrix, Precision, Result, Storage};

use super::adapter::Adapter;
use super::dropout::{self, Dropout};
use super::fp8::{self, Fp8Matrix};
use super::layer::{Folded, runs_in_fp8};
use super::lora;
use crate::carver::Carver;
use crate::gpu::Gpu;

/// A part is absent where no layer needs it.
#[derive(Clone, Copy, Debug)]
pub struct Scratch {
    /// The rounded activations, and an f32 row for their maxima.
    fp8: Option<(Fp8Matrix, Matrix)>,
    /// An act row, as long as the largest quantized layer when it is expanded.
    expanded: Option<Matrix>,
    masked: Option<Matrix>,
}

const STALE: &str = "a layer was loaded after `reserve`";

impl Scratch {
    pub fn carve(carver: &mut Carver, tokens: usize, layers: &[LinearShape], precision: Precision) -> Self {
        let in_fp8 = layers.iter().filter(|shape| runs_in_fp8(shape, precision));
        let fp8 = in_fp8.clone().map(|shape| shape.inputs.max(shape.outputs)).max().map(|widest| {
            let counts = in_fp8.flat_map(|shape| &shape.lora).map(|lora| lora::maxima_count(lora, tokens));
            let maxima = carver.take(DType::F32, 1, counts.fold(fp8::MAXIMA_COUNT, usize::max));
            (Fp8Matrix::carve(carver, tokens, widest), maxima)
        });
        let act = precision.activation();
        let quantized = layers.iter().filter(|shape| !matches!(shape.storage, Storage::Dense(_)));
        let bytes = quantized.map(|shape| Carver::measure(|carver| Folded::carve(carver, shape, act))).max();
        let expanded = bytes.map(|bytes| carver.take(act, 1, bytes / act.size()));
        Self { fp8, expanded, masked: dropout::carve(carver, tokens, layers, act) }
    }

    /// None where nothing is dropped.
    pub fn dropout(self, adapter: Option<&Adapter>, keys: Option<Matrix>) -> Option<Dropout<'_>> {
        let (adapter, keys) = adapter.filter(|adapter| adapter.lora.dropout > 0.0).zip(keys)?;
        Some(Dropout { adapter, keys, room: self.masked.expect(STALE) })
    }

    /// Where a projection may leave its operand's maxima.
    pub fn room_for_maxima(self) -> Option<Matrix> {
        self.fp8.map(|(_, maxima)| maxima)
    }

    /// `known` are the matrix's maxima, if a projection found them on its way.
    pub fn quantize(self, gpu: &mut Gpu, matrix: Matrix, known: Option<Matrix>) -> Result<Fp8Matrix> {
        let (operand, room) = self.fp8.expect(STALE);
        let maxima = known.map_or_else(|| fp8::find_maxima(gpu, matrix, room), Ok)?;
        operand.quantize(gpu, matrix, maxima)
    }

    pub fn room_to_expand(self, shape: &LinearShape) -> Folded {
        let room = self.expanded.expect(STALE);
        Carver::within(room, |carver| Folded::carve(carver, shape, room.dtype))
    }
}
