use std::ops::Range;

use luthier_kernels::{AdamW, Moment, MomentFormat};

use super::Context;
use crate::grid::{GridMut, block, blocks};
use crate::simd::{Simd, vectors};

/// The norm is summed over this many equal parts, in order, whatever the number of threads.
const PARTS: usize = 1024;
const BLOCK: usize = MomentFormat::BLOCK;

pub fn run<V: Simd>(cx: &Context, op: AdamW) {
    let len = op.parameters.cols;
    let state = [op.parameters, op.gradients].map(|matrix| cx.buffers.output::<f32>(matrix, [1, len]));
    let moments = [op.first_moment, op.second_moment].map(|matrix| {
        assert_eq!((matrix.rows, matrix.bytes()), (1, op.moments.bytes(len)));
        cx.buffers.raw_output(matrix)
    });
    let part_len = len.div_ceil(PARTS).next_multiple_of(BLOCK);
    let parts = len.div_ceil(part_len);

    cx.timed("adamw", 16 * len, 5 * op.parameters.bytes() + 4 * op.first_moment.bytes(), || {
        let mut squares = [0.0; PARTS];
        let (by_part, gradients) = (GridMut::dense(&mut squares, 1), state[1].as_grid().row(0));
        cx.pool.for_rows::<V>(
            parts,
            part_len,
            #[inline(always)]
            |part| {
                let mut sum = V::zero();
                let gradients = &gradients[block(part, part_len, len)];
                for at in vectors::<V>(gradients.len()) {
                    let gradient = V::load(&gradients[at..]) * V::splat(op.unscale);
                    sum = gradient.mul_add(gradient, sum);
                }
                // SAFETY: each part comes once.
                unsafe { by_part.claim_row(part)[0] = sum.sum() };
            },
        );
        let norm = squares.into_iter().map(f64::from).sum::<f64>().sqrt() as f32;
        cx.buffers.output::<f32>(op.norm, [1, 1]).row(0)[0] = norm;

        let (clip, factors) = ((op.max_norm / (norm + 1e-6)).min(1.0), op.factors());
        cx.pool.for_rows::<V>(
            parts,
            part_len,
            #[inline(always)]
            |part| {
                let range = block(part, part_len, len);
                // SAFETY: each part comes once.
                let mut state = state.each_ref().map(|grid| unsafe { grid.claim(0..1, range.clone()) });
                let [parameters, gradients] = state.each_mut().map(|grid| grid.row(0));
                // SAFETY: as above, and parts are whole blocks, so each has bytes of its own.
                let claim =
                    |bytes: Range<usize>| moments.each_ref().map(|grid| unsafe { grid.claim(0..1, bytes.clone()) });
                match op.moments {
                    _ if !norm.is_finite() => {}
                    MomentFormat::F32 => {
                        let mut moments = claim(4 * range.start..4 * range.end);
                        let [first, second] = moments.each_mut().map(|grid| bytemuck::cast_slice_mut(grid.row(0)));
                        update::<V>(&op, factors, clip, gradients, [parameters, first, second]);
                    }
                    MomentFormat::Blockwise => {
                        let mut codes = claim(range.clone());
                        let mut scales = claim(len + 4 * (range.start / BLOCK)..len + 4 * range.end.div_ceil(BLOCK));
                        let codes = codes.each_mut().map(|grid| grid.row(0));
                        let scales = scales.each_mut().map(|grid| bytemuck::cast_slice_mut(grid.row(0)));
                        update_blocks::<V>(&op, factors, clip, gradients, parameters, Blockwise { codes, scales });
                    }
                }
                gradients.fill(0.0);
            },
        );
    });
}

/// A part of both moments.
struct Blockwise<'a> {
    codes: [&'a mut [u8]; 2],
    scales: [&'a mut [f32]; 2],
}

#[inline(always)]
fn update_blocks<V: Simd>(
    op: &AdamW,
    factors: [f32; 3],
    clip: f32,
    gradients: &[f32],
    parameters: &mut [f32],
    Blockwise { codes, scales }: Blockwise,
) {
    let (books, mut values) = ([Moment::First, Moment::Second].map(Moment::codebook), [[0.0; BLOCK]; 2]);
    for (index, range) in blocks(BLOCK, gradients.len()).enumerate() {
        for moment in 0..2 {
            for (value, &code) in values[moment].iter_mut().zip(&codes[moment][range.clone()]) {
                *value = books[moment].decode(code, scales[moment][index]);
            }
        }
        let [first, second] = values.each_mut().map(|values| &mut values[..range.len()]);
        update::<V>(op, factors, clip, &gradients[range.clone()], [&mut parameters[range.clone()], first, second]);
        for moment in 0..2 {
            let codes = &mut codes[moment][range.clone()];
            scales[moment][index] = books[moment].encode(&values[moment][..range.len()], codes);
        }
    }
}

#[inline(always)]
fn update<V: Simd>(op: &AdamW, factors: [f32; 3], clip: f32, gradients: &[f32], state: [&mut [f32]; 3]) {
    let ([decay, step_size, second_correction], [parameters, first, second]) = (factors, state);
    let (keep_first, keep_second) = (V::splat(op.beta1 as f32), V::splat(op.beta2 as f32));
    let (take_first, take_second) = (V::splat((1.0 - op.beta1) as f32), V::splat((1.0 - op.beta2) as f32));
    for at in vectors::<V>(gradients.len()) {
        let gradient = V::load(&gradients[at..]) * V::splat(op.unscale) * V::splat(clip);
        let mean = V::load(&first[at..]).mul_add(keep_first, gradient * take_first);
        let square = V::load(&second[at..]).mul_add(keep_second, gradient * gradient * take_second);
        let spread = square.sqrt() / V::splat(second_correction) + V::splat(op.epsilon as f32);
        let decayed = V::load(&parameters[at..]) * V::splat(decay);
        (mean / spread).mul_add(V::splat(-step_size), decayed).store(&mut parameters[at..]);
        mean.store(&mut first[at..]);
        square.store(&mut second[at..]);
    }
}
