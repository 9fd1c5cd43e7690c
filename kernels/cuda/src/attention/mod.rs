//! Flash attention over the token tree. The kernels are `cu/attention_*`.

pub mod cached;
mod table;
mod variants;

use std::collections::HashMap;

use luthier_kernels::{self as kernels, AttentionGradients, AttentionShape, DType, Matrix, Place, Result, TokenTree};

use self::variants::{PLAIN_THREADS, Tiling, Variant};
use crate::gpu::{Gpu, Kernel, Work};
use crate::program::{Target, cu_files};
use crate::{Argument, Program};

pub(crate) const SOURCES: &[(&str, &str)] = cu_files![
    "attention_backward.cu",
    "attention_block.cuh",
    "attention_cached.cu",
    "attention_forward.cu",
    "attention_products.cuh",
    "attention_tile.cuh",
    "attention_tree.cuh",
];

/// Rows count as long when a query has this many keys on average.
const LONG_ROW_KEYS: usize = 384;
/// A share of dK and dV is worth its trip through memory if it spares a block this many streamed tiles.
const TILES_PER_SHARE: usize = 8;

/// Every variant that can run on the target.
pub(crate) fn programs(target: Target) -> Vec<Program> {
    variants::head_sizes(target).iter().flat_map(|&head| Variant::serving(target, head).programs()).collect()
}

pub(crate) fn scratch_bytes(tokens: usize) -> usize {
    4 * (table::words(tokens) + partial_floats(tokens))
}

/// Room for shares of dK and dV. They are needed only while blocks are few, so 16 MiB serve a pass of any length.
fn partial_floats(tokens: usize) -> usize {
    8192 * tokens.min(512)
}

#[derive(Clone, Copy)]
struct Kernels {
    backward: Kernel,
    means: Kernel,
    shares: Kernel,
    forward: Kernel,
    long_forward: Option<Kernel>,
}

#[derive(Default)]
pub(crate) struct Attention {
    /// u32 `[1, words]`, as reserved. The rest of its buffer holds shares of dK and dV.
    table: Option<Matrix>,
    tree: TokenTree,
    /// The most queries that see one key.
    widest_reach: usize,
    /// The tree's visible pairs under each window met so far.
    pairs: HashMap<Option<u32>, usize>,
    /// By compiled head size.
    loaded: HashMap<usize, Kernels>,
}

impl Attention {
    pub fn reserve(&mut self, gpu: &mut Gpu, tokens: usize) -> Result<()> {
        self.tree = TokenTree::default();
        if let Some(table) = self.table.take() {
            gpu.free(table.buffer)?;
        }
        let buffer = gpu.allocate(scratch_bytes(tokens), Place::Device)?;
        self.table = Some(Matrix::dense(buffer, 0, DType::U32, 1, table::words(tokens)));
        Ok(())
    }

    pub fn set_tree(&mut self, gpu: &mut Gpu, tree: &TokenTree) -> Result<()> {
        let words = table::build(tree);
        self.tree.clone_from(tree);
        self.widest_reach = tree.reach.iter().enumerate().map(|(key, &reach)| reach as usize - key).fold(0, usize::max);
        self.pairs.clear();
        gpu.write(self.table().slice_cols(0..words.len()), bytemuck::cast_slice(&words))
    }

    /// u32 `[1, T]`
    pub fn positions(&self) -> Matrix {
        self.table().slice_cols(0..self.tree.len())
    }

    pub fn forward(&mut self, gpu: &mut Gpu, op: kernels::Attention) -> Result<()> {
        let variant = Variant::serving(gpu.target, op.shape.head_size);
        let (kernels, tokens) = (self.load(gpu, variant)?, self.tree.len());
        let blocks = |tiling: Tiling| tokens.div_ceil(tiling.rows()) * op.shape.query_heads;
        let long_rows = self.pairs(None) >= LONG_ROW_KEYS * tokens;
        let long = kernels.long_forward.zip(variant.long_forward());
        let (kernel, tiling) = long
            .filter(|&(_, tiling)| long_rows && blocks(tiling) >= 2 * gpu.multiprocessors)
            .unwrap_or((kernels.forward, variant.forward()));
        let operands = [gpu.rows(op.out), gpu.pointer(op.statistics)];
        let arguments = [&self.problem(gpu, op)[..], &operands].concat();
        let work = Work { flops: 2 * self.product_flops(op.shape), bytes: op.qkv.bytes() + op.out.bytes() };
        gpu.launch(kernel, [blocks(tiling), 1, 1], &arguments, work)
    }

