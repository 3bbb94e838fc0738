/* Host versions of the functions in csrc/backends/cuda/kernels/instructions.cuh. */
#ifndef SIMULATED_CUDA_INSTRUCTIONS_H
#define SIMULATED_CUDA_INSTRUCTIONS_H

#include <float.h>

#include "rounding.h"

/* compile.py defines it. An instruction that the target lacks traps. */
#ifndef SIMULATED_CUDA_TARGET
#define SIMULATED_CUDA_TARGET 80
#endif
constexpr int architecture = SIMULATED_CUDA_TARGET;

__attribute__((noinline)) inline float from_float16(unsigned short bits) {
    return simulated::float16_to_float(bits);
}

__attribute__((noinline)) inline unsigned to_float16_pair(float low, float high) {
    return simulated::round_to_float16(low) | unsigned{simulated::round_to_float16(high)} << 16;
}

__attribute__((noinline)) inline unsigned to_bfloat16_pair(float low, float high) {
    return simulated::round_to_bfloat16(low) | unsigned{simulated::round_to_bfloat16(high)} << 16;
}

namespace simulated {
inline float flushed(float value) {
    return fabsf(value) < FLT_MIN ? 0.0F : value;
}
} // namespace simulated

inline float quick_reciprocal(float x) {
    return simulated::flushed(1.0F / simulated::flushed(x));
}

inline float quick_exp2(float x) {
    return simulated::flushed(exp2f(x));
}

inline float look_up(const float *table, unsigned offsets, int index) {
    const unsigned offset = offsets >> 8 * index & 0xff;
    if (reinterpret_cast<uintptr_t>(table) % 256 != 0 || offset % 4 != 0) __builtin_trap();
    return table[offset / 4];
}

namespace simulated {

/* A copy that is under way. Its destination holds NaN until its thread waits for it. */
struct Copy {
    void *to;
    unsigned char data[16];
    size_t bytes;
};

struct Copies {
    Copy started[24];
    int count;
};

static Copies copies[1024];

} // namespace simulated

template <int bytes>
__attribute__((noinline)) void start_copy(void *to, const void *from, bool present) {
    simulated::Copies &own = simulated::copies[threadIdx.x];
    const auto addresses = reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from);
    if (architecture < 80 || addresses % bytes != 0) __builtin_trap();
    simulated::Copy &copy = own.started[own.count++] = {to, {}, bytes};
    memset(to, 0xff, bytes);
    if (present) memcpy(copy.data, from, bytes);
}

inline void finish_copies() {
    if (architecture < 80) __builtin_trap();
    simulated::Copies &own = simulated::copies[threadIdx.x];
    for (; own.count > 0; own.count--) {
        const simulated::Copy &copy = own.started[own.count - 1];
        memcpy(copy.to, copy.data, copy.bytes);
    }
}

template <bool transposed>
__attribute__((noinline)) void load_squares(unsigned (&squares)[4], const void *row) {
    simulated::Offer offer;
    if (reinterpret_cast<uintptr_t>(row) % 16 != 0) __builtin_trap();
    memcpy(offer.halves, row, 16);
    const simulated::Offer *rows = simulated::machine->exchange(~0U, offer);
    const unsigned r = threadIdx.x % 32 / 4, c = threadIdx.x % 4 * 2;
    for (unsigned square = 0; square < 4; square++) {
        const auto element = [&](unsigned i, unsigned j) -> unsigned {
            return transposed ? rows[8 * square + j].halves[i] : rows[8 * square + i].halves[j];
        };
        squares[square] = element(r, c) | element(r, c + 1) << 16;
    }
}

template <bool float16>
__attribute__((noinline)) void multiply_add_16(float (&sums)[4], const unsigned (&a)[4],
                                               unsigned b0, unsigned b1) {
    if (architecture < 80) __builtin_trap();
    /* A lane offers its four elements of each of a's two rows, and of b's one. */
    const unsigned pairs[] = {a[0], a[2], a[1], a[3], b0, b1};
    simulated::Offer offer;
    for (unsigned i = 0; i < 12; i++) {
        const uint16_t bits = pairs[i / 2] >> i % 2 * 16;
        offer.floats[i] =
            float16 ? simulated::float16_to_float(bits) : simulated::bfloat16_to_float(bits);
    }
    const simulated::Offer *lanes = simulated::machine->exchange(~0U, offer);
    const unsigned r = threadIdx.x % 32 / 4, c = threadIdx.x % 4 * 2;
    for (unsigned i = 0; i < 4; i++) {
        float sum = sums[i];
        for (unsigned k = 0; k < 16; k++) {
            sum += lanes[4 * r + k / 4].floats[i / 2 * 4 + k % 4] *
                   lanes[4 * (c + i % 2) + k / 4].floats[8 + k % 4];
        }
        sums[i] = sum;
    }
}

__attribute__((noinline)) inline void multiply_add_8(float (&sums)[4], unsigned a0, unsigned a1,
                                                     unsigned b) {
    /* A lane offers its two elements of each of a's two rows, and of b's one. */
    const unsigned pairs[] = {a0, a1, b};
    simulated::Offer offer;
    for (unsigned i = 0; i < 6; i++)
        offer.floats[i] = simulated::float16_to_float(pairs[i / 2] >> i % 2 * 16);
    const simulated::Offer *lanes = simulated::machine->exchange(~0U, offer);
    const unsigned r = threadIdx.x % 32 / 4, c = threadIdx.x % 4 * 2;
    for (unsigned i = 0; i < 4; i++) {
        for (unsigned k = 0; k < 8; k++) {
            sums[i] += lanes[4 * r + k / 2].floats[i / 2 * 2 + k % 2] *
                       lanes[4 * (c + i % 2) + k / 2].floats[4 + k % 2];
        }
    }
}

#endif
