//! The adapter's skinny products: into the margins, and into the gradients.

use luthier_kernels::{DType, LinearBackward, Lora, Matrix, Result};

use super::adapter::{Adapter, GROUP, padded_ranks};
use super::product::{Output, times_transpose, transpose_times};
use crate::gpu::{Gpu, Work};
use crate::ops::{REDUCTION, chunks};
use crate::program::Target;
use crate::{Argument, Entry, Program};

const WARPS: usize = 8;
/// The columns that a block of `GRADIENTS` takes.
const STRIP: usize = 64;
const GRADIENTS: Entry = Entry::new("lora_gradients", 32 * WARPS, WARPS * GROUP * (STRIP + 4));
/// With the tokens that a block takes. More tokens read the adapter less often, but make fewer blocks.
const SHORT_PROJECTION: (usize, Entry) = projection(16, "lora_project_16");
const TALL_PROJECTION: (usize, Entry) = projection(64, "lora_project_64");

const fn projection(tokens: usize, name: &'static str) -> (usize, Entry) {
    (tokens, Entry::new(name, 32 * WARPS, REDUCTION + WARPS * tokens * GROUP))
}

pub fn program(target: Target) -> Program {
    target.program("lora.cu", &[], &[SHORT_PROJECTION.1, TALL_PROJECTION.1, GRADIENTS])
}

/// The most maxima that a projection of `tokens` leaves.
pub fn maxima_count(lora: &Lora, tokens: usize) -> usize {
    padded_ranks(lora) / GROUP * tokens.div_ceil(SHORT_PROJECTION.0)
}

/// The `P` columns to the right of `matrix`.
pub fn margin_of(matrix: Matrix, adapter: &Adapter) -> Matrix {
    matrix.with_margin(adapter.a.rows).slice_cols(matrix.cols..matrix.cols + adapter.a.rows)
}

/// The kernels read the wide matrix once for each group of ranks, so at a high rank cuBLASLt does better.
fn uses_library(adapter: &Adapter) -> bool {
    adapter.a.dtype == DType::F32 || (adapter.lora.rank >= 64 && adapter.lora.rank.is_multiple_of(8))
}

/// Puts `x A^T` in the margin of `x`. Given room for them, it may give the maxima that `fp8::find_maxima` would.
pub fn project_input(gpu: &mut Gpu, adapter: &Adapter, x: Matrix, room: Option<Matrix>) -> Result<Option<Matrix>> {
    project(gpu, adapter, x, adapter.a, adapter.lora.parts.iter().map(|_| (0, x.cols)), room)
}

/// The same for `dy scale B`.
pub fn project_gradient(gpu: &mut Gpu, adapter: &Adapter, dy: Matrix, room: Option<Matrix>) -> Result<Option<Matrix>> {
    let spans = adapter.lora.parts.iter().map(|part| (part.outputs.start, part.outputs.end));
    let reads_all = spans.clone().map(|(start, end)| end - start).sum::<usize>() == dy.cols;
    project(gpu, adapter, dy, adapter.b_transposed, spans, room.filter(|_| reads_all))
}

/// `wide * narrow^T`, where each part's rows of `narrow` are zero outside its span of columns.
fn project(
    gpu: &mut Gpu,
    adapter: &Adapter,
    wide: Matrix,
    narrow: Matrix,
    spans: impl Iterator<Item = (usize, usize)> + Clone,
    room: Option<Matrix>,
) -> Result<Option<Matrix>> {
    let out = margin_of(wide, adapter);
    if uses_library(adapter) {
        return times_transpose(gpu, "lora_project", wide, narrow, Output::replace(out)).map(|()| None);
    }
    let groups = narrow.rows / GROUP;
    let tall_fills_card = 10 * wide.rows >= 9 * TALL_PROJECTION.0 * gpu.multiprocessors;
    let (tokens, entry) = if tall_fills_card { TALL_PROJECTION } else { SHORT_PROJECTION };
    let blocks = groups * wide.rows.div_ceil(tokens);
    let maxima = room.map(|room| room.slice_cols(0..blocks));
    let arguments = [
        gpu.rows(wide),
        gpu.rows(narrow),
        gpu.rows(out),
        gpu.pointer(maxima),
        wide.rows.into(),
        groups.into(),
        (groups / adapter.lora.parts.len()).into(),
        spans.clone().map(|(start, _)| start).collect(),
        spans.clone().map(|(_, end)| end).collect(),
    ];
    let columns: usize = spans.map(|(start, end)| end - start).sum();
    let bytes = wide.rows * columns.min(wide.cols) * wide.dtype.size();
    gpu.run(entry, [blocks, 1, 1], &arguments, Work { flops: 2 * wide.rows * columns * adapter.lora.rank, bytes })?;
    Ok(maxima)
}

/// Adds to the gradients of A and B. Both margins hold their projections.
pub fn add_gradients(gpu: &mut Gpu, adapter: &Adapter, op: LinearBackward) -> Result<()> {
    adapter.expect_within(op.gradients);
    if uses_library(adapter) {
        return add_gradients_by_library(gpu, adapter, op);
    }
    let Lora { rank, scale, ref parts, .. } = adapter.lora;
    let strips: usize = parts.iter().map(|part| op.x.cols.div_ceil(STRIP) + part.outputs.len().div_ceil(STRIP)).sum();
    let arguments: [Argument; _] = [
        gpu.rows(op.x.with_margin(adapter.a.rows)),
        gpu.rows(op.dy.with_margin(adapter.a.rows)),
        gpu.pointer(op.gradients),
        op.x.rows.into(),
        op.x.cols.into(),
        op.dy.cols.into(),
        rank.into(),
        scale.into(),
        parts.len().into(),
        parts.iter().map(|part| part.outputs.start).collect(),
        parts.iter().map(|part| part.outputs.end).collect(),
        parts.iter().map(|part| chunks(part.a_offset, 8)).collect(),
        parts.iter().map(|part| chunks(part.b_offset, 8)).collect(),
    ];
    let count = adapter.parameter_count();
    let work = Work { flops: 2 * op.x.rows * count, bytes: op.x.bytes() + op.dy.bytes() + 8 * count };
    gpu.run(GRADIENTS, [strips * rank.div_ceil(GROUP), 1, 1], &arguments, work)
}

fn add_gradients_by_library(gpu: &mut Gpu, adapter: &Adapter, op: LinearBackward) -> Result<()> {
    let Lora { rank, scale, ref parts, .. } = adapter.lora;
    let gradient = |offset: usize, rows: usize, cols: usize| {
        Output::add(Matrix { rows, cols, stride: cols, ..op.gradients.slice_cols(offset..offset + rows * cols) })
    };
    for (index, part) in parts.iter().enumerate() {
        let [x_a, dy_b] = [op.x, op.dy].map(|wide| margin_of(wide, adapter).slice_cols(adapter.ranks(index)));
        transpose_times(gpu, "lora_gradients", dy_b, op.x, gradient(part.a_offset, rank, op.x.cols))?;
        let d_b = Output { alpha: scale, ..gradient(part.b_offset, part.outputs.len(), rank) };
        transpose_times(gpu, "lora_gradients", op.dy.slice_cols(part.outputs.clone()), x_a, d_b)?;
    }
    Ok(())
}
