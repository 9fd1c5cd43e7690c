//! The `Backend` trait over a [`Driver`].

use luthier_kernels::{
    Activation, AdamW, Attention, AttentionGradients, Backend, BufferId, CachedAttention, Capacity, CrossEntropy,
    Embed, Linear, LinearBackward, LinearId, LinearShape, LinearWeights, Matrix, Norm, NormBackward, OutputNorm, Place,
    Precision, Profile, Reservation, Result, Rope, RowMove, Sizes, TokenTree,
};

use crate::carver::Carver;
use crate::catalogue::resident_programs;
use crate::device::{Device, forced_path};
use crate::gpu::Gpu;
use crate::linear::{Layer, adapter};
use crate::sizes::Scratch;
use crate::{CudaSizes, Driver, attention, ops};

pub struct CudaBackend {
    gpu: Gpu,
    sizes: CudaSizes,
    layers: Vec<Layer>,
    scratch: Option<(BufferId, Scratch)>,
    attention: attention::Attention,
}

impl CudaBackend {
    /// Opens the card at this place in [`cards`](crate::cards).
    pub fn open(ordinal: usize, precision: Precision) -> Result<Self> {
        Self::open_as(ordinal, precision, forced_path()?)
    }

    /// With the code path and the limits of an older compute capability, if one is given.
    pub fn open_as(ordinal: usize, precision: Precision, sm: Option<u32>) -> Result<Self> {
        Self::with_driver(Box::new(Device::open(ordinal, sm)?), precision)
    }

    pub fn with_driver(driver: Box<dyn Driver>, precision: Precision) -> Result<Self> {
        driver.card().check(precision)?;
        let gpu = Gpu::new(driver, precision.activation(), resident_programs)?;
        let sizes = CudaSizes { precision, multiprocessors: gpu.multiprocessors };
        Ok(Self { gpu, sizes, layers: Vec::new(), scratch: None, attention: attention::Attention::default() })
    }

    fn scratch(&self) -> Scratch {
        self.scratch.expect("`reserve` comes first").1
    }
}

impl Backend for CudaBackend {
    fn sizes(&self) -> &dyn Sizes {
        &self.sizes
    }

    fn capacity(&self) -> Result<Capacity> {
        Ok(Capacity { total_bytes: self.gpu.total_bytes(), free_bytes: self.gpu.free_bytes()? })
    }

    fn allocate(&mut self, bytes: usize, place: Place) -> Result<BufferId> {
        self.gpu.allocate(bytes, place)
    }

    fn free(&mut self, buffer: BufferId) -> Result<()> {
        self.gpu.free(buffer)
    }

    fn write(&mut self, to: Matrix, bytes: &[u8]) -> Result<()> {
        self.gpu.write(to, bytes)
    }

    fn read(&mut self, from: Matrix, bytes: &mut [u8]) -> Result<()> {
        self.gpu.read(from, bytes)
    }

    fn copy(&mut self, from: Matrix, to: Matrix) -> Result<()> {
        self.gpu.copy(from, to)
    }

    fn zero(&mut self, to: Matrix) -> Result<()> {
        self.gpu.zero(to)
    }

    fn move_rows(&mut self, kind: RowMove, index: Matrix, from: Matrix, to: Matrix) -> Result<()> {
        ops::rows::move_rows(&mut self.gpu, kind, index, from, to)
    }

    fn load_linear(&mut self, shape: &LinearShape, weights: LinearWeights) -> Result<LinearId> {
        self.layers.push(Layer::load(&mut self.gpu, shape, weights, self.sizes.precision)?);
        Ok(LinearId(self.layers.len() - 1))
    }

