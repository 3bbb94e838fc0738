/* The kernels for AVX-512: 32 registers of 16 floats. */
#include "backends/cpu/isa.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#define ISA_SYMBOL bs_isa_avx512
#define ISA_NAME "avx512"
#define ISA_FLOPS 90e9
#define LANES 16
#define TILE_VECTORS 4
#define NATIVE_FMA(a, b, c) _mm512_fmadd_ps(a, b, c)
#define NATIVE_SQRT(x) _mm512_sqrt_ps(x)
#define NATIVE_EXTEND(x) _mm512_cvtepu16_epi32((__m256i)(x))
#define NATIVE_FROM_FLOAT16(x) _mm512_cvtph_ps((__m256i)(x))
#define NATIVE_TO_FLOAT16(x) _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)

BS_BEGIN_TARGET("avx512f")
#include "backends/cpu/kernels/table.h"
BS_END_TARGET
#endif
