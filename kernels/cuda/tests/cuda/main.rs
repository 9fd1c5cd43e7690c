//! The CUDA back end without a GPU.

mod compiled;
mod emulated;
mod planted;
mod sizes;
