use luthier_kernels::{CrossEntropy, DType, Matrix, Result};

use super::{REDUCTION, expect, expect_dense};
use crate::gpu::{Gpu, Work};
use crate::program::Target;
use crate::{Entry, Program};

const CROSS_ENTROPY: Entry = Entry::new("cross_entropy", 1024, 3 * REDUCTION);
const WEIGHTED: Entry = Entry { name: "weighted_cross_entropy", ..CROSS_ENTROPY };

pub fn program(target: Target) -> Program {
    target.program("cross_entropy.cu", &[], &[CROSS_ENTROPY, WEIGHTED])
}

pub fn run(gpu: &mut Gpu, op: CrossEntropy) -> Result<()> {
    let (rows, vocabulary, targets) = (op.logits.rows, op.logits.cols, op.targets.tokens.rows);
    expect(op.logits, DType::F32, rows, vocabulary);
    expect_dense(op.targets.starts, DType::U32, rows + 1, 1);
    expect_dense(op.targets.tokens, DType::U32, targets, 1);
    expect_dense(op.scores, DType::F32, targets, 2);
    op.target_weights.into_iter().for_each(|weights| expect_dense(weights, DType::F32, targets, 1));
    op.d_logits.into_iter().for_each(|d_logits| expect(d_logits, gpu.target.act, rows, vocabulary));
    let arguments = [
        gpu.rows(op.logits.padded()),
        gpu.pointer(op.targets.starts),
        gpu.pointer(op.targets.tokens),
        op.weight.into(),
        gpu.pointer(op.scores),
        gpu.rows(op.d_logits.map(Matrix::padded)),
        vocabulary.into(),
        gpu.pointer(op.target_weights),
    ];
    let work = Work::bytes(op.logits.bytes() + op.d_logits.map_or(0, Matrix::bytes));
    let (entry, unused) = if op.target_weights.is_some() { (WEIGHTED, 0) } else { (CROSS_ENTROPY, 1) };
    gpu.run(entry, [rows, 1, 1], &arguments[..arguments.len() - unused], work)
}
