// Softmax cross-entropy and its gradient. A block takes a row of logits, and reads it twice.
#include "common.cuh"

constexpr int THREADS = 1024;
// Chunks of eight logits that a thread has in flight.
constexpr int DEPTH = 2;
constexpr int SWEEP = 8 * DEPTH * THREADS;

// This thread's part of the sweep that starts at `first`, with minus infinity past the vocabulary.
struct Logits {
    Float8 chunks[DEPTH];
    int first;

    DEVICE int column(int chunk) const { return first + 8 * (chunk * THREADS + threadIdx.x); }

    DEVICE Logits(const float* row, int first, int vocabulary) : chunks{}, first(first) {
#pragma unroll
        for (int chunk = 0; chunk < DEPTH; ++chunk) {
            if (column(chunk) < vocabulary) chunks[chunk] = load8(row + column(chunk));
        }
        if (first + SWEEP <= vocabulary) return;
#pragma unroll
        for (int i = 0; i < 8 * DEPTH; ++i) {
            if (column(i / 8) + i % 8 >= vocabulary) chunks[i / 8][i % 8] = -infinity();
        }
    }
};

DEVICE float exp_below(float logit, float largest) { return fast_exp2((logit - largest) * LOG2_E); }

// Without weights, targets are only counted.
struct Unweighted {
    using Sum = int;
    DEVICE int operator[](int) const { return 1; }
    DEVICE int sum(int first, int end) const { return end - first; }
    DEVICE float times(float share, float power) const { return share * power; }
};
struct Weighted {
    using Sum = float;
    const float* weights;
    DEVICE float operator[](int target) const { return weights[target]; }
    DEVICE float sum(int first, int end) const {
        float total = 0.0f;
        for (int target = first; target < end; ++target) total += weights[target];
        return total;
    }
    // A negative share must not make the padding minus zero.
    DEVICE float times(float share, float power) const { return fmaf(share, power, 0.0f); }
};

template <class Weights>
DEVICE void score_row(Rows<const float> logits, const u32* starts, const u32* targets, float weight, float* scores,
                      Rows<act> d_logits, int vocabulary, Weights weights) {
    const float* const row = logits[blockIdx.x];
    const int first_target = starts[blockIdx.x], end_target = starts[blockIdx.x + 1];
    const int sweeps = ceil_div(vocabulary, SWEEP);

    // The sum is kept relative to the largest logit so far, which starts finite so that no difference is NaN.
    float own_largest = -3.0e38f, own_sum = 0.0f;
    int own_best = 0;
    for (int sweep = 0; sweep < sweeps; ++sweep) {
        const Logits part(row, sweep * SWEEP, vocabulary);
        const float before = own_largest;
#pragma unroll
        for (int i = 0; i < 8 * DEPTH; ++i) {
            if (part.chunks[i / 8][i % 8] > own_largest) {
                own_largest = part.chunks[i / 8][i % 8];
                own_best = part.column(i / 8) + i % 8;
            }
        }
        own_sum *= exp_below(before, own_largest);
#pragma unroll
        for (int i = 0; i < 8 * DEPTH; ++i) own_sum += exp_below(part.chunks[i / 8][i % 8], own_largest);
    }
    const float largest = block_max(own_largest, shared_floats());
    const float sum = block_sum(own_sum * exp_below(own_largest, largest), shared_floats() + WARP);
    // A float holds any token's id exactly.
    const float best = -block_max(own_largest == largest ? -float(own_best) : -infinity(), shared_floats() + 2 * WARP);

    const float share = weight * weights.sum(first_target, end_target) / sum;
    if (d_logits.data) {
        // From the end, which is what the cache still holds.
        for (int sweep = sweeps - 1; sweep >= 0; --sweep) {
            const Logits part(row, sweep * SWEEP, vocabulary);
#pragma unroll
            for (int chunk = 0; chunk < DEPTH; ++chunk) {
                Float8 gradient;
#pragma unroll
                for (int i = 0; i < 8; ++i) {
                    gradient[i] = weights.times(share, exp_below(part.chunks[chunk][i], largest));
                }
                if (part.column(chunk) < vocabulary) store8(d_logits[blockIdx.x] + part.column(chunk), gradient);
            }
        }
        sync_block();
    }

    for (int target = first_target + threadIdx.x; target < end_target; target += THREADS) {
        const u32 token = targets[target];
        scores[2 * target] = logf(sum) + (largest - row[token]);
        scores[2 * target + 1] = float(token) == best;
        if (!d_logits.data) continue;
        // A token may be the target of several sequences. Its first mention writes for them all.
        int earlier = 0;
        typename Weights::Sum mentions = 0;
        for (int other = first_target; other < end_target; ++other) {
            mentions += (targets[other] == token) * weights[other];
            earlier += targets[other] == token && other < target;
        }
        const float gradient = share * exp_below(row[token], largest) - weight * mentions;
        if (earlier == 0) d_logits[blockIdx.x][token] = from_float<act>(gradient);
    }
}

KERNEL(THREADS, 1) cross_entropy(Rows<const float> logits, const u32* starts, const u32* targets, float weight,
                                 float* scores, Rows<act> d_logits, int vocabulary) {
    begin_kernel();
    score_row(logits, starts, targets, weight, scores, d_logits, vocabulary, Unweighted{});
}

KERNEL(THREADS, 1) weighted_cross_entropy(Rows<const float> logits, const u32* starts, const u32* targets, float weight,
                                          float* scores, Rows<act> d_logits, int vocabulary, const float* weights) {
    begin_kernel();
    score_row(logits, starts, targets, weight, scores, d_logits, vocabulary, Weighted{weights});
}
