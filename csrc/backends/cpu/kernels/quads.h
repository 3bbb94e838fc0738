/* y = x weightᵀ for a few dozen rows, as an expert or a decode step has. packed.h would spend a
 * quarter of its time transposing the weight; this kernel reads the float32 weight where it lies.
 *
 * A *quad* is four neighbours along the depth. x is packed so that a vector holds one quad from
 * each of LANES / 4 rows, and is multiplied by one quad of the weight, repeated across the vector.
 * The four lanes of each quad are added at the end. So rows are padded to a multiple of 4 at most,
 * and not to whole vectors.
 *
 * The including file names two instructions: NATIVE_REPEAT_FOUR(from), and
 * NATIVE_SUM_QUADS(a, b, c, d), whose quad i holds the sums of quad i of a, b, c and d. */
#ifndef BS_BACKENDS_CPU_KERNELS_QUADS_H
#define BS_BACKENDS_CPU_KERNELS_QUADS_H

#include "backends/cpu/kernels/parts.h"

/* The tile's accumulators fill three quarters of the registers. */
enum { QUADS = LANES / 4, QUAD_VECTORS = 3, QUAD_ROWS = QUAD_VECTORS * QUADS };
enum { QUAD_COLUMNS = 2 * TILE_VECTORS };

/* A tile advances the prefetcher once in this many elements of the depth. */
enum { QUAD_STRETCH = 32 };

typedef float quad __attribute__((vector_size(16)));

/* Each tile of rows becomes [depth / 4, its rows padded to whole vectors, 4]. */
static void pack_quads(float *to, bs_matrix x) {
    for (int64_t first = 0; first < x.rows; first += QUAD_ROWS) {
        const int64_t padded = bs_round_up(bs_min(QUAD_ROWS, x.rows - first), QUADS);
        for (int64_t i = 0; i < padded; i++) {
            const float *row = bs_row(&x, bs_min(first + i, x.rows - 1));
            for (int64_t k = 0; k < x.width; k += 4)
                memcpy(to + k * padded + 4 * i, row + k, sizeof(quad));
        }
        to += padded * x.width;
    }
}

typedef struct {
    bs_matrix y; /* from the tile's first row on */
    const float *x, *weight;
    int64_t weight_stride, depth;
    float scale;
    bool adds;
} quad_tile;

INLINE void add_quad_products(vec sums[QUAD_VECTORS][QUAD_COLUMNS], quad_tile t, int64_t k,
                              const int vectors) {
    vec left[QUAD_VECTORS];
#pragma GCC unroll 3
    for (int64_t i = 0; i < vectors; i++)
        left[i] = vec_load(t.x + (k / 4 * vectors + i) * LANES, LANES);
#pragma GCC unroll 8
    for (int j = 0; j < QUAD_COLUMNS; j++) {
        const vec right = NATIVE_REPEAT_FOUR(t.weight + j * t.weight_stride + k);
#pragma GCC unroll 3
        for (int i = 0; i < vectors; i++) sums[i][j] = vec_fma(left[i], right, sums[i][j]);
    }
}

INLINE void multiply_quad_tile(quad_tile t, prefetcher *ahead, const int vectors) {
    vec sums[QUAD_VECTORS][QUAD_COLUMNS] = {0};
    for (int64_t first = 0; first < t.depth; first += QUAD_STRETCH) {
        const int64_t end = bs_min(first + QUAD_STRETCH, t.depth);
        prefetch_some(ahead);
        for (int64_t k = first; k < end; k += 4) add_quad_products(sums, t, k, vectors);
    }
#pragma GCC unroll 3
    for (int64_t i = 0; i < vectors; i++) {
#pragma GCC unroll 2
        for (int j = 0; j < QUAD_COLUMNS; j += 4) {
            const vec *four = sums[i] + j;
            const union {
                vec whole;
                quad rows[QUADS];
            } result = {t.scale * NATIVE_SUM_QUADS(four[0], four[1], four[2], four[3])};
#pragma GCC unroll 4
            for (int row = 0; row < QUADS; row++) {
                if (i * QUADS + row >= t.y.rows) continue;
                float *to = (float *)t.y.data + (i * QUADS + row) * t.y.stride + j;
                quad value = {0};
                if (t.adds) memcpy(&value, to, sizeof value);
                value += result.rows[row];
                memcpy(to, &value, sizeof value);
            }
        }
    }
}

/* Computes QUAD_COLUMNS columns of y. It is not inlined, so that the accumulators keep their
 * registers. */
static __attribute__((noinline)) void multiply_quad_columns(quad_tile t, prefetcher ahead) {
    for (; t.y.rows > QUAD_ROWS; t.y.rows -= QUAD_ROWS) {
        multiply_quad_tile(t, &ahead, QUAD_VECTORS);
        t.y.data = (float *)t.y.data + QUAD_ROWS * t.y.stride;
        t.x += QUAD_ROWS * t.depth;
    }
    switch (bs_divide_up(t.y.rows, QUADS)) {
    case 1: multiply_quad_tile(t, &ahead, 1); break;
    case 2: multiply_quad_tile(t, &ahead, 2); break;
    default: multiply_quad_tile(t, &ahead, QUAD_VECTORS);
    }
}

static void multiply_in_quads(const bs_gemm *p, float *scratch) {
    const int64_t depth = BS_THIN_FLOATS / bs_round_up(p->c.rows, 4) / 4 * 4;
    const part_shape shape = {{BS_MOST_THIN_ROWS, 1}, {depth, 4}, {QUAD_COLUMNS, QUAD_COLUMNS}};
    packed_part at = next_part(p, (packed_part){0}, shape);
    do {
        const packed_part next = next_part(p, at, shape);
        const bs_matrix weight = right_of(p, at);
        const int64_t calls =
            bs_divide_up(p->c.rows, QUAD_ROWS) * bs_divide_up(weight.width, QUAD_STRETCH);
        if (at.columns.first == 0) pack_quads(scratch, left_of(p, at));
        multiply_quad_columns(
            (quad_tile){.y = bs_matrix_tile(&p->c, (bs_tile){at.rows, at.columns}),
                        .x = scratch,
                        .weight = weight.data,
                        .weight_stride = weight.stride,
                        .depth = weight.width,
                        .scale = p->scale,
                        .adds = p->adds || at.depth.first > 0},
            prefetcher_for(right_of(p, next), calls));
        at = next;
    } while (at.rows.first || at.depth.first || at.columns.first);
}

#endif
