/* RMS norm and layer norm, by row or by head. The backward pass recomputes each row's statistics,
 * while it is in cache. `centered` is a constant wherever it is passed, so RMS norm pays nothing
 * for it. */
#ifndef BS_BACKENDS_CPU_KERNELS_NORM_H
#define BS_BACKENDS_CPU_KERNELS_NORM_H

#include "backends/cpu/kernels/dropout.h"
#include "backends/cpu/kernels/vector.h"
#include "backends/cpu/share.h"

/* A row of x. Its mean is kept in two parts, because the rounding error of a large mean can be
 * significant next to the row's standard deviation. */
typedef struct {
    const float *x;
    int64_t width;
    bool centered;
    float mean, mean_rest;
    float inverse; /* 1 / rms */
} norm_row;

/* LANES elements from `column` on, less the mean; 0 beyond the row's end. */
INLINE vec deviations(norm_row row, int64_t column) {
    const int64_t left = row.width - column;
    const vec x = vec_load(row.x + column, left);
    if (!row.centered) return x;
    return vec_keep(lane_numbers() < (int32_t)bs_min(left, LANES), x - row.mean - row.mean_rest);
}

INLINE float mean_deviation(norm_row row) {
    vec sum = {0};
    for (int64_t i = 0; i < row.width; i += LANES) sum += deviations(row, i);
    return vec_sum(sum) / (float)row.width;
}

INLINE norm_row measure_row(const float *x, int64_t width, double epsilon, bool centered) {
    norm_row row = {.x = x, .width = width, .centered = centered};
    if (centered) {
        row.mean = mean_deviation(row);
        row.mean_rest = mean_deviation(row);
    }
    vec squares = {0};
    for (int64_t i = 0; i < width; i += LANES) {
        const vec deviation = deviations(row, i);
        squares = vec_fma(deviation, deviation, squares);
    }
    row.inverse = 1.0F / sqrtf(vec_sum(squares) / (float)width + (float)epsilon);
    return row;
}

typedef struct {
    const float *stored;
    float offset;
} norm_weight;

INLINE norm_weight weight_of(const bs_launch *launch, int input) {
    return (norm_weight){bs_row(&launch->in[input], 0), (float)launch->settings.weight_offset};
}

INLINE vec load_weight(norm_weight weight, int64_t column, int64_t left) {
    return vec_load(weight.stored + column, left) + weight.offset;
}

INLINE void normalize(float *y, norm_row x, norm_weight weight) {
    for (int64_t i = 0; i < x.width; i += LANES)
        vec_store(y + i, deviations(x, i) * x.inverse * load_weight(weight, i, x.width - i),
                  x.width - i);
}

/* Sets dx, and adds to d_weight. `addend` may be NULL.
 *
 * With n = x / rms and g = dy * weight: dx = (g - n * mean(g * n)) / rms. If x is centered,
 * mean(g) is also subtracted from g. */
INLINE void normalize_backward(float *dx, float *d_weight, const float *dy, norm_row x,
                               norm_weight weight, const float *addend) {
    vec along = {0}, total = {0};
    for (int64_t i = 0; i < x.width; i += LANES) {
        const int64_t left = x.width - i;
        const vec incoming = vec_load(dy + i, left), factor = load_weight(weight, i, left);
        const vec term = incoming * (deviations(x, i) * x.inverse);
        vec_store(d_weight + i, vec_load(d_weight + i, left) + term, left);
        along = vec_fma(term, factor, along);
        total = vec_fma(incoming, factor, total);
    }
    const float pull = vec_sum(along) / (float)x.width * x.inverse;
    const float mean_g = x.centered ? vec_sum(total) / (float)x.width : 0;
    for (int64_t i = 0; i < x.width; i += LANES) {
        const int64_t left = x.width - i;
        const vec g = vec_load(dy + i, left) * load_weight(weight, i, left) - mean_g;
        vec value = (g - deviations(x, i) * pull) * x.inverse;
        if (addend) value += vec_load(addend + i, left);
        vec_store(dx + i, value, left);
    }
}

INLINE void norm_rows(const bs_share *share, bool centered) {
    const bs_launch *launch = share->launch;
    const float *bias = bs_row(&launch->in[2], 0);
    const int64_t width = launch->out[0].width;
    const bs_matrix *sum = &launch->out[1], *source = sum->data ? sum : &launch->in[0];
    const bs_dropout dropout = launch_dropout(launch);
    const bs_range rows = bs_share_range(share, launch->out[0].rows, 1);
    for (int64_t row = rows.first; row < rows.end; row++) {
        if (sum->data)
            dropout_add_row(sum, &launch->in[0], &launch->in[3], row,
                            token_mask(dropout, launch, row, 0));
        float *y = bs_row(&launch->out[0], row);
        const norm_row x =
            measure_row(bs_row(source, row), width, launch->settings.epsilon, centered);
        normalize(y, x, weight_of(launch, 1));
        if (bias) add_to(y, bias, width);
    }
}