    pub fn backward(&mut self, gpu: &mut Gpu, op: kernels::Attention, gradients: AttentionGradients) -> Result<()> {
        let AttentionGradients { d_out, d_qkv, scratch } = gradients;
        for (gradient, of) in [(d_out, op.out), (d_qkv, op.qkv), (scratch, op.statistics)] {
            assert_eq!((gradient.dtype, gradient.rows, gradient.cols), (of.dtype, of.rows, of.cols));
        }
        let AttentionShape { query_heads, kv_heads, head_size, .. } = op.shape;
        let variant = Variant::serving(gpu.target, head_size);
        let kernels = self.load(gpu, variant)?;
        let (tokens, problem) = (self.tree.len(), self.problem(gpu, op));

        let sizes = [tokens, query_heads, head_size].map(Argument::from);
        let arguments = [sizes, [gpu.rows(op.out), gpu.rows(d_out), gpu.pointer(scratch)]].concat();
        let blocks = (tokens * query_heads).div_ceil(PLAIN_THREADS / 8);
        gpu.launch(kernels.means, [blocks, 1, 1], &arguments, Work::bytes(2 * d_out.bytes()))?;

        // Blocks of keys each serve a group of heads, unless that leaves multiprocessors without one.
        let tiles = tokens.div_ceil(variant.backward().rows());
        let key_blocks = tiles * kv_heads * if variant.values_apart() { 2 } else { 1 };
        let d_kv = d_qkv.slice_cols(d_out.cols..d_qkv.cols);
        let room = partial_floats(tokens) / (tokens * d_kv.cols);
        let group = query_heads / kv_heads;
        let worthwhile = group * self.widest_reach.div_ceil(variant.backward().step()) / TILES_PER_SHARE;
        let shares = gpu.multiprocessors.div_ceil(key_blocks).min(group).min(worthwhile).min(room).max(1);
        let table = self.table();
        let partials = Matrix::dense(table.buffer, table.bytes(), DType::F32, tokens, shares * d_kv.cols);
        let partial_rows = gpu.rows((shares > 1).then_some(partials));

        let operands = [gpu.rows(d_out), gpu.rows(d_qkv), gpu.pointer(op.statistics), gpu.pointer(scratch)];
        let arguments = [&problem[..], &operands, &[shares.into(), partial_rows]].concat();
        let work = Work { flops: 5 * self.product_flops(op.shape), bytes: 2 * d_qkv.bytes() + d_out.bytes() };
        gpu.launch(kernels.backward, [key_blocks * shares + tiles * query_heads, 1, 1], &arguments, work)?;
        if shares == 1 {
            return Ok(());
        }
        let arguments = [tokens.into(), d_kv.cols.into(), shares.into(), partial_rows, gpu.rows(d_kv)];
        let blocks = (tokens * d_kv.cols / 8).div_ceil(PLAIN_THREADS);
        gpu.launch(kernels.shares, [blocks, 1, 1], &arguments, Work::bytes(partials.bytes() + d_kv.bytes()))
    }

    fn table(&self) -> Matrix {
        self.table.expect("`reserve` comes first")
    }

    fn load(&mut self, gpu: &mut Gpu, variant: Variant) -> Result<Kernels> {
        if let Some(&kernels) = self.loaded.get(&variant.head()) {
            return Ok(kernels);
        }
        let entries = gpu.load(&variant.programs())?;
        let [backward, means, shares, forward] = std::array::from_fn(|index| entries[index]);
        let kernels = Kernels { backward, means, shares, forward, long_forward: entries.get(4).copied() };
        self.loaded.insert(variant.head(), kernels);
        Ok(kernels)
    }

    /// The arguments that forward and backward both start with.
    fn problem(&self, gpu: &Gpu, op: kernels::Attention) -> [Argument; 9] {
        let AttentionShape { query_heads, kv_heads, head_size, scale, window } = op.shape;
        let (tokens, act) = (self.tree.len(), gpu.target.act);
        assert!(query_heads.is_multiple_of(kv_heads) && head_size.is_multiple_of(8), "{:?}", op.shape);
        assert!(scale > 0.0 && window != Some(0), "{:?}", op.shape);
        let form = |matrix: Matrix| (matrix.dtype, matrix.rows, matrix.cols);
        assert_eq!(form(op.qkv), (act, tokens, (query_heads + 2 * kv_heads) * head_size));
        assert_eq!(form(op.out), (act, tokens, query_heads * head_size));
        assert_eq!(form(op.statistics), (DType::F32, tokens, query_heads));
        // No key is as many positions back as there are tokens.
        let window = window.map_or(tokens, |window| tokens.min(window as usize));
        [
            gpu.pointer(self.table()),
            tokens.into(),
            query_heads.into(),
            kv_heads.into(),
            head_size.into(),
            window.into(),
            scale.into(),
            gpu.pointer(op.slopes),
            gpu.rows(op.qkv),
        ]
    }

    fn pairs(&mut self, window: Option<u32>) -> usize {
        *self.pairs.entry(window).or_insert_with(|| self.tree.visible_pairs(window))
    }

    /// Of one product over the visible pairs.
    fn product_flops(&mut self, shape: AttentionShape) -> usize {
        2 * self.pairs(shape.window) * shape.query_heads * shape.head_size
    }
}
