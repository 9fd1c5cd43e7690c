// The host twin of the CUDA back end's cu/ptx.cuh, which documents each of these.
#pragma once
#include "emulator.h"

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

#define DEVICE __attribute__((always_inline)) inline
#define ASK(kind, ...) emulator::ask({emulator::Kind::kind, __VA_ARGS__})

// KERNEL files its launch bound under a number, and the begin_kernel() that follows looks it up.
template <int KERNEL> constexpr u32 most_threads = 0;
constexpr u32 first_bound(u32 threads, u32 = 0) { return threads; }
#define KERNEL(...) template <> constexpr u32 most_threads<__COUNTER__> = first_bound(__VA_ARGS__); extern "C" void
#define begin_kernel() ASK(Begin, {most_threads<__COUNTER__ - 1>})

#define threadIdx (emulator::context()->thread)
#define blockIdx (emulator::context()->block)
#define blockDim (emulator::context()->block_size)
#define gridDim (emulator::context()->grid_size)

extern "C" {
float fmaf(float, float, float), fmaxf(float, float), fminf(float, float), fabsf(float), sqrtf(float);
float expf(float), logf(float), exp2f(float), log2f(float), erff(float);
}

DEVICE u8* shared_memory() { return emulator::context()->shared_memory; }

DEVICE void sync_block() { ASK(SyncBlock); }
DEVICE void sync_warp() { ASK(SyncWarp); }

DEVICE u32 shuffle(u32 value, int lane) { return ASK(Shuffle, {value, u32(lane)}).words[0]; }
DEVICE u32 shuffle_xor(u32 value, int mask) { return shuffle(value, int(threadIdx.x) ^ mask); }
DEVICE u32 ballot(bool vote) { return ASK(Ballot, {vote}).words[0]; }
DEVICE int lowest_bit(u32 bits) { return __builtin_ffs(bits) - 1; }

DEVICE u32 float_bits(float value) { return __builtin_bit_cast(u32, value); }
DEVICE float bits_float(u32 bits) { return __builtin_bit_cast(float, bits); }

DEVICE float flush_denormal(float x) { return fabsf(x) < __FLT_MIN__ ? 0.0f * x : x; }
DEVICE float fast_exp2(float x) { return flush_denormal(exp2f(x)); }
DEVICE float fast_reciprocal(float x) { return flush_denormal(1.0f / flush_denormal(x)); }
DEVICE float fast_rsqrt(float x) { return 1.0f / sqrtf(flush_denormal(x)); }

DEVICE float f16_to_float(u16 bits) { return bits_float(ASK(WidenF16, {bits}).words[0]); }
DEVICE u32 pack_f16(float low, float high) { return ASK(PackF16, {float_bits(low), float_bits(high)}).words[0]; }
#if SM >= 80
DEVICE u32 pack_bf16(float low, float high) { return ASK(PackBf16, {float_bits(low), float_bits(high)}).words[0]; }
#endif
#if SM >= 89
DEVICE u16 pack_e4m3(float low, float high) { return ASK(PackE4m3, {float_bits(low), float_bits(high)}).words[0]; }
#endif

template <class T> DEVICE void receive(T (&to)[4], emulator::Reply reply) {
    for (int i = 0; i < 4; ++i) to[i] = __builtin_bit_cast(T, reply.words[i]);
}

DEVICE void ldmatrix(u32 (&to)[4], const void* row) { receive(to, ASK(LoadMatrices, {}, {row})); }
DEVICE void ldmatrix_transposed(u32 (&to)[4], const void* row) { receive(to, ASK(LoadMatricesTransposed, {}, {row})); }

#define ACCUMULATOR(c) float_bits(c[0]), float_bits(c[1]), float_bits(c[2]), float_bits(c[3])
DEVICE void mma_m16n8k8_f16(float (&c)[4], u32 a0, u32 a1, u32 b0) {
    receive(c, ASK(MmaK8F16, {ACCUMULATOR(c), a0, a1, 0, 0, b0}));
}
#if SM >= 80
DEVICE void mma_m16n8k16_f16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    receive(c, ASK(MmaK16F16, {ACCUMULATOR(c), a[0], a[1], a[2], a[3], b0, b1}));
}
DEVICE void mma_m16n8k16_bf16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    receive(c, ASK(MmaK16Bf16, {ACCUMULATOR(c), a[0], a[1], a[2], a[3], b0, b1}));
}

DEVICE void cp_async(void* to, const void* from, bool valid) { ASK(CopyAsync, {16, valid}, {to, from}); }
DEVICE void cp_async4(void* to, const void* from, bool valid) { ASK(CopyAsync, {4, valid}, {to, from}); }
DEVICE void cp_async_commit() { ASK(CommitCopies); }
template <int PENDING> DEVICE void cp_async_wait() { ASK(AwaitCopies, {PENDING}); }
#endif

#if WARPGROUPS
#include "warpgroups.h"
#endif
