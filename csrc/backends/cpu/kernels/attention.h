/* Tiled attention, forward and backward. The backward pass rebuilds each strip's probabilities
 * from the saved log-sums, so nothing quadratic in length is ever stored. */
#ifndef BS_BACKENDS_CPU_KERNELS_ATTENTION_H
#define BS_BACKENDS_CPU_KERNELS_ATTENTION_H

#include "backends/cpu/kernels/attention_head.h"

/* Turns one query's products into its weights, not yet divided by their sum, which it returns. */
INLINE float softmax_row(const head_view *view, float *scores, int64_t query, int64_t columns) {
    vec largest = vec_all(-INFINITY);
    for (int64_t key = 0; key < columns; key += LANES) {
        const vec score = finish_scores(view, scores, query, key);
        vec_store(scores + key, score, LANES);
        largest = vec_max(score, largest);
    }
    const float shift = vec_largest(largest);
    const int64_t token = view->first_query + query;
    const mask_row kept = token_mask(view->dropout, view->launch, token, view->head);
    vec sums = {0};
    for (int64_t key = 0; key < columns; key += LANES) {
        const vec weight = vec_exp(vec_load(scores + key, LANES) - shift);
        sums += weight;
        vec_store(scores + key, weight * dropout_factors(kept, key), LANES);
    }
    const float sum = vec_sum(sums);
    bs_row(&view->launch->out[1], token)[view->head] = shift + logf(sum);
    return sum;
}

static void attend(const head_view *shared_view) {
    const head_view copy = *shared_view, *view = &copy; /* local, so stores cannot alias it */
    const head_layout *at = &view->at;
    gather_rows(view, at->values, IN_V, view->first_key, view->keys, 1);
    for (int64_t first = 0; first < view->queries; first += QUERY_TILE) {
        const strip part = open_strip(view, first);
        float sums[QUERY_TILE];
        for (int64_t i = 0; i < part.count; i++)
            sums[i] = softmax_row(view, view->scratch + at->scores + i * at->key_pitch, first + i,
                                  part.columns);
        weigh_rows(view, part, at->scores, at->values);
        for (int64_t i = 0; i < part.count; i++)
            scale_into(bs_row(&view->launch->out[0], view->first_query + first + i) + view->column,
                       view->scratch + at->result + i * at->pitch, 1.0F / sums[i], at->size);
    }
}

static void attention(const bs_share *share) {
    for_own_heads(share, attend);
}

/* For one query, with p the probabilities and f the dropout factors: turns its products into p f,
 * and dy·v into the scores' gradient, p (f dy·v - dy·y). */
INLINE void softmax_row_backward(const head_view *view, strip part, int64_t row) {
    const head_layout *at = &view->at;
    const bs_launch *launch = view->launch;
    const int64_t query = part.first + row, token = view->first_query + query;
    float *scores = view->scratch + at->scores + row * at->key_pitch;
    float *d_scores = view->scratch + at->d_scores + row * at->key_pitch;
    const float log_sum = bs_row(&launch->in[IN_LOG_SUM], token)[view->head];
    const float mean = dot(view->scratch + at->dy + row * at->pitch,
                           bs_row(&launch->in[IN_Y], token) + view->column, at->size);
    const mask_row kept = token_mask(view->dropout, launch, token, view->head);
    for (int64_t key = 0; key < part.columns; key += LANES) {
        const vec p = vec_exp(finish_scores(view, scores, query, key) - log_sum);
        const vec factors = dropout_factors(kept, key);
        vec_store(scores + key, p * factors, LANES);
        vec_store(d_scores + key, p * (factors * vec_load(d_scores + key, LANES) - mean), LANES);
    }
    if (launch->out[3].data && query >= view->blind)
        add_to(view->scratch + at->d_distance + (view->queries - 1 - query), d_scores,
               part.columns);
}

/* sums [keys, size] += a strip of weights, transposed, times a strip of rows. */
static void add_to_keys(const head_view *view, strip part, int64_t sums, int64_t weights,
                        int64_t rows) {
    multiply((small_product){.c = view->scratch + sums,
                             .c_stride = view->at.pitch,
                             .a = view->scratch + weights,
                             .a_row_step = 1,
                             .a_depth_step = view->at.key_pitch,
                             .b = view->scratch + rows,
                             .b_stride = view->at.pitch,
                             .rows = part.keys,
                             .columns = view->at.pitch,
                             .depth = part.count,
                             .add = true});
}

static void scatter_rows(const head_view *view, int output, int64_t first, int64_t from,
                         int64_t count, float factor) {
    for (int64_t row = 0; row < count; row++)
        scale_into(bs_row(&view->launch->out[output], first + row) + view->column,
                   view->scratch + from + row * view->at.pitch, factor, view->at.size);
}

static void attend_backward(const head_view *shared_view) {
    const head_view copy = *shared_view, *view = &copy; /* local, so stores cannot alias it */
    const head_layout *at = &view->at;
    const bs_launch *launch = view->launch;
    gather_rows(view, at->keys, IN_K, view->first_key, view->keys, 1);
    gather_across(view, at->values_across, IN_V);
    memset(view->scratch + at->dk, 0, (size_t)(view->keys * at->pitch) * sizeof(float));
    memset(view->scratch + at->dv, 0, (size_t)(view->keys * at->pitch) * sizeof(float));
    memset(view->scratch + at->d_distance, 0, (size_t)at->distances * sizeof(float));

    for (int64_t first = 0; first < view->queries; first += QUERY_TILE) {
        const strip part = open_strip(view, first);
        gather_rows(view, at->dy, IN_DY, view->first_query + first, part.count, 1);
        dot_with_keys(view, part, at->d_scores, at->dy, at->values_across);
        for (int64_t row = 0; row < part.count; row++) softmax_row_backward(view, part, row);
        add_to_keys(view, part, at->dv, at->scores, at->dy);
        add_to_keys(view, part, at->dk, at->d_scores, at->queries);
        weigh_rows(view, part, at->d_scores, at->keys);
        scatter_rows(view, 0, view->first_query + first, at->result, part.count,
                     (float)launch->settings.scale);
    }
    scatter_rows(view, 1, view->first_key, at->dk, view->keys, 1);
    scatter_rows(view, 2, view->first_key, at->dv, view->keys, 1);

    float *d_bias = view->scratch + at->d_bias + view->head;
    for (int64_t index = 0; launch->out[3].data && index < view->queries + view->keys - 1; index++)
        d_bias[bucket_of(view, index) * launch->settings.heads] +=
            view->scratch[at->d_distance + index];
}

static void attention_backward(const bs_share *share) {
    const bs_matrix *d_bias = &share->launch->out[3];
    memset(bs_share_scratch(share, share->thread) + lay_out_head(share->launch).d_bias, 0,
           (size_t)(d_bias->rows * d_bias->width) * sizeof(float));
    for_own_heads(share, attend_backward);
}

static void attention_backward_finish(const bs_share *share) {
    const bs_matrix *d_bias = &share->launch->out[3];
    const int64_t start = lay_out_head(share->launch).d_bias;
    for (int thread = 0; d_bias->data && thread < share->threads; thread++)
        for (int64_t bucket = 0; bucket < d_bias->rows; bucket++)
            add_to(bs_row(d_bias, bucket),
                   bs_share_scratch(share, thread) + start + bucket * d_bias->width, d_bias->width);
}

#endif
