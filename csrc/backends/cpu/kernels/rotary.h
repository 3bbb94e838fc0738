/* Rotary position embedding, which is also its own gradient. */
#ifndef BS_BACKENDS_CPU_KERNELS_ROTARY_H
#define BS_BACKENDS_CPU_KERNELS_ROTARY_H

#include "backends/cpu/kernels/vector.h"
#include "backends/cpu/share.h"

static int64_t rotary_scratch(const bs_launch *launch) {
    return 2 * launch->in[2].rows; /* one token's scaled cosines, then its sines */
}

/* Angles grow with the position, and the C library reduces any of them exactly. All the heads
 * share the result, so a faster approximation would gain little. */
static void find_rotations(float *cosines, float *sines, const bs_launch *launch, int64_t token) {
    const bs_matrix *frequencies = &launch->in[2];
    const float position = (float)bs_integer(&launch->in[1], token);
    const float scale = (float)launch->settings.scale;
    for (int64_t i = 0; i < frequencies->rows; i++) {
        const float angle = position * *bs_row(frequencies, i);
        const float cosine = scale * cosf(angle), sine = scale * sinf(angle);
        cosines[i] = cosine;
        sines[i] = launch->settings.inverse ? -sine : sine;
    }
}

static void rotary(const bs_share *share) {
    const bs_launch *launch = share->launch;
    const int64_t half = launch->in[2].rows, size = launch->settings.head_size;
    const int64_t end = size * launch->settings.heads, unrotated = size - 2 * half;
    float *cosines = bs_share_scratch(share, share->thread), *sines = cosines + half;
    const bs_range rows = bs_share_range(share, launch->out[0].rows, 1);
    for (int64_t row = rows.first; row < rows.end; row++) {
        float *y = bs_row(&launch->out[0], row);
        const float *x = bs_row(&launch->in[0], row);
        find_rotations(cosines, sines, launch, row);
        for (int64_t start = 0; start < end; start += size) {
            for (int64_t i = 0; i < half; i += LANES) {
                const int64_t left = half - i, first = start + i, second = first + half;
                const vec a = vec_load(x + first, left), b = vec_load(x + second, left);
                const vec cosine = vec_load(cosines + i, left), sine = vec_load(sines + i, left);
                vec_store(y + first, a * cosine - b * sine, left);
                vec_store(y + second, b * cosine + a * sine, left);
            }
            if (unrotated)
                memmove(y + start + 2 * half, x + start + 2 * half, (size_t)unrotated * sizeof *y);
        }
        memmove(y + end, x + end, (size_t)(launch->out[0].width - end) * sizeof *y);
    }
}

#endif
