//! A layer's frozen weights. One copy, packed for forward, also serves backward and the embedding:
//! a thread turns the strip that it needs into its own cache, at a few cycles for each vector.

use std::ops::Range;

use half::bf16;
use luthier_kernels::{Blocks, DType, Int8Matrix, LinearShape, Storage};

use super::{int8, nf4};
use crate::grid::{Grid, GridMut, block};
use crate::memory::Scratch;
use crate::pack::{Packed, STRIP, pack_columns, strips_of, words};
use crate::pool::Pool;
use crate::simd::{Element, MAX_LANES, Simd, Word, vectors};

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    /// The right operand is `W^T`: depth `K`, columns `N`.
    Forward,
    /// The right operand is `W`: depth `N`, columns `K`.
    Backward,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Dense(DType),
    Nf4,
    Int8,
}

impl Format {
    /// Weights that come as bf16 stay so even in f32, since that loses nothing.
    pub fn new(storage: Storage, activation: DType, mut sources: impl Iterator<Item = DType>) -> Self {
        match storage {
            Storage::Nf4 | Storage::Nf4Plain => Self::Nf4,
            Storage::Int8 => Self::Int8,
            Storage::Dense(_) if sources.all(|source| source == DType::Bf16) => Self::Dense(DType::Bf16),
            Storage::Dense(_) => Self::Dense(activation),
        }
    }

    /// The rows of words that hold a square of [`STRIP`] inputs by as many outputs.
    fn square_words(self, inputs: usize) -> usize {
        match self {
            Self::Dense(dtype) => STRIP * dtype.size() / size_of::<Word>(),
            Self::Nf4 => nf4::words_per_square(inputs),
            Self::Int8 => int8::WORDS_PER_SQUARE,
        }
    }
}

pub struct Weights {
    /// `W^T`, padded with zeros to whole squares.
    packed: Packed<'static>,
    format: Format,
    square_words: usize,
}

impl Weights {
    fn extent(shape: &LinearShape, format: Format) -> (usize, usize) {
        (shape.inputs.div_ceil(STRIP) * format.square_words(shape.inputs), shape.outputs.next_multiple_of(STRIP))
    }

    pub fn bytes(shape: &LinearShape, format: Format) -> usize {
        let (words, cols) = Self::extent(shape, format);
        Packed::bytes(words, cols)
    }

    pub fn load<V: Simd>(
        pool: &Pool,
        memory: &mut Scratch<'static>,
        shape: &LinearShape,
        format: Format,
        blocks: Blocks,
    ) -> Self {
        let nf4 = if format == Format::Nf4 { blocks.to_nf4(shape) } else { Default::default() };
        let floats = if format == Format::Nf4 { &[] } else { blocks.floats(shape) };
        let int8: Vec<_> =
            floats.iter().filter(|_| format == Format::Int8).map(|&block| Int8Matrix::quantize(block)).collect();
        let heights: Vec<_> = nf4.iter().map(|block| block.rows).chain(floats.iter().map(|block| block.rows)).collect();
        let lay_out = |output: usize, to: &mut [Word]| {
            let (mut index, mut row) = (0, output);
            while row >= heights[index] {
                (index, row) = (index + 1, row - heights[index]);
            }
            match format {
                Format::Nf4 => nf4::lay_out(&nf4[index], row, to),
                Format::Int8 => int8::lay_out(&int8[index], row, to),
                Format::Dense(dtype) => {
                    let bytes = floats[index].slice_rows(row..row + 1).to_bytes(dtype);
                    bytemuck::cast_slice_mut(to)[..bytes.len()].copy_from_slice(&bytes);
                }
            }
        };

        let (words, cols) = Self::extent(shape, format);
        let packed = Packed::new(memory, words, cols);
        pool.run::<V>(
            packed.strips(),
            #[inline(always)]
            |strips, _| {
                let mut rows = vec![0; STRIP * words];
                let mut rows = GridMut::dense(&mut rows, words);
                for strip in strips {
                    let outputs = block(strip, STRIP, shape.outputs);
                    outputs.clone().for_each(|output| lay_out(output, rows.row(output % STRIP)));
                    let rows = rows.as_grid().slice_rows(0..outputs.len());
                    // SAFETY: each strip comes once.
                    let to = unsafe { packed.claim(strip, 0..words) };
                    // Taken as bf16, words are moved without a change, whatever they hold.
                    pack_columns::<V, bf16, bf16>(|row| bytemuck::cast_slice(rows.row_or_empty(row)), 1.0, to);
                }
            },
        );
        Self { packed, format, square_words: format.square_words(shape.inputs) }
    }

    pub fn stored_bytes(&self) -> usize {
        Packed::bytes(self.packed.words(), self.packed.strips() * STRIP)
    }

