/* GEMMs that read both operands where they lie, for tiles that are too small or too thin to pay for
 * packing: attention's, and those of kernels/skinny.h.
 *
 * A block of the result stays in registers while the depth is walked. The left operand is read an
 * element at a time, so it may be transposed at no cost. */
#ifndef BS_BACKENDS_CPU_KERNELS_SMALL_GEMM_H
#define BS_BACKENDS_CPU_KERNELS_SMALL_GEMM_H

#include <stdbool.h>

#include "backends/cpu/kernels/vector.h"

/* A block has TILE_ROWS by TILE_VECTORS accumulators. A narrower block has more rows, since it
 * takes eight independent sums to keep the multipliers busy. */
enum { TILE_ROWS = 6, NARROW_ROWS = 8 };

/* c [rows, columns] = or += scale * a [rows, depth] b [depth, columns]. b's rows are padded to
 * whole vectors. */
typedef struct {
    float *c;
    const float *a, *b;
    int64_t c_stride, b_stride;
    int64_t a_row_step, a_depth_step;
    int64_t rows, columns, depth;
    float scale;
    bool add;
} small_gemm;

INLINE void gemm_block(const small_gemm *p, int64_t row, int64_t column, const int rows,
                       const int vectors) {
    float *c = p->c + row * p->c_stride + column;
    const float *a = p->a + row * p->a_row_step, *b = p->b + column;
    vec sums[NARROW_ROWS][TILE_VECTORS] = {0};
    for (int64_t k = 0; k < p->depth; k++, a += p->a_depth_step, b += p->b_stride) {
#pragma GCC unroll 8
        for (int i = 0; i < rows; i++) {
            const vec left = vec_all(a[i * p->a_row_step]);
#pragma GCC unroll 4
            for (int64_t j = 0; j < vectors; j++)
                sums[i][j] = vec_fma(left, vec_load(b + j * LANES, LANES), sums[i][j]);
        }
    }
#pragma GCC unroll 8
    for (int i = 0; i < rows; i++, c += p->c_stride) {
#pragma GCC unroll 4
        for (int64_t j = 0; j < vectors; j++) {
            const int64_t left = vectors == 1 ? p->columns - column : LANES;
            const vec before = p->add ? vec_load(c + j * LANES, left) : (vec){0};
            vec_store(c + j * LANES, vec_fma(sums[i][j], vec_all(p->scale), before), left);
        }
    }
}

INLINE void gemm_panel(const small_gemm *p, int64_t column, const int rows, const int vectors) {
    int64_t row = 0;
    for (; row + rows <= p->rows; row += rows) gemm_block(p, row, column, rows, vectors);
    for (; row + 4 <= p->rows; row += 4) gemm_block(p, row, column, 4, vectors);
    for (; row < p->rows; row++) gemm_block(p, row, column, 1, vectors);
}

static __attribute__((noinline)) void multiply(small_gemm p) {
    const int64_t panel = (int64_t)TILE_VECTORS * LANES, pair = 2 * (int64_t)LANES;
    int64_t column = 0;
    for (; column + panel <= p.columns; column += panel)
        gemm_panel(&p, column, TILE_ROWS, TILE_VECTORS);
    for (; TILE_VECTORS > 2 && column + pair <= p.columns; column += pair)
        gemm_panel(&p, column, NARROW_ROWS, 2);
    for (; column < p.columns; column += LANES) gemm_panel(&p, column, NARROW_ROWS, 1);
}

#endif
