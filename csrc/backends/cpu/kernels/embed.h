/* Embedding lookup, and its gradient. */
#ifndef BS_BACKENDS_CPU_KERNELS_EMBED_H
#define BS_BACKENDS_CPU_KERNELS_EMBED_H

#include "backends/cpu/kernels/vector.h"
#include "backends/cpu/share.h"

static void embed(const bs_share *share) {
    const bs_matrix *y = &share->launch->out[0];
    const bs_matrix *table = &share->launch->in[0], *ids = &share->launch->in[1];
    const bs_range rows = bs_share_range(share, y->rows, 1);
    for (int64_t row = rows.first; row < rows.end; row++)
        memcpy(bs_row(y, row), bs_row(table, bs_integer(ids, row)),
               (size_t)y->width * sizeof(float));
}

/* Threads share out the columns, so that repeated ids never race and need no sorting. */
static void embed_backward(const bs_share *share) {
    const bs_matrix *d_table = &share->launch->out[0];
    const bs_matrix *dy = &share->launch->in[0], *ids = &share->launch->in[1];
    const bs_range columns = bs_share_range(share, dy->width, 16);
    for (int64_t row = 0; row < dy->rows; row++)
        add_to(bs_row(d_table, bs_integer(ids, row)) + columns.first,
               bs_row(dy, row) + columns.first, columns.end - columns.first);
}

#endif
