/* Large GEMMs with both operands rounded to bfloat16, for processors that multiply two such numbers
 * in each lane and add both GEMMs to a float32 sum. The including file names that instruction as
 * NATIVE_DOT_PAIRS(a, b, sum).
 *
 * A *pair* is two neighbours along the depth, in 32 bits. A block of a and a panel of b are rounded
 * into pairs, and then multiplied a tile at a time. */
#ifndef BS_BACKENDS_CPU_KERNELS_PAIRS_H
#define BS_BACKENDS_CPU_KERNELS_PAIRS_H

#include "backends/cpu/kernels/parts.h"
#include "backends/cpu/kernels/quantized.h"
#include "backends/cpu/kernels/small_gemm.h"
#include "backends/cpu/packed_gemm.h"

enum { PAIR_PANEL = TILE_VECTORS * LANES };
_Static_assert((int)PAIR_PANEL <= (int)BS_PACKED_COLUMNS, "a panel fits the scratch");

/* The pair at depth 2k of row or column i is at k * depth_step + i * side_step. */
typedef struct {
    float *data;
    int64_t depth_step, side_step;
} pair_block;

/* Packs a source of [depth, side] into a block whose `side_step` is 1. */
INLINE void pair_rows(pair_block to, bs_matrix from, const bs_dtype dtype) {
    for (int64_t k = 0; k < from.rows; k += 2) {
        for (int64_t i = 0; i < from.width; i += LANES) {
            const int64_t index = k * from.stride + i, left = from.width - i;
            const vec even = vec_load_as(from.data, index, left, dtype);
            const vec odd = k + 1 < from.rows
                                ? vec_load_as(from.data, index + from.stride, left, dtype)
                                : (vec){0};
            const bits pairs = extend(to_bfloat16(even)) | extend(to_bfloat16(odd)) << 16;
            vec_store(to.data + k / 2 * to.depth_step + i, (vec)pairs, left);
        }
    }
}

/* Packs a source of [side, depth]. */
INLINE void pair_columns(pair_block to, bs_matrix from, const bs_dtype dtype) {
    for (int64_t i = 0; i < from.rows; i++) {
        for (int64_t k = 0; k < from.width; k += LANES) {
            const halves rounded =
                to_bfloat16(vec_load_as(from.data, i * from.stride + k, from.width - k, dtype));
            for (int64_t lane = 0; lane < bs_min(LANES, from.width - k); lane += 2)
                memcpy(to.data + (k + lane) / 2 * to.depth_step + i * to.side_step,
                       (const char *)&rounded + 2 * lane, sizeof *to.data);
        }
    }
}

/* The same into a block whose `side_step` is 1 and whose side is padded to whole vectors. */
INLINE void pair_columns_by_squares(pair_block to, bs_matrix from, const bs_dtype dtype) {
    for (int64_t first = 0; first < from.rows; first += LANES) {
        for (int64_t k = 0; k < from.width; k += (int64_t)2 * LANES) {
            const int64_t left = from.width - k;
            union {
                halves parts[LANES][2];
                vec rows[LANES];
            } square;
#pragma GCC unroll 2
            for (int64_t i = 0; i < LANES; i++) {
                const int64_t at = bs_min(first + i, from.rows - 1) * from.stride + k;
                square.parts[i][0] = to_bfloat16(vec_load_as(from.data, at, left, dtype));
                square.parts[i][1] =
                    to_bfloat16(vec_load_as(from.data, at + LANES, left - LANES, dtype));
            }
            vec_transpose(square.rows);
            for (int64_t i = 0; i < bs_min(LANES, bs_divide_up(left, 2)); i++)
                vec_store(to.data + (k / 2 + i) * to.depth_step + first, square.rows[i], LANES);
        }
    }
}

static void make_pairs(pair_block to, bs_matrix from, bool by_rows) {
    if (by_rows)
        WITH_CONSTANT_DTYPE(from.dtype, pair_rows, to, from);
    else if (to.side_step == 1 && to.depth_step % LANES == 0)
        WITH_CONSTANT_DTYPE(from.dtype, pair_columns_by_squares, to, from);
    else
        WITH_CONSTANT_DTYPE(from.dtype, pair_columns, to, from);
}

