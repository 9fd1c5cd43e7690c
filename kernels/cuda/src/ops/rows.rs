use luthier_kernels::{DType, Embed, Matrix, Result, RowMove};

use super::{as_words, chunks, expect, expect_dense};
use crate::gpu::{Gpu, Work};
use crate::program::Target;
use crate::{Entry, Program};

const MOVE_ROWS: Entry = Entry::new("move_rows", 256, 0);
const EMBED: Entry = Entry::new("embed", 256, 0);
const SCALE_AND_ADD: Entry = Entry::new("scale_and_add", 256, 0);

pub fn program(target: Target) -> Program {
    target.program("rows.cu", &[], &[MOVE_ROWS, EMBED, SCALE_AND_ADD])
}

pub fn move_rows(gpu: &mut Gpu, kind: RowMove, index: Matrix, from: Matrix, to: Matrix) -> Result<()> {
    let scatter = kind == RowMove::Scatter;
    let moved = if scatter { from } else { to };
    expect_dense(index, DType::U32, moved.rows, 1);
    expect(to, from.dtype, to.rows, from.cols);
    if scatter {
        gpu.zero(to)?;
    }
    let row_chunks = chunks(to.cols * to.dtype.size(), 16);
    let count = moved.rows * row_chunks;
    let in_words = |matrix: Matrix| gpu.rows(as_words(matrix));
    let arguments = [gpu.pointer(index), in_words(from), in_words(to), count.into(), row_chunks.into(), scatter.into()];
    gpu.run(MOVE_ROWS, [count.div_ceil(MOVE_ROWS.threads), 1, 1], &arguments, Work::bytes(2 * moved.bytes()))
}

/// `positions` are the tree's, as a u32 row, where `op` has a table for them.
pub fn embed(gpu: &mut Gpu, table: Matrix, op: Embed, positions: Option<Matrix>) -> Result<()> {
    let Embed { tokens, to, .. } = op;
    expect_dense(tokens, DType::U32, to.rows, 1);
    expect(to, DType::F32, tokens.rows, table.cols);
    let row_chunks = chunks(to.cols, 8);
    let count = to.rows * row_chunks;
    let arguments = [gpu.pointer(tokens), gpu.rows(table), gpu.rows(to), count.into(), row_chunks.into()];
    let work = Work::bytes(to.bytes() + Matrix { dtype: table.dtype, ..to }.bytes());
    gpu.run(EMBED, [count.div_ceil(EMBED.threads), 1, 1], &arguments, work)?;
    if op.scale == 1.0 && op.positions.is_none() {
        Ok(())
    } else {
        scale_and_add(gpu, to, op.scale, op.positions, positions)
    }
}

/// `to = to * scale + table[index]`, in f32. Without `index`, a u32 row, every row gets the table's first.
pub fn scale_and_add(
    gpu: &mut Gpu,
    to: Matrix,
    scale: f32,
    table: Option<Matrix>,
    index: Option<Matrix>,
) -> Result<()> {
    table.into_iter().for_each(|table| expect(table, DType::F32, table.rows, to.cols));
    index.into_iter().for_each(|index| expect(index, DType::U32, 1, to.rows));
    let row_chunks = chunks(to.cols, 8);
    let count = to.rows * row_chunks;
    let arguments = [gpu.pointer(index), gpu.rows(table), gpu.rows(to), count.into(), row_chunks.into(), scale.into()];
    gpu.run(SCALE_AND_ADD, [count.div_ceil(SCALE_AND_ADD.threads), 1, 1], &arguments, Work::bytes(2 * to.bytes()))
}
