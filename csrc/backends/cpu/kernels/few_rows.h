/* The linear op for a few rows, as in decoding. A BLAS would first repack the whole weight; this
 * reads each weight once, in order, and so runs at the speed of memory. A weight of 16 bits is
 * widened in registers. */
#ifndef BS_BACKENDS_CPU_KERNELS_FEW_ROWS_H
#define BS_BACKENDS_CPU_KERNELS_FEW_ROWS_H

#include "backends/cpu/kernels/narrow.h"
#include "backends/cpu/share.h"

/* 3 rows of x by 4 of the weight, and those 4 vectors, fill 16 registers. */
enum { FEW_ROWS = 3, FEW_COLUMNS = 4 };

INLINE void few_rows_block(const bs_launch *launch, int64_t row, int64_t column, const int rows,
                           const int columns, const bs_dtype dtype) {
    const bs_matrix *input = &launch->in[0], *weight = &launch->in[1];
    const float *x = bs_row(input, row), *bias = bs_row(&launch->in[2], 0);
    const void *w = element_address(weight->data, column * weight->stride, dtype);
    const int64_t depth = input->width, x_stride = input->stride, w_stride = weight->stride;
    /* Each pass over these weights fetches the next ones, so that memory works while we multiply.
     */
    const int64_t ahead = column + 2 * (int64_t)columns <= weight->rows ? columns * w_stride : 0;
    vec sums[FEW_ROWS][FEW_COLUMNS] = {0};
    int64_t k = 0;
    for (; k + LANES <= depth; k += LANES) {
        const int64_t next = ahead + k * columns;
        __builtin_prefetch(element_address(w, next, dtype));
        if (dtype == BS_FLOAT32 || LANES > 8)
            __builtin_prefetch(element_address(w, next + columns * LANES / 2, dtype));
#pragma GCC unroll 4
        for (int j = 0; j < columns; j++) {
            const vec right = vec_load_as(w, j * w_stride + k, LANES, dtype);
#pragma GCC unroll 3
            for (int i = 0; i < rows; i++)
                sums[i][j] = vec_fma(vec_load(x + i * x_stride + k, LANES), right, sums[i][j]);
        }
    }
#pragma GCC unroll 3
    for (int i = 0; i < rows; i++) {
        float *y = bs_row(&launch->out[0], row + i) + column;
        const float *addend = bias ? bias + column : launch->settings.adds ? y : NULL;
#pragma GCC unroll 4
        for (int j = 0; j < columns; j++) {
            float sum = vec_sum(sums[i][j]);
            for (int64_t rest = k; rest < depth; rest++)
                sum += x[i * x_stride + rest] * vec_load_as(w, j * w_stride + rest, 1, dtype)[0];
            y[j] = (float)launch->settings.scale * sum + (addend ? addend[j] : 0);
        }
    }
}

INLINE void few_rows_panel(const bs_launch *launch, int64_t column, const int columns,
                           const bs_dtype dtype) {
    const int64_t rows = launch->in[0].rows;
    int64_t row = 0;
    for (; row + FEW_ROWS <= rows && rows - row != 4; row += FEW_ROWS)
        few_rows_block(launch, row, column, FEW_ROWS, columns, dtype);
    for (; row + 2 <= rows; row += 2) few_rows_block(launch, row, column, 2, columns, dtype);
    if (row < rows) few_rows_block(launch, row, column, 1, columns, dtype);
}

INLINE void few_rows_share(const bs_share *share, const bs_dtype dtype) {
    const bs_range own = bs_share_range(share, share->launch->out[0].width, 16);
    int64_t column = own.first;
    for (; column + FEW_COLUMNS <= own.end; column += FEW_COLUMNS)
        few_rows_panel(share->launch, column, FEW_COLUMNS, dtype);
    for (; column < own.end; column++) few_rows_panel(share->launch, column, 1, dtype);
}

static void linear_few_rows(const bs_share *share) {
    WITH_CONSTANT_DTYPE(share->launch->in[1].dtype, few_rows_share, share);
}

#endif
