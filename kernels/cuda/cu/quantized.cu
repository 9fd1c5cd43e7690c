// Expands a layer's quantized weights to `act`, and puts one factor of its adapter beside them; or multiplies them
// with one token as they are.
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

// The product is rounded before the offset is added, so the two must not fuse.
DEVICE float block_scale(float unit, u32 group_scale, float offset) {
    return fmaf(unit, bits_float(group_scale), 0.0f) + offset;
}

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
        const float scale = block_scale(scale_values[scale_code[i]], group_scale[i], scale_offset);
        const Float8 weights = nf4_weights(words[i], values, scale);
        store8(to[first_row + chunk / row_chunks] + chunk % row_chunks * 8, weights);
    }
    copy_factor(factor, factor_to, factor_chunks, factor_row_chunks);
}

// As the host numbers them.
constexpr int NF4 = 0, NF4_PLAIN = 1, INT8 = 2;

// A module in any format. The whole block makes it.
struct Module {
    int format, first_row, rows, row_chunks;
    u32 chunks;
    const u32 *scales, *codes;

    DEVICE Module(const u32* packed, Int4 starts, Int4 bounds, int row_chunks, int format)
        : format(format), first_row(bounds[blockIdx.y]), rows(bounds[blockIdx.y + 1] - first_row),
          row_chunks(row_chunks), chunks(rows * row_chunks), scales(packed + starts[blockIdx.y]) {
        codes = scales + (format == INT8        ? rows
                          : format == NF4_PLAIN ? ceil_div(chunks, BLOCK_CHUNKS)
                                                : 1 + ceil_div(chunks, GROUP_CHUNKS));
        for (int i = threadIdx.x; i < 16 + 256; i += THREADS) shared_floats()[i] = bits_float(packed[i]);
        sync_block();
    }

    // `chunk` is one of `row`'s.
    DEVICE Float8 weights(int row, u32 chunk) const {
        if (format == NF4_PLAIN) {
            return nf4_weights(codes[chunk], shared_floats(), bits_float(scales[chunk / BLOCK_CHUNKS]));
        }
        if (format == NF4) {
            const float unit = shared_floats()[16 + reinterpret_cast<const u8*>(codes + chunks)[chunk / BLOCK_CHUNKS]];
            const float scale = block_scale(unit, scales[1 + chunk / GROUP_CHUNKS], bits_float(scales[0]));
            return nf4_weights(codes[chunk], shared_floats(), scale);
        }
        const u32 words[2] = {codes[2 * chunk], codes[2 * chunk + 1]};
        Float8 values;
#pragma unroll
        for (int j = 0; j < 8; ++j) values[j] = int(words[j / 4] << (24 - 8 * (j % 4))) >> 24;
        return values * bits_float(scales[row]);
    }
};

// As `nf4_expand`, for the other formats.
KERNEL(THREADS) expand(const u32* packed, Int4 starts, Int4 bounds, Rows<act> to, int row_chunks,
                       Rows<const act> factor, Rows<act> factor_to, int factor_chunks, int factor_row_chunks,
                       int format) {
    begin_kernel();
    const Module module(packed, starts, bounds, row_chunks, format);
    const u32 first_chunk = blockIdx.x * THREADS * DEPTH + threadIdx.x;
    Float8 weights[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
        const u32 chunk = smaller(first_chunk + i * THREADS, module.chunks - 1);
        weights[i] = module.weights(chunk / row_chunks, chunk);
    }
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
        const u32 chunk = first_chunk + i * THREADS;
        if (chunk >= module.chunks) break;
        store8(to[module.first_row + chunk / row_chunks] + chunk % row_chunks * 8, weights[i]);
    }
    copy_factor(factor, factor_to, factor_chunks, factor_row_chunks);
}

// `y = [x | x A^T] [W | scale B]^T + bias` for one token. A warp takes an output.
KERNEL(THREADS) quantized_row(const u32* packed, Int4 starts, Int4 bounds, int row_chunks, int format, const act* x,
                              Rows<const act> b, int ranks, const act* bias, act* y) {
    begin_kernel();
    const Module module(packed, starts, bounds, row_chunks, format);
    const int row = blockIdx.x * (THREADS / WARP) + warp_id(), output = module.first_row + row;
    if (row >= module.rows) return;
    float sum = 0.0f;
#pragma unroll 4
    for (int chunk = lane_id(); chunk < row_chunks; chunk += WARP) {
        sum += dot(module.weights(row, row * row_chunks + chunk), load8(x + 8 * chunk));
    }
    for (int rank = 8 * lane_id(); rank < ranks; rank += 8 * WARP) {
        sum += dot(load8(b[output] + rank), load8(x + 8 * row_chunks + rank));
    }
    sum = warp_sum(sum);
    if (lane_id() == 0) y[output] = from_float<act>(sum + (bias ? to_float(bias[output]) : 0.0f));
}
