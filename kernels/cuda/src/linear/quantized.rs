//! Frozen weights in four or eight bits, which are expanded for each product of more than one token.

use bytemuck::cast_slice;
use luthier_kernels::{
    Blocks, Codebook, DType, Int8Matrix, LinearShape, Matrix, Nf4Matrix, Nf4Scales, Result, Storage,
};

use super::product::Output;
use crate::carver::Carver;
use crate::gpu::{Gpu, Work};
use crate::ops::chunks;
use crate::program::Target;
use crate::{Argument, Entry, Program};

/// The two codes' values, with which a layer's words start.
const TABLE_WORDS: usize = 16 + 256;
const EXPAND_NF4: Entry = Entry::new("nf4_expand", 256, TABLE_WORDS);
const EXPAND: Entry = Entry { name: "expand", ..EXPAND_NF4 };
const ROW: Entry = Entry { name: "quantized_row", ..EXPAND_NF4 };
/// As the kernels number them.
const FORMATS: [Storage; 3] = [Storage::Nf4, Storage::Nf4Plain, Storage::Int8];
/// `DEPTH` in the kernel.
const CHUNKS_PER_THREAD: usize = 4;
const MAX_MODULES: usize = 3;

pub fn program(target: Target) -> Program {
    target.program("quantized.cu", &[], &[EXPAND_NF4, EXPAND, ROW])
}

/// In the layout that the kernel describes.
#[derive(Clone, Debug)]
pub struct Quantized {
    storage: Storage,
    /// A u32 row.
    words: Matrix,
    /// Each module's first word, and its rows.
    modules: Vec<(usize, usize)>,
}

impl Quantized {
    /// With room for any split into modules, each of which adds an offset and can round up two lengths.
    pub fn carve(carver: &mut Carver, shape: &LinearShape) -> Self {
        let elements = shape.outputs * shape.inputs;
        let [code_bytes, blocks, groups] = Nf4Matrix::lengths(elements);
        let module_words = match shape.storage {
            Storage::Nf4 => 1 + groups + code_bytes / 4 + blocks.div_ceil(4),
            Storage::Nf4Plain => blocks + code_bytes / 4,
            Storage::Int8 => shape.outputs + elements / 4,
            Storage::Dense(_) => panic!("{shape:?} is not quantized"),
        };
        let words = carver.take(DType::U32, 1, TABLE_WORDS + module_words + 3 * (MAX_MODULES - 1));
        Self { storage: shape.storage, words, modules: Vec::new() }
    }

    pub fn fill(&mut self, gpu: &mut Gpu, shape: &LinearShape, blocks: Blocks) -> Result<()> {
        let mut end = 0;
        // Each list starts on a word. Gives the first one's.
        let mut append = |lists: &[&[u8]]| -> Result<usize> {
            let start = end;
            for list in lists {
                let (words, rest) = list.split_at(list.len() / 4 * 4);
                let mut last = rest.to_vec();
                last.resize(rest.len().next_multiple_of(4), 0);
                for bytes in [words, &last].into_iter().filter(|bytes| !bytes.is_empty()) {
                    gpu.write(self.words.slice_cols(end..end + bytes.len() / 4), bytes)?;
                    end += bytes.len() / 4;
                }
            }
            Ok(start)
        };
        append(&[cast_slice(&Nf4Matrix::VALUES), cast_slice(&Codebook::signed().values)])?;
        if self.storage == Storage::Int8 {
            for &block in blocks.floats(shape) {
                let Int8Matrix { codes, scales, .. } = Int8Matrix::quantize(block);
                self.modules.push((append(&[cast_slice(&scales), cast_slice(&codes)])?, block.rows));
            }
        } else {
            for Nf4Matrix { rows, codes, scales, .. } in blocks.to_nf4(shape).iter() {
                let start = match scales {
                    Nf4Scales::Plain(scales) => append(&[cast_slice(scales), codes])?,
                    Nf4Scales::Double { codes: scale_codes, group_scales, offset } => {
                        append(&[&offset.to_le_bytes(), cast_slice(group_scales), codes, scale_codes])?
                    }
                };
                self.modules.push((start, *rows));
            }
        }
        assert!(self.modules.len() <= MAX_MODULES, "{} modules", self.modules.len());
        Ok(())
    }

    /// The kernels' `packed`, `starts` and `bounds`, and the most rows of a module.
    fn layout(&self, gpu: &Gpu) -> ([Argument; 3], usize) {
        let rows = self.modules.iter().map(|&(_, rows)| rows);
        let bounds = (0..=self.modules.len()).map(|count| rows.clone().take(count).sum()).collect();
        let starts = self.modules.iter().map(|&(start, _)| start).collect();
        ([gpu.pointer(self.words), starts, bounds], rows.fold(0, usize::max))
    }

    fn format(&self) -> Argument {
        FORMATS.iter().position(|&format| format == self.storage).expect("it is quantized").into()
    }

    /// Writes W to `to`. The same launch copies `factor`'s first matrix to its second.
    pub fn expand(&self, gpu: &mut Gpu, to: Matrix, factor: Option<[Matrix; 2]>) -> Result<()> {
        let (([packed, starts, bounds], most_rows), row_chunks) = (self.layout(gpu), chunks(to.cols, 8));
        let [factor_rows, factor_row_chunks] = factor.map_or([0, 0], |[from, _]| [from.rows, chunks(from.cols, 8)]);
        let arguments = [
            packed,
            starts,
            bounds,
            gpu.rows(to),
            row_chunks.into(),
            gpu.rows(factor.map(|[from, _]| from)),
            gpu.rows(factor.map(|[_, to]| to)),
            (factor_rows * factor_row_chunks).into(),
            factor_row_chunks.into(),
            self.format(),
        ];
        let (entry, unused) = if self.storage == Storage::Nf4 { (EXPAND_NF4, 1) } else { (EXPAND, 0) };
        let blocks = (most_rows * row_chunks).div_ceil(entry.threads * CHUNKS_PER_THREAD);
        let work = Work::bytes(self.words.bytes() + to.bytes());
        gpu.run(entry, [blocks, self.modules.len(), 1], &arguments[..arguments.len() - unused], work)
    }

    /// The whole of forward for one token, whose margin holds its projection. Expanding would take several times the
    /// memory traffic.
    pub fn multiply_row(&self, gpu: &mut Gpu, x: Matrix, b: Option<Matrix>, output: Output) -> Result<()> {
        let (([packed, starts, bounds], most_rows), ranks) = (self.layout(gpu), b.map_or(0, |b| b.cols));
        let arguments = [
            packed,
            starts,
            bounds,
            chunks(x.cols, 8).into(),
            self.format(),
            gpu.pointer(x.with_margin(ranks)),
            gpu.rows(b),
            ranks.into(),
            gpu.pointer(output.bias),
            gpu.pointer(output.to),
        ];
        let work = Work { flops: 2 * (x.cols + ranks) * output.to.cols, bytes: self.words.bytes() };
        gpu.run(ROW, [most_rows.div_ceil(ROW.threads / 32), self.modules.len(), 1], &arguments, work)
    }
}
