// The norms that norm.cu leaves: LayerNorm, a bias, two deltas, and the norm of a block's output. A block takes a row
// and walks it once for each sum, from the cache after the first. A thread meets the same features on every walk.
#include "common.cuh"

constexpr int THREADS = 256;

#define FOR_COLUMNS(column) for (int column = 8 * threadIdx.x; column < width; column += 8 * THREADS)

DEVICE Float8 splat(float x) { return {{x, x, x, x, x, x, x, x}}; }
DEVICE float sum(const Float8& values) { return dot(values, splat(1.0f)); }

// Of the row, from each thread's sum. A kernel's calls have different `slot`s, 0 or 1.
DEVICE float row_mean(float own_sum, int width, int slot) {
    return block_sum(own_sum, shared_floats() + slot * WARP) / width;
}

template <class T> DEVICE float inverse_rms_around(const T* row, float mean, int width, float epsilon) {
    float squares = 0.0f;
    FOR_COLUMNS(column) {
        const Float8 centered = load8(row + column) + splat(-mean);
        squares += dot(centered, centered);
    }
    return fast_rsqrt(row_mean(squares, width, 0) + epsilon);
}

KERNEL(THREADS) general_norm(Rows<float> residual, Rows<const act> delta, const float* weight, float epsilon,
                             Rows<act> unit, float* inverse_rms, Rows<act> y, int width, Rows<const act> second_delta,
                             const float* bias, int is_layer_norm) {
    begin_kernel();
    const int row = blockIdx.x;
    float total = 0.0f;
    FOR_COLUMNS(column) {
        Float8 values = load8(residual[row] + column);
        if (delta.data) values = values + load8(delta[row] + column);
        if (second_delta.data) values = values + load8(second_delta[row] + column);
        if (delta.data) store8(residual[row] + column, values);
        total += sum(values);
    }
    const float mean = is_layer_norm ? row_mean(total, width, 1) : 0.0f;
    const float inverse = inverse_rms_around(residual[row], mean, width, epsilon);
    if (threadIdx.x == 0) inverse_rms[row] = inverse;
    FOR_COLUMNS(column) {
        const Float8 normalized = (load8(residual[row] + column) + splat(-mean)) * inverse;
        store8(unit[row] + column, normalized);
        store8(y[row] + column, normalized * load8(weight + column) + (bias ? load8(bias + column) : Float8{}));
    }
}

KERNEL(THREADS) layer_norm_backward(Rows<const act> dy, const float* weight, Rows<const act> unit,
                                    const float* inverse_rms, Rows<float> d_residual, Rows<act> d_delta, int width) {
    begin_kernel();
    const int row = blockIdx.x;
    float total = 0.0f, along = 0.0f;
    FOR_COLUMNS(column) {
        const Float8 g = load8(dy[row] + column) * load8(weight + column);
        total += sum(g);
        along += dot(g, load8(unit[row] + column));
    }
    const float mean = row_mean(total, width, 0), mean_along = row_mean(along, width, 1), inverse = inverse_rms[row];
    FOR_COLUMNS(column) {
        const Float8 g = load8(dy[row] + column) * load8(weight + column) + splat(-mean);
        const Float8 sums = load8(d_residual[row] + column) + (g + load8(unit[row] + column) * -mean_along) * inverse;
        store8(d_residual[row] + column, sums);
        store8(d_delta[row] + column, sums);
    }
}

KERNEL(THREADS) output_norm(Rows<const act> x, const float* weight, float epsilon, Rows<act> y, int width) {
    begin_kernel();
    const int row = blockIdx.x;
    const float inverse = inverse_rms_around(x[row], 0.0f, width, epsilon);
    FOR_COLUMNS(column) store8(y[row] + column, load8(x[row] + column) * inverse * load8(weight + column));
}

KERNEL(THREADS) output_norm_backward(Rows<const act> x, const float* weight, float epsilon, Rows<act> gradient,
                                     int width) {
    begin_kernel();
    const int row = blockIdx.x;
    const float inverse = inverse_rms_around(x[row], 0.0f, width, epsilon);
    float along = 0.0f;
    FOR_COLUMNS(column) along += dot(load8(gradient[row] + column) * load8(weight + column), load8(x[row] + column));
    const float mean_along = row_mean(along, width, 1) * inverse * inverse;
    FOR_COLUMNS(column) {
        const Float8 g = load8(gradient[row] + column) * load8(weight + column);
        store8(gradient[row] + column, (g + load8(x[row] + column) * -mean_along) * inverse);
    }
}
