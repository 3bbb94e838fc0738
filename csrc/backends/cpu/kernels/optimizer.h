/* The optimizer's two passes: the gradient's norm, and the update. */
#ifndef BS_BACKENDS_CPU_KERNELS_OPTIMIZER_H
#define BS_BACKENDS_CPU_KERNELS_OPTIMIZER_H

#include "backends/cpu/kernels/vector.h"
#include "backends/cpu/share.h"

static int64_t sum_squares_scratch(const bs_launch *launch) {
    (void)launch;
    return sizeof(double) / sizeof(float);
}

static void sum_squares(const bs_share *share) {
    const bs_matrix *matrix = &share->launch->in[0];
    const float *x = matrix->data;
    const bs_range own = bs_share_range(share, matrix->rows * matrix->width, 16);
    double total = 0;
    for (int64_t first = own.first; first < own.end; first += 256) {
        const int64_t count = bs_min(256, own.end - first);
        const float block = dot(x + first, x + first, count);
        if (isfinite(block))
            total += block;
        else /* the squares may have overflowed where the numbers themselves are finite */
            for (int64_t i = first; i < first + count; i++) total += (double)x[i] * x[i];
    }
    memcpy(bs_share_scratch(share, share->thread), &total, sizeof total);
}

static void sum_squares_finish(const bs_share *share) {
    double total = 0;
    for (int thread = 0; thread < share->threads; thread++) {
        double part;
        memcpy(&part, bs_share_scratch(share, thread), sizeof part);
        total += part;
    }
    memcpy(share->launch->out[0].data, &total, sizeof total);
}

static void adamw(const bs_share *share) {
    const bs_launch *launch = share->launch;
    const bs_op_settings *settings = &launch->settings;
    float *weights = launch->out[0].data, *means = launch->out[1].data;
    float *squares = launch->out[2].data;
    const float *gradients = launch->in[0].data;
    const float gradient_scale = (float)settings->gradient_scale, decay = (float)settings->decay;
    const float mean_rate = (float)(1 - settings->beta1), beta2 = (float)settings->beta2;
    const float square_rate = (float)(1 - settings->beta2), epsilon = (float)settings->epsilon;
    const float step_size = (float)settings->step_size;
    const float correction = (float)settings->square_correction;

    const bs_range own = bs_share_range(share, launch->in[0].rows * launch->in[0].width, 16);
    for (int64_t i = own.first; i < own.end; i += LANES) {
        const int64_t left = own.end - i;
        const vec g = vec_load(gradients + i, left) * gradient_scale;
        vec mean = vec_load(means + i, left);
        mean += mean_rate * (g - mean);
        const vec square = beta2 * vec_load(squares + i, left) + square_rate * g * g;
        const vec step = step_size * mean / (vec_sqrt(square) * correction + epsilon);
        vec_store(means + i, mean, left);
        vec_store(squares + i, square, left);
        vec_store(weights + i, decay * vec_load(weights + i, left) - step, left);
    }
}

#endif
