/* Quantizes matrices on the host, as bitsandbytes does, and converts between its layout and ours.
 *
 * A matrix is *flat* in bitsandbytes' layout, and *packed* in that of base/quantized_rows.h. A flat
 * 4-bit matrix has two codes in each byte, the earlier in the high nibble, and a scale for each 64
 * codes. A flat int8 matrix has a byte for each weight, and a scale for each row.
 *
 * Large matrices are shared among all the cores that the calling thread may use. */
#ifndef BS_BASE_QUANTIZE_H
#define BS_BASE_QUANTIZE_H

#include "base/dtype.h"

typedef struct {
    bs_dtype dtype; /* a quantized type */
    int64_t rows, width;
    uint8_t *codes;
    float *scales;
} bs_flat_matrix;

int64_t bs_flat_code_bytes(const bs_flat_matrix *flat);
int64_t bs_flat_scale_count(const bs_flat_matrix *flat);

/* The 16 levels of a 4-bit type. */
const float *bs_levels(bs_dtype dtype);

/* Fills in `flat` from `values`, which have the float type `stored`. They are first rounded to the
 * float type `model`, as transformers does while it loads. A value that is not finite after that
 * leaves a scale that is not finite. */
void bs_quantize(const bs_flat_matrix *flat, const void *values, bs_dtype stored, bs_dtype model);

/* Rounds all of one 4-bit matrix's scales to the values that double quantization would store. */
void bs_round_scales(float *scales, int64_t count);

/* `packed` is aligned to 4 bytes, and has bs_row_bytes for each row. Its first row is the first of
 * its matrix, or a multiple of 64 rows after that. */
void bs_pack(void *packed, const bs_flat_matrix *flat);
void bs_unpack(const bs_flat_matrix *flat, const void *packed);

/* Decodes any packed rows into `out` [rows, width]. */
void bs_dequantize(float *out, const void *packed, bs_dtype dtype, int64_t rows, int64_t width);

#endif
