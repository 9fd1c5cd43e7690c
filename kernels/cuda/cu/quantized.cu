// Expands a layer's quantized weights to `act`, and puts one factor of its adapter beside them.
//
// `packed` holds the 16 values of a 4-bit code and the 256 of a scale's code, as floats. Then come up to three modules:
// - nf4: the scales' offset, the group scales, the codes, and the scales' codes;
// - nf4 with plain scales: the scales, then the codes;
// - int8: the rows' scales, then the codes.
#include "common.cuh"

constexpr int THREADS = 256;
// Chunks of eight weights that a thread expands.
constexpr int DEPTH = 4;
constexpr u32 BLOCK_CHUNKS = 64 / 8, GROUP_CHUNKS = 256 * BLOCK_CHUNKS;

DEVICE Float8 nf4_weights(u32 codes, const float* values, float scale) {
    Float8 weights;
#pragma unroll
    for (int j = 0; j < 8; ++j) weights[j] = values[codes >> 4 * (j ^ 1) & 15] * scale;
    return weights;
}

// By the whole grid.
DEVICE void copy_factor(Rows<const act> from, Rows<act> to, int chunks, int row_chunks) {
    const u32 thread = (blockIdx.y * gridDim.x + blockIdx.x) * THREADS + threadIdx.x;
    for (u32 chunk = thread; chunk < chunks; chunk += gridDim.y * gridDim.x * THREADS) {
        const int row = chunk / row_chunks, column = chunk % row_chunks * 8;
        *reinterpret_cast<Packed8<act>*>(to[row] + column) = load_packed(from[row] + column);
    }
}

// blockIdx.y is the module. Module `m` starts at word `starts[m]`, and has rows `bounds[m]` to `bounds[m + 1]`.
KERNEL(THREADS) nf4_expand(const u32* packed, Int4 starts, Int4 bounds, Rows<act> to, int row_chunks,
                           Rows<const act> factor, Rows<act> factor_to, int factor_chunks, int factor_row_chunks) {
    begin_kernel();
    const int first_row = bounds[blockIdx.y];
    const u32 chunks = (bounds[blockIdx.y + 1] - first_row) * row_chunks;
    const u32 first_chunk = blockIdx.x * THREADS * DEPTH + threadIdx.x;
    const u32* const module = packed + starts[blockIdx.y];
    const u32* const codes = module + 1 + ceil_div(chunks, GROUP_CHUNKS);
    const u8* const scale_codes = reinterpret_cast<const u8*>(codes + chunks);

    u32 words[DEPTH], scale_code[DEPTH], group_scale[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
        const u32 chunk = smaller(first_chunk + i * THREADS, chunks - 1);
        words[i] = codes[chunk];
        scale_code[i] = scale_codes[chunk / BLOCK_CHUNKS];
        group_scale[i] = module[1 + chunk / GROUP_CHUNKS];
    }
    const float scale_offset = bits_float(module[0]);
    float *const values = shared_floats(), *const scale_values = values + 16;
    scale_values[threadIdx.x] = bits_float(packed[16 + threadIdx.x]);
    if (threadIdx.x < 16) values[threadIdx.x] = bits_float(packed[threadIdx.x]);
    sync_block();

#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
        const u32 chunk = first_chunk + i * THREADS;
        if (chunk >= chunks) break;
        // The product is rounded before the offset is added, so the two must not fuse.
        const float scale = fmaf(scale_values[scale_code[i]], bits_float(group_scale[i]), 0.0f) + scale_offset;
        const Float8 weights = nf4_weights(words[i], values, scale);
        store8(to[first_row + chunk / row_chunks] + chunk % row_chunks * 8, weights);
    }
    copy_factor(factor, factor_to, factor_chunks, factor_row_chunks);
}

// The same for the two formats whose scales are floats.
KERNEL(THREADS) plain_expand(const u32* packed, Int4 starts, Int4 bounds, Rows<act> to, int row_chunks,
                             Rows<const act> factor, Rows<act> factor_to, int factor_chunks, int factor_row_chunks,
                             int is_int8) {
    begin_kernel();
    const int first_row = bounds[blockIdx.y], rows = bounds[blockIdx.y + 1] - first_row;
    const u32 chunks = rows * row_chunks, first_chunk = blockIdx.x * THREADS * DEPTH + threadIdx.x;
    const u32* const scales = packed + starts[blockIdx.y];
    const u32* const codes = scales + (is_int8 ? rows : ceil_div(chunks, BLOCK_CHUNKS));

    u32 words[DEPTH][2];
    float scale[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
        const u32 chunk = smaller(first_chunk + i * THREADS, chunks - 1);
        words[i][0] = codes[chunk << is_int8];
        words[i][1] = codes[(chunk << is_int8) + is_int8];
        scale[i] = bits_float(scales[is_int8 ? chunk / row_chunks : chunk / BLOCK_CHUNKS]);
    }
    float* const values = shared_floats();
    if (threadIdx.x < 16) values[threadIdx.x] = bits_float(packed[threadIdx.x]);
    sync_block();

#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
        const u32 chunk = first_chunk + i * THREADS;
        if (chunk >= chunks) break;
        Float8 weights;
        if (is_int8) {
#pragma unroll
            for (int j = 0; j < 8; ++j) weights[j] = (int(words[i][j / 4] << (24 - 8 * (j % 4))) >> 24) * scale[i];
        } else {
            weights = nf4_weights(words[i][0], values, scale[i]);
        }
        store8(to[first_row + chunk / row_chunks] + chunk % row_chunks * 8, weights);
    }
    copy_factor(factor, factor_to, factor_chunks, factor_row_chunks);
}
