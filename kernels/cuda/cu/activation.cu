// y = function(x), or function(gate) * up with the gate in the first half of each row. A thread takes eight features.
// Gated silu, which most models have, comes first with kernels of its own.
#include "common.cuh"

DEVICE float sigmoid(float x) { return fast_reciprocal(1.0f + fast_exp2(-LOG2_E * x)); }

KERNEL(256) swiglu(Rows<const act> gate_up, Rows<act> y, int chunks, int row_chunks) {
    begin_kernel();
    const u32 chunk = blockIdx.x * blockDim.x + threadIdx.x;
    if (chunk >= chunks) return;
    const int row = chunk / row_chunks, column = chunk % row_chunks * 8;
    const Float8 gate = load8(gate_up[row] + column);
    Float8 up = load8(gate_up[row] + 8 * row_chunks + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) up[i] *= gate[i] * sigmoid(gate[i]);
    store8(y[row] + column, up);
}

KERNEL(256) swiglu_backward(Rows<act> gate_up, Rows<const act> dy, int chunks, int row_chunks) {
    begin_kernel();
    const u32 chunk = blockIdx.x * blockDim.x + threadIdx.x;
    if (chunk >= chunks) return;
    const int row = chunk / row_chunks, column = chunk % row_chunks * 8;
    act* const gate_at = gate_up[row] + column;
    act* const up_at = gate_at + 8 * row_chunks;
    const Float8 gate = load8(gate_at), up = load8(up_at), d_y = load8(dy[row] + column);
    Float8 d_gate, d_up;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const float open = sigmoid(gate[i]);
        d_gate[i] = d_y[i] * up[i] * open * fmaf(gate[i], 1.0f - open, 1.0f);
        d_up[i] = d_y[i] * gate[i] * open;
    }
    store8(gate_at, d_gate);
    store8(up_at, d_up);
}

// The other activations. `function` counts as `Nonlinearity` does.
constexpr int SILU = 0, GELU = 1;

struct Evaluated { float value, slope; };

DEVICE Evaluated evaluate(int function, float x) {
    constexpr float ROOT = 0.797884560802865356f, CUBIC = 0.044715f;  // sqrt(2 / pi)
    if (function == GELU) {
        const float open = 0.5f + 0.5f * erff(0.707106781186547524f * x);
        return {x * open, open + x * (0.5f * ROOT) * fast_exp2(-0.5f * LOG2_E * x * x)};
    }
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    const float linear = function == SILU ? 1.0f : 2.0f * ROOT, cubic = function == SILU ? 0.0f : 2.0f * ROOT * CUBIC;
    const float open = sigmoid(x * (linear + cubic * x * x));
    return {x * open, open + x * open * (1.0f - open) * (linear + 3.0f * cubic * x * x)};
}

KERNEL(256) activation(Rows<const act> x, Rows<act> y, int chunks, int row_chunks, int function, int gated) {
    begin_kernel();
    const u32 chunk = blockIdx.x * blockDim.x + threadIdx.x;
    if (chunk >= chunks) return;
    const int row = chunk / row_chunks, column = chunk % row_chunks * 8;
    Float8 values = load8(x[row] + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = evaluate(function, values[i]).value;
    if (gated) values = values * load8(x[row] + 8 * row_chunks + column);
    store8(y[row] + column, values);
}

KERNEL(256) activation_backward(Rows<act> x, Rows<const act> dy, int chunks, int row_chunks, int function, int gated) {
    begin_kernel();
    const u32 chunk = blockIdx.x * blockDim.x + threadIdx.x;
    if (chunk >= chunks) return;
    const int row = chunk / row_chunks, column = chunk % row_chunks * 8;
    Float8 values = load8(x[row] + column), slopes, d_y = load8(dy[row] + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const Evaluated at = evaluate(function, values[i]);
        values[i] = at.value;
        slopes[i] = at.slope;
    }
    if (gated) {
        act* const up_at = x[row] + 8 * row_chunks + column;
        const Float8 up = load8(up_at);
        store8(up_at, d_y * values);
        d_y = d_y * up;
    }
    store8(x[row] + column, d_y * slopes);
}
