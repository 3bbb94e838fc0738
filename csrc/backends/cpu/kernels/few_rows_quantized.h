/* The linear op for a few rows and a quantized weight. Each block is decoded into registers and
 * multiplied at once, so the time is that of reading the codes. As in few_rows.h, a thread follows
 * several runs of the weight's rows. */
#ifndef BS_BACKENDS_CPU_KERNELS_FEW_ROWS_QUANTIZED_H
#define BS_BACKENDS_CPU_KERNELS_FEW_ROWS_QUANTIZED_H

#include "backends/cpu/kernels/few_rows.h"
#include "backends/cpu/kernels/quantized.h"

enum { FUSED_ROWS = 4, FUSED_RUNS = 4 };

/* Rows of x, and one row of the weight from each run. */
typedef struct {
    const float *x;
    int64_t x_stride, depth;
    const char *weights[FUSED_RUNS];
    bs_row_layout layout;
    const level_table *table;
} fused_tile;

/* Adds vector `index` of a block. A single row of x alternates between two accumulators, so that it
 * does not wait for its additions. */
INLINE void add_weights(vec *sums, const fused_tile *t, vec weights, int64_t block, const int index,
                        const int rows) {
    const float *x = t->x + block * BS_BLOCK_WEIGHTS + (int64_t)index * LANES;
#pragma GCC unroll 4
    for (int i = 0; i < rows; i++) {
        vec *sum = &sums[rows == 1 ? index % 2 : i];
        *sum = vec_fma(weights, vec_load(x + i * t->x_stride, LANES), *sum);
    }
}

/* A block's scale is applied where that takes the fewest multiplications: to the levels if one
 * vector holds them all, and otherwise to the block's own sums. */
INLINE void add_4_bit_block(vec *sums, const fused_tile *t, const char *row, int64_t block,
                            const int rows) {
    const bool scales_levels = LANES == 16;
    const float scale = ((const float *)(row + t->layout.scales))[block];
    vec weights[BLOCK_VECTORS], own[FUSED_ROWS] = {0};
    decode_block(weights, row + block * BS_BLOCK_BYTES, scales_levels ? scale : 1, t->table);
#pragma GCC unroll 16
    for (int i = 0; i < BLOCK_VECTORS; i++)
        add_weights(scales_levels ? sums : own, t, weights[i], block, i, rows);
    if (scales_levels) return;
    if (rows == 1) own[0] += own[1];
#pragma GCC unroll 4
    for (int i = 0; i < rows; i++) sums[i] = vec_fma(own[i], vec_all(scale), sums[i]);
}

INLINE void add_int8_block(vec *sums, const fused_tile *t, const char *row, int64_t block,
                           const int rows) {
#pragma GCC unroll 16
    for (int i = 0; i < BLOCK_VECTORS; i++)
        add_weights(sums, t, load_int8(row + (block * BLOCK_VECTORS + i) * LANES), block, i, rows);
}

/* Adds `count` blocks of each run, which are at most about a cache line. The prefetch is more than
 * a row ahead, because a row's scales lie at its end and are needed at its start. */
INLINE void add_blocks(vec sums[FUSED_RUNS][FUSED_ROWS], const fused_tile *t, int64_t first,
                       const int count, const int rows, const bool is_int8) {
    const int64_t block_bytes = is_int8 ? BS_BLOCK_WEIGHTS : BS_BLOCK_BYTES + sizeof(float);
    const int64_t ahead = first * block_bytes + bs_max(2048, is_int8 ? 0 : t->layout.bytes + 1024);
#pragma GCC unroll 4
    for (int j = 0; j < FUSED_RUNS; j++) {
        __builtin_prefetch(t->weights[j] + ahead);
#pragma GCC unroll 2
        for (int64_t block = first; block < first + count; block++) {
            if (is_int8)
                add_int8_block(sums[j], t, t->weights[j], block, rows);
            else
                add_4_bit_block(sums[j], t, t->weights[j], block, rows);
        }
    }
}

/* Computes the columns `columns.first`, `columns.first + run` and so on. A run that has ended
 * repeats the last column. */
