// Gradient clipping and AdamW over flat vectors, in chunks of eight. The first kernel leaves a sum of squares for each
// of its blocks, and every block of the second adds those up in the same order.
#include "common.cuh"

KERNEL(256) gradient_squares(const float* gradients, float unscale, float* partials, int chunks) {
    begin_kernel();
    float squares = 0.0f;
#pragma unroll 2
    for (i64 chunk = blockIdx.x * blockDim.x + threadIdx.x; chunk < chunks; chunk += gridDim.x * blockDim.x) {
        const Float8 g = load8(gradients + 8 * chunk) * unscale;
        squares += dot(g, g);
    }
    squares = block_sum(squares, shared_floats());
    if (threadIdx.x == 0) partials[blockIdx.x] = squares;
}

// The gradient's norm, from the first kernel's `partials`.
DEVICE float total_norm(const float* partials, float* norm_out) {
    float squares = 0.0f;
    for (int block = threadIdx.x; block < gridDim.x; block += blockDim.x) squares += partials[block];
    const float norm = sqrtf(block_sum(squares, shared_floats()));
    if (blockIdx.x == 0 && threadIdx.x == 0) *norm_out = norm;
    return norm;
}

// `gain` is one minus a beta.
struct Step {
    float first_gain, beta2, second_gain, epsilon, decay, step_size, second_correction;

    DEVICE void operator()(const Float8& g, Float8& p, Float8& m, Float8& v) const {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            m[i] += first_gain * (g[i] - m[i]);
            v[i] = beta2 * v[i] + second_gain * g[i] * g[i];
            p[i] = p[i] * decay - step_size * m[i] / (sqrtf(v[i]) / second_correction + epsilon);
        }
    }
};

// On the same grid as `gradient_squares`.
KERNEL(256) adamw(float* parameters, float* gradients, float* first_moment, float* second_moment,
                  const float* partials, float* norm_out, float unscale, float max_norm, float first_gain,
                  float beta2, float second_gain, float epsilon, float decay, float step_size,
                  float second_correction, int chunks) {
    begin_kernel();
    const float norm = total_norm(partials, norm_out), clip = fminf(1.0f, max_norm / (norm + 1e-6f));
    const Step step{first_gain, beta2, second_gain, epsilon, decay, step_size, second_correction};

    for (i64 chunk = blockIdx.x * blockDim.x + threadIdx.x; chunk < chunks; chunk += gridDim.x * blockDim.x) {
        const i64 at = 8 * chunk;
        if (norm < infinity()) {
            const Float8 g = load8(gradients + at) * unscale * clip;
            Float8 p = load8(parameters + at), m = load8(first_moment + at), v = load8(second_moment + at);
            step(g, p, m, v);
            store8(parameters + at, p);
            store8(first_moment + at, m);
            store8(second_moment + at, v);
        }
        store8(gradients + at, Float8{});
    }
}

// A moment in `MomentFormat::Blockwise`. A warp takes one of its blocks, a chunk a lane.
struct Blockwise {
    u32* words;
    // The 256 values of its codes.
    const float* book;
    i64 chunks;

    DEVICE float& scale(i64 chunk) const { return reinterpret_cast<float*>(words)[2 * chunks + chunk / WARP]; }

    DEVICE Float8 load(i64 chunk) const {
        const u32 codes[2] = {words[2 * chunk], words[2 * chunk + 1]};
        Float8 values;
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = book[codes[i / 4] >> 8 * (i % 4) & 255];
        return values * scale(chunk);
    }

    // The whole warp calls, with zeros past the last chunk.
    DEVICE void store(i64 chunk, const Float8& values) const {
        float largest = 0.0f;
#pragma unroll
        for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(values[i]));
        largest = warp_max(largest);
        if (chunk >= chunks) return;
        const Float8 units = values * (1.0f / fmaxf(largest, 1e-38f));
        u32 codes[2] = {};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            u32 code = 0;
#pragma unroll
            for (int half = 128; half > 0; half /= 2) {
                if (0.5f * (book[code + half - 1] + book[code + half]) < units[i]) code += half;
            }
            codes[i / 4] |= code << 8 * (i % 4);
        }
        words[2 * chunk] = codes[0];
        words[2 * chunk + 1] = codes[1];
        if (lane_id() == 0) scale(chunk) = largest;
    }
};

// The same with 8-bit moments. `books` holds the values of the first's codes, then of the second's.
KERNEL(256) adamw_8bit(float* parameters, float* gradients, u32* first_moment, u32* second_moment,
                       const float* partials, float* norm_out, float unscale, float max_norm, float first_gain,
                       float beta2, float second_gain, float epsilon, float decay, float step_size,
                       float second_correction, int chunks, const float* books) {
    begin_kernel();
    // The barrier within `total_norm` shares these.
    float* const near_books = shared_floats() + WARP;
    for (int i = threadIdx.x; i < 512; i += blockDim.x) near_books[i] = books[i];
    const float norm = total_norm(partials, norm_out), clip = fminf(1.0f, max_norm / (norm + 1e-6f));
    const Step step{first_gain, beta2, second_gain, epsilon, decay, step_size, second_correction};
    const Blockwise first{first_moment, near_books, chunks}, second{second_moment, near_books + 256, chunks};

    for (i64 chunk = blockIdx.x * blockDim.x + threadIdx.x; chunk - lane_id() < chunks;
         chunk += gridDim.x * blockDim.x) {
        const i64 at = 8 * chunk;
        if (norm < infinity()) {
            Float8 m{}, v{};
            if (chunk < chunks) {
                Float8 p = load8(parameters + at);
                m = first.load(chunk);
                v = second.load(chunk);
                step(load8(gradients + at) * unscale * clip, p, m, v);
                store8(parameters + at, p);
            }
            // Every lane has read the old scales before the first writes the new.
            sync_warp();
            first.store(chunk, m);
            second.store(chunk, v);
        }
        if (chunk < chunks) store8(gradients + at, Float8{});
    }
}
