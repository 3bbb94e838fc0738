/* Adafactor, in two passes over the gradient.
 *
 * The clip needs RMS(u) before any weight moves, and u needs every statistic, which suggests a
 * third pass. But Σ u² = mean(R) * Σ_j (Σ_i g[i, j]² / R[i]) / C[j], and R[i] is known as soon as
 * row i has been read, so the first pass gathers the inner sums while each row is in cache. A stack
 * of M matrices has one such term for each.
 *
 * Factored statistics are worked out in float64. A row with no gradient has R[i] = epsilon = 1e-30,
 * and its quotients with the others leave float32's range. */
#ifndef BS_BACKENDS_CPU_KERNELS_ADAFACTOR_H
#define BS_BACKENDS_CPU_KERNELS_ADAFACTOR_H

#include "backends/cpu/kernels/optimizer.h"
#include "backends/cpu/kernels/sum_squares.h"

typedef struct {
    double weight_squares; /* Σ weight² */
    double update_squares; /* Σ u² */
} adafactor_totals;

/* One thread's scratch. The arrays are there only if the statistics are factored. */
typedef struct {
    adafactor_totals *totals;
    double *row_averages;     /* [M] Σ R over its rows of each matrix */
    double *column_squares;   /* [M, W] Σ g² over those rows */
    double *column_quotients; /* [M, W] Σ g² / R[i] over those rows */
    float *column_factors;    /* [M, W] 1 / sqrt(C); all threads use those of thread 0 */
} adafactor_part;

enum { TOTALS_FLOATS = 16 }; /* a cache line */
_Static_assert(sizeof(adafactor_totals) <= TOTALS_FLOATS * sizeof(float), "the totals must fit");

INLINE int64_t matrix_count(const bs_launch *launch) {
    return bs_max(launch->settings.matrices, 1);
}

INLINE int64_t matrix_rows(const bs_launch *launch) {
    return launch->in[0].rows / matrix_count(launch);
}

/* The padded length of an array that has `each` elements for each matrix. */
INLINE int64_t factored_length(const bs_launch *launch, int64_t each) {
    return launch->settings.factored ? bs_round_up(matrix_count(launch) * each, 16) : 0;
}

static int64_t adafactor_scratch(const bs_launch *launch) {
    return bs_size_add(TOTALS_FLOATS + 2 * factored_length(launch, 1),
                       bs_size_multiply(5, factored_length(launch, launch->in[0].width)));
}

INLINE adafactor_part part_of(const bs_share *share, int thread) {
    float *scratch = bs_share_scratch(share, thread);
    double *row_averages = (double *)(scratch + TOTALS_FLOATS);
    double *sums = row_averages + factored_length(share->launch, 1);
    const int64_t columns = factored_length(share->launch, share->launch->in[0].width);
    return (adafactor_part){(adafactor_totals *)scratch, row_averages, sums, sums + columns,
                            (float *)(sums + 2 * columns)};
}

/* Moves a running average of S towards a mean of g². */
INLINE float next_average(const bs_op_settings *settings, float average, double mean_square) {
    return (float)(settings->beta2 * average +
                   (1 - settings->beta2) * (mean_square + settings->epsilon));
}

/* This is plain C, which the compiler vectorises, because `vec` has no float64 form. */
INLINE void add_to_columns(double *restrict squares, double *restrict quotients,
                           const float *restrict gradient, double scale, double inverse,
                           int64_t width) {
    for (int64_t j = 0; j < width; j++) {
        const double square = (double)gradient[j] * gradient[j] * scale;
        squares[j] += square;
        quotients[j] += square * inverse;
    }
}

