/* The linear op for a few rows, as in decoding. A BLAS would first repack the whole weight; this
 * kernel reads each weight once, and so runs at the speed of memory.
 *
 * A thread cuts its rows of the weight into several runs, and takes one row of each at a time. The
 * hardware prefetcher follows each run, and several runs reach a higher bandwidth than a single run
 * does, even with prefetch instructions. */
#ifndef BS_BACKENDS_CPU_KERNELS_FEW_ROWS_H
#define BS_BACKENDS_CPU_KERNELS_FEW_ROWS_H

#include "backends/cpu/kernels/half.h"
#include "backends/cpu/share.h"

INLINE void store_sum(const bs_launch *launch, int64_t row, int64_t column, float sum) {
    const float *bias = bs_row(&launch->in[2], 0);
    float *y = bs_row(&launch->out[0], row) + column;
    *y = (float)launch->settings.scale * sum + (bias                    ? bias[column]
                                                : launch->settings.adds ? *y
                                                                        : 0);
}

/* The dot-product kernel loads a vector of weights, converts it to float32 if needed, and uses it
 * for three rows. The accumulators of 3 rows by 4 runs, and the 4 weight vectors, fill 16
 * registers. */
enum { DOT_ROWS = 3, DOT_RUNS = 4 };

/* Computes the output columns `column`, `column + run`, `column + 2 * run` and so on. */
INLINE void dot_block(const bs_launch *launch, int64_t row, int64_t column, int64_t run,
                      const int rows, const int columns, const bs_dtype dtype) {
    const bs_matrix *input = &launch->in[0], *weight = &launch->in[1];
    const float *x = bs_row(input, row);
    const void *w = element_address(weight->data, column * weight->stride, dtype);
    const int64_t depth = input->width, x_stride = input->stride, w_stride = run * weight->stride;
    vec sums[DOT_ROWS][DOT_RUNS] = {0};
    int64_t k = 0;
    /* Later rows find these weights in the cache, so they take turns to prefetch the next
     * weights. */
    const int64_t next = weight->stride + row / 2 % columns * w_stride;
    for (; k + LANES <= depth; k += LANES) {
        if (rows > 1) __builtin_prefetch(element_address(w, next + k, dtype));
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
#pragma GCC unroll 4
        for (int j = 0; j < columns; j++) {
            float sum = vec_sum(sums[i][j]);
            for (int64_t rest = k; rest < depth; rest++)
                sum += x[i * x_stride + rest] * vec_load_as(w, j * w_stride + rest, 1, dtype)[0];
            store_sum(launch, row + i, column + j * run, sum);
        }
    }
}

INLINE void dot_columns(const bs_launch *launch, int64_t column, int64_t run, const int columns,
                        const bs_dtype dtype) {
    const int64_t rows = launch->in[0].rows;
    int64_t row = 0;
    for (; row + DOT_ROWS <= rows && rows - row != 4; row += DOT_ROWS)
        dot_block(launch, row, column, run, DOT_ROWS, columns, dtype);
    for (; row + 2 <= rows; row += 2) dot_block(launch, row, column, run, 2, columns, dtype);
    if (row < rows) dot_block(launch, row, column, run, 1, columns, dtype);
}

INLINE void multiply_by_dots(const bs_launch *launch, bs_range own, const bs_dtype dtype) {
    const int64_t run = (own.end - own.first) / DOT_RUNS;
    for (int64_t column = own.first; column < own.first + run; column++)
        dot_columns(launch, column, run, DOT_RUNS, dtype);
    for (int64_t column = own.first + DOT_RUNS * run; column < own.end; column++)
        dot_columns(launch, column, 0, 1, dtype);
}

/* The one-pass kernel uses each weight for all rows at once, so memory never idles during a second
 * pass. x is packed into two vectors, each with `group` consecutive elements from LANES / group
 * rows. These are multiplied by `group` weights, repeated across the lanes. A half-precision weight
 * would be converted at each use, so the kernel takes only float32. */
enum { ONE_PASS_RUNS = 6, ONE_PASS_ROWS = 2 * LANES, ONE_PASS_AHEAD = 128 };

INLINE bool takes_one_pass(const bs_launch *launch) {
    const bs_matrix *x = &launch->in[0];
    return x->rows > DOT_ROWS && x->width % 4 == 0 && launch->in[1].dtype == BS_FLOAT32;
}

INLINE int group_for(int64_t rows) {
    return rows <= ONE_PASS_ROWS / 4 ? 4 : rows <= ONE_PASS_ROWS / 2 ? 2 : 1;
}

