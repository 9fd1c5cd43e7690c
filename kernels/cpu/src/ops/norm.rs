use luthier_kernels::{Norm, NormBackward, NormKind, OutputNorm};

use super::{Context, shape, total_bytes};
use crate::simd::math::{add_into, dot};
use crate::simd::{Element, MAX_LANES, Simd, vectors};

#[inline(always)]
fn inverse_rms<V: Simd, E: Element>(row: &[E], epsilon: f32) -> f32 {
    (dot::<V, _, _>(row, row) / row.len() as f32 + epsilon).sqrt().recip()
}

/// The mean of a row, and its inverse RMS around that.
#[inline(always)]
fn mean_and_inverse_rms<V: Simd>(row: &[f32], epsilon: f32) -> (f32, f32) {
    let (mut sum, mut squares) = (V::zero(), V::zero());
    for at in vectors::<V>(row.len()) {
        sum = sum + V::load(&row[at..]);
    }
    let means = [sum.sum() / row.len() as f32; MAX_LANES];
    for at in vectors::<V>(row.len()) {
        // The lanes past the row's end stay zero.
        let centered = V::load(&row[at..]) - V::load(&means[..MAX_LANES.min(row.len() - at)]);
        squares = centered.mul_add(centered, squares);
    }
    (means[0], (squares.sum() / row.len() as f32 + epsilon).sqrt().recip())
}

pub fn forward<V: Simd, E: Element>(cx: &Context, op: Norm) {
    let [tokens, width] = shape(op.residual);
    let residual = cx.buffers.output::<f32>(op.residual, [tokens, width]);
    let deltas = [op.delta, op.second_delta].map(|delta| Some(cx.buffers.input::<E>(delta?, [tokens, width])));
    let vector = |matrix| cx.buffers.input::<f32>(matrix, [1, width]).row(0);
    let (weight, bias) = (vector(op.weight), op.bias.map(vector));
    let [unit, y] = [op.unit, op.y].map(|matrix| cx.buffers.output::<E>(matrix, [tokens, width]));
    let saved = cx.buffers.output::<f32>(op.inverse_rms, [tokens, 1]);

    let optional = [op.delta, op.delta.and(Some(op.residual)), op.second_delta].into_iter().flatten();
    cx.timed("norm", 5 * tokens * width, total_bytes(optional.chain([op.residual, op.unit, op.y])), || {
        cx.pool.for_rows::<V>(
            tokens,
            width,
            #[inline(always)]
            |row| {
                // SAFETY: each row comes once.
                let (residual, unit, y, saved) =
                    unsafe { (residual.claim_row(row), unit.claim_row(row), y.claim_row(row), saved.claim_row(row)) };
                for delta in deltas.iter().flatten() {
                    add_into::<V, E>(delta.row(row), residual);
                }
                let (mean, scale) = match op.kind {
                    NormKind::Rms => (0.0, inverse_rms::<V, f32>(residual, op.epsilon)),
                    NormKind::Layer => mean_and_inverse_rms::<V>(residual, op.epsilon),
                };
                saved[0] = scale;
                for at in vectors::<V>(width) {
                    let normalized = (V::load(&residual[at..]) - V::splat(mean)) * V::splat(scale);
                    normalized.store(&mut unit[at..]);
                    let weighted = normalized * V::load(&weight[at..]);
                    if let Some(bias) = bias { weighted + V::load(&bias[at..]) } else { weighted }.store(&mut y[at..]);
                }
            },
        )
    });
}

