//! The adapter's gradients: `dA += du^T x` and `dB^T += u^T dy`.
//!
//! Both sum over tokens. A thread takes one strip of `x` or `dy` through all of them, so nothing is shared.

use std::ops::Range;

use luthier_kernels::{Lora, Matrix};

use super::adapter::{Adapter, slot_width};
use super::dropout::Dropout;
use crate::grid::{Grid, GridMut, block, blocks};
use crate::memory::Scratch;
use crate::ops::Context;
use crate::pack::{Packed, STRIP, pack_columns, pack_rows, strips_of, words};
use crate::product::{Addend, Lookahead, Term, multiply};
use crate::simd::math::add_into;
use crate::simd::{Element, MAX_LANES, Simd, Word, prefetch_slice};

/// Tokens' words that are packed at a time: 16 KiB, half of an L1 cache.
const CHUNK_WORDS: usize = 64;

pub fn scratch_bytes(token_words: usize, lora: &Lora) -> usize {
    2 * Packed::bytes(token_words, lora.parts.len() * slot_width(lora))
}

pub struct Operands<'a, E> {
    pub x: Grid<'a, E>,
    pub u: Grid<'a, E>,
    pub dy: Grid<'a, E>,
    pub du: Grid<'a, E>,
    pub dropout: Option<Dropout<'a>>,
}

/// The gradient that a strip gives.
enum Target {
    /// These columns of every part's `dA`.
    A(Range<usize>),
    /// These rows of one part's `dB`.
    B(usize, Range<usize>),
}

pub fn accumulate<V: Simd, E: Element>(
    cx: &Context,
    mut scratch: Scratch,
    adapter: &Adapter,
    Operands { x, u, dy, du, dropout }: Operands<E>,
    gradients: Matrix,
) {
    let (rank, parts) = (adapter.lora.rank, &adapter.lora.parts);
    let [u, du] = pack_margins::<V, E>(cx, &mut scratch, [u, du]);
    let matrix = |offset: usize, rows: usize, cols: usize| {
        let matrix = Matrix { rows, cols, stride: cols, ..gradients.slice_cols(offset..offset + rows * cols) };
        cx.buffers.output::<f32>(matrix, [rows, cols])
    };
    let d_a = matrix(parts[0].a_offset, parts.len() * rank, x.cols());
    let d_b = [0, 1, 2].map(|index| parts.get(index).map(|part| matrix(part.b_offset, part.outputs.len(), rank)));
    let ranks = |part: usize| adapter.slot(part).start..adapter.slot(part).start + rank;

    // The items are the strips of `x`, then those of each part of `dy`.
    let sources = || [x].into_iter().chain(parts.iter().map(|part| dy.slice_cols(part.outputs.clone())));
    let strip_of = |mut item: usize| {
        for (index, source) in sources().enumerate() {
            if item * STRIP < source.cols() {
                let cols = block(item, STRIP, source.cols());
                let strip = source.slice_cols(cols.clone());
                return Some((strip, if index == 0 { Target::A(cols) } else { Target::B(index - 1, cols) }));
            }
            item -= source.cols().div_ceil(STRIP);
        }
        None
    };

    cx.pool.run::<V>(
        sources().map(|source| source.cols().div_ceil(STRIP)).sum(),
        #[inline(always)]
        |items, mut scratch| {
            let mut packed = scratch.grid::<Word>(CHUNK_WORDS, STRIP);
            let mut masked = scratch.grid::<E>(CHUNK_WORDS * E::PER_WORD, STRIP);
            let mut transposed = scratch.grid::<f32>(rank, STRIP);
            let mut upright = scratch.grid::<Word>(STRIP, rank.next_multiple_of(MAX_LANES));
            for item in items {
                let (strip, target) = strip_of(item).expect("items were counted");
                let next_strip = strip_of(item + 1).map(|(strip, _)| strip);
                let mut chunks = Chunks { strip, next_strip, packed: &mut packed, masked: &mut masked };
                match target {
                    Target::A(cols) => {
                        // SAFETY: each item comes once, and has its own columns.
                        let mut d_a = unsafe { d_a.claim(0..d_a.rows(), cols.clone()) };
                        // Parts share a packed chunk, unless each has its own mask.
                        for sharing in blocks(if dropout.is_some() { 1 } else { parts.len() }, parts.len()) {
                            let mask = dropout.map(|dropout| (dropout, sharing.start, cols.start));
                            chunks.for_each::<V>(sharing.len() * rank, mask, &mut |chunk| {
                                for part in sharing.clone() {
                                    let d_a = d_a.slice_rows(part * rank..(part + 1) * rank);
                                    chunk.multiply::<V, E>(&du, ranks(part), Addend::Output, d_a);
                                }
                            });
                        }
                    }
                    Target::B(part, rows) => {
                        let d_b = d_b[part].as_ref().expect("three parts at most");
                        // SAFETY: each item comes once, and has its own rows.
                        let mut d_b = unsafe { d_b.claim(rows, 0..rank) };
                        (0..d_b.rows()).for_each(|row| prefetch_slice(d_b.row(row)));
                        chunks.for_each::<V>(rank, None, &mut |chunk| {
                            let addend = if chunk.words.start == 0 { Addend::Zero } else { Addend::Output };
                            chunk.multiply::<V, E>(&u, ranks(part), addend, transposed.slice_rows(0..rank));
                        });
                        let column = |row| transposed.as_grid().row_or_empty(row);
                        pack_columns::<V, f32, f32>(column, 1.0, upright.slice_rows(0..STRIP));
                        for row in 0..d_b.rows() {
                            add_into::<V, f32>(bytemuck::cast_slice(upright.row(row)), d_b.row(row));
                        }
                    }
                }
            }
        },
    );
}

