/* The ops that move or scale whole rows or heads: GATHER and its gradient, SCALE and REGROUP. */
#ifndef BS_BACKENDS_CPU_KERNELS_REARRANGE_H
#define BS_BACKENDS_CPU_KERNELS_REARRANGE_H

#include "backends/cpu/kernels/vector.h"
#include "backends/cpu/share.h"

static void gather(const bs_share *share) {
    const bs_launch *launch = share->launch;
    const int64_t width = launch->out[0].width;
    const bs_range tokens = bs_share_range(share, launch->out[0].rows, 1);
    for (int64_t token = tokens.first; token < tokens.end; token++) {
        float *y = bs_row(&launch->out[0], token);
        const int32_t *rows = bs_integer_row(&launch->in[1], token);
        const float *gates = bs_row(&launch->in[2], token);
        bool is_set = false;
        for (int64_t j = 0; j < launch->in[1].width; j++) {
            if (rows[j] < 0) continue;
            const float *x = bs_row(&launch->in[0], rows[j]), gate = gates ? gates[j] : 1;
            if (is_set)
                add_scaled_to(y, x, gate, width);
            else
                scale_into(y, x, gate, width);
            is_set = true;
        }
        if (!is_set) memset(y, 0, (size_t)width * sizeof *y);
    }
}

static void gather_backward(const bs_share *share) {
    const bs_launch *launch = share->launch;
    const int64_t width = launch->in[0].width;
    const bs_range tokens = bs_share_range(share, launch->in[0].rows, 1);
    for (int64_t token = tokens.first; token < tokens.end; token++) {
        float *d_gates = bs_row(&launch->out[1], token);
        const float *dy = bs_row(&launch->in[0], token), *gates = bs_row(&launch->in[3], token);
        const int32_t *rows = bs_integer_row(&launch->in[2], token);
        for (int64_t j = 0; j < launch->in[2].width; j++) {
            d_gates[j] = 0;
            if (rows[j] < 0) continue;
            d_gates[j] = dot(dy, bs_row(&launch->in[1], rows[j]), width);
            scale_into(bs_row(&launch->out[0], rows[j]), dy, gates[j], width);
        }
    }
}

static void scale_rows(const bs_share *share) {
    const bs_launch *launch = share->launch;
    const int64_t width = launch->out[0].width;
    const bs_range rows = bs_share_range(share, launch->out[0].rows, 1);
    for (int64_t row = rows.first; row < rows.end; row++) {
        float *y = bs_row(&launch->out[0], row);
        if (launch->settings.zeroes_masked && !launch->queries.visible[row])
            memset(y, 0, (size_t)width * sizeof *y);
        else
            scale_into(y, bs_row(&launch->in[0], row), (float)launch->settings.scale, width);
    }
}

static void regroup(const bs_share *share) {
    const bs_launch *launch = share->launch;
    const int64_t heads = launch->settings.heads, size = launch->settings.head_size;
    const int64_t parts = launch->out[0].width / (heads * size);
    const bs_range rows = bs_share_range(share, launch->out[0].rows, 1);
    for (int64_t row = rows.first; row < rows.end; row++) {
        float *y = bs_row(&launch->out[0], row);
        const float *x = bs_row(&launch->in[0], row);
        for (int64_t head = 0; head < heads; head++)
            for (int64_t part = 0; part < parts; part++, x += size)
                memcpy(y + (part * heads + head) * size, x, (size_t)size * sizeof *y);
    }
}

#endif
