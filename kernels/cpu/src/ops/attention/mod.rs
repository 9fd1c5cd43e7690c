//! Flash attention over the token tree.
//!
//! The queries that read one key head are numbered `token * group + member`, and taken a strip at a time: a *panel*.
//! Scores are `[keys, queries]`, so each lane is one query and the softmax never sums across lanes. Grouped heads
//! make a panel span few tokens, which wastes little at the diagonal. Keys come in tiles, of which only the
//! visible part is scored.

mod backward;
mod cached;
mod forward;
mod panel;

use std::ops::Range;

use luthier_kernels::{Attention, AttentionShape, Matrix, TokenTree};

pub use self::backward::backward;
pub use self::cached::cached;
pub use self::forward::forward;
use super::Context;
use crate::grid::{Grid, block};
use crate::memory::Scratch;
use crate::pack::{Packed, STRIP, pack_rows, words};
use crate::product::Lookahead;
use crate::simd::{Element, Simd};

pub const MAX_HEAD_SIZE: usize = 256;
/// Keys in a tile: even, and whole tiles of a product.
const TILE_KEYS: usize = 96;

#[derive(Default)]
pub struct Tree {
    pub tokens: TokenTree,
    /// For each tile of keys, one past the last token that sees any of them.
    tile_reach: Vec<usize>,
}

impl Tree {
    pub fn set(&mut self, tokens: &TokenTree) {
        // Masks compare token numbers as f32.
        assert!(tokens.len() < 1 << f32::MANTISSA_DIGITS && tokens.reach.len() == tokens.len());
        assert!(
            tokens
                .reach
                .iter()
                .enumerate()
                .all(|(token, &reach)| (token + 1..=tokens.len()).contains(&(reach as usize)))
        );
        self.tokens.clone_from(tokens);
        self.tile_reach.clear();
        self.tile_reach
            .extend(tokens.reach.chunks(TILE_KEYS).map(|tile| tile.iter().copied().fold(0, u32::max) as usize));
    }
}

/// Enough for either direction: a packed copy of the keys or values, and their gradients in f32.
pub fn scratch_bytes(tokens: usize, kv_heads: usize, head_size: usize, per_word: usize) -> usize {
    let turns = Scratch::bytes::<u32>(kv_heads, tokens.div_ceil(TILE_KEYS));
    Packed::bytes(kv_heads * tokens.div_ceil(per_word), head_size)
        + Scratch::bytes::<f32>(2 * kv_heads * tokens, head_size)
        + turns
}

/// One call's operands.
struct Problem<'a, E> {
    shape: AttentionShape,
    tree: &'a Tree,
    slopes: Option<&'a [f32]>,
    queries: Grid<'a, E>,
    keys: Grid<'a, E>,
    values: Grid<'a, E>,
    tokens: usize,
    /// Query heads for each key head.
    group: usize,
}

impl<'a, E: Element> Problem<'a, E> {
    fn new(cx: &'a Context, tree: &'a Tree, op: Attention) -> Self {
        let (AttentionShape { query_heads, kv_heads, head_size, scale, window }, tokens) =
            (op.shape, tree.tokens.len());
        assert!(head_size <= MAX_HEAD_SIZE && query_heads.is_multiple_of(kv_heads) && scale > 0.0 && window != Some(0));
        let [keys, values, end] = [0, 1, 2].map(|before| (query_heads + before * kv_heads) * head_size);
        let qkv = cx.buffers.input::<E>(op.qkv, [tokens, end]);
        Self {
            shape: op.shape,
            tree,
            slopes: op.slopes.map(|slopes| cx.buffers.input(slopes, [1, query_heads]).row(0)),
            queries: qkv.slice_cols(0..keys),
            keys: qkv.slice_cols(keys..values),
            values: qkv.slice_cols(values..end),
            tokens,
            group: query_heads / kv_heads,
        }
    }

    /// For each key head.
    fn panels(&self) -> usize {
        (self.tokens * self.group).div_ceil(STRIP)
    }

    fn head_cols(&self, head: usize) -> Range<usize> {
        head * self.shape.head_size..(head + 1) * self.shape.head_size
    }

    /// The statistics in their private order, and that shape.
    fn by_kv_head(&self, statistics: Matrix) -> (Matrix, [usize; 2]) {
        assert!(statistics.rows == self.tokens && statistics.stride == self.shape.query_heads);
        let (rows, cols) = (self.shape.kv_heads, self.tokens * self.group);
        (Matrix { rows, cols, stride: cols, ..statistics }, [rows, cols])
    }

    /// Fetches a panel's part of a matrix of query heads, over about one product of a tile.
    fn fetch_panel<V: Simd>(&self, heads: Grid<E>, kv_head: usize, panel: usize) -> Lookahead {
        if kv_head >= self.shape.kv_heads {
            return Lookahead::default();
        }
        let (queries, width) = (block(panel, STRIP, self.tokens * self.group), self.group * self.shape.head_size);
        let part = heads
            .window(queries.start / self.group..queries.end.div_ceil(self.group), block(kv_head, width, heads.cols()));
        Lookahead::new::<V, E>(part, STRIP, self.shape.head_size / E::PER_WORD)
    }

    /// Of one product over all visible pairs.
    fn flops(&self) -> usize {
        2 * self.tree.tokens.visible_pairs(self.shape.window) * self.queries.cols()
    }

    /// Calls `work` with each key head and the keys of each tile.
    fn for_tiles<V: Simd>(&self, cx: &Context, work: impl Fn(usize, Range<usize>) + Sync) {
        let kv_heads = self.shape.kv_heads;
        cx.pool.for_rows::<V>(
            self.tree.tile_reach.len() * kv_heads,
            TILE_KEYS * self.shape.head_size,
            #[inline(always)]
            |item| work(item % kv_heads, block(item / kv_heads, TILE_KEYS, self.tokens)),
        );
    }

    /// Packs the keys or the values for products that sum over tokens.
    fn pack_heads<'s, V: Simd>(&self, cx: &Context, scratch: &mut Scratch<'s>, heads: Grid<E>) -> PackedHeads<'s> {
        let words_per_head = words::<E>(0..self.tokens).end;
        let packed = Packed::new(scratch, self.shape.kv_heads * words_per_head, self.shape.head_size);
        let packed = PackedHeads { packed, words_per_head };
        self.for_tiles::<V>(
            cx,
            #[inline(always)]
            |head, keys| {
                let rows = heads.window(keys.clone(), self.head_cols(head));
                for strip in 0..packed.packed.strips() {
                    // SAFETY: each tile of each head comes once, and has its own words.
                    let to = unsafe { packed.packed.claim(strip, packed.words::<E>(head, keys.clone())) };
                    pack_rows::<V, E, E>(|row| rows.row_or_empty(row), 1.0, strip, to);
                }
            },
        );
        packed
    }
}

/// `[T, head_size]` of each key head, one below the other.
struct PackedHeads<'a> {
    packed: Packed<'a>,
    words_per_head: usize,
}

impl PackedHeads<'_> {
    /// Fetches `keys` while they are scored.
    fn fetch<V: Simd, E: Element>(&self, head: usize, keys: Range<usize>, head_size: usize) -> Lookahead {
        let part = self.packed.flat(0..self.packed.strips(), self.words::<E>(head, keys.clone()));
        Lookahead::new::<V, _>(part, keys.len(), head_size / E::PER_WORD)
    }

    fn words<E: Element>(&self, head: usize, keys: Range<usize>) -> Range<usize> {
        let words = words::<E>(keys);
        head * self.words_per_head + words.start..head * self.words_per_head + words.end
    }
}
