//! The operations that are one kernel or two, each beside the file in `cu/` of its name.

pub mod activation;
pub mod adamw;
pub mod cross_entropy;
pub mod norm;
pub mod rope;
pub mod rows;

use luthier_kernels::{DType, Matrix};

/// Floats of shared memory for one reduction over a block.
pub const REDUCTION: usize = 32;

/// Panics unless `matrix` has this type and shape: a kernel would not notice.
#[track_caller]
pub fn expect(matrix: Matrix, dtype: DType, rows: usize, cols: usize) {
    assert_eq!((matrix.dtype, matrix.rows, matrix.cols), (dtype, rows, cols), "type and shape of {matrix:?}");
}

/// The same, of a matrix that a kernel takes by its pointer alone.
#[track_caller]
pub fn expect_dense(matrix: Matrix, dtype: DType, rows: usize, cols: usize) {
    expect(matrix, dtype, rows, cols);
    assert!(rows == 1 || matrix.stride == cols, "{matrix:?} has gaps");
}

/// How many runs of `size` make up `length`.
#[track_caller]
pub fn chunks(length: usize, size: usize) -> usize {
    assert!(length.is_multiple_of(size), "{length} is not a multiple of {size}");
    length / size
}

/// The same memory as 32-bit words.
pub fn as_words(matrix: Matrix) -> Matrix {
    let words = |elements: usize| elements * matrix.dtype.size() / 4;
    Matrix { dtype: DType::U32, cols: words(matrix.cols), stride: words(matrix.stride), ..matrix }
}
