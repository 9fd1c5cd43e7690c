//! A product with the frozen weights, in either direction.
//!
//! A thread keeps one strip of weights in its L2 cache, runs rows past it, and meanwhile fetches the next strip.
//! Sums stay in registers over the strip's whole depth, and the adapter's terms join them there.

use std::ops::Range;

use super::weights::{Direction, Weights};
use crate::grid::{Grid, GridMut, block, blocks};
use crate::memory::Scratch;
use crate::pack::{STRIP, words};
use crate::pool::Pool;
use crate::product::{Addend, Lookahead, TILE_ROWS, Term, multiply};
use crate::simd::{Element, Simd, Word};

/// The deepest strip, 256 KiB. Deeper sums go through memory in between.
const MAX_WORDS: usize = 1024;
/// Rows that pass a strip before the next is taken: enough to pay for it, and few enough to stay in L3.
const BAND_ROWS: usize = 1152;
const ITEM_ROWS: usize = 4 * TILE_ROWS;
/// The frozen term, and one for each of three adapted parts.
const MAX_TERMS: usize = 4;

pub fn scratch_bytes(tokens: usize, depth_words: usize, cols: usize) -> usize {
    if depth_words > MAX_WORDS { Scratch::bytes::<f32>(tokens.min(BAND_ROWS), cols) } else { 0 }
}

/// `0..len` in as few blocks of up to `most` as possible, of nearly one size that is a multiple of `unit`.
fn even_blocks(len: usize, most: usize, unit: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    blocks(len.div_ceil(len.div_ceil(most)).next_multiple_of(unit), len)
}

pub struct Sweep<'a, E> {
    pub weights: &'a Weights,
    pub direction: Direction,
    pub left: Grid<'a, E>,
    pub bias: Option<&'a [f32]>,
}

impl<'a, E: Element> Sweep<'a, E> {
    /// `adapter` gives the further terms for some rows and a strip.
    pub fn run<V: Simd, O: Element, Terms: Iterator<Item = Term<'a>>>(
        &self,
        pool: &Pool,
        mut scratch: Scratch,
        mut out: GridMut<O>,
        adapter: impl Fn(Range<usize>, usize) -> Terms + Sync,
    ) {
        let depths = even_blocks(self.left.cols(), MAX_WORDS * E::PER_WORD, STRIP);
        let partial = (depths.len() > 1 && !O::IS_F32).then(|| scratch.grid(out.rows().min(BAND_ROWS), out.cols()));
        for band in even_blocks(out.rows(), BAND_ROWS, ITEM_ROWS) {
            for depth in depths.clone() {
                let left = self.left.window(band.clone(), depth.clone());
                let stage =
                    Stage { sweep: self, left, depth, partial: partial.as_ref(), out: out.slice_rows(band.clone()) };
                let adapter =
                    |rows: Range<usize>, strip| adapter(band.start + rows.start..band.start + rows.end, strip);
                stage.run::<V, _>(pool, adapter);
            }
        }
    }
}

/// One band of rows, over one range of the depth. Its items are blocks of rows, strip after strip.
struct Stage<'s, 'a, E, O> {
    sweep: &'s Sweep<'a, E>,
    left: Grid<'a, E>,
    depth: Range<usize>,
    /// The sums between stages, where the output is too coarse for them.
    partial: Option<&'s GridMut<'s, f32>>,
    out: GridMut<'s, O>,
}

impl<'a, E: Element, O: Element> Stage<'_, 'a, E, O> {
    fn run<V: Simd, Terms: Iterator<Item = Term<'a>>>(
        &self,
        pool: &Pool,
        adapter: impl Fn(Range<usize>, usize) -> Terms + Sync,
    ) {
        let (&Sweep { weights, direction, .. }, depth) = (self.sweep, || self.depth.clone());
        let (tokens, words) = (self.out.rows(), words::<E>(depth()).len());
        let (strips, items_per_strip) = (self.out.cols().div_ceil(STRIP), tokens.div_ceil(ITEM_ROWS));
        pool.run::<V>(strips * items_per_strip, |items, mut scratch| {
            let (mut prepared, mut prepared_strip) = (scratch.grid::<Word>(MAX_WORDS, STRIP), None);
            let mut spare_square = scratch.grid::<Word>(STRIP, STRIP);
            for item in items {
                let (strip, rows) = (item / items_per_strip, block(item % items_per_strip, ITEM_ROWS, tokens));
                let ready = weights.ready::<E>(direction, strip, depth());
                if ready.is_none() && prepared_strip.replace(strip) != Some(strip) {
                    weights.prepare::<V, E>(direction, strip, depth(), &mut prepared, &mut spare_square);
                }
                let right = ready.unwrap_or(prepared.as_grid().slice_rows(0..words));

                let (mut terms, mut count) = ([Term::new(self.left.slice_rows(rows.clone()), right); MAX_TERMS], 1);
                for term in adapter(rows.clone(), strip).filter(|_| self.is_last()) {
                    terms[count] = term;
                    count += 1;
                }
                let mut ahead = Lookahead::default();
                // Few rows leave no time to fetch in: the weights then come as one plain stream.
                if strip + 1 < strips && tokens >= TILE_ROWS {
                    let next = weights.source(direction, strip + 1, depth());
                    ahead = Lookahead::share::<V, _>(next, rows.clone(), tokens, words);
                }
                // SAFETY: each item comes once, and has its own window.
                unsafe { self.add::<V>(&terms[..count], rows, block(strip, STRIP, self.out.cols()), &mut ahead) };
            }
        });
    }

    fn is_last(&self) -> bool {
        self.depth.end == self.sweep.left.cols()
    }

    /// # Safety
    /// No other thread has this window.
    unsafe fn add<V: Simd>(&self, terms: &[Term], rows: Range<usize>, cols: Range<usize>, ahead: &mut Lookahead) {
        let so_far = match self.sweep.bias {
            _ if self.depth.start > 0 => Addend::Output,
            Some(bias) => Addend::Other(Grid::repeat(&bias[cols.clone()], rows.len())),
            None => Addend::Zero,
        };
        // SAFETY: the caller's promise.
        let (partial, out) =
            unsafe { (self.partial.map(|sums| sums.claim(rows.clone(), cols.clone())), self.out.claim(rows, cols)) };
        match partial {
            None => multiply::<V, E, O>(terms, so_far, out, ahead),
            Some(sums) if self.is_last() => multiply::<V, E, O>(terms, Addend::Other(sums.as_grid()), out, ahead),
            Some(sums) => multiply::<V, E, f32>(terms, so_far, sums, ahead),
        }
    }
}
