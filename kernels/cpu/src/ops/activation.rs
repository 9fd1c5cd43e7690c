//! Each function is `x` times a gate that opens from 0 to 1.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use luthier_kernels::{Activation, Nonlinearity};

use super::{Context, shape, total_bytes};
use crate::simd::math::exp2;
use crate::simd::{Element, Simd, prefetch_ahead, vectors};

/// `sqrt(2 / pi)`
const ROOT: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const CUBIC: f32 = 0.044715;

#[inline(always)]
fn sigmoid<V: Simd, E: Element>(x: V) -> V {
    // The bound keeps the power finite and its reciprocal normal.
    let power = exp2::<V, E>(V::splat(-80.0).max(x) * V::splat(-LOG2_E));
    V::splat(1.0) / (V::splat(1.0) + power)
}

/// The normal distribution's `P(X < x)`.
#[inline(always)]
fn normal_share<V: Simd>(x: V) -> V {
    // log2 of the tail past |x|, highest power first, fitted for the least absolute error in the tail: 3e-8.
    const TAIL: [f32; 9] = [
        -1.428_279_7e-6,
        2.355_747_2e-5,
        -1.171_900_44e-4,
        -2.860_871_3e-4,
        7.232_685_6e-3,
        -5.259_410_7e-2,
        -0.459_182_65,
        -1.151_107_3,
        -1.0,
    ];
    let distance = (V::zero() - x).max(x);
    let mut logarithm = V::splat(TAIL[0]);
    for &coefficient in &TAIL[1..] {
        logarithm = logarithm.mul_add(distance, V::splat(coefficient));
    }
    let tail = exp2::<V, f32>(logarithm);
    x.if_less(V::zero(), tail, V::splat(1.0) - tail)
}

/// The function's value and slope. Forward's compiler drops the slope.
#[inline(always)]
fn evaluate<V: Simd, E: Element>(function: Nonlinearity, x: V) -> [V; 2] {
    match function {
        Nonlinearity::Silu => {
            let open = sigmoid::<V, E>(x);
            [x * open, (x * open).mul_add(V::splat(1.0) - open, open)]
        }
        Nonlinearity::Gelu => {
            let (open, density) = (normal_share(x), exp2::<V, f32>(x * x * V::splat(-LOG2_E / 2.0)));
            [x * open, (x * V::splat(ROOT / 2.0)).mul_add(density, open)]
        }
        // `(1 + tanh(u)) / 2` is `sigmoid(2u)`.
        Nonlinearity::GeluTanh => {
            let open = sigmoid::<V, f32>(x * (x * x).mul_add(V::splat(2.0 * ROOT * CUBIC), V::splat(2.0 * ROOT)));
            let inner_slope = (x * x).mul_add(V::splat(6.0 * ROOT * CUBIC), V::splat(2.0 * ROOT));
            [x * open, (x * open * (V::splat(1.0) - open)).mul_add(inner_slope, open)]
        }
    }
}

pub fn forward<V: Simd, E: Element>(cx: &Context, op: Activation) {
    let [tokens, width] = shape(op.y);
    let x = cx.buffers.input::<E>(op.x, [tokens, width << usize::from(op.gated)]);
    let y = cx.buffers.output::<E>(op.y, [tokens, width]);
    cx.timed("activation", 5 * tokens * width, total_bytes([op.x, op.y]), || {
        cx.pool.for_rows::<V>(
            tokens,
            width,
            #[inline(always)]
            |row| {
                // SAFETY: each row comes once.
                let ((gates, ups), y) = (x.row(row).split_at(width), unsafe { y.claim_row(row) });
                let Activation { function, gated, .. } = op;
                for at in vectors::<V>(width) {
                    prefetch_ahead(&gates[at..]);
                    prefetch_ahead(&y[at..]);
                    let [mut value, _] = evaluate::<V, E>(function, V::load(&gates[at..]));
                    if gated {
                        prefetch_ahead(&ups[at..]);
                        value = value * V::load(&ups[at..]);
                    }
                    value.store(&mut y[at..]);
                }
            },
        )
    });
}

pub fn backward<V: Simd, E: Element>(cx: &Context, op: Activation) {
    let [tokens, width] = shape(op.y);
    let x = cx.buffers.output::<E>(op.x, [tokens, width << usize::from(op.gated)]);
    let dy = cx.buffers.input::<E>(op.y, [tokens, width]);
    cx.timed("activation_backward", 11 * tokens * width, total_bytes([op.x, op.x, op.y]), || {
        cx.pool.for_rows::<V>(
            tokens,
            width,
            #[inline(always)]
            |row| {
                // SAFETY: each row comes once.
                let ((gates, ups), dy) = (unsafe { x.claim_row(row) }.split_at_mut(width), dy.row(row));
                let Activation { function, gated, .. } = op;
                for at in vectors::<V>(width) {
                    prefetch_ahead(&gates[at..]);
                    prefetch_ahead(&dy[at..]);
                    let ([value, slope], mut dy) =
                        (evaluate::<V, E>(function, V::load(&gates[at..])), V::load(&dy[at..]));
                    if gated {
                        prefetch_ahead(&ups[at..]);
                        let up = V::load(&ups[at..]);
                        (dy * value).store(&mut ups[at..]);
                        dy = dy * up;
                    }
                    (dy * slope).store(&mut gates[at..]);
                }
            },
        )
    });
}
