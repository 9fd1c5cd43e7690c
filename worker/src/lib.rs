//! Runs jobs: those of the pool, each under a lease and in a child process, and local ones with no server.

pub mod child;
pub mod devices;
pub mod local;
mod pins;
pub mod pool;
mod retention;
mod sources;
mod trainer;

pub use trainer::{Report, describe_start};
