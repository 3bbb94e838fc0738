/* Defines the NATIVE_ macros of kernels/ for AVX-512. Include it inside BS_BEGIN_TARGET. */
#ifndef BS_BACKENDS_CPU_AVX512_H
#define BS_BACKENDS_CPU_AVX512_H

#include <immintrin.h>

#define LANES 16
#define TILE_VECTORS 4
#define NATIVE_FMA(a, b, c) _mm512_fmadd_ps(a, b, c)
#define NATIVE_MAX(a, b) _mm512_max_ps(a, b)
#define NATIVE_SQRT(x) _mm512_sqrt_ps(x)
#define NATIVE_EXTEND(x) _mm512_cvtepu16_epi32((__m256i)(x))
#define NATIVE_FROM_FLOAT16(x) _mm512_cvtph_ps((__m256i)(x))
#define NATIVE_TO_FLOAT16(x) _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)
#define NATIVE_REPEAT_FOUR(from) _mm512_broadcast_f32x4(_mm_loadu_ps(from))
#define NATIVE_REPEAT_EIGHT(from)                                                                  \
    _mm512_broadcast_i64x4(_mm256_loadu_si256((const __m256i *)(from)))
#define NATIVE_LOOK_UP(table, indices) _mm512_permutexvar_ps((__m512i)(indices), table)
#define NATIVE_EXTEND_BYTES(from) _mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)(from)))
#define FIRST_LANES(count) ((count) > 0 ? (1U << (count)) - 1 : 0)
#define NATIVE_LOAD_PART(from, count, filler) _mm512_mask_loadu_ps(filler, FIRST_LANES(count), from)
#define NATIVE_STORE_PART(to, count, value) _mm512_mask_storeu_ps(to, FIRST_LANES(count), value)
#define NATIVE_TRANSPOSE(rows) transpose_sixteen((__m512 *)(rows))
#define NATIVE_SUM_QUADS(a, b, c, d) sum_quads(a, b, c, d)

static inline __attribute__((always_inline)) __m512 sum_quads(__m512 a, __m512 b, __m512 c,
                                                              __m512 d) {
    const __m512 first = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
    const __m512 second = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
    return _mm512_shuffle_ps(first, second, 0x44) + _mm512_shuffle_ps(first, second, 0xee);
}

/* Interleaves single elements, then pairs, and then twice groups of four. */
static inline __attribute__((always_inline)) void transpose_sixteen(__m512 *rows) {
    __m512 mixed[16];
#pragma GCC unroll 8
    for (int i = 0; i < 16; i += 2) {
        mixed[i] = _mm512_unpacklo_ps(rows[i], rows[i + 1]);
        mixed[i + 1] = _mm512_unpackhi_ps(rows[i], rows[i + 1]);
    }
#pragma GCC unroll 8
    for (int i = 0; i < 16; i += 2) {
        const int from = (i & 12) + (i & 2) / 2;
        rows[i] = _mm512_shuffle_ps(mixed[from], mixed[from + 2], 0x44);
        rows[i + 1] = _mm512_shuffle_ps(mixed[from], mixed[from + 2], 0xee);
    }
#pragma GCC unroll 8
    for (int pair = 0; pair < 8; pair++) {
        const int i = pair / 4 * 8 + pair % 4;
        mixed[i] = _mm512_shuffle_f32x4(rows[i], rows[i + 4], 0x88);
        mixed[i + 4] = _mm512_shuffle_f32x4(rows[i], rows[i + 4], 0xdd);
    }
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) {
        rows[i] = _mm512_shuffle_f32x4(mixed[i], mixed[i + 8], 0x88);
        rows[i + 8] = _mm512_shuffle_f32x4(mixed[i], mixed[i + 8], 0xdd);
    }
}

#endif
