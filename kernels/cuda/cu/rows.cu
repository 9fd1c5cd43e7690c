// Rows picked by an index. A thread moves one chunk: 16 bytes, or eight numbers.
#include "common.cuh"

KERNEL(256) move_rows(const u32* index, Rows<const u32> from, Rows<u32> to, int chunks, int row_chunks, int scatter) {
    begin_kernel();
    const u32 chunk = blockIdx.x * blockDim.x + threadIdx.x;
    if (chunk >= chunks) return;
    const int row = chunk / row_chunks, offset = chunk % row_chunks * 4, other = index[row];
    *reinterpret_cast<Bytes16*>(to[scatter ? other : row] + offset) =
        *reinterpret_cast<const Bytes16*>(from[scatter ? row : other] + offset);
}

KERNEL(256) embed(const u32* tokens, Rows<const act> table, Rows<float> to, int chunks, int row_chunks) {
    begin_kernel();
    const u32 chunk = blockIdx.x * blockDim.x + threadIdx.x;
    if (chunk >= chunks) return;
    const int row = chunk / row_chunks, column = chunk % row_chunks * 8;
    store8(to[row] + column, load8(table[tokens[row]] + column));
}

// `to = to * scale + table[index]`. Without an index every row gets the table's first, and without a table nothing.
KERNEL(256) scale_and_add(const u32* index, Rows<const float> table, Rows<float> to, int chunks, int row_chunks,
                          float scale) {
    begin_kernel();
    const u32 chunk = blockIdx.x * blockDim.x + threadIdx.x;
    if (chunk >= chunks) return;
    const int row = chunk / row_chunks, column = chunk % row_chunks * 8;
    const Float8 added = table.data ? load8(table[index ? index[row] : 0] + column) : Float8{};
    store8(to[row] + column, load8(to[row] + column) * scale + added);
}
