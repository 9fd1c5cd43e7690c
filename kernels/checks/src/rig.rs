//! A back end under test, with a host copy of every operand.

use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;

use luthier_kernels::{AttentionShape, Backend, BufferId, DType, Matrix, Place, Reservation};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::compare::{Coverage, Reference, all_finite, compare};
use crate::estimate::Format;
use crate::table::Table;
use crate::{Failure, Outcome, Report};

/// Repeated, it is NaN in every float type and an absurd index.
const POISON: u8 = 0xff;
/// Bytes before an operand and between its rows: the least alignment that the trait promises.
const GAP: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    dtype: DType,
    rows: usize,
    cols: usize,
    stride: usize,
}

impl Layout {
    pub fn dense(dtype: DType, rows: usize, cols: usize) -> Self {
        Self { dtype, rows, cols, stride: cols }
    }

    /// Rows of whole groups of 8 elements, with a gap after each.
    pub fn strided(dtype: DType, rows: usize, cols: usize) -> Self {
        Self { dtype, rows, cols, stride: cols.next_multiple_of(8) + GAP / dtype.size() }
    }

    pub fn with_margin(self, margin: usize) -> Self {
        Self { stride: self.stride + margin, ..self }
    }
}

/// Each operand has a buffer of its own.
struct Operand {
    name: &'static str,
    matrix: Matrix,
    /// The whole buffer, as last seen on the device.
    bytes: Vec<u8>,
}

impl Operand {
    fn whole(&self) -> Matrix {
        let dtype = self.matrix.dtype;
        Matrix::dense(self.matrix.buffer, 0, dtype, 1, self.bytes.len() / dtype.size())
    }

    fn describe(&self, byte: usize) -> String {
        let Self { name, matrix, .. } = self;
        let Some(element) = byte.checked_sub(matrix.offset).map(|bytes| bytes / matrix.dtype.size()) else {
            return format!("the memory before {name}");
        };
        let (row, col) = (element / matrix.stride, element % matrix.stride);
        format!("{name} [{row}, {col}] (its shape is [{}, {}])", matrix.rows, matrix.cols)
    }
}

fn row_spans(matrix: Matrix) -> impl Iterator<Item = Range<usize>> {
    (0..matrix.rows).map(move |row| matrix.slice_rows(row..row + 1).span())
}

pub struct Rig<'a> {
    pub backend: &'a mut dyn Backend,
    /// The type of activations.
    pub act: DType,
    pub random: Xoshiro256PlusPlus,
    operands: Vec<Operand>,
    digest: DefaultHasher,
    worst: f64,
}

impl<'a> Rig<'a> {
    pub fn new(backend: &'a mut dyn Backend) -> Self {
        let (act, random) = (backend.precision().activation(), Xoshiro256PlusPlus::seed_from_u64(3407));
        Self { backend, act, random, operands: Vec::new(), digest: DefaultHasher::new(), worst: 0.0 }
    }

    pub fn finish(self) -> Outcome<Report> {
        for operand in &self.operands {
            self.backend.free(operand.matrix.buffer)?;
        }
        Ok(Report { worst: self.worst, digest: self.digest.finish() })
    }

    /// For a check that runs no attention.
    pub fn reserve(&mut self, tokens: usize) -> Outcome {
        let attention = AttentionShape { query_heads: 1, kv_heads: 1, head_size: 8, scale: 1.0, window: None };
        Ok(self.backend.reserve(Reservation { tokens, attention })?)
    }

    /// Random values of about `size`. Rows differ in size, so that taking another row's statistics shows.
    pub fn noise(&mut self, rows: usize, cols: usize, size: f32) -> Table {
        let mut values = Vec::with_capacity(rows * cols);
        for _ in 0..rows {
            let size = size * self.random.random_range(1.0..2.5);
            values.extend((0..cols).map(|_| size * (2.0 * self.random.random::<f32>() - 1.0)));
        }
        Table { rows, cols, values }
    }

    /// An operand full of poison, as are its gaps and one more row.
    pub fn output(&mut self, name: &'static str, layout: Layout) -> Outcome<Matrix> {
        let Layout { dtype, rows, cols, stride } = layout;
        let bytes = vec![POISON; GAP + (rows + 1) * stride * dtype.size()];
        let buffer = self.backend.allocate(bytes.len(), Place::Device)?;
        let matrix = Matrix { buffer, offset: GAP, dtype, rows, cols, stride };
        let operand = Operand { name, matrix, bytes };
        self.backend.write(operand.whole(), &operand.bytes)?;
        self.operands.push(operand);
        Ok(matrix)
    }

    pub fn input(&mut self, name: &'static str, layout: Layout, values: &Table) -> Outcome<Matrix> {
        let matrix = self.output(name, layout)?;
        self.write(matrix, &values.encode(layout.dtype))?;
        Ok(matrix)
    }

