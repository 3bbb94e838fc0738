/* *Skinny* GEMMs, in which one of the three sides is short, as a LoRA adapter's rank is.
 *
 * Each element of the large operand then meets only a few others, so copying it would cost as much
 * as the arithmetic. It is read where it lies, and in order. Only b is ever packed, and only if it
 * is transposed or does not end at a whole vector. */
#ifndef BS_BACKENDS_CPU_KERNELS_SKINNY_H
#define BS_BACKENDS_CPU_KERNELS_SKINNY_H

#include "backends/cpu/kernels/panels.h"
#include "backends/cpu/kernels/parts.h"
#include "backends/cpu/kernels/small_gemm.h"

enum { SKINNY_ROWS = 24 }; /* of c, that are finished together */

static void multiply_skinny(const bs_gemm *p, float *scratch) {
    const int64_t depth = bs_gemm_depth(p), floats = bs_skinny_part_floats(p);
    const bool packs = p->b_transposed || p->c.width % LANES;
    /* A part of b is as long as its floats allow, along b's longer side. */
    const int64_t shorter = bs_min(bs_round_up(bs_min(depth, p->c.width), 16), BS_PACKED_COLUMNS);
    const int64_t longer = floats / shorter / 16 * 16;
    part_shape shape = {{p->c.rows, 1},
                        {depth > p->c.width ? longer : shorter, 16},
                        {depth > p->c.width ? shorter : longer, 16}};
    if (p->a_transposed) shape.depth.most = bs_min(shape.depth.most, BS_SKINNY_TRANSPOSED_DEPTH);
    if (!packs && p->a_transposed) shape.columns.most = p->c.width;
    packed_part at = next_part(p, (packed_part){0}, shape);
    do {
        const bs_matrix a = left_of(p, at), b = right_of(p, at);
        const bs_matrix c = bs_matrix_tile(&p->c, (bs_tile){at.rows, at.columns});
        const int64_t pitch = bs_round_up(c.width, LANES);
        if (packs) pack(scratch, b, !p->b_transposed, pitch, false, BS_FLOAT32);
        for (int64_t row = 0; row < c.rows; row += SKINNY_ROWS)
            multiply((small_gemm){.c = bs_row(&c, row),
                                  .c_stride = c.stride,
                                  .a = p->a_transposed ? bs_row(&a, 0) + row : bs_row(&a, row),
                                  .a_row_step = p->a_transposed ? 1 : a.stride,
                                  .a_depth_step = p->a_transposed ? a.stride : 1,
                                  .b = packs ? scratch : b.data,
                                  .b_stride = packs ? pitch : b.stride,
                                  .rows = bs_min(SKINNY_ROWS, c.rows - row),
                                  .columns = c.width,
                                  .depth = at.depth.end - at.depth.first,
                                  .scale = p->scale,
                                  .add = p->adds || at.depth.first > 0});
        at = next_part(p, at, shape);
    } while (at.depth.first || at.columns.first);
}

#endif