    /// The memory that [`Weights::prepare`] and the product read for this strip.
    pub fn source(&self, direction: Direction, strip: usize, depth: Range<usize>) -> Grid<'_, Word> {
        let (outputs, inputs) = match direction {
            Direction::Forward => (strip..strip + 1, strips_of(&depth)),
            Direction::Backward => (strips_of(&depth), strip..strip + 1),
        };
        self.packed.flat(outputs, inputs.start * self.square_words..inputs.end * self.square_words)
    }

    /// The strip as it is stored, if a product in `E` can use that.
    pub fn ready<E: Element>(&self, direction: Direction, strip: usize, depth: Range<usize>) -> Option<Grid<'_, Word>> {
        let usable = direction == Direction::Forward && self.format == Format::Dense(E::DTYPE);
        usable.then(|| self.packed.strip(strip).slice_rows(words::<E>(depth)))
    }

    /// Makes a strip that is not [`Weights::ready`], at the top of `to`. `depth` starts at a multiple of [`STRIP`].
    #[inline(never)]
    pub fn prepare<V: Simd, E: Element>(
        &self,
        direction: Direction,
        strip: usize,
        depth: Range<usize>,
        to: &mut GridMut<Word>,
        spare_square: &mut GridMut<Word>,
    ) {
        let square = |outputs, inputs| {
            self.packed.strip(outputs).slice_rows(block(inputs, self.square_words, self.packed.words()))
        };
        V::enter(
            #[inline(always)]
            || {
                for (index, other) in strips_of(&depth).enumerate() {
                    let to = to.slice_rows(words::<E>(index * STRIP..(index + 1) * STRIP));
                    match (direction, self.format) {
                        (Direction::Forward, Format::Dense(_)) => widen::<V>(square(strip, other), to),
                        (Direction::Forward, _) => self.expand::<V, E>(square(strip, other), to),
                        (Direction::Backward, Format::Dense(DType::Bf16)) => {
                            turn::<V, bf16, E>(square(other, strip), to)
                        }
                        (Direction::Backward, Format::Dense(_)) => turn::<V, E, E>(square(other, strip), to),
                        (Direction::Backward, _) => {
                            self.expand::<V, E>(square(other, strip), spare_square.slice_rows(0..STRIP));
                            turn::<V, E, E>(spare_square.as_grid(), to);
                        }
                    }
                }
            },
        );
    }

    /// From a quantized square to one in words of `E`.
    #[inline(always)]
    fn expand<V: Simd, E: Element>(&self, from: Grid<Word>, to: GridMut<Word>) {
        if self.format == Format::Int8 { int8::expand::<V, E>(from, to) } else { nf4::expand::<V, E>(from, to) }
    }

    /// Row `output` of a dense `W`.
    pub fn copy_row(&self, output: usize, to: &mut [f32]) {
        let Format::Dense(dtype) = self.format else { panic!("a head is never quantized") };
        let strip = self.packed.strip(output / STRIP);
        for (word, to) in to.chunks_exact_mut(size_of::<Word>() / dtype.size()).enumerate() {
            let word = strip.row(word)[output % STRIP];
            match to {
                [first, second] => (*first, *second) = (f32::from_bits(word << 16), f32::from_bits(word & !0xffff)),
                _ => to[0] = f32::from_bits(word),
            }
        }
    }
}

/// From a square of bf16 to one of f32.
#[inline(always)]
fn widen<V: Simd>(from: Grid<Word>, mut to: GridMut<Word>) {
    for word in 0..from.rows() {
        for at in vectors::<V>(STRIP) {
            let pairs = V::load_bits(&from.row(word)[..STRIP][at..]);
            pairs.first_of_pair().store_bits(&mut to.row(2 * word)[..STRIP][at..]);
            pairs.second_of_pair().store_bits(&mut to.row(2 * word + 1)[..STRIP][at..]);
        }
    }
}

/// Transposes a square of [`STRIP`] by [`STRIP`] elements, from words of `W` to words of `E`.
#[inline(always)]
fn turn<V: Simd, W: Element, E: Element>(from: Grid<Word>, mut to: GridMut<Word>) {
    let (from, mut to) = (from.window(0..STRIP / W::PER_WORD, 0..STRIP), to.window(0..STRIP / E::PER_WORD, 0..STRIP));
    for word in vectors::<V>(STRIP / W::PER_WORD) {
        for output in vectors::<V>(STRIP) {
            let mut rows = [V::zero(); MAX_LANES];
            for (lane, row) in rows[..V::LANES].iter_mut().enumerate() {
                *row = V::load_bits(&from.row(word + lane)[output..][..V::LANES]);
            }
            V::transpose(&mut rows);
            for index in 0..V::LANES / E::PER_WORD {
                let to = &mut to.row(output / E::PER_WORD + index)[word * W::PER_WORD..][..V::LANES * W::PER_WORD];
                if W::IS_F32 {
                    rows[index].store_bits(to);
                } else {
                    let [left, right] = if E::IS_F32 {
                        V::zero().interleave(rows[index])
                    } else {
                        rows[2 * index].interleave(rows[2 * index + 1])
                    };
                    left.store_bits(to);
                    right.store_bits(&mut to[V::LANES..]);
                }
            }
        }
    }
}