    /// An operand of noise, and the values that it holds.
    pub fn noisy(&mut self, name: &'static str, layout: Layout, size: f32) -> Outcome<(Matrix, Table)> {
        let values = self.noise(layout.rows, layout.cols, size);
        let matrix = self.input(name, layout, &values)?;
        Ok((matrix, self.values(matrix)))
    }

    /// u32 `[indices.len(), 1]`, aligned to 4 bytes only, like a slice of a longer list.
    pub fn indices(&mut self, name: &'static str, indices: &[u32]) -> Outcome<Matrix> {
        let matrix = self.output(name, Layout::dense(DType::U32, indices.len() + 1, 1))?;
        let matrix = matrix.slice_rows(1..matrix.rows);
        self.write(matrix, bytemuck::cast_slice(indices))?;
        Ok(matrix)
    }

    pub fn write(&mut self, to: Matrix, bytes: &[u8]) -> Outcome {
        self.backend.write(to, bytes)?;
        let index = self.position(to.buffer);
        for (span, row) in row_spans(to).zip(bytes.chunks(to.cols * to.dtype.size())) {
            self.operands[index].bytes[span].copy_from_slice(row);
        }
        Ok(())
    }

    /// Runs an operation, and fails if it changed any byte of any operand outside `written`.
    pub fn run(
        &mut self,
        written: &[Matrix],
        operation: impl FnOnce(&mut dyn Backend) -> luthier_kernels::Result<()>,
    ) -> Outcome {
        operation(self.backend)?;
        for operand in &mut self.operands {
            let mut now = vec![0; operand.bytes.len()];
            self.backend.read(operand.whole(), &mut now)?;
            let own = written.iter().filter(|matrix| matrix.buffer == operand.matrix.buffer);
            for span in own.copied().flat_map(row_spans) {
                operand.bytes[span.clone()].copy_from_slice(&now[span]);
            }
            if now != operand.bytes {
                let byte = now.iter().zip(&operand.bytes).take_while(|(now, before)| now == before).count();
                return Err(Failure::Mismatch(format!("{} must not be written", operand.describe(byte))));
            }
        }
        Ok(())
    }

    /// The rows of any window of an operand, without gaps.
    pub fn bytes(&self, matrix: Matrix) -> Vec<u8> {
        let bytes = &self.operands[self.position(matrix.buffer)].bytes;
        row_spans(matrix).map(|span| &bytes[span]).collect::<Vec<_>>().concat()
    }

    pub fn values(&self, matrix: Matrix) -> Table {
        Table::decode(matrix.dtype, matrix.rows, matrix.cols, &self.bytes(matrix))
    }

    /// `matrix` must hold `reference(row, col)`, rounded to its type.
    pub fn expect(&mut self, matrix: Matrix, reference: impl Reference) -> Outcome {
        self.compare(matrix, Coverage::Whole, reference)
    }

    /// Like `expect`, but a large matrix is sampled.
    pub fn expect_sample(&mut self, matrix: Matrix, reference: impl Reference) -> Outcome {
        self.compare(matrix, Coverage::Sample, reference)
    }

    pub fn expect_bytes(&mut self, matrix: Matrix, expected: &[u8]) -> Outcome {
        let (found, size) = (self.bytes(matrix), matrix.dtype.size());
        assert_eq!(found.len(), expected.len());
        self.digest.write(&found);
        let mut elements = found.chunks(size).zip(expected.chunks(size)).enumerate();
        elements.find(|(_, (found, expected))| found != expected).map_or(Ok(()), |(index, (found, expected))| {
            let (row, col) = (index / matrix.cols, index % matrix.cols);
            Err(self.mismatch(matrix, &format!("[{row}, {col}] has the bytes {found:02x?}, not {expected:02x?}")))
        })
    }

    pub fn expect_zero(&mut self, matrix: Matrix) -> Outcome {
        self.expect_bytes(matrix, &vec![0; matrix.bytes()])
    }

    pub fn expect_finite(&mut self, matrix: Matrix) -> Outcome {
        let values = self.digested(matrix);
        all_finite(&values).map_err(|what| self.mismatch(matrix, &what))
    }

    pub fn mismatch(&self, matrix: Matrix, what: &str) -> Failure {
        let operand = &self.operands[self.position(matrix.buffer)];
        Failure::Mismatch(if matrix.offset == operand.matrix.offset {
            format!("{} {what}", operand.name)
        } else {
            format!("counting from {}: {what}", operand.describe(matrix.offset))
        })
    }

    fn compare(&mut self, matrix: Matrix, coverage: Coverage, reference: impl Reference) -> Outcome {
        let worst = compare(&self.digested(matrix), Format::of(matrix.dtype), coverage, reference);
        self.worst = self.worst.max(worst.map_err(|what| self.mismatch(matrix, &what))?);
        Ok(())
    }

    fn digested(&mut self, matrix: Matrix) -> Table {
        let values = self.values(matrix);
        self.digest.write(bytemuck::cast_slice(&values.values));
        values
    }

    fn position(&self, buffer: BufferId) -> usize {
        self.operands.iter().position(|operand| operand.matrix.buffer == buffer).expect("an operand of this rig")
    }
}