/* Updates R for this thread's rows, and fills in its sums. */
static void measure_rows(const bs_share *share, adafactor_part part) {
    const bs_op_settings *settings = &share->launch->settings;
    const bs_matrix *gradient = &share->launch->in[0];
    const int64_t width = gradient->width, matrices = matrix_count(share->launch);
    const int64_t height = matrix_rows(share->launch);
    const double scale = settings->gradient_scale * settings->gradient_scale;
    float *averages = share->launch->out[OUT_SQUARES].data;
    memset(part.row_averages, 0, (size_t)matrices * sizeof(double));
    memset(part.column_squares, 0, (size_t)(matrices * width) * sizeof(double));
    memset(part.column_quotients, 0, (size_t)(matrices * width) * sizeof(double));

    const bs_range rows = bs_share_range(share, gradient->rows, 1);
    for (int64_t row = rows.first; row < rows.end; row++) {
        const int64_t matrix = row / height;
        const float *g = bs_row(gradient, row);
        const double mean_square = scale * total_of_squares(g, width) / (double)width;
        averages[row] = next_average(settings, averages[row], mean_square);
        part.row_averages[matrix] += averages[row];
        add_to_columns(part.column_squares + matrix * width, part.column_quotients + matrix * width,
                       g, scale, 1.0 / averages[row], width);
    }
}

/* One matrix's mean(R), once the first phase is over. */
static double mean_row_average(const bs_share *share, int64_t matrix) {
    double total = 0;
    for (int thread = 0; thread < share->threads; thread++)
        total += part_of(share, thread).row_averages[matrix];
    return total / (double)matrix_rows(share->launch);
}

/* Updates this thread's part of the unfactored squares, and returns its Σ u². */
static double measure_elements(const bs_share *share) {
    const bs_op_settings *settings = &share->launch->settings;
    const float *gradients = share->launch->in[0].data;
    float *squares = share->launch->out[OUT_SQUARES].data;
    const float gradient_scale = (float)settings->gradient_scale, beta2 = (float)settings->beta2;
    const float square_rate = (float)(1 - settings->beta2), epsilon = (float)settings->epsilon;

    double total = 0;
    const bs_range own = bs_share_elements(share, &share->launch->in[0]);
    for (int64_t first = own.first; first < own.end; first += SUMMED_BLOCK) {
        const int64_t end = bs_min(first + SUMMED_BLOCK, own.end);
        vec sum = {0};
        for (int64_t i = first; i < end; i += LANES) {
            const int64_t left = end - i;
            const vec g = vec_load(gradients + i, left) * gradient_scale;
            const vec square =
                beta2 * vec_load(squares + i, left) + square_rate * (g * g + epsilon);
            vec_store(squares + i, square, left);
            sum += vec_keep(lane_numbers() < (int32_t)left, g * g / square);
        }
        total += vec_sum(sum);
    }
    return total;
}

/* The first phase. */
static void adafactor_measure(const bs_share *share) {
    const bs_launch *launch = share->launch;
    const adafactor_part part = part_of(share, share->thread);
    *part.totals = (adafactor_totals){0};
    if (launch->settings.factored)
        measure_rows(share, part);
    else
        part.totals->update_squares = measure_elements(share);
    if (!launch->settings.scales_by_weight) return;
    const bs_range own = bs_share_elements(share, &launch->out[OUT_WEIGHT]);
    part.totals->weight_squares =
        total_of_squares(bs_row(&launch->out[OUT_WEIGHT], 0) + own.first, own.end - own.first);
}

/* Adds up the threads' sums for some of one matrix's columns, and updates their C. Returns those
 * columns' Σ u². */
static double join_matrix_columns(const bs_share *share, int64_t matrix) {
    const bs_launch *launch = share->launch;
    const int64_t width = launch->in[0].width;
    const double rows = (double)matrix_rows(launch);
    float *averages = bs_row(&launch->out[OUT_SQUARES], 0) + launch->in[0].rows;
    float *factors = part_of(share, 0).column_factors;

    double total = 0;
    const bs_range columns = bs_share_range(share, width, 16);
    for (int64_t j = matrix * width + columns.first; j < matrix * width + columns.end; j++) {
        double squares = 0, quotients = 0;
        for (int thread = 0; thread < share->threads; thread++) {
            const adafactor_part part = part_of(share, thread);
            squares += part.column_squares[j];
            quotients += part.column_quotients[j];
        }
        averages[j] = next_average(&launch->settings, averages[j], squares / rows);
        factors[j] = 1.0F / sqrtf(averages[j]);
        total += quotients / averages[j];
    }
    return mean_row_average(share, matrix) * total;
}