    fn reserve(&mut self, Reservation { tokens, .. }: Reservation) -> Result<()> {
        if let Some((buffer, _)) = self.scratch.take() {
            self.gpu.free(buffer)?;
        }
        self.attention.reserve(&mut self.gpu, tokens)?;
        let shapes: Vec<LinearShape> = self.layers.iter().map(|layer| layer.shape.clone()).collect();
        let layout = |carver: &mut Carver| Scratch::carve(carver, tokens, &shapes, self.sizes.precision);
        let (_, scratch) = self.scratch.insert(Carver::allocate(&mut self.gpu, layout)?);
        scratch.adamw.fill(&mut self.gpu)?;
        adapter::write_table(
            &mut self.gpu,
            self.layers.iter().flat_map(|layer| &layer.adapter),
            scratch.adapter_table,
        )?;
        self.gpu.rehearse(|gpu, buffer| {
            self.layers.iter().try_for_each(|layer| layer.rehearse(gpu, buffer, tokens, scratch.linear))
        })
    }

    fn set_adapter(&mut self, parameters: Matrix) -> Result<()> {
        let table = self.scratch().adapter_table;
        adapter::refresh(&mut self.gpu, self.layers.iter().flat_map(|layer| &layer.adapter), table, parameters)
    }

    fn set_tree(&mut self, tree: &TokenTree) -> Result<()> {
        self.attention.set_tree(&mut self.gpu, tree)
    }

    fn embed(&mut self, op: Embed) -> Result<()> {
        let positions = op.positions.map(|_| self.attention.positions());
        ops::rows::embed(&mut self.gpu, self.layers[op.table.0].table(), op, positions)
    }

    fn linear(&mut self, op: Linear) -> Result<()> {
        let scratch = self.scratch().linear;
        self.layers[op.layer.0].forward(&mut self.gpu, op, scratch)
    }

    fn linear_backward(&mut self, op: LinearBackward) -> Result<()> {
        let scratch = self.scratch().linear;
        self.layers[op.layer.0].backward(&mut self.gpu, op, scratch)
    }

    fn norm(&mut self, op: Norm) -> Result<()> {
        ops::norm::forward(&mut self.gpu, op)
    }

    fn norm_backward(&mut self, op: NormBackward) -> Result<()> {
        ops::norm::backward(&mut self.gpu, op)
    }

    fn output_norm(&mut self, op: OutputNorm) -> Result<()> {
        ops::norm::output(&mut self.gpu, ops::norm::OUTPUT, op)
    }

    fn output_norm_backward(&mut self, op: OutputNorm) -> Result<()> {
        ops::norm::output(&mut self.gpu, ops::norm::OUTPUT_BACKWARD, op)
    }

    fn rope(&mut self, op: Rope) -> Result<()> {
        ops::rope::run(&mut self.gpu, ops::rope::FORWARD, op, self.attention.positions())
    }

    fn rope_backward(&mut self, op: Rope) -> Result<()> {
        ops::rope::run(&mut self.gpu, ops::rope::BACKWARD, op, self.attention.positions())
    }

    fn attention(&mut self, op: Attention) -> Result<()> {
        self.attention.forward(&mut self.gpu, op)
    }

    fn attention_backward(&mut self, op: Attention, gradients: AttentionGradients) -> Result<()> {
        self.attention.backward(&mut self.gpu, op, gradients)
    }

    fn cached_attention(&mut self, op: CachedAttention) -> Result<()> {
        attention::cached::run(&mut self.gpu, op)
    }

    fn activation(&mut self, op: Activation) -> Result<()> {
        ops::activation::forward(&mut self.gpu, op)
    }

    fn activation_backward(&mut self, op: Activation) -> Result<()> {
        ops::activation::backward(&mut self.gpu, op)
    }

    fn cross_entropy(&mut self, op: CrossEntropy) -> Result<()> {
        ops::cross_entropy::run(&mut self.gpu, op)
    }

    fn adamw(&mut self, op: AdamW) -> Result<()> {
        let scratch = self.scratch().adamw;
        ops::adamw::run(&mut self.gpu, op, scratch)
    }

    fn start_profile(&mut self) {
        self.gpu.start_profile();
    }

    fn finish_profile(&mut self) -> Result<Profile> {
        self.gpu.finish_profile()
    }
}
