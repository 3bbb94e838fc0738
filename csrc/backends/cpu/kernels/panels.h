/* Copies a GEMM's operands into *panels*, in the order in which a tile reads them.
 *
 * A panel has `pitch` cells for each step of the depth, with zeros beyond the source's last row or
 * column. A cell is a float. But `in_pairs` it is two neighbours along the depth, rounded to
 * bfloat16, for processors that multiply two such pairs in each lane. The including file may name
 * an instruction that rounds two vectors into one of pairs, as NATIVE_ROUND_PAIRS(first, second).
 */
#ifndef BS_BACKENDS_CPU_KERNELS_PANELS_H
#define BS_BACKENDS_CPU_KERNELS_PANELS_H

#include "backends/cpu/kernels/half.h"
#include "backends/cpu/share.h"

INLINE int64_t steps_of(int64_t depth, const bool in_pairs) {
    return in_pairs ? bs_divide_up(depth, 2) : depth;
}

/* Packing writes whole vectors, so a panel has some spare space. */
INLINE int64_t panel_floats(int64_t steps, int64_t pitch) {
    return bs_round_up(steps, LANES) * pitch + (pitch % LANES ? LANES : 0);
}

/* The cells of one step of a source of [depth, side], from `column` on. */
INLINE vec cells_across(bs_matrix from, int64_t step, int64_t column, const bool in_pairs,
                        const bs_dtype dtype) {
    const int64_t row = in_pairs ? 2 * step : step, left = from.width - column;
    const vec even = vec_load_as(from.data, row * from.stride + column, left, dtype);
    if (!in_pairs) return even;
    const vec odd = row + 1 < from.rows
                        ? vec_load_as(from.data, (row + 1) * from.stride + column, left, dtype)
                        : (vec){0};
    if (dtype == BS_BFLOAT16) return (vec)((bits)even >> 16 | (bits)odd);
    return (vec)(round_to_bfloat16(even) | round_to_bfloat16(odd) << 16);
}

/* The cells of one row of a source of [side, depth], from `step` on. */
INLINE vec cells_along(bs_matrix from, int64_t row, int64_t step, const bool in_pairs,
                       const bs_dtype dtype) {
    const int64_t column = in_pairs ? 2 * step : step, left = from.width - column;
    const int64_t index = row * from.stride + column;
    if (in_pairs && dtype == BS_BFLOAT16 && left >= 2 * (int64_t)LANES)
        return vec_load(element_address(from.data, index, dtype), LANES);
    const vec first = vec_load_as(from.data, index, left, dtype);
    if (!in_pairs) return first;
    const vec second = vec_load_as(from.data, index + LANES, left - LANES, dtype);
#ifdef NATIVE_ROUND_PAIRS
    return NATIVE_ROUND_PAIRS(first, second);
#else
    const union {
        halves parts[2];
        vec whole;
    } pairs = {{to_bfloat16(first), to_bfloat16(second)}};
    return pairs.whole;
#endif
}

/* Packs all the panels of a source of [depth, side], reading it in order. */
INLINE void pack_rows(float *to, bs_matrix from, const int64_t pitch, const bool in_pairs,
                      const bs_dtype dtype) {
    const int64_t steps = steps_of(from.rows, in_pairs), floats = panel_floats(steps, pitch);
    for (int64_t step = 0; step < steps; step++) {
        float *panel = to + step * pitch;
        for (int64_t first = 0; first < from.width; first += pitch, panel += floats)
#pragma GCC unroll 4
            for (int64_t i = 0; i < pitch; i += LANES)
                vec_store(panel + i, cells_across(from, step, first + i, in_pairs, dtype), LANES);
    }
}

/* Packs one panel of a source of [side, depth]. */
INLINE void pack_columns(float *to, bs_matrix from, const int64_t pitch, const bool in_pairs,
                         const bs_dtype dtype) {
    for (int64_t step = 0; step < steps_of(from.width, in_pairs); step += LANES) {
        for (int64_t first = 0; first < pitch; first += LANES) {
            vec block[LANES];
#pragma GCC unroll 16
            for (int i = 0; i < LANES; i++)
                block[i] = first + i < pitch && first + i < from.rows
                               ? cells_along(from, first + i, step, in_pairs, dtype)
                               : (vec){0};
            vec_transpose(block);
#pragma GCC unroll 16
            for (int i = 0; i < LANES; i++)
                vec_store(to + (step + i) * pitch + first, block[i], first ? pitch - first : LANES);
        }
    }
}

/* Packs all the panels of a source, which is [depth, side] if `by_rows`, and else [side, depth]. */
INLINE void pack(float *to, bs_matrix from, bool by_rows, const int64_t pitch, const bool in_pairs,
                 const bs_dtype dtype) {
    if (by_rows) pack_rows(to, from, pitch, in_pairs, dtype);
    for (int64_t first = 0; !by_rows && first < from.rows; first += pitch)
        pack_columns(to + first / pitch * panel_floats(steps_of(from.width, in_pairs), pitch),
                     bs_matrix_tile(&from, (bs_tile){{first, from.rows}, {0, from.width}}), pitch,
                     in_pairs, dtype);
}

#endif
