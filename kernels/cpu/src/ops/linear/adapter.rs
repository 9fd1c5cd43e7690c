//! A layer's LoRA. With `s` its scale, each part takes a slot of the margin:
//!
//! ```text
//! forward   u  = x (sA)^T    y  += u B^T
//! backward  du = dy (sB)     dx += du A     dA += du^T x     dB += dy^T u
//! ```
//!
//! `u` is kept beside `x`, and `du` beside `dy`.

use std::ops::Range;

use luthier_kernels::{LinearShape, Lora};

use super::dropout::Dropout;
use crate::grid::{Grid, GridMut, block, blocks};
use crate::memory::Scratch;
use crate::pack::{Packed, STRIP, pack_columns, pack_rows, strips_of, words};
use crate::pool::{Pool, THREAD_SCRATCH_BYTES};
use crate::product::{Addend, Lookahead, TILE_ROWS, Term, multiply};
use crate::simd::math::scale_into;
use crate::simd::{Element, MAX_LANES, Simd};

const ITEM_ROWS: usize = 2 * TILE_ROWS;

/// A part's columns in the margin: the rank, padded with zeros. Dropout needs each part in vectors of its own.
pub fn slot_width(lora: &Lora) -> usize {
    lora.rank.next_multiple_of(if lora.dropout > 0.0 { MAX_LANES } else { 8 })
}

pub fn margin(shape: &LinearShape) -> usize {
    shape.lora.as_ref().map_or(0, |lora| lora.parts.len() * slot_width(lora))
}

/// The four right operands of the formulas above.
pub struct Adapter {
    pub lora: Lora,
    inputs: usize,
    /// Every part's `(sA)^T`, side by side.
    down: Packed<'static>,
    /// Every part's `A`, stacked.
    down_back: Packed<'static>,
    parts: Vec<Part>,
}

struct Part {
    /// `B^T`, over just those strips of the layer's outputs that the part reaches into.
    up: Packed<'static>,
    /// `sB`
    up_back: Packed<'static>,
}

impl Adapter {
    /// Depth and columns of `down`, `down_back`, then each part's `up` and `up_back`.
    fn extents(inputs: usize, lora: &Lora) -> impl Iterator<Item = (usize, usize)> {
        let slot = slot_width(lora);
        let margin = slot * lora.parts.len();
        let parts = lora
            .parts
            .iter()
            .map(move |part| [(slot, strips_of(&part.outputs).len() * STRIP), (part.outputs.len(), slot)]);
        [(inputs, margin), (margin, inputs)].into_iter().chain(parts.flatten())
    }

    pub fn bytes(inputs: usize, lora: &Lora, per_word: usize) -> usize {
        Self::extents(inputs, lora).map(|(depth, cols)| Packed::bytes(depth / per_word, cols)).sum()
    }

    pub fn new(memory: &mut Scratch<'static>, inputs: usize, lora: &Lora, per_word: usize) -> Self {
        let mut extents = Self::extents(inputs, lora);
        let mut next =
            || extents.next().map(|(depth, cols)| Packed::new(memory, depth / per_word, cols)).expect("listed");
        let (down, down_back) = (next(), next());
        let parts = lora.parts.iter().map(|_| Part { up: next(), up_back: next() }).collect();
        Self { lora: lora.clone(), inputs, down, down_back, parts }
    }

    pub fn slot(&self, part: usize) -> Range<usize> {
        part * slot_width(&self.lora)..(part + 1) * slot_width(&self.lora)
    }

    #[inline(always)]
    pub fn set<V: Simd, E: Element>(&mut self, parameters: &[f32]) {
        let (Lora { rank, scale, parts, .. }, inputs, slot) = (&self.lora, self.inputs, slot_width(&self.lora));
        let a_row = |column: usize| match parts.get(column / slot) {
            Some(part) if column % slot < *rank => &parameters[part.a_offset + column % slot * inputs..][..inputs],
            _ => &[],
        };
        for strip in 0..self.down.strips() {
            pack_columns::<V, f32, E>(|column| a_row(strip * STRIP + column), *scale, self.down.strip_mut(strip));
        }
        for strip in 0..self.down_back.strips() {
            pack_rows::<V, f32, E>(a_row, 1.0, strip, self.down_back.strip_mut(strip));
        }
        for (part, Part { up, up_back }) in parts.iter().zip(&mut self.parts) {
            let b = &parameters[part.b_offset..][..part.outputs.len() * rank];
            let b_row = |output: usize| match part.outputs.contains(&output) {
                true => &b[(output - part.outputs.start) * rank..][..*rank],
                false => &[],
            };
            for (index, strip) in strips_of(&part.outputs).enumerate() {
                pack_columns::<V, f32, E>(|column| b_row(strip * STRIP + column), 1.0, up.strip_mut(index));
            }
            for strip in 0..up_back.strips() {
                pack_rows::<V, f32, E>(|row| b_row(part.outputs.start + row), *scale, strip, up_back.strip_mut(strip));
            }
        }
    }

    /// Computes `u`.
    pub fn project<V: Simd, E: Element>(&self, pool: &Pool, x: Grid<E>, u: GridMut<E>) {
        for_row_blocks::<V, E>(pool, u, |rows, u, _| narrow_product::<V, E>(x.slice_rows(rows), &self.down, 0, u));
    }

