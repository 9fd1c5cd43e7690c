// A few new tokens over cached keys and values. A block takes one head of one query. Its warps take the keys in turn,
// eight features a lane, each with a running softmax of its own, and the first warp joins them.
#include "common.cuh"

constexpr int WARPS = 8;
// A warp's sums, then its largest score and its total weight, padded to 16 bytes.
constexpr int PARTIAL = 8 * WARP + 4;

// `first` is the first query's position. Scores are in powers of two.
KERNEL(WARPS * WARP) cached_attention(Rows<const act> queries, Rows<const act> keys, Rows<const act> values,
                                      const float* slopes, Rows<act> out, int first, int group, int head_size,
                                      float scale, int window) {
    begin_kernel();
    const int token = blockIdx.x, head = blockIdx.y, position = first + token, feature = 8 * lane_id();
    const int column = head * head_size + feature, kv_column = head / group * head_size + feature;
    const bool active = feature < head_size;
    const Float8 query = active ? load8(queries[token] + column) * (scale * LOG2_E) : Float8{};
    const float slope = slopes ? slopes[head] * LOG2_E : 0.0f;

    // It starts finite, so that no difference is NaN.
    float largest = -3.0e38f, total = 0.0f;
    Float8 sums{};
    for (int at = larger(0, position + 1 - window) + warp_id(); at <= position; at += WARPS) {
        const Float8 key = active ? load8(keys[at] + kv_column) : Float8{};
        const Float8 value = active ? load8(values[at] + kv_column) : Float8{};
        const float score = warp_sum(dot(query, key)) - slope * (position - at), before = largest;
        largest = fmaxf(largest, score);
        const float shrink = fast_exp2(before - largest), weight = fast_exp2(score - largest);
        total = total * shrink + weight;
        sums = sums * shrink + value * weight;
    }

    float* const own = shared_floats() + warp_id() * PARTIAL;
    store8(own + feature, sums);
    if (lane_id() == 0) {
        own[8 * WARP] = largest;
        own[8 * WARP + 1] = total;
    }
    sync_block();
    if (warp_id() > 0 || !active) return;
    for (int warp = 1; warp < WARPS; ++warp) {
        const float *const other = shared_floats() + warp * PARTIAL, before = largest;
        largest = fmaxf(largest, other[8 * WARP]);
        const float shrink = fast_exp2(before - largest), weight = fast_exp2(other[8 * WARP] - largest);
        total = total * shrink + other[8 * WARP + 1] * weight;
        sums = sums * shrink + load8(other + feature) * weight;
    }
    store8(out[token] + column, sums * (1.0f / total));
}
