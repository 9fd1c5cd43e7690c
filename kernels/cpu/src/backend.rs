use std::num::NonZero;

use luthier_kernels::{
    Activation, AdamW, Attention, AttentionGradients, Backend, BufferId, CachedAttention, Capacity, CrossEntropy,
    Embed, Error, Linear, LinearBackward, LinearId, LinearShape, LinearWeights, Matrix, Norm, NormBackward, OutputNorm,
    Place, Precision, Profile, Reservation, Result, Rope, RowMove, Sizes, TokenTree,
};

use crate::CpuSizes;
use crate::isa::{Isa, dispatch};
use crate::memory::{Arena, Pages, Scratch, available_memory, total_memory};
use crate::ops::attention::{self, Tree};
use crate::ops::linear::{self, Layer};
use crate::ops::{Context, activation, adamw, cross_entropy, norm, rope, rows};
use crate::pool::Pool;

const MAX_THREADS: usize = 1024;

pub struct CpuBackend {
    isa: Isa,
    sizes: CpuSizes,
    cx: Context,
    layers: Vec<Layer>,
    /// Holds the layers' packed matrices.
    arena: Arena,
    /// Shared by the threads, within one operation.
    scratch: Pages,
    tree: Tree,
}

/// bf16 where the processor multiplies it natively, else f32.
pub fn fastest_precision() -> Precision {
    if matches!(Isa::from_environment(), Ok(Isa::Avx512Bf16)) { Precision::Bf16 } else { Precision::F32 }
}

/// Roughly the arithmetic ceiling at [`fastest_precision`], for estimates: that of a Zen 4 core, for each thread.
pub fn peak_flops() -> Result<f64> {
    let per_thread = match Isa::from_environment()? {
        Isa::Avx512Bf16 => 230e9,
        Isa::Avx512 | Isa::Avx2 => 105e9,
        Isa::Portable => 25e9,
    };
    Ok(per_thread * threads_from_environment()? as f64)
}

/// What [`CpuBackend::new`] will use, such as `CPU (avx512bf16, 2 threads)`.
pub fn describe() -> String {
    match Isa::from_environment().and_then(|isa| Ok((isa, threads_from_environment()?))) {
        Ok((isa, 1)) => format!("CPU ({isa}, 1 thread)"),
        Ok((isa, threads)) => format!("CPU ({isa}, {threads} threads)"),
        Err(error) => format!("CPU ({error})"),
    }
}

fn threads_from_environment() -> Result<usize> {
    let Some(text) = crate::setting("LUTHIER_THREADS") else {
        return Ok(std::thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS));
    };
    text.parse().ok().filter(|threads| (1..=MAX_THREADS).contains(threads)).ok_or_else(|| {
        Error::Unsupported(format!(
            "LUTHIER_THREADS is {text:?}; set it to a number from 1 to {MAX_THREADS}, or unset it"
        ))
    })
}

impl CpuBackend {
    /// On `LUTHIER_THREADS` threads, or else every core; with the fastest instruction set up to `LUTHIER_CPU_ISA`.
    pub fn new(precision: Precision) -> Result<Self> {
        Self::with(precision, Isa::from_environment()?, threads_from_environment()?)
    }

    pub fn with(precision: Precision, isa: Isa, threads: usize) -> Result<Self> {
        assert!(threads > 0);
        if !matches!(precision, Precision::F32 | Precision::Bf16) {
            let name = format!("{precision:?}").to_lowercase();
            return Err(Error::Unsupported(format!(
                "a CPU cannot train in {name}; set precision to auto, bf16 or f32"
            )));
        }
        if !Isa::available().any(|available| available == isa) {
            return Err(Error::Unsupported(format!("this processor lacks {isa}; choose a lower instruction set")));
        }
        let cx = Context { pool: Pool::new(threads)?, buffers: Default::default(), profile: Default::default() };
        Ok(Self {
            isa,
            sizes: CpuSizes { precision },
            cx,
            layers: Vec::new(),
            arena: Arena::default(),
            scratch: Pages::new(0)?,
            tree: Tree::default(),
        })
    }
}

/// Runs an operation with this back end's `V` and `E`.
macro_rules! run {
    ($backend:ident, $call:expr) => {{
        dispatch!($backend.isa, $backend.sizes.precision, $call);
        Ok(())
    }};
}

impl Backend for CpuBackend {
    fn sizes(&self) -> &dyn Sizes {
        &self.sizes
    }

    fn capacity(&self) -> Result<Capacity> {
        Ok(Capacity { total_bytes: total_memory(), free_bytes: available_memory() })
    }

    fn allocate(&mut self, bytes: usize, _: Place) -> Result<BufferId> {
        self.cx.buffers.allocate(bytes)
    }

    fn free(&mut self, buffer: BufferId) -> Result<()> {
        self.cx.buffers.free(buffer);
        Ok(())
    }

