//! The right-hand operands of products.
//!
//! An operand `[depth, cols]` is cut into strips of up to [`STRIP`] columns. A strip is a grid of words,
//! `[depth / E::PER_WORD, width]`, whose width is padded with zeros to whole vectors.

use std::ops::Range;

use crate::grid::{Grid, GridMut};
use crate::memory::Scratch;
use crate::simd::{Element, MAX_LANES, Simd, Word, vectors};

pub const STRIP: usize = 64;

pub struct Packed<'a> {
    /// The strips, one below the other.
    grid: GridMut<'a, Word>,
    words: usize,
}

impl<'a> Packed<'a> {
    fn extent(words: usize, cols: usize) -> (usize, usize) {
        (cols.div_ceil(STRIP) * words, cols.next_multiple_of(MAX_LANES).min(STRIP))
    }

    pub fn bytes(words: usize, cols: usize) -> usize {
        let (rows, width) = Self::extent(words, cols);
        Scratch::bytes::<Word>(rows, width)
    }

    pub fn new(memory: &mut Scratch<'a>, words: usize, cols: usize) -> Self {
        let (rows, width) = Self::extent(words, cols);
        Self { grid: memory.grid(rows, width), words }
    }

    pub fn words(&self) -> usize {
        self.words
    }

    pub fn strips(&self) -> usize {
        self.grid.rows() / self.words
    }

    #[inline(always)]
    pub fn strip(&self, strip: usize) -> Grid<'_, Word> {
        self.grid.as_grid().slice_rows(strip * self.words..(strip + 1) * self.words)
    }

    /// A row for each of `strips`, which holds its `words` end to end.
    #[inline(always)]
    pub fn flat(&self, strips: Range<usize>, words: Range<usize>) -> Grid<'_, Word> {
        let (all, width) = (self.grid.as_grid(), self.grid.cols());
        // SAFETY: the same dense elements.
        let by_strip = unsafe { Grid::from_raw(all.as_ptr(), self.strips(), self.words * width, self.words * width) };
        by_strip.window(strips, words.start * width..words.end * width)
    }

    #[inline(always)]
    pub fn strip_mut(&mut self, strip: usize) -> GridMut<'_, Word> {
        self.grid.slice_rows(strip * self.words..(strip + 1) * self.words)
    }

    /// # Safety
    /// Nothing else uses these words of the strip while the result lives.
    #[inline(always)]
    pub unsafe fn claim(&self, strip: usize, words: Range<usize>) -> GridMut<'_, Word> {
        assert!(words.end <= self.words);
        let first = strip * self.words;
        // SAFETY: the caller's promise.
        unsafe { self.grid.claim(first + words.start..first + words.end, 0..self.grid.cols()) }
    }
}

/// The strips that `cols` reach into.
#[inline(always)]
pub fn strips_of(cols: &Range<usize>) -> Range<usize> {
    cols.start / STRIP..cols.end.div_ceil(STRIP)
}

/// The words of `E` that hold `depth` consecutive terms of a sum.
#[inline(always)]
pub fn words<E: Element>(depth: Range<usize>) -> Range<usize> {
    depth.start / E::PER_WORD..depth.end.div_ceil(E::PER_WORD)
}

#[inline(always)]
fn from<T>(row: &[T], at: usize) -> &[T] {
    &row[at.min(row.len())..]
}

/// Fills strip number `strip` of an operand that is given by its rows. What `row` leaves out is zero.
///
/// `scale` applies only to rows of f32.
#[inline(always)]
pub fn pack_rows<'a, V: Simd, F: Element, E: Element>(
    row: impl Fn(usize) -> &'a [F],
    scale: f32,
    strip: usize,
    mut to: GridMut<Word>,
) {
    let scale = V::splat(scale);
    for word in 0..to.rows() {
        let first = from(row(word * E::PER_WORD), strip * STRIP);
        let second = if E::IS_F32 { first } else { from(row(2 * word + 1), strip * STRIP) };
        let to = to.row(word);
        let whole = first.len().min(second.len()).min(to.len()) / V::LANES * V::LANES;
        for at in vectors::<V>(whole) {
            let lanes = at..at + V::LANES;
            pack_word::<V, F, E>(&first[lanes.clone()], &second[lanes.clone()], scale).store_bits(&mut to[lanes]);
        }
        for at in (whole..to.len()).step_by(V::LANES) {
            pack_word::<V, F, E>(from(first, at), from(second, at), scale).store_bits(&mut to[at..]);
        }
    }
}

#[inline(always)]
fn pack_word<V: Simd, F: Element, E: Element>(first: &[F], second: &[F], scale: V) -> V {
    if E::IS_F32 {
        V::load(first) * scale
    } else if F::IS_F32 {
        V::pair(V::load(first) * scale, V::load(second) * scale)
    } else {
        V::join(V::load(first), V::load(second))
    }
}

/// Stores terms `2 * pair` and `2 * pair + 1` of a strip's sums, for the columns from `at` on.
#[inline(always)]
pub fn store_pair<V: Simd, E: Element>([first, second]: [V; 2], to: &mut GridMut<Word>, pair: usize, at: usize) {
    if E::IS_F32 {
        first.store_bits(&mut to.row(2 * pair)[at..]);
        second.store_bits(&mut to.row(2 * pair + 1)[at..]);
    } else {
        V::pair(first, second).store_bits(&mut to.row(pair)[at..]);
    }
}

/// Fills a strip that is given by its columns. What `column` leaves out is zero.
///
/// `F` is `E` or f32, and `scale` applies only to f32.
#[inline(always)]
pub fn pack_columns<'a, V: Simd, F: Element, E: Element>(
    column: impl Fn(usize) -> &'a [F],
    scale: f32,
    mut to: GridMut<Word>,
) {
    let source_words_per_word = E::PER_WORD / F::PER_WORD;
    let words_per_block = V::LANES / source_words_per_word;
    for at in vectors::<V>(to.cols()) {
        let columns: [&[F]; MAX_LANES] =
            std::array::from_fn(|lane| if lane < V::LANES { column(at + lane) } else { &[] });
        for first_word in (0..to.rows()).step_by(words_per_block) {
            let mut block = [V::zero(); MAX_LANES];
            for lane in 0..V::LANES {
                let bits = V::load_bits(from(columns[lane], first_word * E::PER_WORD));
                block[lane] = if F::IS_F32 { bits * V::splat(scale) } else { bits };
            }
            V::transpose(&mut block);
            for word in 0..words_per_block.min(to.rows() - first_word) {
                let packed = if source_words_per_word == 1 {
                    block[word]
                } else {
                    V::pair(block[2 * word], block[2 * word + 1])
                };
                packed.store_bits(&mut to.row(first_word + word)[at..]);
            }
        }
    }
}
