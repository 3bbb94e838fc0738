/* RMS normalisation. The backward pass finds each row's size again, while the row is in cache. */
#ifndef BS_BACKENDS_CPU_KERNELS_NORM_H
#define BS_BACKENDS_CPU_KERNELS_NORM_H

#include "backends/cpu/kernels/vector.h"
#include "backends/cpu/share.h"

INLINE float inverse_rms(const float *x, int64_t width, double epsilon) {
    return 1.0F / sqrtf(dot(x, x, width) / (float)width + (float)epsilon);
}

static void norm(const bs_share *share) {
    const bs_launch *launch = share->launch;
    const float *gain = bs_row(&launch->in[1], 0);
    const int64_t width = launch->out[0].width;
    const bs_range rows = bs_share_range(share, launch->out[0].rows, 1);
    for (int64_t row = rows.first; row < rows.end; row++) {
        float *y = bs_row(&launch->out[0], row);
        const float *x = bs_row(&launch->in[0], row);
        const float inverse = inverse_rms(x, width, launch->settings.epsilon);
        for (int64_t i = 0; i < width; i += LANES)
            vec_store(y + i, vec_load(x + i, width - i) * inverse * vec_load(gain + i, width - i),
                      width - i);
    }
}

static int64_t norm_backward_scratch(const bs_launch *launch) {
    return launch->out[0].width; /* this thread's part of d_gain */
}

/* With n = x / rms and g = dy * gain: dx = (g - n * mean(g * n)) / rms. */
static void norm_backward(const bs_share *share) {
    const bs_launch *launch = share->launch;
    const float *gain = bs_row(&launch->in[2], 0);
    const int64_t width = launch->out[0].width;
    float *d_gain = bs_share_scratch(share, share->thread);
    memset(d_gain, 0, (size_t)width * sizeof *d_gain);

    const bs_range rows = bs_share_range(share, launch->out[0].rows, 1);
    for (int64_t row = rows.first; row < rows.end; row++) {
        float *dx = bs_row(&launch->out[0], row);
        const float *dy = bs_row(&launch->in[0], row), *x = bs_row(&launch->in[1], row);
        const float *addend = bs_row(&launch->in[3], row);
        const float inverse = inverse_rms(x, width, launch->settings.epsilon);
        vec along = {0};
        for (int64_t i = 0; i < width; i += LANES) {
            const vec term = vec_load(dy + i, width - i) * (vec_load(x + i, width - i) * inverse);
            vec_store(d_gain + i, vec_load(d_gain + i, width - i) + term, width - i);
            along = vec_fma(term, vec_load(gain + i, width - i), along);
        }
        const float pull = vec_sum(along) / (float)width * inverse;
        for (int64_t i = 0; i < width; i += LANES) {
            const vec g = vec_load(dy + i, width - i) * vec_load(gain + i, width - i);
            vec value = (g - vec_load(x + i, width - i) * pull) * inverse;
            if (addend) value += vec_load(addend + i, width - i);
            vec_store(dx + i, value, width - i);
        }
    }
}

static void norm_backward_finish(const bs_share *share) {
    const bs_matrix *d_gain = &share->launch->out[1];
    for (int thread = 0; d_gain->data && thread < share->threads; thread++)
        add_to(bs_row(d_gain, 0), bs_share_scratch(share, thread), d_gain->width);
}

#endif
