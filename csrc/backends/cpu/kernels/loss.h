/* The losses with their gradients. Cross-entropy makes three passes over a row that stays in cache,
 * with one exp per logit, or two if the logits are capped. */
#ifndef BS_BACKENDS_CPU_KERNELS_LOSS_H
#define BS_BACKENDS_CPU_KERNELS_LOSS_H

#include "backends/cpu/kernels/vector.h"
#include "backends/cpu/share.h"

/* A long sum is flushed into a double after this many terms, so 250,000 terms lose no more
 * precision than a thousand do. */
enum { SUM_BLOCK = 1024 };

INLINE float row_largest(const float *x, int64_t count) {
    vec even = vec_all(-INFINITY), odd = even; /* two chains, to hide the comparison's latency */
    int64_t i = 0;
    for (; i + LANES < count; i += 2 * (int64_t)LANES) {
        even = vec_max(vec_load(x + i, LANES), even);
        odd = vec_max(vec_load_or(x + i + LANES, count - i - LANES, -INFINITY), odd);
    }
    if (i < count) even = vec_max(vec_load_or(x + i, count - i, -INFINITY), even);
    return vec_largest(vec_max(even, odd));
}

INLINE double row_mean(const float *x, int64_t count) {
    double total = 0;
    for (int64_t first = 0; first < count; first += SUM_BLOCK) {
        vec sum = {0};
        for (int64_t i = first; i < bs_min(count, first + SUM_BLOCK); i += LANES)
            sum += vec_load(x + i, count - i);
        total += vec_sum(sum);
    }
    return total / (double)count;
}

/* Returns Σ exp(x - shift), and stores the terms in `terms`, which may be NULL or `x`. */
INLINE double sum_of_exps(float *terms, const float *x, float shift, int64_t count) {
    double total = 0;
    for (int64_t first = 0; first < count; first += SUM_BLOCK) {
        vec sum = {0};
        for (int64_t i = first; i < bs_min(count, first + SUM_BLOCK); i += LANES) {
            const vec term = vec_exp(vec_load_or(x + i, count - i, -INFINITY) - shift);
            if (terms) vec_store(terms + i, term, count - i);
            sum += term;
        }
        total += vec_sum(sum);
    }
    return total;
}

/* Returns whether the row has no label, and if so zeroes its loss and gradient. */
INLINE bool skips_row(const bs_launch *launch, int64_t row) {
    if (bs_integer(&launch->in[1], row) >= 0) return false;
    float *d_logits = bs_row(&launch->out[1], row);
    *bs_row(&launch->out[0], row) = 0;
    if (d_logits) memset(d_logits, 0, (size_t)launch->in[0].width * sizeof *d_logits);
    return true;
}

INLINE double row_weight(const bs_launch *launch, int64_t row) {
    return launch->in[2].data ? *bs_row(&launch->in[2], row) : 1;
}

/* The slope of cap * tanh(x / cap), from its value. */
INLINE vec cap_slope(vec capped, float cap) {
    const vec t = capped * (1 / cap);
    return vec_fma(-t, t, vec_all(1));
}

static void cross_entropy(const bs_share *share) {
    const bs_launch *launch = share->launch;
    const double smoothing = launch->settings.label_smoothing, z_loss = launch->settings.z_loss;
    const float cap = (float)launch->settings.cap;
    const int64_t vocab_size = launch->in[0].width;
    const bs_range rows = bs_share_range(share, launch->in[0].rows, 1);
    for (int64_t row = rows.first; row < rows.end; row++) {
        if (skips_row(launch, row)) continue;
        float *loss = bs_row(&launch->out[0], row), *d_logits = bs_row(&launch->out[1], row);
        const float *logits = bs_row(&launch->in[0], row);
        const int32_t label = bs_integer(&launch->in[1], row);
        const float label_logit = logits[label];
        const double weight = row_weight(launch, row);
        double expected = (1 - smoothing) * label_logit;
        if (smoothing > 0) expected += smoothing * row_mean(logits, vocab_size);
        const float largest = row_largest(logits, vocab_size);
        /* The exps may overwrite the logits, which a cap's slope still needs. */
        const double sum = sum_of_exps(cap > 0 ? NULL : d_logits, logits, largest, vocab_size);
        const double log_sum = largest + log(sum);
        *loss = (float)(weight * (log_sum - expected + z_loss * log_sum * log_sum));
        if (!d_logits) continue;

        const double scale = weight * launch->settings.gradient_scale;
        const vec factor = vec_all((float)(scale * (1 + 2 * z_loss * log_sum) / sum));
        const vec floor = vec_all((float)(-scale * smoothing / (double)vocab_size));
        float label_term = (float)(scale * (1 - smoothing));
        if (cap > 0) {
            for (int64_t i = 0; i < vocab_size; i += LANES) {
                const vec logit = vec_load_or(logits + i, vocab_size - i, largest);
                const vec gradient = vec_fma(vec_exp(logit - largest), factor, floor);
                vec_store(d_logits + i, gradient * cap_slope(logit, cap), vocab_size - i);
            }
            label_term *= cap_slope(vec_all(label_logit), cap)[0];
        } else {
            for (int64_t i = 0; i < vocab_size; i += LANES)
                vec_store(d_logits + i,
                          vec_fma(vec_load(d_logits + i, vocab_size - i), factor, floor),
                          vocab_size - i);
        }
        d_logits[label] -= label_term;
    }
}

/* A row has one logit for each class of a classifier, so scalar float64 costs nothing here. */
static void target_loss(const bs_share *share) {
    const bs_launch *launch = share->launch;
    const int64_t width = launch->in[0].width;
    const double cap = launch->settings.cap;
    const bs_range rows = bs_share_range(share, launch->in[0].rows, 1);
    for (int64_t row = rows.first; row < rows.end; row++) {
        if (skips_row(launch, row)) continue;
        float *d_logits = bs_row(&launch->out[1], row);
        const float *logits = bs_row(&launch->in[0], row), *targets = bs_row(&launch->in[3], row);
        const double weight = row_weight(launch, row) / (double)width;
        double sum = 0;
        for (int64_t i = 0; i < width; i++) {
            const double z = logits[i], y = targets[i];
            double slope;
            if (launch->settings.binary) {
                const double small = exp(-fabs(z));
                sum += fmax(z, 0) - y * z + log1p(small);
                slope = (z < 0 ? small : 1) / (1 + small) - y;
            } else {
                sum += (z - y) * (z - y);
                slope = 2 * (z - y);
            }
            if (cap > 0) slope *= 1 - (z / cap) * (z / cap);
            if (d_logits) d_logits[i] = (float)(weight * launch->settings.gradient_scale * slope);
        }
        *bs_row(&launch->out[0], row) = (float)(weight * sum);
    }
}

#endif
