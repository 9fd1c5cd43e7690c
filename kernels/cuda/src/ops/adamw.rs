use luthier_kernels::{AdamW, DType, Matrix, Moment, MomentFormat, Result};

use super::{REDUCTION, chunks, expect};
use crate::carver::Carver;
use crate::gpu::{Gpu, Work};
use crate::program::Target;
use crate::{Entry, Program};

const SQUARES: Entry = Entry::new("gradient_squares", 256, REDUCTION);
const UPDATE: Entry = Entry::new("adamw", 256, REDUCTION);
const UPDATE_8BIT: Entry = Entry::new("adamw_8bit", 256, REDUCTION + BOOK_VALUES);
/// The most blocks, each of which needs a float of scratch memory.
const PARTIALS: usize = 2048;
const BOOK_VALUES: usize = 2 * 256;

pub fn program(target: Target) -> Program {
    target.program("adamw.cu", &[], &[SQUARES, UPDATE, UPDATE_8BIT])
}

/// Each an f32 row.
#[derive(Clone, Copy)]
pub struct Scratch {
    partials: Matrix,
    books: Matrix,
}

impl Scratch {
    pub fn carve(carver: &mut Carver) -> Self {
        Self { partials: carver.take(DType::F32, 1, PARTIALS), books: carver.take(DType::F32, 1, BOOK_VALUES) }
    }

    pub fn fill(self, gpu: &mut Gpu) -> Result<()> {
        let books = [Moment::First, Moment::Second].map(|moment| moment.codebook().values);
        gpu.write(self.books, bytemuck::cast_slice(books.as_flattened()))
    }
}

pub fn run(gpu: &mut Gpu, op: AdamW, Scratch { partials, books }: Scratch) -> Result<()> {
    let vectors = [op.parameters, op.gradients, op.first_moment, op.second_moment];
    let moment = op.moments.matrix(op.first_moment.buffer, 0, op.parameters.cols);
    vectors[..2].iter().for_each(|&vector| expect(vector, DType::F32, 1, op.parameters.cols));
    vectors[2..].iter().for_each(|&vector| expect(vector, moment.dtype, 1, moment.cols));
    expect(op.norm, DType::F32, 1, 1);
    let [parameters, gradients, first_moment, second_moment] = vectors.map(|vector| gpu.pointer(vector));
    let (count, partials) = (chunks(op.parameters.cols, 8), gpu.pointer(partials));
    let grid = [count.div_ceil(UPDATE.threads).min(PARTIALS), 1, 1];
    gpu.run(SQUARES, grid, &[gradients, op.unscale.into(), partials, count.into()], Work::bytes(op.gradients.bytes()))?;

    let [decay, step_size, second_correction] = op.factors();
    let arguments = [
        parameters,
        gradients,
        first_moment,
        second_moment,
        partials,
        gpu.pointer(op.norm),
        op.unscale.into(),
        op.max_norm.into(),
        ((1.0 - op.beta1) as f32).into(),
        (op.beta2 as f32).into(),
        ((1.0 - op.beta2) as f32).into(),
        (op.epsilon as f32).into(),
        decay.into(),
        step_size.into(),
        second_correction.into(),
        count.into(),
        gpu.pointer(books),
    ];
    let (entry, unused) = if op.moments == MomentFormat::F32 { (UPDATE, 1) } else { (UPDATE_8BIT, 0) };
    let work = Work::bytes(4 * (op.parameters.bytes() + moment.bytes()));
    gpu.run(entry, grid, &arguments[..arguments.len() - unused], work)
}