/* The second phase. */
static void adafactor_join_columns(const bs_share *share) {
    if (!share->launch->settings.factored) return;
    for (int64_t matrix = 0; matrix < matrix_count(share->launch); matrix++)
        part_of(share, share->thread).totals->update_squares += join_matrix_columns(share, matrix);
}

/* What the last phase needs to know of the whole weight. */
typedef struct {
    float update_rate, decay_rate, beta1, mean_rate;
} adafactor_step;

/* Every thread adds the same totals in the same order, and so finds the same step. */
static adafactor_step find_step(const bs_share *share) {
    const bs_op_settings *settings = &share->launch->settings;
    const double count = (double)share->launch->in[0].rows * (double)share->launch->in[0].width;
    adafactor_totals all = {0};
    for (int thread = 0; thread < share->threads; thread++) {
        const adafactor_totals *part = part_of(share, thread).totals;
        all.weight_squares += part->weight_squares;
        all.update_squares += part->update_squares;
    }
    const double update_rms = sqrt(all.update_squares / count);
    double rate = settings->step_size;
    if (settings->scales_by_weight)
        rate *= fmax(settings->least_scale, sqrt(all.weight_squares / count));
    return (adafactor_step){.update_rate =
                                (float)(rate / fmax(1, update_rms / settings->clip_threshold)),
                            .decay_rate = (float)(settings->weight_decay * rate),
                            .beta1 = (float)settings->beta1,
                            .mean_rate = (float)(1 - settings->beta1)};
}

INLINE void take_step(update_arrays arrays, adafactor_step step, int64_t i, vec u, int64_t left) {
    u *= step.update_rate;
    if (arrays.means) {
        u = step.beta1 * vec_load(arrays.means + i, left) + step.mean_rate * u;
        vec_store(arrays.means + i, u, left);
    }
    const vec weight = vec_load(arrays.weights + i, left);
    store_weights(arrays, i, weight - step.decay_rate * weight - u, left);
}

static void step_rows(const bs_share *share, adafactor_step step) {
    const update_arrays arrays = arrays_of(share->launch);
    const int64_t width = share->launch->in[0].width, height = matrix_rows(share->launch);
    const bs_range rows = bs_share_range(share, share->launch->in[0].rows, 1);
    const float *column_factors = NULL;
    double mean = 0;
    for (int64_t row = rows.first; row < rows.end; row++) {
        if (row == rows.first || row % height == 0) {
            column_factors = part_of(share, 0).column_factors + row / height * width;
            mean = mean_row_average(share, row / height);
        }
        const float row_factor = (float)sqrt(mean / arrays.squares[row]);
        for (int64_t j = 0; j < width; j += LANES) {
            const int64_t i = row * width + j, left = width - j;
            /* The order matters: the product of the two factors may be infinite where g is 0. */
            const vec partial = load_gradients(arrays, i, left) * row_factor;
            take_step(arrays, step, i, partial * vec_load(column_factors + j, left), left);
        }
    }
}

static void step_elements(const bs_share *share, adafactor_step step) {
    const update_arrays arrays = arrays_of(share->launch);
    const bs_range own = bs_share_elements(share, &share->launch->in[0]);
    for (int64_t i = own.first; i < own.end; i += LANES) {
        const int64_t left = own.end - i;
        const vec root = vec_sqrt(vec_load(arrays.squares + i, left));
        take_step(arrays, step, i, load_gradients(arrays, i, left) / root, left);
    }
}

/* The last phase. */
static void adafactor_update(const bs_share *share) {
    if (share->launch->settings.factored)
        step_rows(share, find_step(share));
    else
        step_elements(share, find_step(share));
}

#endif