pub fn backward<V: Simd, E: Element>(cx: &Context, op: NormBackward) {
    let [tokens, width] = shape(op.d_residual);
    let [dy, unit] = [op.dy, op.unit].map(|matrix| cx.buffers.input::<E>(matrix, [tokens, width]));
    let weight = cx.buffers.input::<f32>(op.weight, [1, width]).row(0);
    let saved = cx.buffers.input::<f32>(op.inverse_rms, [tokens, 1]);
    let d_residual = cx.buffers.output::<f32>(op.d_residual, [tokens, width]);
    let d_delta = cx.buffers.output::<E>(op.d_delta, [tokens, width]);

    let bytes = total_bytes([op.dy, op.unit, op.d_residual, op.d_residual, op.d_delta]);
    cx.timed("norm_backward", 7 * tokens * width, bytes, || {
        cx.pool.for_rows::<V>(
            tokens,
            width,
            #[inline(always)]
            |row| {
                // SAFETY: each row comes once.
                let (d_residual, d_delta) = unsafe { (d_residual.claim_row(row), d_delta.claim_row(row)) };
                let (dy, unit) = (dy.row(row), unit.row(row));
                let (mut sum, mut along) = (V::zero(), V::zero());
                for at in vectors::<V>(width) {
                    let g = V::load(&dy[at..]) * V::load(&weight[at..]);
                    (sum, along) = (sum + g, g.mul_add(V::load(&unit[at..]), along));
                }
                let mean = V::splat(if op.kind == NormKind::Layer { sum.sum() / width as f32 } else { 0.0 });
                let (along, scale) = (V::splat(along.sum() / width as f32), V::splat(saved.row(row)[0]));
                for at in vectors::<V>(width) {
                    let centered = V::load(&dy[at..]) * V::load(&weight[at..]) - mean - V::load(&unit[at..]) * along;
                    let total = centered.mul_add(scale, V::load(&d_residual[at..]));
                    total.store(&mut d_residual[at..]);
                    total.store(&mut d_delta[at..]);
                }
            },
        )
    });
}

/// `to = x * inverse_rms * weight`
#[inline(always)]
pub fn normalize<V: Simd, E: Element, T: Element>(x: &[E], weight: &[f32], epsilon: f32, to: &mut [T]) {
    let scale = V::splat(inverse_rms::<V, E>(x, epsilon));
    for at in vectors::<V>(x.len()) {
        (V::load(&x[at..]) * scale * V::load(&weight[at..])).store(&mut to[at..]);
    }
}

/// Turns the gradient of [`normalize`]'s result into that of `x`.
#[inline(always)]
pub fn normalize_backward<V: Simd, E: Element, G: Element>(x: &[E], weight: &[f32], epsilon: f32, gradient: &mut [G]) {
    let (scale, mut along) = (inverse_rms::<V, E>(x, epsilon), V::zero());
    for at in vectors::<V>(x.len()) {
        along = (V::load(&gradient[at..]) * V::load(&weight[at..])).mul_add(V::load(&x[at..]), along);
    }
    let along = V::splat(along.sum() / x.len() as f32 * scale * scale);
    for at in vectors::<V>(x.len()) {
        let centered = V::load(&gradient[at..]) * V::load(&weight[at..]) - V::load(&x[at..]) * along;
        (centered * V::splat(scale)).store(&mut gradient[at..]);
    }
}

pub fn output<V: Simd, E: Element>(cx: &Context, op: OutputNorm) {
    for_outputs::<V, E>(
        cx,
        "output_norm",
        op,
        #[inline(always)]
        |x, weight, y| normalize::<V, E, E>(x, weight, op.epsilon, y),
    );
}

pub fn output_backward<V: Simd, E: Element>(cx: &Context, op: OutputNorm) {
    for_outputs::<V, E>(
        cx,
        "output_norm_backward",
        op,
        #[inline(always)]
        |x, weight, gradient| normalize_backward::<V, E, E>(x, weight, op.epsilon, gradient),
    );
}

fn for_outputs<V: Simd, E: Element>(
    cx: &Context,
    name: &'static str,
    op: OutputNorm,
    work: impl Fn(&[E], &[f32], &mut [E]) + Sync,
) {
    let [tokens, width] = shape(op.x);
    let (x, y) = (cx.buffers.input::<E>(op.x, [tokens, width]), cx.buffers.output::<E>(op.y, [tokens, width]));
    let weight = cx.buffers.input::<f32>(op.weight, [1, width]).row(0);
    cx.timed(name, 4 * tokens * width, total_bytes([op.x, op.y]), || {
        cx.pool.for_rows::<V>(
            tokens,
            width,
            #[inline(always)]
            // SAFETY: each row comes once.
            |row| work(x.row(row), weight, unsafe { y.claim_row(row) }),
        )
    });
}
