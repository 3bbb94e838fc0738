/* The kernels for AVX2: 16 registers of 8 floats. */
#include "backends/cpu/isa.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#define ISA_SYMBOL bs_isa_avx2
#define ISA_NAME "avx2"
#define ISA_FLOPS 60e9
#define LANES 8
#define TILE_VECTORS 2
#define NATIVE_FMA(a, b, c) _mm256_fmadd_ps(a, b, c)
#define NATIVE_MAX(a, b) _mm256_max_ps(a, b)
#define NATIVE_SQRT(x) _mm256_sqrt_ps(x)
#define NATIVE_EXTEND(x) _mm256_cvtepu16_epi32((__m128i)(x))
#define NATIVE_FROM_FLOAT16(x) _mm256_cvtph_ps((__m128i)(x))
#define NATIVE_TO_FLOAT16(x) _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)
#define NATIVE_TRANSPOSE(rows) transpose_eight((__m256 *)(rows))
#define NATIVE_REPEAT_FOUR(from) _mm256_broadcast_ps((const __m128 *)(from))
#define NATIVE_EXTEND_BYTES(from) _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)(from)))
#define NATIVE_LOOK_UP_BYTES(table, at)                                                            \
    (byte_vec) _mm256_shuffle_epi8((__m256i)(table), (__m256i)(at))
#define ZIP(unit, a, b, high)                                                                      \
    (byte_vec)((high) ? _mm256_unpackhi_##unit((__m256i)(a), (__m256i)(b))                         \
                      : _mm256_unpacklo_##unit((__m256i)(a), (__m256i)(b)))
#define NATIVE_ZIP_BYTES(a, b, high) ZIP(epi8, a, b, high)
#define NATIVE_ZIP_HALVES(a, b, high) ZIP(epi16, a, b, high)
#define NATIVE_SUM_QUADS(a, b, c, d) _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d))

BS_BEGIN_TARGET("avx2,fma,f16c")

/* Interleaves single elements, then pairs, then halves. */
static inline __attribute__((always_inline)) void transpose_eight(__m256 *rows) {
    __m256 twos[8], fours[8];
#pragma GCC unroll 4
    for (int i = 0; i < 8; i += 2) {
        twos[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        twos[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 8; i += 2) {
        const int from = (i & 4) + (i & 2) / 2;
        fours[i] = _mm256_shuffle_ps(twos[from], twos[from + 2], 0x44);
        fours[i + 1] = _mm256_shuffle_ps(twos[from], twos[from + 2], 0xee);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
    }
}

#include "backends/cpu/kernels/table.h"
BS_END_TARGET
#endif
