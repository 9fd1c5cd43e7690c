//! The operations. `V` is the vector type, and `E` the format of activations.

pub mod activation;
pub mod adamw;
pub mod attention;
pub mod cross_entropy;
pub mod linear;
pub mod norm;
pub mod rope;
pub mod rows;

use std::cell::RefCell;
use std::time::Instant;

use luthier_kernels::{Matrix, Profile};

use crate::memory::Buffers;
use crate::pool::Pool;

/// What every operation works with.
pub struct Context {
    pub pool: Pool,
    pub buffers: Buffers,
    pub profile: RefCell<Option<Profile>>,
}

impl Context {
    /// Runs a kernel, and counts it if a profile is being taken.
    pub fn timed(&self, name: &'static str, flops: usize, bytes: usize, kernel: impl FnOnce()) {
        let start = Instant::now();
        kernel();
        if let Some(profile) = self.profile.borrow_mut().as_mut() {
            profile.record(name, start.elapsed().as_secs_f64(), flops as f64, bytes as f64);
        }
    }
}

fn shape(matrix: Matrix) -> [usize; 2] {
    [matrix.rows, matrix.cols]
}

fn total_bytes(matrices: impl IntoIterator<Item = Matrix>) -> usize {
    matrices.into_iter().map(Matrix::bytes).sum()
}
