//! Frozen weights in 4 bits. Of each [`STRIP`] inputs, an output has its words of eight codes, then its scales.
//!
//! The scales are kept as f32, so that a weight takes 4.5 bits.

use luthier_kernels::Nf4Matrix;

use crate::grid::{Grid, GridMut};
use crate::pack::{STRIP, store_pair};
use crate::simd::{Element, Simd, Word, prefetch_ahead, vectors};

const CODES_PER_WORD: usize = 8;
const CODE_WORDS: usize = STRIP / CODES_PER_WORD;

/// Blocks run on across rows, so only a common divisor of both lengths is sure to lie within one.
pub fn words_per_square(inputs: usize) -> usize {
    let shared = 1 << inputs.trailing_zeros().min(Nf4Matrix::BLOCK.trailing_zeros());
    CODE_WORDS + STRIP / shared
}

/// Lays out one row of `matrix`. The words past its end are left as they are.
pub fn lay_out(matrix: &Nf4Matrix, row: usize, to: &mut [Word]) {
    let first = row * matrix.cols;
    let codes = matrix.codes[first / 2..][..matrix.cols / 2].chunks(STRIP / 2);
    for (square, (codes, to)) in codes.zip(to.chunks_mut(words_per_square(matrix.cols))).enumerate() {
        let (code_words, scales) = to.split_at_mut(CODE_WORDS);
        bytemuck::cast_slice_mut(code_words)[..codes.len()].copy_from_slice(codes);
        for (input, scale) in (0..2 * codes.len()).step_by(STRIP / scales.len()).zip(scales) {
            *scale = matrix.scale((first + square * STRIP + input) / Nf4Matrix::BLOCK).to_bits();
        }
    }
}

/// From a stored square to one in words of `E`.
#[inline(always)]
pub fn expand<V: Simd, E: Element>(from: Grid<Word>, mut to: GridMut<Word>) {
    let from = from.slice_cols(0..STRIP);
    for word in 0..CODE_WORDS {
        let (codes, scales) = (from.row(word), from.row(CODE_WORDS + word * (from.rows() - CODE_WORDS) / CODE_WORDS));
        let rows = CODES_PER_WORD / E::PER_WORD;
        let mut to = to.window(word * rows..(word + 1) * rows, 0..STRIP);
        for at in vectors::<V>(STRIP) {
            prefetch_ahead(&codes[at..]);
            let (codes, scale) = (V::load_bits(&codes[at..]), V::load_bits(&scales[at..]));
            for byte in 0..CODES_PER_WORD / 2 {
                let first = codes.look_up(8 * byte as u32 + 4, &Nf4Matrix::VALUES) * scale;
                let second = codes.look_up(8 * byte as u32, &Nf4Matrix::VALUES) * scale;
                store_pair::<V, E>([first, second], &mut to, byte, at);
            }
        }
    }
}