/* c = or += scale * a b, over `count` pairs. a and b are padded to whole tiles. */
INLINE void multiply_pair_tile(bs_matrix c, pair_block a, const float *b, int64_t count,
                               float scale, bool adds, const int vectors) {
    vec sums[TILE_ROWS][TILE_VECTORS] = {0};
    for (int64_t k = 0; k < count; k++, a.data += a.depth_step, b += (int64_t)vectors * LANES) {
#pragma GCC unroll 6
        for (int i = 0; i < TILE_ROWS; i++) {
            uint32_t pair;
            memcpy(&pair, a.data + i * a.side_step, sizeof pair);
#pragma GCC unroll 4
            for (int64_t j = 0; j < vectors; j++)
                sums[i][j] = NATIVE_DOT_PAIRS(pair + (bits){0},
                                              (bits)vec_load(b + j * LANES, LANES), sums[i][j]);
        }
    }
#pragma GCC unroll 6
    for (int i = 0; i < TILE_ROWS; i++) {
#pragma GCC unroll 4
        for (int64_t j = 0; j < vectors; j++) {
            const int64_t left = c.width - j * LANES;
            if (i >= c.rows || left <= 0) continue;
            float *to = bs_row(&c, i) + j * LANES;
            const vec before = adds ? vec_load(to, left) : (vec){0};
            vec_store(to, vec_fma(sums[i][j], vec_all(scale), before), left);
        }
    }
}

/* `b` is the start of the scratch. */
static __attribute__((noinline)) void multiply_pair_panel(const bs_gemm *p, pair_block a, float *b,
                                                          bs_tile tile, bs_range depth) {
    const int64_t count = bs_divide_up(depth.end - depth.first, 2);
    const int64_t columns = tile.columns.end - tile.columns.first;
    const int64_t pitch = columns == PAIR_PANEL ? PAIR_PANEL : LANES;
    if (columns < pitch) memset(b, 0, (size_t)(count * pitch) * sizeof *b);
    const bs_matrix right = right_of(p, (packed_part){.depth = depth, .columns = tile.columns});
    make_pairs((pair_block){b, pitch, 1}, bs_unquantized(right, p, b, decode_matrix),
               !p->b_transposed);
    const bool adds = p->adds || depth.first > 0;
    for (int64_t row = tile.rows.first; row < tile.rows.end; row += TILE_ROWS) {
        const bs_matrix c = bs_matrix_tile(&p->c, (bs_tile){{row, tile.rows.end}, tile.columns});
        if (pitch == PAIR_PANEL)
            multiply_pair_tile(c, a, b, count, p->scale, adds, TILE_VECTORS);
        else
            multiply_pair_tile(c, a, b, count, p->scale, adds, 1);
        a.data += TILE_ROWS * a.side_step;
    }
}

static void multiply_in_pairs(const bs_gemm *p, float *scratch) {
    float *right = scratch, *left = scratch + bs_packed_right_floats(p);
    for (int64_t row = 0; row < p->c.rows; row += BS_PACKED_ROWS) {
        const bs_range rows = {row, bs_min(row + BS_PACKED_ROWS, p->c.rows)};
        const int64_t padded = bs_round_up(rows.end - row, TILE_ROWS);
        for (int64_t k = 0; k < bs_gemm_depth(p); k += BS_PACKED_DEPTH) {
            const bs_range depth = {k, bs_min(k + BS_PACKED_DEPTH, bs_gemm_depth(p))};
            const int64_t count = bs_divide_up(depth.end - k, 2);
            const pair_block a =
                p->a_transposed ? (pair_block){left, padded, 1} : (pair_block){left, 1, count};
            memset(left, 0, (size_t)(count * padded) * sizeof *left);
            make_pairs(a, left_of(p, (packed_part){.rows = rows, .depth = depth}), p->a_transposed);
            for (bs_range columns = {0}; columns.end < p->c.width;) {
                const int64_t rest = p->c.width - columns.end;
                columns.first = columns.end;
                columns.end += rest >= PAIR_PANEL ? PAIR_PANEL : bs_min(rest, LANES);
                multiply_pair_panel(p, a, right, (bs_tile){rows, columns}, depth);
            }
        }
    }
}

#endif
