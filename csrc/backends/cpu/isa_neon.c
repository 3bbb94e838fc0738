/* The kernels for NEON: 32 registers of 4 floats. */
#include "backends/cpu/isa.h"

#ifdef __aarch64__
#include <arm_neon.h>
#include <math.h>
#include <string.h>

#define ISA_SYMBOL bs_isa_neon
#define ISA_NAME "neon"
#define ISA_FLOPS 40e9
#define LANES 4
#define TILE_VECTORS 4
#define NATIVE_FMA(a, b, c) vfmaq_f32(c, a, b)
#define NATIVE_SQRT(x) vsqrtq_f32(x)
#define NATIVE_EXTEND(x) vmovl_u16((uint16x4_t)(x))
#define NATIVE_FROM_FLOAT16(x) vcvt_f32_f16((float16x4_t)(x))
#define NATIVE_TO_FLOAT16(x) vcvt_f16_f32(x)

#include "backends/cpu/kernels/table.h"
#endif
