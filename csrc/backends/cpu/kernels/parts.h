/* Splits a large GEMM into parts that stay in the caches, and prefetches the next part. */
#ifndef BS_BACKENDS_CPU_KERNELS_PARTS_H
#define BS_BACKENDS_CPU_KERNELS_PARTS_H

#include "backends/cpu/kernels/vector.h"
#include "backends/cpu/packed_gemm.h"

enum { CACHE_LINE = 64 };

/* One iteration of the loop nest. Row blocks are outermost, then the depth, then columns. */
typedef struct {
    bs_range rows, depth, columns;
} packed_part;

typedef struct {
    int64_t most, unit;
} part_side;

typedef struct {
    part_side rows, depth, columns;
} part_shape;

/* The range after `last` when [0, count) is split evenly. The first range follows the final one. */
INLINE bs_range next_range(bs_range last, int64_t count, part_side side) {
    const int64_t first = last.end == count ? 0 : last.end, left = count - first;
    const int64_t ranges = bs_max(1, bs_divide_up(left, side.most));
    const int64_t size = bs_round_up(bs_divide_up(left, ranges), side.unit);
    return (bs_range){first, bs_min(first + size, count)};
}

INLINE packed_part next_block(const bs_gemm *p, packed_part at, part_shape shape) {
    at.depth = next_range(at.depth, bs_gemm_depth(p), shape.depth);
    if (at.depth.first == 0) at.rows = next_range(at.rows, p->c.rows, shape.rows);
    return at;
}

INLINE packed_part next_part(const bs_gemm *p, packed_part at, part_shape shape) {
    at.columns = next_range(at.columns, p->c.width, shape.columns);
    return at.columns.first == 0 ? next_block(p, at, shape) : at;
}

INLINE bs_matrix left_of(const bs_gemm *p, packed_part at) {
    return bs_matrix_tile(&p->a, p->a_transposed ? (bs_tile){at.depth, at.rows}
                                                 : (bs_tile){at.rows, at.depth});
}

INLINE bs_matrix right_of(const bs_gemm *p, packed_part at) {
    return bs_matrix_tile(&p->b, p->b_transposed ? (bs_tile){at.columns, at.depth}
                                                 : (bs_tile){at.depth, at.columns});
}

/* Walks through a matrix's cache lines. */
typedef struct {
    const char *row;
    int64_t rows_left, row_bytes, stride, at, each;
} prefetcher;

INLINE int64_t bytes_of_columns(bs_dtype dtype, int64_t count) {
    if (!bs_dtype_is_quantized(dtype)) return count * (dtype == BS_FLOAT32 ? 4 : 2);
    return dtype == BS_SCALED_INT8 ? count : count / 2;
}

/* Returns a prefetcher that covers the matrix, or its codes, in `calls` calls of prefetch_some. */
INLINE prefetcher prefetcher_for(bs_matrix matrix, int64_t calls) {
    const int64_t bytes = bytes_of_columns(matrix.dtype, matrix.width);
    return (prefetcher){.row = (char *)matrix.data +
                               bytes_of_columns(matrix.dtype, matrix.first_column),
                        .rows_left = matrix.rows,
                        .row_bytes = bytes,
                        .stride = bs_row_bytes(matrix.dtype, matrix.stride),
                        .each = bs_divide_up(matrix.rows * bs_divide_up(bytes, CACHE_LINE), calls)};
}

INLINE void prefetch_some(prefetcher *p) {
    for (int64_t i = 0; i < p->each && p->rows_left > 0; i++) {
        __builtin_prefetch(p->row + p->at, 0, 2);
        p->at += CACHE_LINE;
        if (p->at < p->row_bytes) continue;
        p->at = 0;
        p->row += --p->rows_left ? p->stride : 0;
    }
}

#endif
