//! Generation: the same forward pass, over the keys and values of the tokens so far.

use luthier_kernels::{Attention, Backend, CachedAttention, Matrix, Place, Result, Sizes, TokenTree};

use super::{Bounds, Decoder, Frozen, Halt, Run, Workspace};
use crate::adapter::AdapterLayout;
use crate::model::Architecture;
use crate::pass::Pass;
use crate::plan::Plan;

/// A longer prompt is read in pieces.
const PROMPT_TOKENS: usize = 512;

/// One sequence's keys and values.
pub struct Cache {
    /// act `[layers * capacity, 2 * kv_width]`: each token's keys, then its values.
    entries: Matrix,
    capacity: usize,
    tokens: Vec<u32>,
}

impl Cache {
    pub fn bytes(sizes: &dyn Sizes, model: &Architecture, capacity: usize) -> usize {
        model.layers() * capacity * 2 * model.kv_width() * sizes.precision().activation().size()
    }

    pub fn allocate(backend: &mut dyn Backend, model: &Architecture, capacity: usize) -> Result<Self> {
        let bytes = Self::bytes(backend.sizes(), model, capacity);
        let (buffer, act) = (backend.allocate(bytes, Place::Device)?, backend.precision().activation());
        let entries = Matrix::dense(buffer, 0, act, model.layers() * capacity, 2 * model.kv_width());
        Ok(Self { entries, capacity, tokens: Vec::new() })
    }

    pub fn free(&self, backend: &mut dyn Backend) -> Result<()> {
        backend.free(self.entries.buffer)
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    pub fn clear(&mut self) {
        self.tokens.clear();
    }

    /// Stores the new tokens' keys and values, and has their queries attend to all.
    pub(super) fn attend(&self, backend: &mut dyn Backend, layer: usize, op: Attention) -> Result<()> {
        let Attention { shape, slopes, qkv, out, .. } = op;
        let first = layer * self.capacity;
        let all = self.entries.slice_rows(first..first + self.len() + qkv.rows);
        backend.copy(qkv.slice_cols(out.cols..qkv.cols), all.slice_rows(self.len()..all.rows))?;
        if self.tokens.is_empty() {
            return backend.attention(op);
        }
        let (keys, values) = (all.slice_cols(0..all.cols / 2), all.slice_cols(all.cols / 2..all.cols));
        let queries = qkv.slice_cols(0..out.cols);
        backend.cached_attention(CachedAttention { shape, slopes, queries, keys, values, out })
    }
}

impl Decoder<'_> {
    /// Appends `tokens` to the cache's sequence, and gives the logits of the token that follows.
    pub fn extend(
        self,
        backend: &mut dyn Backend,
        cache: &mut Cache,
        tokens: &[u32],
        should_stop: &mut dyn FnMut() -> bool,
    ) -> std::result::Result<Vec<f32>, Halt> {
        let length = cache.len() + tokens.len();
        assert!(!tokens.is_empty() && length <= cache.capacity, "{length} tokens in a cache of {}", cache.capacity);
        let rope_table = self.model.rotary.table_for(length);
        // Past longrope's threshold, every position turns at other frequencies.
        let is_stale = rope_table != self.model.rotary.table_for(cache.len());
        let mut unread = if is_stale { std::mem::take(&mut cache.tokens) } else { Vec::new() };
        unread.extend(tokens);

        let mut logits = vec![0.0; self.model.vocabulary];
        for piece in unread.chunks(self.workspace.residual.rows) {
            let (tree, predictors) = (TokenTree::from_positions((0..piece.len() as u32).collect()), piece.len() - 1);
            let predictors = vec![predictors as u32];
            let pass = Pass { tokens: piece.into(), tree, predictors, rope_table, ..Pass::default() };
            backend.set_tree(&pass.tree)?;
            let mut run = Run { cache: Some(cache), ..self.start(backend, &pass, None, should_stop)? };
            run.forward(false)?;
            if cache.len() + piece.len() == length {
                let row = run.logits(0..1)?;
                backend.read(row, bytemuck::cast_slice_mut(&mut logits))?;
            }
            cache.tokens.extend(piece);
        }
        Ok(logits)
    }
}

