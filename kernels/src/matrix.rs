//! Views of device memory.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    F32,
    Bf16,
    F16,
    U32,
}

impl DType {
    pub const fn size(self) -> usize {
        match self {
            Self::F32 | Self::U32 => 4,
            Self::Bf16 | Self::F16 => 2,
        }
    }
}

/// The format of frozen weights and activations. Sums are always taken in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Precision {
    F32,
    Bf16,
    F16,
    /// bf16, but the layers' frozen products take 8-bit operands.
    Fp8,
}

impl Precision {
    /// The type of activations and their gradients, written `act` in comments.
    pub const fn activation(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Bf16 | Self::Fp8 => DType::Bf16,
            Self::F16 => DType::F16,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Device,
    /// Host memory that only `copy` may touch.
    Host,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferId(pub usize);

/// A row-major window into a buffer. It owns nothing.
///
/// Every row of an activation matrix starts on a 16-byte boundary, and its width is a multiple of 8.
/// Logits are the exception: their rows are aligned, but a vocabulary has any size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrix {
    pub buffer: BufferId,
    /// Bytes from the buffer's start to the first element.
    pub offset: usize,
    pub dtype: DType,
    pub rows: usize,
    pub cols: usize,
    /// Elements from one row to the next.
    pub stride: usize,
}

impl Matrix {
    pub const fn dense(buffer: BufferId, offset: usize, dtype: DType, rows: usize, cols: usize) -> Self {
        Self { buffer, offset, dtype, rows, cols, stride: cols }
    }

    pub fn slice_rows(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.rows, "rows {range:?} of {self:?}");
        Self { offset: self.offset + range.start * self.stride * self.dtype.size(), rows: range.len(), ..self }
    }

    pub fn slice_cols(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.cols, "columns {range:?} of {self:?}");
        Self { offset: self.offset + range.start * self.dtype.size(), cols: range.len(), ..self }
    }

    pub fn first_rows(self, rows: usize) -> Self {
        self.slice_rows(0..rows)
    }

    /// This matrix together with the `margin` spare columns to its right.
    pub fn with_margin(self, margin: usize) -> Self {
        assert!(self.cols + margin <= self.stride, "no margin of {margin} beside {self:?}");
        Self { cols: self.cols + margin, ..self }
    }

    /// Logits or their gradient, with the spare columns up to the next multiple of 8.
    pub fn padded(self) -> Self {
        self.with_margin(self.cols.next_multiple_of(8) - self.cols)
    }

    /// Bytes of the elements alone, without the gaps between rows.
    pub const fn bytes(self) -> usize {
        self.rows * self.cols * self.dtype.size()
    }

    /// The bytes of the buffer from the first element to just past the last.
    pub const fn span(self) -> Range<usize> {
        let elements = if self.rows == 0 { 0 } else { (self.rows - 1) * self.stride + self.cols };
        self.offset..self.offset + elements * self.dtype.size()
    }
}
