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
#define NATIVE_SQRT(x) _mm256_sqrt_ps(x)
#define NATIVE_EXTEND(x) _mm256_cvtepu16_epi32((__m128i)(x))
#define NATIVE_FROM_FLOAT16(x) _mm256_cvtph_ps((__m128i)(x))
#define NATIVE_TO_FLOAT16(x) _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)

BS_BEGIN_TARGET("avx2,fma,f16c")
#include "backends/cpu/kernels/table.h"
BS_END_TARGET
#endif
