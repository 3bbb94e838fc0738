/* Wrappers for the PTX instructions that C++ cannot express. They are the only code that the
 * simulated CUDA does not run: it has portable versions in tests/simulated_cuda/instructions.h. */
#ifndef BS_BACKENDS_CUDA_KERNELS_INSTRUCTIONS_CUH
#define BS_BACKENDS_CUDA_KERNELS_INSTRUCTIONS_CUH

#ifdef __CUDA_ARCH__

constexpr int architecture = __CUDA_ARCH__ / 10; /* 90 for sm_90 */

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

__device__ __forceinline__ unsigned shared_address(const void *data) {
    return static_cast<unsigned>(__cvta_generic_to_shared(data));
}

/* The float at an offset in a table in shared memory, which starts on a multiple of 256 bytes. The
 * offset is byte `index` of `offsets`, and one instruction makes it the address's last byte. */
__device__ __forceinline__ float look_up(const float *table, unsigned offsets, int index) {
    const unsigned address = __byte_perm(offsets, shared_address(table), 0x7650 + index);
    return *static_cast<const float *>(__cvta_shared_to_generic(address));
}

/* From sm_80 on. Starts to copy 4 or 16 aligned bytes from global to shared memory; or unless
 * `present`, to write zeros without reading. */
template <int bytes>
__device__ __forceinline__ void start_copy(void *to, const void *from, bool present) {
    if constexpr (bytes == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :
                     : "r"(shared_address(to)), "l"(from), "r"(present ? 16 : 0)
                     : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                     :
                     : "r"(shared_address(to)), "l"(from), "r"(present ? 4 : 0)
                     : "memory");
    }
}

/* Waits for this thread's copies. */
__device__ __forceinline__ void finish_copies() {
    asm volatile("cp.async.wait_all;" : : : "memory");
}

/* From sm_75 on. The whole warp loads four 8 × 8 squares of 16-bit elements from shared memory, in
 * the layout of fragments.cuh. Lane 8 s + r gives the address of row r of square s. */
template <bool transposed>
__device__ __forceinline__ void load_squares(unsigned (&squares)[4], const void *row) {
#define BS_LOAD_SQUARES(order)                                                                     \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];"       \
                 : "=r"(squares[0]), "=r"(squares[1]), "=r"(squares[2]), "=r"(squares[3])          \
                 : "r"(shared_address(row)))
    if constexpr (transposed) {
        BS_LOAD_SQUARES(".trans");
    } else {
        BS_LOAD_SQUARES("");
    }
}

/* From sm_80 on. For the whole warp, sums [16, 8] += a [16, 16] bᵀ, where b is [8, 16]. The 8 × 8
 * squares of each matrix are in column-major order. */
template <bool float16>
__device__ __forceinline__ void multiply_add_16(float (&sums)[4], const unsigned (&a)[4],
                                                unsigned b0, unsigned b1) {
#define BS_MULTIPLY_ADD(types)                                                                     \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32 "                            \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                      \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (float16) {
        BS_MULTIPLY_ADD("f16.f16");
    } else {
        BS_MULTIPLY_ADD("bf16.bf16");
    }
}

/* From sm_75 on. The same in float16, where a is [16, 8] and b is [8, 8]. */
__device__ __forceinline__ void multiply_add_8(float (&sums)[4], unsigned a0, unsigned a1,
                                               unsigned b) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a0), "r"(a1), "r"(b));
}

#endif
#endif
