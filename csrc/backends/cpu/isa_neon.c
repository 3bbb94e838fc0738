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
#define NATIVE_EXTEND_BYTES(from) vmovl_s16(vget_low_s16(vmovl_s8(vld1_s8((const int8_t *)(from)))))
#define NATIVE_LOOK_UP_BYTES(table, at) vqtbl1q_u8(table, at)
#define NATIVE_ZIP_BYTES(a, b, high) ((high) ? vzip2q_u8(a, b) : vzip1q_u8(a, b))
#define NATIVE_ZIP_HALVES(a, b, high)                                                              \
    ((high) ? vzip2q_u16((uint16x8_t)(a), (uint16x8_t)(b))                                         \
            : vzip1q_u16((uint16x8_t)(a), (uint16x8_t)(b)))
#define NATIVE_DOT_PAIRS(a, b, sum) dot_pairs(a, b, sum)

/* Not the intrinsic, whose target would let the compiler use Armv8.6 in every kernel. */
static inline __attribute__((always_inline)) float32x4_t dot_pairs(uint32x4_t a, uint32x4_t b,
                                                                   float32x4_t sum) {
    __asm__(".arch armv8.2-a+bf16\n\tbfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
}

#include "backends/cpu/kernels/table.h"
#endif
