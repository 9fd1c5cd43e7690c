//! LoRA dropout. Each part has a mask `m` of its own, so it runs as an adapter by itself, on a masked copy of a band
//! of rows. Its share of `dx`, `m * (dy scale B A)`, cannot join the frozen product, and is added afterwards.

use std::ops::Range;

use luthier_kernels::{DType, LinearBackward, LinearShape, Lora, Mask, Matrix, Result};

use super::adapter::{Adapter, GROUP};
use super::lora;
use super::product::{Output, times};
use crate::carver::Carver;
use crate::gpu::{Gpu, Work};
use crate::ops::{chunks, expect_dense};
use crate::program::Target;
use crate::{Argument, Entry, Program};

const DROPOUT: Entry = Entry::new("dropout", 256, 0);
/// Rows that are masked at a time, so that scratch memory does not grow with a pass.
const BAND_ROWS: usize = 2048;

pub fn program(target: Target) -> Program {
    target.program("dropout.cu", &[], &[DROPOUT])
}

/// Room for a band of any layer's input and one part's margin, if any layer has dropout.
pub fn carve(carver: &mut Carver, tokens: usize, layers: &[LinearShape], act: DType) -> Option<Matrix> {
    let width = |shape: &LinearShape| {
        shape
            .lora
            .as_ref()
            .filter(|lora| lora.dropout > 0.0)
            .map(|lora| shape.inputs + lora.rank.next_multiple_of(GROUP))
    };
    layers.iter().filter_map(width).max().map(|widest| carver.take(act, tokens.min(BAND_ROWS), widest))
}

/// The masks of one operation.
#[derive(Clone, Copy)]
pub struct Dropout<'a> {
    pub adapter: &'a Adapter,
    pub keys: Matrix,
    pub room: Matrix,
}

/// One part over one band.
struct Piece {
    rows: Range<usize>,
    /// The part as an adapter of its own.
    adapter: Adapter,
    /// Its columns of the margin.
    ranks: Range<usize>,
    keys: Matrix,
    /// `[rows, K]`, with a margin for the part.
    room: Matrix,
}

impl Dropout<'_> {
    /// Puts `(m * x) A^T` in the margin of `x`.
    pub fn project_input(self, gpu: &mut Gpu, x: Matrix) -> Result<()> {
        self.pieces(x.rows).try_for_each(|piece| {
            piece.mask(gpu, x.slice_rows(piece.rows.clone()), piece.room, false)?;
            lora::project_input(gpu, &piece.adapter, piece.room, None)?;
            gpu.copy(lora::margin_of(piece.room, &piece.adapter), piece.margin_of(x))
        })
    }

    /// Adds to the gradients of A and B. Both margins hold their projections.
    pub fn add_gradients(self, gpu: &mut Gpu, op: LinearBackward) -> Result<()> {
        self.pieces(op.x.rows).try_for_each(|piece| {
            piece.mask(gpu, op.x.slice_rows(piece.rows.clone()), piece.room, false)?;
            gpu.copy(piece.margin_of(op.x), lora::margin_of(piece.room, &piece.adapter))?;
            // With the earlier parts' columns counted as outputs, the margin starts at this part's.
            let dy = op.dy.slice_rows(piece.rows.clone()).with_margin(piece.ranks.start);
            lora::add_gradients(gpu, &piece.adapter, LinearBackward { x: piece.room, dy, ..op })
        })
    }

    /// Adds the adapter's share to `dx`.
    pub fn add_input_gradient(self, gpu: &mut Gpu, dy: Matrix, dx: Matrix) -> Result<()> {
        self.pieces(dx.rows).try_for_each(|piece| {
            times(gpu, "lora_expand", piece.margin_of(dy), piece.adapter.a, Output::replace(piece.room))?;
            piece.mask(gpu, piece.room, dx.slice_rows(piece.rows.clone()), true)
        })
    }

    fn pieces(self, tokens: usize) -> impl Iterator<Item = Piece> {
        expect_dense(self.keys, DType::U32, tokens, 1);
        let Adapter { lora, a, b, b_transposed } = self.adapter;
        let width = lora.rank.next_multiple_of(GROUP);
        (0..tokens).step_by(BAND_ROWS).flat_map(move |start| {
            lora.parts.iter().enumerate().map(move |(index, part)| {
                let (rows, ranks) = (start..tokens.min(start + BAND_ROWS), index * width..(index + 1) * width);
                let adapter = Adapter {
                    lora: Lora { parts: vec![part.clone()], ..*lora },
                    a: a.slice_rows(ranks.clone()),
                    b: b.slice_cols(ranks.clone()),
                    b_transposed: b_transposed.slice_rows(ranks.clone()),
                };
                let (keys, room) = (self.keys.slice_rows(rows.clone()), self.room.first_rows(rows.len()));
                Piece { rows, adapter, ranks, keys, room: room.slice_cols(0..a.cols) }
            })
        })
    }
}

impl Piece {
    fn margin_of(&self, wide: Matrix) -> Matrix {
        let columns = wide.cols + self.ranks.start..wide.cols + self.ranks.end;
        wide.slice_rows(self.rows.clone()).with_margin(self.ranks.end).slice_cols(columns)
    }

    /// `to = m * from`, plus what it held if `add`.
    fn mask(&self, gpu: &mut Gpu, from: Matrix, to: Matrix, add: bool) -> Result<()> {
        let Mask { salt, threshold, scale } = Mask::new(&self.adapter.lora, &self.adapter.lora.parts[0]);
        let row_chunks = chunks(to.cols, 8);
        let count = to.rows * row_chunks;
        let [salt, stride, threshold] = [salt, Mask::STRIDE, threshold].map(|word| Argument::Int(word.cast_signed()));
        let arguments = [
            gpu.rows(from),
            gpu.rows(to),
            gpu.pointer(self.keys),
            salt,
            stride,
            threshold,
            scale.into(),
            add.into(),
            count.into(),
            row_chunks.into(),
        ];
        let work = Work::bytes((2 + usize::from(add)) * to.bytes());
        gpu.run(DROPOUT, [count.div_ceil(DROPOUT.threads), 1, 1], &arguments, work)
    }
}
