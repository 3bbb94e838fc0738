/* The table of element types, and scalar conversions between float formats. */
#include "base/dtype.h"

#include <math.h>
#include <string.h>

#include "base/sizes.h"

static const struct {
    const char *name;
    int bytes;
} dtypes[BS_DTYPE_COUNT] = {
    [BS_FLOAT32] = {"float32", 4},
    [BS_FLOAT64] = {"float64", 8},
    [BS_FLOAT16] = {"float16", 2},
    [BS_BFLOAT16] = {"bfloat16", 2},
    [BS_FLOAT8_E4M3] = {"float8_e4m3fn", 1},
    [BS_FLOAT8_E5M2] = {"float8_e5m2", 1},
    [BS_INT8] = {"int8", 1},
    [BS_INT16] = {"int16", 2},
    [BS_INT32] = {"int32", 4},
    [BS_INT64] = {"int64", 8},
    [BS_UINT8] = {"uint8", 1},
    [BS_UINT16] = {"uint16", 2},
    [BS_UINT32] = {"uint32", 4},
    [BS_UINT64] = {"uint64", 8},
    [BS_BOOL] = {"bool", 1},
    [BS_NF4] = {"nf4", 0},
    [BS_FP4] = {"fp4", 0},
    [BS_SCALED_INT8] = {"int8", 0},
};

int64_t bs_dtype_bytes(bs_dtype dtype) {
    return dtypes[dtype].bytes;
}

bs_row_layout bs_quantized_layout(bs_dtype dtype, int64_t width) {
    return dtype == BS_SCALED_INT8 ? bs_int8_layout(width) : bs_4_bit_layout(width);
}

int64_t bs_row_bytes(bs_dtype dtype, int64_t width) {
    if (!bs_dtype_is_quantized(dtype)) return bs_size_multiply(width, dtypes[dtype].bytes);
    return bs_quantized_layout(dtype, width).bytes;
}

const char *bs_dtype_name(bs_dtype dtype) {
    return dtypes[dtype].name;
}

static float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static uint32_t load16(const unsigned char *bytes) {
    uint16_t bits;
    memcpy(&bits, bytes, sizeof bits);
    return bits;
}

static uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Unlike a branch, this lets the compiler vectorize a loop of conversions. */
static uint32_t choose(bool condition, uint32_t if_true, uint32_t if_false) {
    return if_false ^ ((if_true ^ if_false) & -(uint32_t)condition);
}

static inline float from_float16(uint32_t bits) {
    const int32_t size = (int32_t)(bits & 0x7fffU);
    const uint32_t normal = ((uint32_t)size << 13) + ((127U - 15U) << 23);
    const uint32_t finite = choose(size < 0x0400, bits_of((float)size * 0x1p-24F), normal);
    const uint32_t beyond = choose(size == 0x7c00, bits_of(INFINITY), bits_of(NAN));
    return from_bits(choose(size < 0x7c00, finite, beyond) | (bits & 0x8000U) << 16);
}

/* Shifted into a float16's fields, an E4M3 number is off only by the exponents' biases. */
static float from_float8_e4m3(uint32_t bits) {
    if ((bits & 0x7fU) == 0x7fU) return NAN;
    return 256.0F * from_float16((bits & 0x80U) << 8 | (bits & 0x7fU) << 7);
}

static float from_float64(const unsigned char *bytes) {
    double value;
    memcpy(&value, bytes, sizeof value);
    return (float)value;
}

void bs_convert_to_float32(float *out, const void *in, bs_dtype dtype, int64_t count) {
    const unsigned char *bytes = in;
    switch (dtype) {
    case BS_FLOAT64:
        for (int64_t i = 0; i < count; i++) out[i] = from_float64(bytes + 8 * i);
        break;
    case BS_FLOAT16:
        for (int64_t i = 0; i < count; i++) out[i] = from_float16(load16(bytes + 2 * i));
        break;
    case BS_BFLOAT16:
        for (int64_t i = 0; i < count; i++) out[i] = from_bits(load16(bytes + 2 * i) << 16);
        break;
    case BS_FLOAT8_E4M3:
        for (int64_t i = 0; i < count; i++) out[i] = from_float8_e4m3(bytes[i]);
        break;
    case BS_FLOAT8_E5M2:
        for (int64_t i = 0; i < count; i++) out[i] = from_float16((uint32_t)bytes[i] << 8);
        break;
    default: memcpy(out, bytes, (size_t)count * sizeof *out);
    }
}

/* Drops the lowest bits, rounding to nearest with ties to even. */
static uint32_t round_off(uint32_t bits, unsigned dropped) {
    return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1U)) >> dropped;
}

static uint32_t to_bfloat16(float value) {
    return isnan(value) ? 0x7fc0U : round_off(bits_of(value), 16);
}

static uint32_t to_float16(float value) {
    const float size = fabsf(value);
    const uint32_t normal = round_off(bits_of(size) - ((127U - 15U) << 23), 13);
    /* Near 0.5, float32 has float16's smallest step. */
    const uint32_t subnormal = bits_of(size + 0.5F) - bits_of(0.5F);
    const uint32_t magnitude = choose(size < 65520.0F, choose(size < 0x1p-14F, subnormal, normal),
                                      choose(isnan(size), 0x7e00U, 0x7c00U));
    return (bits_of(value) >> 16 & 0x8000U) | magnitude;
}

void bs_convert_to_16_bits(uint16_t *out, const float *in, bs_dtype dtype, int64_t count) {
    if (dtype == BS_BFLOAT16)
        for (int64_t i = 0; i < count; i++) out[i] = (uint16_t)to_bfloat16(in[i]);
    else
        for (int64_t i = 0; i < count; i++) out[i] = (uint16_t)to_float16(in[i]);
}