INLINE vec vec_repeat(const float *from, const int group) {
    typedef uint64_t pairs __attribute__((vector_size(4 * LANES)));
    if (group == 1) return vec_all(*from);
    if (group == 2) {
        uint64_t pair;
        memcpy(&pair, from, sizeof pair);
        return (vec)(pair + (pairs){0});
    }
#ifdef NATIVE_REPEAT_FOUR
    return NATIVE_REPEAT_FOUR(from);
#else
    vec copies;
    for (int lane = 0; lane < LANES; lane++) copies[lane] = from[lane % 4];
    return copies;
#endif
}

INLINE void sum_lanes(float totals[ONE_PASS_RUNS][ONE_PASS_ROWS], const float *x,
                      const float *const weights[ONE_PASS_RUNS], int64_t depth, const int group) {
    vec sums[ONE_PASS_RUNS][2] = {0};
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; k += group, x += ONE_PASS_ROWS) {
#pragma GCC unroll 6
        for (int j = 0; j < ONE_PASS_RUNS; j++) {
            if (k % LINE_FLOATS == 0) __builtin_prefetch(weights[j] + k + ONE_PASS_AHEAD);
            const vec right = vec_repeat(weights[j] + k, group);
            sums[j][0] = vec_fma(vec_load(x, LANES), right, sums[j][0]);
            sums[j][1] = vec_fma(vec_load(x + LANES, LANES), right, sums[j][1]);
        }
    }
#pragma GCC unroll 6
    for (int j = 0; j < ONE_PASS_RUNS; j++) {
        vec_store(totals[j], sums[j][0], LANES);
        vec_store(totals[j] + LANES, sums[j][1], LANES);
    }
}

/* A run that has ended repeats the last column. */
INLINE void multiply_in_one_pass(const bs_launch *launch, float *packed, bs_range rows,
                                 bs_range own, const int group) {
    const int64_t depth = launch->in[0].width, pitch = ONE_PASS_ROWS / group;
    memset(packed, 0, (size_t)(depth * pitch) * sizeof *packed);
    for (int64_t row = rows.first; row < rows.end; row++)
        for (int64_t k = 0; k < depth; k += group)
            memcpy(packed + k * pitch + (row - rows.first) * group, bs_row(&launch->in[0], row) + k,
                   group * sizeof *packed);

    const int64_t run = bs_divide_up(own.end - own.first, ONE_PASS_RUNS);
    for (int64_t first = own.first; first < own.first + run; first++) {
        const float *weights[ONE_PASS_RUNS];
        float totals[ONE_PASS_RUNS][ONE_PASS_ROWS];
        for (int j = 0; j < ONE_PASS_RUNS; j++)
            weights[j] = bs_row(&launch->in[1], bs_min(first + j * run, own.end - 1));
        sum_lanes(totals, packed, weights, depth, group);
        for (int j = 0; j < ONE_PASS_RUNS && first + j * run < own.end; j++) {
            for (int64_t row = rows.first; row < rows.end; row++) {
                float sum = 0;
                for (int i = 0; i < group; i++) sum += totals[j][(row - rows.first) * group + i];
                store_sum(launch, row, first + j * run, sum);
            }
        }
    }
}

static int64_t few_rows_scratch(const bs_launch *launch) {
    const bs_matrix *x = &launch->in[0];
    return takes_one_pass(launch) ? bs_size_multiply(x->width, ONE_PASS_ROWS / group_for(x->rows))
                                  : 0;
}

static void linear_few_rows(const bs_share *share) {
    const bs_launch *launch = share->launch;
    const bs_range own = bs_share_range(share, launch->out[0].width, 16);
    if (!takes_one_pass(launch)) {
        WITH_CONSTANT_DTYPE(launch->in[1].dtype, multiply_by_dots, launch, own);
        return;
    }
    float *packed = bs_share_scratch(share, share->thread);
    for (int64_t row = 0; row < launch->in[0].rows; row += ONE_PASS_ROWS) {
        const bs_range rows = {row, bs_min(row + ONE_PASS_ROWS, launch->in[0].rows)};
        switch (group_for(rows.end - row)) {
        case 4: multiply_in_one_pass(launch, packed, rows, own, 4); break;
        case 2: multiply_in_one_pass(launch, packed, rows, own, 2); break;
        default: multiply_in_one_pass(launch, packed, rows, own, 1);
        }
    }
}

#endif