fn pack_margins<'a, V: Simd, E: Element>(
    cx: &Context,
    scratch: &mut Scratch<'a>,
    margins: [Grid<E>; 2],
) -> [Packed<'a>; 2] {
    let (tokens, cols, chunk) = (margins[0].rows(), margins[0].cols(), CHUNK_WORDS * E::PER_WORD);
    let packed = margins.map(|_| Packed::new(scratch, words::<E>(0..tokens).end, cols));
    cx.pool.for_rows::<V>(
        tokens.div_ceil(chunk),
        chunk * cols,
        #[inline(always)]
        |index| {
            let rows = block(index, chunk, tokens);
            for (margin, packed) in margins.iter().zip(&packed) {
                for strip in 0..packed.strips() {
                    // SAFETY: each chunk comes once, and has its own words.
                    let to = unsafe { packed.claim(strip, words::<E>(rows.clone())) };
                    pack_rows::<V, E, E>(|row| margin.row_or_empty(rows.start + row), 1.0, strip, to);
                }
            }
        },
    );
    packed
}

/// A strip `[T, cols]`, packed some tokens at a time.
struct Chunks<'a, 's, E> {
    strip: Grid<'a, E>,
    next_strip: Option<Grid<'a, E>>,
    packed: &'a mut GridMut<'s, Word>,
    masked: &'a mut GridMut<'s, E>,
}

impl<E: Element> Chunks<'_, '_, E> {
    /// `work` multiplies `left_rows` rows with each chunk, which is the time in which the next is fetched:
    /// a strip has too little of each row for the hardware to do that. `mask` has a part, and the strip's first column.
    #[inline(always)]
    fn for_each<V: Simd>(
        &mut self,
        left_rows: usize,
        mask: Option<(Dropout, usize, usize)>,
        work: &mut dyn FnMut(&mut Chunk),
    ) {
        let (tokens, size) = (self.strip.rows(), CHUNK_WORDS * E::PER_WORD);
        for rows in blocks(size, tokens) {
            let (words, mut source) = (words::<E>(rows.clone()), self.strip.slice_rows(rows.clone()));
            if let Some((dropout, part, column)) = mask {
                let (height, width) = (0..source.rows(), 0..source.cols());
                let to = self.masked.window(height.clone(), width.clone());
                dropout.apply::<V, E, E, false>(part, [rows.start, column], source, to);
                source = self.masked.as_grid().window(height, width);
            }
            let mut packed = self.packed.slice_rows(0..words.len());
            pack_rows::<V, E, E>(|row| source.row_or_empty(row), 1.0, 0, packed.slice_cols(0..STRIP));
            let next = match self.next_strip {
                Some(next) if rows.end == tokens => next.slice_rows(block(0, size, tokens)),
                _ => self.strip.slice_rows(rows.end..tokens.min(rows.end + size)),
            };
            let ahead = Lookahead::new::<V, E>(next, left_rows, words.len());
            work(&mut Chunk { words, packed: packed.as_grid(), ahead });
        }
    }
}

struct Chunk<'a> {
    words: Range<usize>,
    packed: Grid<'a, Word>,
    ahead: Lookahead,
}

impl Chunk<'_> {
    /// `out = addend + margin[:, cols]^T chunk`, over the chunk's tokens.
    fn multiply<V: Simd, E: Element>(
        &mut self,
        margin: &Packed,
        cols: Range<usize>,
        addend: Addend,
        mut out: GridMut<f32>,
    ) {
        for strip in strips_of(&cols) {
            let (start, end) = (cols.start.max(strip * STRIP), cols.end.min((strip + 1) * STRIP));
            let left = margin.strip(strip).window(self.words.clone(), start - strip * STRIP..end - strip * STRIP);
            let out = out.slice_rows(start - cols.start..end - cols.start);
            multiply::<V, E, f32>(&[Term::transposed(left, self.packed)], addend, out, &mut self.ahead);
        }
    }
}
