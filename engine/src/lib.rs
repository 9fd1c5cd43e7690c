//! The decoder, its training loop and its checkpoints. Blocking code on local files: no database, no network.
//!
//! [`preflight`] turns a [`Job`] into tokens and a schedule without reading weights; [`train`] runs it.

mod adapter;
mod checkpoint;
mod decoder;
mod device;
mod error;
mod estimate;
pub mod export;
pub mod generate;
mod identity;
pub mod import;
mod learning_rate;
mod loss_scale;
mod model;
mod optimizer;
mod origin;
mod pass;
mod plan;
mod preference;
mod preflight;
mod prepared;
mod preview;
mod random;
mod run;
mod scores;
mod self_test;
mod tensors;
mod train;
mod trainer;

pub use adapter::ADAPTER_FILES;
pub use checkpoint::Checkpoint;
pub use device::{Device, OpenDevice};
pub use error::{Error, Result};
pub use luthier_kernels::KernelTime;
pub use plan::Plan;
pub use preflight::{Job, preflight, preflight_showing};
pub use prepared::Prepared;
pub use preview::preview;
pub use train::{Outcome, Sink, Start, TrainOptions, train, train_on};
