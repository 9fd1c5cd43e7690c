//! The kernels' sources, and the variants that are compiled from them.

use luthier_kernels::DType;

use crate::card::shared_limit;

/// `[(name, text)]` of files in `cu/`.
macro_rules! cu_files {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/cu/", $name)))),*]
    };
}
pub(crate) use cu_files;

const SOURCES: &[(&str, &str)] = cu_files![
    "activation.cu",
    "adamw.cu",
    "common.cuh",
    "cross_entropy.cu",
    "dropout.cu",
    "fp8.cu",
    "lora.cu",
    "norm.cu",
    "norm_general.cu",
    "ptx.cuh",
    "quantized.cu",
    "rope.cu",
    "rows.cu",
    "set_adapter.cu",
];

/// The name and text of every file in `cu/`.
pub fn sources() -> impl Iterator<Item = (&'static str, &'static str)> {
    SOURCES.iter().chain(crate::attention::SOURCES).copied()
}

/// One kernel of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Entry {
    /// Its `extern "C"` name, which is also its name in a profile.
    pub name: &'static str,
    /// A block is this many threads along x.
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Entry {
    /// With shared memory for this many floats.
    pub(crate) const fn new(name: &'static str, threads: usize, shared_floats: usize) -> Self {
        Self { name, threads, shared_bytes: 4 * shared_floats }
    }
}

/// One compilation: a file of [`sources`] under some macro definitions.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Program {
    pub file: &'static str,
    pub defines: Vec<(&'static str, usize)>,
    pub entries: Vec<Entry>,
}

/// What kernels are specialized for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Target {
    pub sm: u32,
    pub act: DType,
}

impl Target {
    pub fn shared_limit(self) -> usize {
        shared_limit(self.sm)
    }

    /// With `SM` and `ACT` defined as well.
    pub fn program(self, file: &'static str, defines: &[(&'static str, usize)], entries: &[Entry]) -> Program {
        let path = match self.sm {
            ..80 => 75,
            80..89 => 80,
            89 => 89,
            90.. => 90,
        };
        let act = match self.act {
            DType::F32 => 0,
            DType::Bf16 => 1,
            DType::F16 => 2,
            DType::U32 => panic!("indices are not activations"),
        };
        Program { file, defines: [&[("SM", path), ("ACT", act)], defines].concat(), entries: entries.to_vec() }
    }
}
