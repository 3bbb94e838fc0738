/* Element types, and conversion of host data to and from float32. */
#ifndef BS_BASE_DTYPE_H
#define BS_BASE_DTYPE_H

#include <stdbool.h>
#include <stdint.h>

#include "base/quantized_rows.h"

typedef enum {
    BS_FLOAT32,
    BS_FLOAT64,
    BS_FLOAT16,
    BS_BFLOAT16,
    BS_FLOAT8_E4M3,
    BS_FLOAT8_E5M2,
    BS_INT8,
    BS_INT16,
    BS_INT32,
    BS_INT64,
    BS_UINT8,
    BS_UINT16,
    BS_UINT32,
    BS_UINT64,
    BS_BOOL,
    BS_PLAIN_DTYPE_COUNT,
    /* The quantized types, which only frozen weights have. See base/quantized_rows.h. */
    BS_NF4 = BS_PLAIN_DTYPE_COUNT,
    BS_FP4,
    BS_SCALED_INT8,
    BS_DTYPE_COUNT
} bs_dtype;

static inline bool bs_dtype_is_quantized(bs_dtype dtype) {
    return dtype >= BS_NF4;
}

/* The size of an element. It is 0 for a quantized type, in which only a whole row has a size. */
int64_t bs_dtype_bytes(bs_dtype dtype);

/* Where the scales and the phase lie in a row of a quantized type. */
bs_row_layout bs_quantized_layout(bs_dtype dtype, int64_t width);

int64_t bs_row_bytes(bs_dtype dtype, int64_t width);

/* NumPy's and PyTorch's name for the type, such as "bfloat16"; or bitsandbytes' name. */
const char *bs_dtype_name(bs_dtype dtype);

static inline bool bs_dtype_is_float(bs_dtype dtype) {
    return dtype <= BS_FLOAT8_E5M2;
}

/* Converts `count` elements of `in`, which has a float type and need not be aligned. */
void bs_convert_to_float32(float *out, const void *in, bs_dtype dtype, int64_t count);

/* Rounds `count` elements to float16 or bfloat16, to nearest with ties to even. */
void bs_convert_to_16_bits(uint16_t *out, const float *in, bs_dtype dtype, int64_t count);

#endif
