/* Conversion of matrices between float32 and the 16-bit types, and from the quantized types. */
#ifndef BS_BACKENDS_CPU_KERNELS_CONVERT_H
#define BS_BACKENDS_CPU_KERNELS_CONVERT_H

#include "backends/cpu/kernels/quantized.h"
#include "backends/cpu/share.h"

/* The rows of a panel lie too far apart for the hardware prefetcher to follow. */
enum { ROWS_AHEAD = 4 };

INLINE void convert_between(bs_matrix to, bs_matrix from, const bs_dtype to_dtype,
                            const bs_dtype from_dtype) {
    for (int64_t row = 0; row < to.rows; row++) {
        const int64_t source = row * from.stride, target = row * to.stride;
        const int64_t ahead = bs_min(row + ROWS_AHEAD, to.rows - 1) * from.stride;
        for (int64_t i = 0; i < to.width; i += LANES) {
            const int64_t left = to.width - i;
            __builtin_prefetch(element_address(from.data, ahead + i, from_dtype));
            const vec value = vec_load_as(from.data, source + i, left, from_dtype);
            vec_store_as(to.data, target + i, value, left, to_dtype);
        }
    }
}

INLINE void convert_to(bs_matrix to, bs_matrix from, const bs_dtype to_dtype) {
    WITH_CONSTANT_DTYPE(from.dtype, convert_between, to, from, to_dtype);
}

static void convert_matrix(bs_matrix to, bs_matrix from) {
    if (bs_dtype_is_quantized(from.dtype))
        decode_matrix(to, from);
    else
        WITH_CONSTANT_DTYPE(to.dtype, convert_to, to, from);
}

static void convert(const bs_share *share) {
    const bs_matrix *y = &share->launch->out[0], *x = &share->launch->in[0];
    bs_tile own = {.rows.end = y->rows, .columns.end = y->width};
    if (y->rows >= share->threads)
        own.rows = bs_share_range(share, y->rows, 1);
    else
        own.columns = bs_share_range(share, y->width, 32);
    convert_matrix(bs_matrix_tile(y, own), bs_matrix_tile(x, own));
}

#endif
