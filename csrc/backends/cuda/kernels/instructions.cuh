/* Instructions that C++ has no words for, each in a function of its own. They are the only code
 * that the simulated CUDA does not run: it has a plain twin of each. */
#ifndef BS_BACKENDS_CUDA_KERNELS_INSTRUCTIONS_CUH
#define BS_BACKENDS_CUDA_KERNELS_INSTRUCTIONS_CUH

#ifdef __CUDA_ARCH__

__device__ __forceinline__ float from_float16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

/* These two round to nearest, and put `low` at the lower address. */
__device__ __forceinline__ unsigned to_float16_pair(float low, float high) {
    unsigned bits;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
#else
    asm("{ .reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
        : "=r"(bits)
        : "f"(low), "f"(high));
#endif
    return bits;
}

__device__ __forceinline__ unsigned to_bfloat16_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
    unsigned bits;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
    return bits;
#else
    const auto rounded = [](float value) {
        const unsigned bits = __float_as_uint(value);
        return value != value ? 0x7fffU : (bits + 0x7fffU + (bits >> 16 & 1)) >> 16;
    };
    return rounded(low) | rounded(high) << 16;
#endif
}

/* These two are within two units in the last place, and give 0 for a subnormal result. */
__device__ __forceinline__ float quick_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ __forceinline__ float quick_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

#endif
#endif
