/* Loads and stores of vectors whose type in memory may be float16 or bfloat16.
 *
 * The including file may name its instructions: NATIVE_FROM_FLOAT16 and NATIVE_TO_FLOAT16, and
 * NATIVE_EXTEND, which pads 16-bit lanes with zeros. The portable fallbacks give the same numbers,
 * even on a thread that treats denormals as zero. */
#ifndef BS_BACKENDS_CPU_KERNELS_HALF_H
#define BS_BACKENDS_CPU_KERNELS_HALF_H

#include "backends/cpu/kernels/vector.h"
#include "base/dtype.h"

typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

/* Calls function(arguments..., dtype) with the type as a constant, so that its loops do not test
 * it. */
#define WITH_CONSTANT_DTYPE(dtype, function, ...)                                                  \
    ((dtype) == BS_FLOAT16    ? function(__VA_ARGS__, BS_FLOAT16)                                  \
     : (dtype) == BS_BFLOAT16 ? function(__VA_ARGS__, BS_BFLOAT16)                                 \
                              : function(__VA_ARGS__, BS_FLOAT32))

INLINE bits bits_select(mask condition, bits if_true, bits if_false) {
    return (bits)vec_select(condition, (vec)if_true, (vec)if_false);
}

INLINE bits extend(halves x) {
#ifdef NATIVE_EXTEND
    return (bits)NATIVE_EXTEND(x);
#else
    return __builtin_convertvector(x, bits);
#endif
}

/* Drops the lowest bits, rounding to nearest with ties to even. */
INLINE bits round_off(bits x, unsigned dropped) {
    return (x + ((1U << (dropped - 1)) - 1) + (x >> dropped & 1U)) >> dropped;
}

INLINE mask is_nan(vec x) {
    return ((mask)x & 0x7fffffff) > 0x7f800000;
}

INLINE vec from_bfloat16(halves x) {
    return (vec)(extend(x) << 16);
}

/* The result is in each lane's low half. */
INLINE bits round_to_bfloat16(vec x) {
    const bits quiet = (bits)x >> 16 | 0x40U; /* rounding could carry a NaN into infinity or zero */
    return bits_select(is_nan(x), quiet, round_off((bits)x, 16));
}

INLINE halves to_bfloat16(vec x) {
    return __builtin_convertvector(round_to_bfloat16(x), halves);
}

INLINE vec from_float16(halves x) {
#ifdef NATIVE_FROM_FLOAT16
    return NATIVE_FROM_FLOAT16(x);
#else
    const bits whole = extend(x);
    const mask size = (mask)whole & 0x7fff;
    const mask normal = ((size << 13) + ((127 - 15) << 23)) | ((size >= 0x7c00) & 0x7f800000);
    const vec subnormal = __builtin_convertvector(size, vec) * 0x1p-24F;
    return (vec)((bits)vec_select(size < 0x0400, subnormal, (vec)normal) | (whole & 0x8000U) << 16);
#endif
}

INLINE halves to_float16(vec x) {
#ifdef NATIVE_TO_FLOAT16
    return (halves)NATIVE_TO_FLOAT16(x);
#else
    const vec size = (vec)((bits)x & 0x7fffffffU);
    const bits normal = round_off((bits)size - ((127U - 15U) << 23), 13);
    /* Near 0.5, the spacing of float32 equals float16's smallest subnormal. */
    const bits subnormal = (bits)(size + 0.5F) - (bits)vec_all(0.5F);
    const bits beyond = 0x7c00U | ((bits)is_nan(x) & 0x0200U);
    const bits magnitude =
        bits_select(size < 65520.0F, bits_select(size < 0x1p-14F, subnormal, normal), beyond);
    return __builtin_convertvector(magnitude | ((bits)x >> 16 & 0x8000U), halves);
#endif
}

INLINE const void *element_address(const void *data, int64_t index, bs_dtype dtype) {
    return (const char *)data + index * (dtype == BS_FLOAT32 ? 4 : 2);
}

/* Like vec_load, from element `index` of an array of `dtype`. */
INLINE vec vec_load_as(const void *data, int64_t index, int64_t left, bs_dtype dtype) {
    if (dtype == BS_FLOAT32) return vec_load((const float *)data + index, left);
    const uint16_t *from = (const uint16_t *)data + index;
    halves stored;
    if (__builtin_expect(left >= LANES, 1)) {
        memcpy(&stored, from, sizeof stored);
    } else {
        halves part = {0};
        for (int lane = 0; lane < left; lane++) part[lane] = from[lane];
        stored = part;
    }
    return dtype == BS_FLOAT16 ? from_float16(stored) : from_bfloat16(stored);
}

/* Like vec_store, to element `index` of an array of `dtype`. */
INLINE void vec_store_as(void *data, int64_t index, vec value, int64_t left, bs_dtype dtype) {
    if (dtype == BS_FLOAT32) {
        vec_store((float *)data + index, value, left);
        return;
    }
    uint16_t *to = (uint16_t *)data + index;
    const halves rounded = dtype == BS_FLOAT16 ? to_float16(value) : to_bfloat16(value);
    if (__builtin_expect(left >= LANES, 1))
        memcpy(to, &rounded, sizeof rounded);
    else
        for (int lane = 0; lane < left; lane++) to[lane] = rounded[lane];
}

#endif
