/* The kernels for AVX-512: 32 registers of 16 floats. */
#include "backends/cpu/isa.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#define ISA_SYMBOL bs_isa_avx512
#define ISA_NAME "avx512"
#define ISA_FLOPS 90e9
#define NATIVE_DOT_PAIRS(a, b, sum) dot_pairs((__m512i)(a), (__m512i)(b), sum)
#define NATIVE_ROUND_PAIRS(first, second) round_pairs(first, second)

BS_BEGIN_TARGET("avx512f")
#include "backends/cpu/avx512.h"

/* These are not the intrinsics, whose target would let the compiler use AVX512-BF16 in every
 * kernel. */
static inline __attribute__((always_inline)) __m512 dot_pairs(__m512i a, __m512i b, __m512 sum) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

static inline __attribute__((always_inline)) __m512 round_pairs(__m512 first, __m512 second) {
    __m512 pairs;
    __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first), "v"(second));
    return pairs;
}

#include "backends/cpu/kernels/table.h"
BS_END_TARGET
#endif
