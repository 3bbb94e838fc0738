/* Plain twins of the functions in csrc/backends/cuda/kernels/instructions.cuh. */
#ifndef SIMULATED_CUDA_INSTRUCTIONS_H
#define SIMULATED_CUDA_INSTRUCTIONS_H

#include <float.h>

#include "rounding.h"

__attribute__((noinline)) inline float from_float16(unsigned short bits) {
    return simulated::widen_float16(bits);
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

#endif
