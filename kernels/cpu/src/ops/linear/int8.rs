//! Frozen weights in 8 bits. Of each [`STRIP`] inputs, an output has its words of four codes, then its scale.

use luthier_kernels::Int8Matrix;

use crate::grid::{Grid, GridMut};
use crate::pack::{STRIP, store_pair};
use crate::simd::{Element, Simd, Word, prefetch_ahead, vectors};

const CODES_PER_WORD: usize = 4;
const CODE_WORDS: usize = STRIP / CODES_PER_WORD;
pub const WORDS_PER_SQUARE: usize = CODE_WORDS + 1;

/// Lays out one row of `matrix`. The codes past its end are left as they are.
pub fn lay_out(matrix: &Int8Matrix, row: usize, to: &mut [Word]) {
    let codes = matrix.codes[row * matrix.cols..][..matrix.cols].chunks(STRIP);
    for (codes, to) in codes.zip(to.chunks_mut(WORDS_PER_SQUARE)) {
        bytemuck::cast_slice_mut(to)[..codes.len()].copy_from_slice(codes);
        to[CODE_WORDS] = matrix.scales[row].to_bits();
    }
}

/// From a stored square to one in words of `E`.
#[inline(always)]
pub fn expand<V: Simd, E: Element>(from: Grid<Word>, mut to: GridMut<Word>) {
    let from = from.slice_cols(0..STRIP);
    for word in 0..CODE_WORDS {
        let rows = CODES_PER_WORD / E::PER_WORD;
        let mut to = to.window(word * rows..(word + 1) * rows, 0..STRIP);
        for at in vectors::<V>(STRIP) {
            prefetch_ahead(&from.row(word)[at..]);
            let (codes, scale) = (V::load_bits(&from.row(word)[at..]), V::load_bits(&from.row(CODE_WORDS)[at..]));
            for pair in 0..CODES_PER_WORD / 2 {
                let first = codes.signed_byte(16 * pair as u32) * scale;
                let second = codes.signed_byte(16 * pair as u32 + 8) * scale;
                store_pair::<V, E>([first, second], &mut to, pair, at);
            }
        }
    }
}