    /// Computes `u` under dropout.
    pub fn project_dropped<V: Simd, E: Element>(&self, pool: &Pool, dropout: Dropout, x: Grid<E>, u: GridMut<E>) {
        let height = ITEM_ROWS.min(THREAD_SCRATCH_BYTES / (x.cols() * size_of::<E>()));
        for_row_blocks::<V, E>(
            pool,
            u,
            #[inline(always)]
            |rows, mut u, mut scratch| {
                let mut masked = scratch.grid::<E>(height, x.cols());
                for some in blocks(height, rows.len()) {
                    let (first, mut masked) = (rows.start + some.start, masked.slice_rows(0..some.len()));
                    for part in 0..self.parts.len() {
                        let x = x.slice_rows(first..first + some.len());
                        dropout.apply::<V, E, E, false>(part, [first, 0], x, masked.slice_cols(0..x.cols()));
                        let (slot, u) = (self.slot(part), u.window(some.clone(), self.slot(part)));
                        narrow_product::<V, E>(masked.as_grid(), &self.down, slot.start, u);
                    }
                }
            },
        );
    }

    /// Adds the adapter's share to `dx` under dropout.
    pub fn add_dropped<V: Simd, E: Element>(&self, pool: &Pool, dropout: Dropout, du: Grid<E>, dx: GridMut<E>) {
        for_row_blocks::<V, E>(
            pool,
            dx,
            #[inline(always)]
            |rows, mut dx, mut scratch| {
                let [mut share, mut total] = [(); 2].map(|()| scratch.grid::<f32>(rows.len(), STRIP));
                for (strip, cols) in blocks(STRIP, dx.cols()).enumerate() {
                    let (mut share, mut total) = (share.slice_cols(0..cols.len()), total.slice_cols(0..cols.len()));
                    for row in 0..rows.len() {
                        scale_into::<V, E, f32>(&dx.row(row)[cols.clone()], 1.0, total.row(row));
                    }
                    for part in 0..self.parts.len() {
                        let a = self.down_back.strip(strip).slice_rows(words::<E>(self.slot(part)));
                        let term = [Term::new(du.window(rows.clone(), self.slot(part)), a)];
                        let (all, corner) = (0..rows.len(), [rows.start, cols.start]);
                        multiply::<V, E, f32>(
                            &term,
                            Addend::Zero,
                            share.slice_rows(all.clone()),
                            &mut Lookahead::default(),
                        );
                        dropout.apply::<V, f32, f32, true>(part, corner, share.as_grid(), total.slice_rows(all));
                    }
                    for row in 0..rows.len() {
                        scale_into::<V, f32, E>(total.row(row), 1.0, &mut dx.row(row)[cols.clone()]);
                    }
                }
            },
        );
    }

    /// Computes `du`.
    pub fn project_back<V: Simd, E: Element>(&self, pool: &Pool, dy: Grid<E>, du: GridMut<E>) {
        for_row_blocks::<V, E>(pool, du, |rows, mut du, _| {
            for (index, (part, packed)) in self.lora.parts.iter().zip(&self.parts).enumerate() {
                let dy = dy.window(rows.clone(), part.outputs.clone());
                narrow_product::<V, E>(dy, &packed.up_back, 0, du.slice_cols(self.slot(index)));
            }
        });
    }

    /// The terms of a strip of `y`, one for each part that reaches into it.
    pub fn forward_terms<'a, E: Element>(&'a self, u: Grid<'a, E>, strip: usize) -> impl Iterator<Item = Term<'a>> {
        self.lora.parts.iter().zip(&self.parts).enumerate().filter_map(move |(index, (part, packed))| {
            let strips = strips_of(&part.outputs);
            strips
                .contains(&strip)
                .then(|| Term::new(u.slice_cols(self.slot(index)), packed.up.strip(strip - strips.start)))
        })
    }

    /// The term of a strip of `dx`.
    pub fn backward_term<'a, E: Element>(&'a self, du: Grid<'a, E>, strip: usize) -> Term<'a> {
        Term::new(du, self.down_back.strip(strip))
    }
}

/// `work` also gets its thread's scratch memory.
fn for_row_blocks<V: Simd, E: Element>(
    pool: &Pool,
    out: GridMut<E>,
    work: impl Fn(Range<usize>, GridMut<E>, Scratch) + Sync,
) {
    pool.run::<V>(
        out.rows().div_ceil(ITEM_ROWS),
        #[inline(always)]
        |items, scratch| {
            for item in items {
                let rows = block(item, ITEM_ROWS, out.rows());
                // SAFETY: each item comes once, and has its own rows.
                work(rows.clone(), unsafe { out.claim(rows, 0..out.cols()) }, Scratch(scratch.0));
            }
        },
    );
}

/// `left` times the columns of `right` from `first` on, which is the start of a vector.
fn narrow_product<V: Simd, E: Element>(left: Grid<E>, right: &Packed, first: usize, mut out: GridMut<E>) {
    let end = first + out.cols();
    for strip in strips_of(&(first..end)) {
        let (cols, right) = (first.max(strip * STRIP)..end.min((strip + 1) * STRIP), right.strip(strip));
        let term = Term::new(left, right.slice_cols(cols.start % STRIP..right.cols()));
        let out = out.slice_cols(cols.start - first..cols.end - first);
        multiply::<V, E, E>(&[term], Addend::Zero, out, &mut Lookahead::default());
    }
}
