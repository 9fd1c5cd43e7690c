use std::f32::consts::LOG2_E;

use luthier_kernels::CrossEntropy;

use super::{Context, shape, total_bytes};
use crate::simd::math::exp2;
use crate::simd::{Element, MAX_LANES, Simd, prefetch, prefetch_ahead, vectors};

/// Logits are scanned and summed in blocks, which shortens both the search for the largest and the rounding error.
const BLOCK: usize = 1024;

pub fn run<V: Simd, E: Element>(cx: &Context, op: CrossEntropy) {
    let [rows, vocabulary] = shape(op.logits);
    let logits = cx.buffers.input::<f32>(op.logits, [rows, vocabulary]);
    let starts = cx.buffers.indices(op.targets.starts, rows + 1);
    let tokens = cx.buffers.indices(op.targets.tokens, op.targets.tokens.rows);
    assert!((0..rows).all(|row| starts(row) < starts(row + 1)), "every row has targets of its own");
    let scores = cx.buffers.output::<f32>(op.scores, [op.scores.rows, 2]);
    let weights = op.target_weights.map(|weights| cx.buffers.input::<f32>(weights, [op.targets.tokens.rows, 1]));
    let weight = |target: usize| weights.map_or(1.0, |weights| weights.row(target)[0]);
    let d_logits = op.d_logits.map(|matrix| cx.buffers.output::<E>(matrix.padded(), shape(op.logits.padded())));

    cx.timed("cross_entropy", 5 * rows * vocabulary, op.logits.bytes() + total_bytes(op.d_logits), || {
        cx.pool.for_rows::<V>(
            rows,
            vocabulary,
            #[inline(always)]
            |row| {
                let (logits, targets) = (logits.row(row), starts(row)..starts(row + 1));
                let (best, largest) = first_largest::<V>(logits);
                let sum = sum_of_exponentials::<V>(logits, largest, op.logits.stride);
                for target in targets.clone() {
                    let loss = sum.ln() - (logits[tokens(target)] - largest);
                    // SAFETY: each row comes once, and has targets of its own.
                    unsafe { scores.claim_row(target) }.copy_from_slice(&[loss, f32::from(tokens(target) == best)]);
                }

                let Some(d_logits) = &d_logits else { return };
                // SAFETY: each row comes once.
                let (gradient, padding) = unsafe { d_logits.claim_row(row) }.split_at_mut(vocabulary);
                padding.fill(E::zeroed());
                let scale = V::splat(op.weight * targets.clone().map(weight).sum::<f32>() / sum);
                for at in vectors::<V>(vocabulary) {
                    prefetch_ahead(&gradient[at..]);
                    (exponential::<V, E>(V::load(&logits[at..]), largest) * scale).store(&mut gradient[at..]);
                }
                for token in targets.clone().map(tokens) {
                    let mentions: f32 = targets.clone().filter(|&other| tokens(other) == token).map(weight).sum();
                    let softmax = exponential::<V, f32>(V::splat(logits[token]), largest) * scale;
                    (softmax - V::splat(op.weight * mentions)).store(&mut gradient[token..=token]);
                }
            },
        )
    });
}

#[inline(always)]
fn exponential<V: Simd, E: Element>(logits: V, largest: f32) -> V {
    exp2::<V, E>((logits - V::splat(largest)) * V::splat(LOG2_E))
}

/// The last, partial vector of a block, filled up with logits that count for nothing.
#[inline(always)]
fn load_tail<V: Simd>(tail: &[f32]) -> V {
    let mut lanes = [f32::NEG_INFINITY; MAX_LANES];
    if !tail.is_empty() {
        lanes[..tail.len()].copy_from_slice(tail);
    }
    V::load(&lanes)
}

#[inline(always)]
fn first_largest<V: Simd>(logits: &[f32]) -> (usize, f32) {
    let (mut start, mut largest) = (0, f32::NEG_INFINITY);
    for (index, block) in logits.chunks(BLOCK).enumerate() {
        let whole = block.chunks_exact(V::LANES);
        let mut lanes = load_tail::<V>(whole.remainder());
        for vector in whole {
            lanes = V::load(vector).max(lanes);
        }
        let of_block = lanes.reduce(f32::max);
        if of_block > largest {
            (start, largest) = (index * BLOCK, of_block);
        }
    }
    (start + logits[start..].iter().position(|&logit| logit == largest).unwrap_or(0), largest)
}

/// Meanwhile fetches the next row, which is `stride` on.
#[inline(always)]
fn sum_of_exponentials<V: Simd>(logits: &[f32], largest: f32, stride: usize) -> f32 {
    let mut total = V::zero();
    for block in logits.chunks(BLOCK) {
        let whole = block.chunks_exact(V::LANES);
        let mut sum = exponential::<V, f32>(load_tail(whole.remainder()), largest);
        for vector in whole {
            prefetch(vector.as_ptr().wrapping_add(stride));
            sum = sum + exponential::<V, f32>(V::load(vector), largest);
        }
        total = total + sum;
    }
    total.sum()
}
