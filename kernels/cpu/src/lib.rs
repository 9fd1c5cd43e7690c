//! The CPU back end.
//!
//! Each operation in `ops` is written once, generic over a vector type (`simd`) and the activations' format.
//! All matrix products go through one kernel (`product`), and all threading through one `pool`.

mod backend;
mod grid;
mod isa;
mod memory;
mod ops;
mod pack;
mod pool;
mod product;
mod share;
mod signal;
mod simd;
mod sizes;

pub use backend::{CpuBackend, describe, fastest_precision, peak_flops};
pub use isa::Isa;
pub use memory::{available_memory, total_memory};
pub use sizes::CpuSizes;

/// An environment variable, unless it is empty.
fn setting(name: &str) -> Option<String> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(|value| value.to_string_lossy().into_owned())
}