    fn write(&mut self, to: Matrix, bytes: &[u8]) -> Result<()> {
        rows::write(&self.cx, to, bytes);
        Ok(())
    }

    fn read(&mut self, from: Matrix, bytes: &mut [u8]) -> Result<()> {
        rows::read(&self.cx, from, bytes);
        Ok(())
    }

    fn copy(&mut self, from: Matrix, to: Matrix) -> Result<()> {
        rows::copy(&self.cx, from, to);
        Ok(())
    }

    fn zero(&mut self, to: Matrix) -> Result<()> {
        rows::zero(&self.cx, to);
        Ok(())
    }

    fn move_rows(&mut self, kind: RowMove, index: Matrix, from: Matrix, to: Matrix) -> Result<()> {
        rows::move_rows(&self.cx, kind, index, from, to);
        Ok(())
    }

    fn load_linear(&mut self, shape: &LinearShape, weights: LinearWeights) -> Result<LinearId> {
        // SAFETY: the layers never leave this back end, which holds the arena.
        let layer = dispatch!(self.isa, self.sizes.precision, unsafe {
            linear::load::<V, E>(&self.cx, &mut self.arena, shape, weights)
        })?;
        self.layers.push(layer);
        Ok(LinearId(self.layers.len() - 1))
    }

    fn reserve(&mut self, reservation: Reservation) -> Result<()> {
        let shapes: Vec<_> = self.layers.iter().map(|layer| layer.shape.clone()).collect();
        self.scratch = Pages::new(self.sizes.scratch_bytes(reservation, &shapes))?;
        Ok(())
    }

    fn set_adapter(&mut self, parameters: Matrix) -> Result<()> {
        run!(self, linear::set_adapter::<V, E>(&self.cx, &mut self.layers, parameters))
    }

    fn set_tree(&mut self, tree: &TokenTree) -> Result<()> {
        self.tree.set(tree);
        Ok(())
    }

    fn embed(&mut self, op: Embed) -> Result<()> {
        run!(self, linear::embed::<V>(&self.cx, &self.layers[op.table.0], op, &self.tree.tokens.positions))
    }

    fn linear(&mut self, op: Linear) -> Result<()> {
        run!(self, linear::forward::<V, E>(&self.cx, Scratch(self.scratch.bytes()), &self.layers[op.layer.0], op))
    }

    fn linear_backward(&mut self, op: LinearBackward) -> Result<()> {
        run!(self, linear::backward::<V, E>(&self.cx, Scratch(self.scratch.bytes()), &self.layers[op.layer.0], op))
    }

    fn norm(&mut self, op: Norm) -> Result<()> {
        run!(self, norm::forward::<V, E>(&self.cx, op))
    }

    fn norm_backward(&mut self, op: NormBackward) -> Result<()> {
        run!(self, norm::backward::<V, E>(&self.cx, op))
    }

    fn output_norm(&mut self, op: OutputNorm) -> Result<()> {
        run!(self, norm::output::<V, E>(&self.cx, op))
    }

    fn output_norm_backward(&mut self, op: OutputNorm) -> Result<()> {
        run!(self, norm::output_backward::<V, E>(&self.cx, op))
    }

    fn rope(&mut self, op: Rope) -> Result<()> {
        run!(self, rope::forward::<V, E>(&self.cx, op, &self.tree.tokens.positions))
    }

    fn rope_backward(&mut self, op: Rope) -> Result<()> {
        run!(self, rope::backward::<V, E>(&self.cx, op, &self.tree.tokens.positions))
    }

    fn attention(&mut self, op: Attention) -> Result<()> {
        run!(self, attention::forward::<V, E>(&self.cx, Scratch(self.scratch.bytes()), &self.tree, op))
    }

    fn attention_backward(&mut self, op: Attention, gradients: AttentionGradients) -> Result<()> {
        run!(self, attention::backward::<V, E>(&self.cx, Scratch(self.scratch.bytes()), &self.tree, op, gradients))
    }

    fn cached_attention(&mut self, op: CachedAttention) -> Result<()> {
        run!(self, attention::cached::<V, E>(&self.cx, op))
    }

    fn activation(&mut self, op: Activation) -> Result<()> {
        run!(self, activation::forward::<V, E>(&self.cx, op))
    }

    fn activation_backward(&mut self, op: Activation) -> Result<()> {
        run!(self, activation::backward::<V, E>(&self.cx, op))
    }

    fn cross_entropy(&mut self, op: CrossEntropy) -> Result<()> {
        run!(self, cross_entropy::run::<V, E>(&self.cx, op))
    }

    fn adamw(&mut self, op: AdamW) -> Result<()> {
        run!(self, adamw::run::<V>(&self.cx, op))
    }

    fn start_profile(&mut self) {
        self.cx.profile.replace(Some(Profile::default()));
    }

    fn finish_profile(&mut self) -> Result<Profile> {
        Ok(self.cx.profile.take().unwrap_or_default())
    }
}
