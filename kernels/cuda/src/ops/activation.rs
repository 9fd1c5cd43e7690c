use luthier_kernels::{Activation, Nonlinearity, Result};

use super::{chunks, expect};
use crate::gpu::{Gpu, Work};
use crate::program::Target;
use crate::{Entry, Program};

/// For gated silu, and for the rest.
const FORWARD: [Entry; 2] = [Entry::new("swiglu", 256, 0), Entry::new("activation", 256, 0)];
const BACKWARD: [Entry; 2] = [Entry::new("swiglu_backward", 256, 0), Entry::new("activation_backward", 256, 0)];

pub fn program(target: Target) -> Program {
    target.program("activation.cu", &[], [FORWARD, BACKWARD].as_flattened())
}

pub fn forward(gpu: &mut Gpu, op: Activation) -> Result<()> {
    run(gpu, FORWARD, op, Work::bytes(op.x.bytes() + op.y.bytes()))
}

pub fn backward(gpu: &mut Gpu, op: Activation) -> Result<()> {
    run(gpu, BACKWARD, op, Work::bytes(2 * op.x.bytes() + op.y.bytes()))
}

fn run(gpu: &mut Gpu, [swiglu, general]: [Entry; 2], op: Activation, work: Work) -> Result<()> {
    let Activation { function, gated, x, y } = op;
    expect(x, gpu.target.act, y.rows, y.cols << usize::from(gated));
    expect(y, gpu.target.act, y.rows, y.cols);
    let row_chunks = chunks(y.cols, 8);
    let count = y.rows * row_chunks;
    let arguments =
        [gpu.rows(x), gpu.rows(y), count.into(), row_chunks.into(), (function as usize).into(), gated.into()];
    let (entry, arguments) =
        if gated && function == Nonlinearity::Silu { (swiglu, &arguments[..4]) } else { (general, &arguments[..]) };
    gpu.run(entry, [count.div_ceil(entry.threads), 1, 1], arguments, work)
}
