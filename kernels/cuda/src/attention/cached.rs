use luthier_kernels::{AttentionShape, CachedAttention, DType, Result};

use crate::gpu::{Gpu, Work};
use crate::ops::{chunks, expect};
use crate::program::Target;
use crate::{Entry, Program};

const WARPS: usize = 8;
const MAX_HEAD_SIZE: usize = 256;
const CACHED: Entry = Entry::new("cached_attention", 32 * WARPS, WARPS * (MAX_HEAD_SIZE + 4));

pub fn program(target: Target) -> Program {
    target.program("attention_cached.cu", &[], &[CACHED])
}

pub fn run(gpu: &mut Gpu, op: CachedAttention) -> Result<()> {
    let AttentionShape { query_heads, kv_heads, head_size, scale, window } = op.shape;
    let (act, tokens, length) = (gpu.target.act, op.queries.rows, op.keys.rows);
    assert!(head_size <= MAX_HEAD_SIZE && head_size.is_multiple_of(8) && tokens <= length && window != Some(0));
    [op.queries, op.out].into_iter().for_each(|matrix| expect(matrix, act, tokens, query_heads * head_size));
    [op.keys, op.values].into_iter().for_each(|matrix| expect(matrix, act, length, kv_heads * head_size));
    op.slopes.into_iter().for_each(|slopes| expect(slopes, DType::F32, 1, query_heads));
    let window = window.map_or(length, |window| length.min(window as usize));
    let arguments = [
        gpu.rows(op.queries),
        gpu.rows(op.keys),
        gpu.rows(op.values),
        gpu.pointer(op.slopes),
        gpu.rows(op.out),
        (length - tokens).into(),
        chunks(query_heads, kv_heads).into(),
        head_size.into(),
        scale.into(),
        window.into(),
    ];
    let work = Work { flops: 4 * tokens * window * op.out.cols, bytes: 2 * (op.keys.bytes() + op.out.bytes()) };
    gpu.run(CACHED, [tokens, query_heads, 1], &arguments, work)
}
