use luthier_kernels::{DType, Error, Matrix, Norm, NormBackward, NormKind, OutputNorm, Result};

use super::{REDUCTION, expect, expect_dense};
use crate::gpu::{Gpu, Work};
use crate::program::Target;
use crate::{Entry, Program};

/// The widest row that each pair of kernels, forward and backward, can hold.
const KERNELS: [(usize, [Entry; 2]); 3] = [
    (1024, pair("norm_1024", "norm_backward_1024", 128)),
    (4096, pair("norm_4096", "norm_backward_4096", 256)),
    (16384, pair("norm_16384", "norm_backward_16384", 512)),
];

const GENERAL: Entry = general("general_norm");
const LAYER_BACKWARD: Entry = general("layer_norm_backward");
pub const OUTPUT: Entry = general("output_norm");
pub const OUTPUT_BACKWARD: Entry = general("output_norm_backward");

const fn general(name: &'static str) -> Entry {
    Entry::new(name, 256, 2 * REDUCTION)
}

const fn pair(forward: &'static str, backward: &'static str, threads: usize) -> [Entry; 2] {
    [Entry::new(forward, threads, REDUCTION), Entry::new(backward, threads, REDUCTION)]
}

pub fn program(target: Target) -> Program {
    target.program("norm.cu", &[], KERNELS.map(|(_, pair)| pair).as_flattened())
}

pub fn general_program(target: Target) -> Program {
    target.program("norm_general.cu", &[], &[GENERAL, LAYER_BACKWARD, OUTPUT, OUTPUT_BACKWARD])
}

/// Checks the operands that both directions have, and gives the kernels for their width.
fn kernels(gpu: &Gpu, stream: Matrix, weight: Matrix, inverse_rms: Matrix, acts: &[Matrix]) -> Result<[Entry; 2]> {
    let (tokens, width) = (stream.rows, stream.cols);
    expect(stream, DType::F32, tokens, width.next_multiple_of(8));
    expect(weight, DType::F32, 1, width);
    expect_dense(inverse_rms, DType::F32, tokens, 1);
    acts.iter().for_each(|&matrix| expect(matrix, gpu.target.act, tokens, width));
    KERNELS.iter().find(|(widest, _)| width <= *widest).map(|(_, pair)| *pair).ok_or_else(|| {
        let limit = KERNELS[KERNELS.len() - 1].0;
        Error::Unsupported(format!("a hidden size of {width} is past the limit on a GPU: use a model of up to {limit}"))
    })
}

pub fn forward(gpu: &mut Gpu, op: Norm) -> Result<()> {
    let acts = [op.unit, op.y, op.delta.unwrap_or(op.y), op.second_delta.unwrap_or(op.y)];
    op.bias.into_iter().for_each(|bias| expect(bias, DType::F32, 1, op.y.cols));
    assert!(op.delta.is_some() || op.second_delta.is_none());
    let [plain, _] = kernels(gpu, op.residual, op.weight, op.inverse_rms, &acts)?;
    let arguments = [
        gpu.rows(op.residual),
        gpu.rows(op.delta),
        gpu.pointer(op.weight),
        op.epsilon.into(),
        gpu.rows(op.unit),
        gpu.pointer(op.inverse_rms),
        gpu.rows(op.y),
        op.y.cols.into(),
        gpu.rows(op.second_delta),
        gpu.pointer(op.bias),
        (op.kind == NormKind::Layer).into(),
    ];
    let is_plain = op.kind == NormKind::Rms && op.second_delta.is_none() && op.bias.is_none();
    let (entry, unused) = if is_plain { (plain, 3) } else { (GENERAL, 0) };
    let arguments = &arguments[..arguments.len() - unused];
    let added = op.delta.map_or(0, |delta| delta.bytes() + op.residual.bytes());
    gpu.run(entry, [op.y.rows, 1, 1], arguments, Work::bytes(op.residual.bytes() + 2 * op.y.bytes() + added))
}

pub fn backward(gpu: &mut Gpu, op: NormBackward) -> Result<()> {
    let [_, plain] = kernels(gpu, op.d_residual, op.weight, op.inverse_rms, &[op.dy, op.unit, op.d_delta])?;
    let entry = if op.kind == NormKind::Rms { plain } else { LAYER_BACKWARD };
    let arguments = [
        gpu.rows(op.dy),
        gpu.pointer(op.weight),
        gpu.rows(op.unit),
        gpu.pointer(op.inverse_rms),
        gpu.rows(op.d_residual),
        gpu.rows(op.d_delta),
        op.dy.cols.into(),
    ];
    gpu.run(entry, [op.dy.rows, 1, 1], &arguments, Work::bytes(2 * op.d_residual.bytes() + 3 * op.dy.bytes()))
}

/// `entry` is [`OUTPUT`] or [`OUTPUT_BACKWARD`].
pub fn output(gpu: &mut Gpu, entry: Entry, op: OutputNorm) -> Result<()> {
    let (tokens, width) = (op.x.rows, op.x.cols.next_multiple_of(8));
    [op.x, op.y].into_iter().for_each(|matrix| expect(matrix, gpu.target.act, tokens, width));
    expect(op.weight, DType::F32, 1, width);
    let arguments = [gpu.rows(op.x), gpu.pointer(op.weight), op.epsilon.into(), gpu.rows(op.y), width.into()];
    gpu.run(entry, [tokens, 1, 1], &arguments, Work::bytes(2 * op.x.bytes()))
}
