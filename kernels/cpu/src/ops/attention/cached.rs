//! A few new tokens over cached keys and values. A thread takes one query through its keys, a block at a time.

use std::f32::consts::LOG2_E;

use luthier_kernels::{AttentionShape, CachedAttention};

use super::MAX_HEAD_SIZE;
use crate::grid::{Grid, blocks};
use crate::ops::{Context, total_bytes};
use crate::simd::math::{exp2, scale_into};
use crate::simd::{Element, MAX_LANES, Simd, vectors};

const BLOCK_KEYS: usize = 64;

pub fn cached<V: Simd, E: Element>(cx: &Context, op: CachedAttention) {
    let AttentionShape { query_heads, kv_heads, head_size, scale, window } = op.shape;
    let (tokens, length, window) = (op.queries.rows, op.keys.rows, window.unwrap_or(u32::MAX) as usize);
    assert!(head_size <= MAX_HEAD_SIZE && query_heads.is_multiple_of(kv_heads) && tokens <= length && window > 0);
    let queries = cx.buffers.input::<E>(op.queries, [tokens, query_heads * head_size]);
    let [keys, values] =
        [op.keys, op.values].map(|matrix| cx.buffers.input::<E>(matrix, [length, kv_heads * head_size]));
    let slopes = op.slopes.map(|slopes| cx.buffers.input::<f32>(slopes, [1, query_heads]).row(0));
    let out = cx.buffers.output::<E>(op.out, [tokens, query_heads * head_size]);
    let columns = |head: usize| head * head_size..(head + 1) * head_size;

    let flops = 4 * tokens * length.min(window) * queries.cols();
    cx.timed("cached_attention", flops, total_bytes([op.queries, op.keys, op.values, op.out]), || {
        cx.pool.for_rows::<V>(
            query_heads * tokens,
            length.min(window) * head_size,
            #[inline(always)]
            |item| {
                let (head, token) = (item / tokens, item % tokens);
                let (position, slope) = (length - tokens + token, slopes.map_or(0.0, |slopes| slopes[head]));
                let seen = (position + 1).saturating_sub(window)..position + 1;
                let kv_columns = columns(head / (query_heads / kv_heads));
                let (keys, values) = (keys.window(seen.clone(), kv_columns.clone()), values.window(seen, kv_columns));
                let (query, sums) = (&mut [0.0; MAX_HEAD_SIZE][..head_size], &mut [0.0; MAX_HEAD_SIZE][..head_size]);
                scale_into::<V, E, f32>(&queries.row(token)[columns(head)], scale, query);

                // `total` and `sums` are relative to the largest score so far.
                let (mut largest, mut total) = (f32::MIN, V::zero());
                for rows in blocks(BLOCK_KEYS, keys.rows()) {
                    let (mut weights, before) = (products::<V, E>(query, keys.slice_rows(rows.clone())), largest);
                    weights[rows.len()..].fill(f32::NEG_INFINITY);
                    for (score, key) in weights.iter_mut().zip(rows.clone()) {
                        *score -= slope * (keys.rows() - 1 - key) as i32 as f32;
                    }
                    let mut lanes = V::splat(largest);
                    for at in vectors::<V>(BLOCK_KEYS) {
                        lanes = V::load(&weights[at..]).max(lanes);
                    }
                    largest = lanes.reduce(f32::max);
                    let shrink = exp2::<V, f32>(V::splat((before - largest) * LOG2_E));
                    total = total * shrink;
                    for at in vectors::<V>(BLOCK_KEYS) {
                        let weight = exp2::<V, f32>((V::load(&weights[at..]) - V::splat(largest)) * V::splat(LOG2_E));
                        weight.store(&mut weights[at..]);
                        total = total + weight;
                    }
                    add_weighted::<V, E>(&weights, values.slice_rows(rows), shrink, sums);
                }
                // SAFETY: each head of each token comes once.
                let mut out = unsafe { out.claim(token..token + 1, columns(head)) };
                scale_into::<V, f32, E>(sums, total.sum().recip(), out.row(0));
            },
        )
    });
}

/// Of the query with each key. One transposition sums the lanes for a vector of keys.
#[inline(always)]
fn products<V: Simd, E: Element>(query: &[f32], keys: Grid<E>) -> [f32; BLOCK_KEYS] {
    let mut products = [0.0; BLOCK_KEYS];
    for first in vectors::<V>(keys.rows()) {
        let mut sums = [V::zero(); MAX_LANES];
        for at in vectors::<V>(query.len()) {
            let query = V::load(&query[at..]);
            for (lane, sum) in sums[..V::LANES].iter_mut().enumerate() {
                *sum = query.mul_add(V::load(&keys.row((first + lane).min(keys.rows() - 1))[at..]), *sum);
            }
        }
        V::transpose(&mut sums);
        let mut total = V::zero();
        for &sum in &sums[..V::LANES] {
            total = total + sum;
        }
        total.store(&mut products[first..]);
    }
    products
}

/// `sums = sums * shrink + weights . values`, a few vectors at a time so that their additions overlap.
#[inline(always)]
fn add_weighted<V: Simd, E: Element>(weights: &[f32], values: Grid<E>, shrink: V, sums: &mut [f32]) {
    const VECTORS: usize = 4;
    for cols in blocks(VECTORS * V::LANES, sums.len()) {
        let starts: [usize; VECTORS] = std::array::from_fn(|index| (cols.start + index * V::LANES).min(cols.end));
        let mut added = [V::zero(); VECTORS];
        for (key, &weight) in weights[..values.rows()].iter().enumerate() {
            for (sum, at) in added.iter_mut().zip(starts) {
                *sum = V::splat(weight).mul_add(V::load(&values.row(key)[at..]), *sum);
            }
        }
        for (sum, at) in added.into_iter().zip(starts) {
            V::load(&sums[at..]).mul_add(shrink, sum).store(&mut sums[at..]);
        }
    }
}
