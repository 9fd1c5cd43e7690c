//! The base model on the device.

use luthier_kernels::{LinearId, LinearShape, Matrix, Sizes, Storage};

use super::Footprint;
use super::embedding::Embedding;
use crate::adapter::AdapterLayout;
use crate::model::{Architecture, Norms, PerProjection, Projection};

/// A card hands out memory in pages of this size, but for small amounts.
const CARD_PAGE_BYTES: usize = 2 << 20;

/// Each f32 `[1, width]`.
#[derive(Clone, Copy)]
pub(super) struct FrozenNorm {
    pub weight: Matrix,
    pub bias: Option<Matrix>,
}

pub(super) struct FrozenLayer {
    pub attention_norm: FrozenNorm,
    /// In a parallel block, the same again.
    pub mlp_norm: FrozenNorm,
    pub head_norm: Option<Matrix>,
    pub attention_output_norm: Option<Matrix>,
    pub mlp_output_norm: Option<Matrix>,
    pub linears: PerProjection<LinearId>,
}

pub struct Frozen {
    pub(super) embedding: Embedding,
    pub(super) positions: Option<Matrix>,
    pub(super) layers: Vec<FrozenLayer>,
    pub(super) final_norm: FrozenNorm,
    pub(super) head: LinearId,
    pub(super) rope_tables: Vec<Matrix>,
    /// Empty unless the layers with a window have their own.
    pub(super) window_rope_tables: Vec<Matrix>,
    pub(super) slopes: Option<Matrix>,
    /// Backward ends at this projection of the first layer.
    pub(super) lowest_adapted: Option<Projection>,
    /// Of every weight, as the files hold it.
    pub fingerprint: u128,
}

impl Frozen {
    /// The shape of every linear layer that `load` makes.
    pub fn shapes(model: &Architecture, adapter: &AdapterLayout) -> Vec<LinearShape> {
        let tables = std::iter::repeat_n(table_shape(model), if model.tied_head { 1 } else { 2 });
        tables.chain(adapter.layers.iter().flat_map(|layer| layer.0.clone())).collect()
    }

    /// Whether the device gains memory if the embedding stays on the host.
    pub fn can_host_embedding(sizes: &dyn Sizes, model: &Architecture) -> bool {
        let is_plain = model.embedding_scale == 1.0 && model.names.positions.is_none();
        sizes.separate_host_memory() && !model.tied_head && is_plain
    }

    /// The memory that `load_planned` takes.
    pub fn footprint(
        sizes: &dyn Sizes,
        model: &Architecture,
        adapter: &AdapterLayout,
        positions: usize,
        host_embedding: bool,
    ) -> Footprint {
        let taken = |shape: &LinearShape| match sizes.linear_bytes(shape) {
            bytes if sizes.separate_host_memory() && bytes > CARD_PAGE_BYTES / 2 => {
                bytes.next_multiple_of(CARD_PAGE_BYTES)
            }
            bytes => bytes,
        };
        let host = if host_embedding { taken(&table_shape(model)) } else { 0 };
        let linears = Self::shapes(model, adapter).iter().map(taken).sum::<usize>() - host;
        let has_more = model.names.output_norms.is_some() || model.norm == Norms::Layer { bias: true };
        let norms = if has_more { 4 } else { 2 } * (model.layers() + 1) * (model.width + model.head_size);
        let rotaries = std::iter::once(&model.rotary).chain(&model.window_rotary);
        let turned: usize = rotaries.map(|rotary| rotary.table_count() * rotary.features()).sum();
        let learned = model.names.positions.map_or(0, |_| model.width);
        let constants = norms + model.query_heads + positions * (turned + learned);
        Footprint { device: linears + size_of::<f32>() * constants, host }
    }

    /// None in a model without rotary positions.
    pub(super) fn rope_table(&self, has_window: bool, index: usize) -> Option<Matrix> {
        let own = self.window_rope_tables.first().filter(|_| has_window);
        own.or(self.rope_tables.get(index)).copied()
    }
}

pub(super) fn table_shape(model: &Architecture) -> LinearShape {
    LinearShape {
        inputs: model.width,
        outputs: model.vocabulary,
        storage: Storage::Dense(model.stored),
        lora: None,
        is_head: true,
    }
}