static void norm(const bs_share *share) {
    if (share->launch->settings.centered)
        norm_rows(share, true);
    else
        norm_rows(share, false);
}

static int64_t norm_backward_scratch(const bs_launch *launch) {
    return 2 * launch->out[0].width; /* this thread's part of d_norm_weight, then of d_bias */
}

INLINE void norm_backward_rows(const bs_share *share, bool centered) {
    const bs_launch *launch = share->launch;
    const int64_t width = launch->out[0].width;
    float *d_norm_weight = bs_share_scratch(share, share->thread), *d_bias = d_norm_weight + width;
    memset(d_norm_weight, 0, (size_t)norm_backward_scratch(launch) * sizeof *d_norm_weight);

    const bs_range rows = bs_share_range(share, launch->out[0].rows, 1);
    for (int64_t row = rows.first; row < rows.end; row++) {
        const float *dy = bs_row(&launch->in[0], row);
        const norm_row x =
            measure_row(bs_row(&launch->in[1], row), width, launch->settings.epsilon, centered);
        if (launch->out[2].data) add_to(d_bias, dy, width);
        normalize_backward(bs_row(&launch->out[0], row), d_norm_weight, dy, x, weight_of(launch, 2),
                           bs_row(&launch->in[3], row));
    }
}

static void norm_backward(const bs_share *share) {
    if (share->launch->settings.centered)
        norm_backward_rows(share, true);
    else
        norm_backward_rows(share, false);
}

static void qk_norm(const bs_share *share) {
    const bs_launch *launch = share->launch;
    const bs_op_settings *settings = &launch->settings;
    const bs_range rows = bs_share_range(share, launch->out[0].rows, 1);
    for (int64_t row = rows.first; row < rows.end; row++) {
        float *y = bs_row(&launch->out[0], row);
        const float *x = bs_row(&launch->in[0], row);
        int64_t at = 0;
        for (int head = 0; head < settings->heads + settings->key_heads; head++) {
            const int weight = head < settings->heads ? 1 : 2;
            const int64_t size = launch->in[weight].width;
            normalize(y + at, measure_row(x + at, size, settings->epsilon, false),
                      weight_of(launch, weight));
            at += size;
        }
        memmove(y + at, x + at, (size_t)(launch->out[0].width - at) * sizeof *y);
    }
}

/* This thread's part of d_q_weight, then of d_k_weight. */
static int64_t qk_norm_backward_scratch(const bs_launch *launch) {
    return launch->in[2].width + launch->in[3].width;
}

static void qk_norm_backward(const bs_share *share) {
    const bs_launch *launch = share->launch;
    const bs_op_settings *settings = &launch->settings;
    float *d_q_weight = bs_share_scratch(share, share->thread);
    float *d_k_weight = d_q_weight + launch->in[2].width;
    memset(d_q_weight, 0, (size_t)qk_norm_backward_scratch(launch) * sizeof *d_q_weight);

    const bs_range rows = bs_share_range(share, launch->out[0].rows, 1);
    for (int64_t row = rows.first; row < rows.end; row++) {
        float *dx = bs_row(&launch->out[0], row);
        const float *dy = bs_row(&launch->in[0], row), *x = bs_row(&launch->in[1], row);
        int64_t at = 0;
        for (int head = 0; head < settings->heads + settings->key_heads; head++) {
            const bool is_query = head < settings->heads;
            const int weight = is_query ? 2 : 3;
            const int64_t size = launch->in[weight].width;
            normalize_backward(dx + at, is_query ? d_q_weight : d_k_weight, dy + at,
                               measure_row(x + at, size, settings->epsilon, false),
                               weight_of(launch, weight), NULL);
            at += size;
        }
        memmove(dx + at, dy + at, (size_t)(launch->out[0].width - at) * sizeof *dx);
    }
}

/* Both backward ops leave two partial sums in each thread's scratch, for their outputs 1 and 2. */
static void add_norm_partial_sums(const bs_share *share) {
    const bs_matrix *first = &share->launch->out[1], *second = &share->launch->out[2];
    const int64_t first_width = share->launch->in[2].width;
    for (int thread = 0; thread < share->threads; thread++) {
        const float *sums = bs_share_scratch(share, thread);
        if (first->data) add_to(first->data, sums, first->width);
        if (second->data) add_to(second->data, sums + first_width, second->width);
    }
}

#endif
