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
        scale_into(bs_row(y, row), bs_row(table, bs_integer(ids, row)),
                   (float)share->launch->settings.scale, y->width);
}

/* Threads share out the columns, so that repeated ids never race and need no sorting. */
static void embed_backward(const bs_share *share) {
    const bs_matrix *d_table = &share->launch->out[0];
    const bs_matrix *dy = &share->launch->in[0], *ids = &share->launch->in[1];
    const bs_op_settings *settings = &share->launch->settings;
    const vec scale = vec_all((float)settings->scale);
    const bs_range columns = bs_share_range(share, dy->width, 16);
    for (int64_t row = 0; row < dy->rows; row++) {
        const int32_t id = bs_integer(ids, row);
        if (settings->skips_padding && id == settings->padding_id) continue;
        float *sums = bs_row(d_table, id);
        const float *terms = bs_row(dy, row);
        for (int64_t i = columns.first; i < columns.end; i += LANES) {
            const int64_t left = columns.end - i;
            vec_store(sums + i, vec_fma(scale, vec_load(terms + i, left), vec_load(sums + i, left)),
                      left);
        }
    }
}

#endif
