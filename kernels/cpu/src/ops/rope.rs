use luthier_kernels::Rope;

use super::attention::MAX_HEAD_SIZE;
use super::norm::{normalize, normalize_backward};
use super::{Context, shape};
use crate::simd::math::scale_into;
use crate::simd::{Element, Simd, vectors};

pub fn forward<V: Simd, E: Element>(cx: &Context, op: Rope, positions: &[u32]) {
    for_heads::<V, E>(
        cx,
        "rope",
        op,
        positions,
        #[inline(always)]
        |head, angles, norm| {
            let Some(norm) = norm else { return rotate::<V, E>(head, angles, 1.0) };
            norm.raw.copy_from_slice(head);
            let wide = &mut [0.0; MAX_HEAD_SIZE][..head.len()];
            normalize::<V, E, f32>(head, norm.weight, norm.epsilon, wide);
            rotate::<V, f32>(wide, angles, 1.0);
            scale_into::<V, f32, E>(wide, 1.0, head);
        },
    );
}

pub fn backward<V: Simd, E: Element>(cx: &Context, op: Rope, positions: &[u32]) {
    for_heads::<V, E>(
        cx,
        "rope_backward",
        op,
        positions,
        #[inline(always)]
        |head, angles, norm| {
            let Some(Normalization { raw, weight, epsilon }) = norm else { return rotate::<V, E>(head, angles, -1.0) };
            let dy = &mut [0.0; MAX_HEAD_SIZE][..head.len()];
            scale_into::<V, E, f32>(head, 1.0, dy);
            rotate::<V, f32>(dy, angles, -1.0);
            normalize_backward::<V, E, f32>(raw, weight, epsilon, dy);
            scale_into::<V, f32, E>(dy, 1.0, head);
        },
    );
}

/// One head's part of a `HeadNorm`.
struct Normalization<'a, E> {
    raw: &'a mut [E],
    weight: &'a [f32],
    epsilon: f32,
}

fn for_heads<V: Simd, E: Element>(
    cx: &Context,
    name: &'static str,
    op: Rope,
    positions: &[u32],
    work: impl Fn(&mut [E], &[f32], Option<Normalization<E>>) + Sync,
) {
    let (tokens, width, size) = (positions.len(), op.qk.cols, op.head_size);
    assert!(size <= MAX_HEAD_SIZE && width.is_multiple_of(size) && op.table.cols <= size);
    let qk = cx.buffers.output::<E>(op.qk, [tokens, width]);
    let table = cx.buffers.input::<f32>(op.table, shape(op.table));
    let norm = op.norm.map(|norm| {
        (
            cx.buffers.output::<E>(norm.raw, [tokens, width]),
            cx.buffers.input::<f32>(norm.weights, [2, size]),
            norm.epsilon,
        )
    });
    cx.timed(name, 3 * tokens * width, (2 + usize::from(norm.is_some())) * op.qk.bytes(), || {
        cx.pool.for_rows::<V>(
            tokens,
            width,
            #[inline(always)]
            |row| {
                let angles = table.row(positions[row] as usize);
                // SAFETY: each row comes once.
                for (index, head) in unsafe { qk.claim_row(row) }.chunks_exact_mut(size).enumerate() {
                    let norm = norm.as_ref().map(|(raw, weights, epsilon)| Normalization {
                        // SAFETY: as above, and the head before is done with.
                        raw: &mut unsafe { raw.claim_row(row) }[index * size..][..size],
                        weight: weights.row(usize::from(index >= op.query_heads)),
                        epsilon: *epsilon,
                    });
                    work(head, angles, norm);
                }
            },
        )
    });
}

/// `direction` is 1, or -1 for the transpose.
#[inline(always)]
fn rotate<V: Simd, E: Element>(head: &mut [E], angles: &[f32], direction: f32) {
    let half = angles.len() / 2;
    let (cosines, sines) = angles.split_at(half);
    let (first, second) = head[..2 * half].split_at_mut(half);
    for at in vectors::<V>(half) {
        let (cosine, sine) = (V::load(&cosines[at..]), V::load(&sines[at..]) * V::splat(direction));
        let (x, y) = (V::load(&first[at..]), V::load(&second[at..]));
        (x * cosine - y * sine).store(&mut first[at..]);
        (y * cosine + x * sine).store(&mut second[at..]);
    }
}