INLINE void multiply_fused_tile(const bs_launch *launch, fused_tile t, int64_t row,
                                bs_range columns, int64_t run, const int rows, const bool is_int8) {
#pragma GCC unroll 4
    for (int j = 0; j < FUSED_RUNS; j++)
        t.weights[j] = (const char *)launch->in[1].data +
                       bs_min(columns.first + j * run, columns.end - 1) * t.layout.bytes;
    t.x += row * t.x_stride;
    vec sums[FUSED_RUNS][FUSED_ROWS] = {0};
    const int64_t blocks = t.depth / BS_BLOCK_WEIGHTS;
    int64_t block = 0;
    for (; rows == 1 && !is_int8 && block + 2 <= blocks; block += 2)
        add_blocks(sums, &t, block, 2, 1, false);
    for (; block < blocks; block++) add_blocks(sums, &t, block, 1, rows, is_int8);
#pragma GCC unroll 4
    for (int j = 0; j < FUSED_RUNS; j++) {
        if (columns.first + j * run >= columns.end) break;
        for (int64_t k = blocks * BS_BLOCK_WEIGHTS; is_int8 && k < t.depth; k += LANES)
#pragma GCC unroll 4
            for (int i = 0; i < rows; i++)
                sums[j][i] = vec_fma(load_int8(t.weights[j] + k),
                                     vec_load(t.x + i * t.x_stride + k, t.depth - k), sums[j][i]);
        if (rows == 1) sums[j][0] += sums[j][1];
        const float scale =
            is_int8 ? *(const float *)(t.weights[j] + t.layout.scales) * BS_INT8_STEP : 1;
#pragma GCC unroll 4
        for (int i = 0; i < rows; i++)
            store_sum(launch, row + i, columns.first + j * run, scale * vec_sum(sums[j][i]));
    }
}

INLINE void multiply_fused(const bs_launch *launch, bs_range own, const bool is_int8) {
    const bs_matrix *x = &launch->in[0];
    const level_table table = table_for(launch->in[1].dtype);
    const fused_tile t = {.x = x->data,
                          .x_stride = x->stride,
                          .depth = x->width,
                          .layout = is_int8 ? bs_int8_layout(x->width) : bs_4_bit_layout(x->width),
                          .table = &table};
    const int64_t run = bs_divide_up(own.end - own.first, FUSED_RUNS);
    for (bs_range columns = own; columns.first < own.first + run; columns.first++) {
        for (int64_t row = 0; row < x->rows; row += FUSED_ROWS) {
            switch (x->rows - row) {
            case 1: multiply_fused_tile(launch, t, row, columns, run, 1, is_int8); break;
            case 2: multiply_fused_tile(launch, t, row, columns, run, 2, is_int8); break;
            case 3: multiply_fused_tile(launch, t, row, columns, run, 3, is_int8); break;
            default: multiply_fused_tile(launch, t, row, columns, run, FUSED_ROWS, is_int8);
            }
        }
    }
}

/* Ragged rows start anywhere in a block, so each is decoded into scratch first. */
static void multiply_ragged(const bs_launch *launch, float *scratch, bs_range own) {
    const bs_matrix *x = &launch->in[0];
    for (int64_t column = own.first; column < own.end; column++) {
        decode_matrix(bs_matrix_make(scratch, 1, x->width, BS_FLOAT32),
                      bs_matrix_rows(launch->in[1], column, 1));
        for (int64_t row = 0; row < x->rows; row++)
            store_sum(launch, row, column, dot(bs_row(x, row), scratch, x->width));
    }
}

INLINE bool is_ragged(const bs_matrix *weight) {
    return (weight->dtype == BS_NF4 || weight->dtype == BS_FP4) && weight->width % BS_BLOCK_WEIGHTS;
}

static int64_t any_few_rows_scratch(const bs_launch *launch) {
    return is_ragged(&launch->in[1]) ? launch->in[1].width : few_rows_scratch(launch);
}

/* Decoding keeps a core's arithmetic busy, so a slower core must take fewer rows of the weight. */
static void linear_few_rows_quantized(const bs_share *share) {
    enum { LEAST_WEIGHTS = 1 << 17 }; /* each part starts with loads that nothing has prefetched */
    const bs_launch *launch = share->launch;
    const bs_matrix *weight = &launch->in[1];
    const int64_t unit = bs_round_up(bs_divide_up(LEAST_WEIGHTS, weight->width), 16);
    for (bs_range own; (own = bs_share_take(share, weight->rows, unit)).first < weight->rows;) {
        if (is_ragged(weight))
            multiply_ragged(launch, bs_share_scratch(share, share->thread), own);
        else if (weight->dtype == BS_SCALED_INT8)
            multiply_fused(launch, own, true);
        else
            multiply_fused(launch, own, false);
    }
}

/* The linear op for a few rows, with a weight of any type. */
static void linear_any_few_rows(const bs_share *share) {
    const bool is_quantized = bs_dtype_is_quantized(share->launch->in[1].dtype);
    (is_quantized ? linear_few_rows_quantized : linear_few_rows)(share);
}

#endif