/// All layers share one set of activations.
fn generation<'a>(sizes: &dyn Sizes, model: &'a Architecture, adapter: &AdapterLayout) -> (Bounds<'a>, Plan) {
    let recomputed_layers = model.layers() - 1;
    let plan = Plan {
        tokens_per_pass: PROMPT_TOKENS,
        logit_rows: 1,
        recomputed_layers,
        mlp_rows: None,
        host_embedding: false,
        offload: false,
        kept_inputs: 0,
    };
    (Bounds::new(sizes, model, &adapter.layers[0], 0), plan)
}

impl Workspace {
    /// One that serves only [`Decoder::extend`].
    pub fn for_generation(backend: &mut dyn Backend, model: &Architecture, adapter: &AdapterLayout) -> Result<Self> {
        let (bounds, plan) = generation(backend.sizes(), model, adapter);
        Self::allocate(backend, bounds, plan)
    }
}

/// Device memory for the weights, the adapter's vector, [`Workspace::for_generation`] and one cache.
pub fn generation_bytes(sizes: &dyn Sizes, model: &Architecture, adapter: &AdapterLayout, capacity: usize) -> usize {
    let (bounds, plan) = generation(sizes, model, adapter);
    Frozen::footprint(sizes, model, adapter, capacity, false).device
        + size_of::<f32>() * adapter.parameters()
        + sizes.scratch_bytes(bounds.reservation(plan), &Frozen::shapes(model, adapter))
        + Workspace::footprint(bounds, plan).device
        + Cache::bytes(sizes, model, capacity)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use luthier_cpu::CpuBackend;
    use luthier_data::Sequence;
    use luthier_kernels::Precision;

    use super::*;
    use crate::model::ModelFiles;
    use crate::pass::{self, Packing};

    /// Past every window and longrope's threshold, and past one piece of a prompt.
    const LENGTHS: [usize; 5] = [9, 10, 60, 69, 70];
    const PIECE: usize = 24;

    /// The loss of each length's next token: from a training pass, and from the cache.
    fn losses(name: &str, backend: &mut dyn Backend) -> Vec<[f32; 2]> {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name);
        let model = &Architecture::read(&folder).unwrap();
        let adapter = AdapterLayout::none(model);
        let frozen = &Frozen::load(backend, model, &adapter, &ModelFiles::open(&folder).unwrap(), 80).unwrap();
        let (bounds, plan) = generation(backend.sizes(), model, &adapter);
        let pieces = &Workspace::allocate(backend, bounds, Plan { tokens_per_pass: PIECE, ..plan }).unwrap();
        let whole = &Workspace::allocate(backend, Bounds { targets: 1, ..bounds }, plan).unwrap();
        let mut cache = Cache::allocate(backend, model, 70).unwrap();
        let tokens: Vec<u32> = (0..80).map(|at| (at * at + 7) % 300).collect();

        let both = LENGTHS.map(|length| {
            let trained: Vec<bool> = (0..=length).map(|at| at == length).collect();
            let row = Sequence { row: 0, tokens: &tokens[..=length], trained: &trained };
            let passes = pass::pack(&[row], Packing { rotary: &model.rotary, limit: 80, share: true, together: 1 });
            let (scores, mut loss) = (whole.results.first_rows(1), [0f32; 2]);
            let decoder = Decoder { model, frozen, workspace: whole, dropout: None };
            decoder.run(backend, &passes[0], scores, None, &mut || false).unwrap();
            backend.read(scores, bytemuck::cast_slice_mut(&mut loss)).unwrap();

            let (decoder, new) = (Decoder { workspace: pieces, ..decoder }, &tokens[cache.len()..length]);
            let logits = decoder.extend(backend, &mut cache, new, &mut || false).unwrap();
            [loss[0], logits.iter().map(|logit| logit.exp()).sum::<f32>().ln() - logits[tokens[length] as usize]]
        });
        both.into()
    }

    #[test]
    fn the_cache_gives_the_logits_of_a_whole_pass() {
        for name in ["phi3", "qwen3", "gemma3", "phi", "mpt", "gpt_bigcode"] {
            let on_cpu = (losses(name, &mut CpuBackend::new(Precision::F32).unwrap()), 1e-4);
            let on_card = (losses(name, &mut luthier_emulator::backend(80, Precision::Bf16)), 5e-2);
            for (losses, limit) in [on_cpu, on_card] {
                assert!(losses.iter().all(|[whole, cached]| (whole - cached).abs() < limit), "{name}: {losses:?}");
            }
        }
    }
}
