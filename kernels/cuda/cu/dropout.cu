// LoRA dropout, with the masks that `Mask` describes. A thread takes eight features.
#include "common.cuh"

DEVICE u32 mix(u32 word) {
    word = (word ^ word >> 16) * 0x85ebca6bu;
    word = (word ^ word >> 13) * 0xc2b2ae35u;
    return word ^ word >> 16;
}

// `to = mask * from`, plus what it held if `add`.
KERNEL(256) dropout(Rows<const act> from, Rows<act> to, const u32* keys, int salt, int stride, int threshold,
                    float scale, int add, int chunks, int row_chunks) {
    begin_kernel();
    const u32 chunk = blockIdx.x * blockDim.x + threadIdx.x;
    if (chunk >= chunks) return;
    const int row = chunk / row_chunks, column = chunk % row_chunks * 8;
    const u32 row_key = mix(keys[row] ^ u32(salt));
    Float8 values = load8(from[row] + column);
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
        const u32 bits = mix(row_key + u32((column + i) / 2) * u32(stride));
        values[i] *= int(bits & 0xffff) >= threshold ? scale : 0.0f;
        values[i + 1] *= int(bits >> 16) >= threshold ? scale : 0.0f;
    }
    if (add) values = values + load8(to[row] + column);
    store8(to[row] + column, values);
}
