//! The CUDA back end. NVIDIA's libraries are loaded at run time, so it builds and starts without them.
//!
//! [`CudaBackend`] turns each operation into launches of the kernels in `cu/` and cuBLASLt products. It issues them
//! to a [`Driver`]: a real card, or in tests an emulator that runs the same kernels on the host.

mod attention;
mod backend;
mod card;
mod carver;
mod catalogue;
mod device;
mod driver;
mod gpu;
mod linear;
mod ops;
mod program;
mod sizes;

pub use backend::CudaBackend;
pub use card::{Card, shared_limit};
pub use catalogue::{CompiledKernel, compile_for};
pub use device::{Library, cards, libraries};
pub use driver::{Address, Argument, Driver, Element, FunctionId, Matmul, MatmulShape, Region};
pub use program::{Entry, Program, sources};
pub use sizes::CudaSizes;
