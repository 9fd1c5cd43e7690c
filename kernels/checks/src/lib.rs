//! Checks that hold any [`Backend`] to scalar references, at the back end's own precision.
//!
//! No tolerance is chosen by hand. The references compute in f64 and carry along the error that each permitted
//! rounding adds, so every element has a limit of its own. Memory that an operation must not read holds NaN, and memory
//! that it must not write is compared afterwards.

mod compare;
mod estimate;
mod operations;
mod rig;
mod table;
mod trees;

use std::fmt;

use luthier_kernels::Backend;

use crate::operations::{activation, adamw, attention, head, linear, loss, memory, norm, rope};
use crate::rig::Rig;

/// Every operation at small and awkward shapes: quick enough for an emulated device.
pub fn all() -> Vec<Check> {
    let families = [
        memory::checks,
        linear::checks,
        head::checks,
        norm::checks,
        rope::checks,
        attention::checks,
        activation::checks,
        loss::checks,
        adamw::checks,
    ];
    families.iter().flat_map(|family| family()).collect()
}

/// The shapes of real models, for real devices. Products are compared on a sample that meets every row and column.
pub fn large() -> Vec<Check> {
    let families = [
        linear::large,
        head::large,
        norm::large,
        rope::large,
        attention::large,
        activation::large,
        loss::large,
        adamw::large,
    ];
    families.iter().flat_map(|family| family()).collect()
}

type Outcome<T = ()> = Result<T, Failure>;
type Body = dyn Fn(&mut Rig) -> Outcome + Send + Sync;

pub struct Check {
    /// `family/case`, such as `attention/window`.
    pub name: String,
    body: Box<Body>,
}

impl Check {
    fn new(name: impl Into<String>, body: impl Fn(&mut Rig) -> Outcome + Send + Sync + 'static) -> Self {
        Self { name: name.into(), body: Box::new(body) }
    }

    /// `backend` must be fresh. The inputs are the same at every run.
    pub fn run(&self, backend: &mut dyn Backend) -> Result<Report, Failure> {
        let mut rig = Rig::new(backend);
        (self.body)(&mut rig)?;
        rig.finish()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Report {
    /// The largest error as a fraction of its limit.
    pub worst: f64,
    /// Of the outputs' bits. On one build and kind of device it never changes.
    pub digest: u64,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "worst error {:.0}% of its limit, digest {:016x}", 100.0 * self.worst, self.digest)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Backend(#[from] luthier_kernels::Error),
    /// The text names the operand and the element.
    #[error("{0}")]
    Mismatch(String),
}
