/* Tiled attention, forward and backward. The backward pass rebuilds each strip's probabilities
 * from the saved log-sums, so nothing quadratic in length is ever stored. */
#ifndef BS_BACKENDS_CPU_KERNELS_ATTENTION_H
#define BS_BACKENDS_CPU_KERNELS_ATTENTION_H

#include "backends/cpu/kernels/attention_head.h"

/* A chunk has no such output. */
INLINE void set_log_sum(const head_view *view, int64_t query, float value) {
    const bs_matrix *log_sum = &view->launch->out[1];
    if (log_sum->data) bs_row(log_sum, view->first_query + query)[view->head] = value;
}

INLINE void store_scores(vec *largest, float *scores, const head_view *view, int64_t query,
                         bs_range keys, const scoring how) {
    for (int64_t key = keys.first; key < keys.end; key += LANES) {
        const vec score = finish_scores(view, scores, query, key, how).value;
        if (how != PLAIN) vec_store(scores + key, score, LANES);
        *largest = vec_max(score, *largest);
    }
}

/* Turns one query's dot products into unnormalised softmax weights, and returns the factor that
 * normalises them. A window may hold only masked keys, and then the weights and the factor are 0.
 */
INLINE float softmax_row(const head_view *view, strip part, int64_t row) {
    const int64_t query = part.first + row;
    float *scores = view->scratch + view->at.scores + row * view->at.key_pitch;
    vec largest = vec_all(-INFINITY);
    FOR_EACH_SCORING(view, part, query, store_scores, &largest, scores, view, query);
    const float best = vec_largest(largest), shift = best == -INFINITY ? 0 : best;
    const int64_t token = view->first_query + query;
    const mask_row kept = token_mask(view->dropout, view->launch, token, view->head);
    vec sums = {0};
    for (int64_t key = part.keys.first; key < part.end_column; key += LANES) {
        const vec weight = vec_exp(vec_load(scores + key, LANES) - shift);
        sums += weight;
        vec_store(scores + key, weight * dropout_factors(kept, key), LANES);
    }
    const float sum = vec_sum(sums);
    set_log_sum(view, query, sum == 0 ? 0 : shift + logf(sum));
    return sum == 0 ? 0 : 1.0F / sum;
}

static void attend(const head_view *shared_view) {
    const head_view copy = *shared_view, *view = &copy; /* local, so stores cannot alias it */
    const head_layout *at = &view->at;
    for (int64_t query = 0; query < view->skipped; query++) set_log_sum(view, query, 0);
    for (int64_t first = view->skipped; first < view->queries; first += strip_queries(view)) {
        if (bs_share_is_stopped(view->share)) return;
        const strip part = open_strip(view, first);
        float factors[QUERY_TILE];
        for (int64_t i = 0; i < part.count; i++) factors[i] = softmax_row(view, part, i);
        weigh_rows(view, part, at->scores, at->values);
        for (int64_t i = 0; i < part.count; i++)
            scale_into(bs_row(&view->launch->out[0], view->first_query + first + i) + view->column,
                       view->scratch + at->result + i * at->pitch, factors[i], at->size);
    }
}

static void attend_run(const head_view *view) {
    gather_keys(view, view->at.values, IN_V);
    for (head_view next = *view; next.head < next.end_head; next.head++) {
        open_head(&next);
        attend(&next);
    }
}

/* Heads share no output in the forward pass, so each head is a run of its own. */
static void attention(const bs_share *share) {
    for_own_runs(share, heads_per_group(share->launch), attend_run);
}

/* A chunk has few queries for the keys that each run gathers. So its runs are the longest that
 * still give every thread the same share of each sequence. */
static void chunk_attention(const bs_share *share) {
    const int heads = heads_per_group(share->launch);
    int runs = 1;
    while (runs < heads && (heads % runs || key_heads(share->launch) * runs % share->threads))
        runs++;
    for_own_runs(share, runs, attend_run);
}

/* What the backward pass needs of one query. */
typedef struct {
    float *scores, *d_scores;
    float log_sum, mean; /* the mean is dy·y */
    mask_row kept;
    int64_t query;
} score_row;

/* With p the probabilities and f the dropout factors: turns q·k into p*f, and dy·v into the scores'
 * gradient, p * (f * dy·v - dy·y), times the cap's slope. */
INLINE void store_score_gradients(score_row row, const head_view *view, bs_range keys,
                                  const scoring how) {
    for (int64_t key = keys.first; key < keys.end; key += LANES) {
        const activated score = finish_scores(view, row.scores, row.query, key, how);
        const vec p = vec_exp(score.value - row.log_sum), factors = dropout_factors(row.kept, key);
        const vec d_score = p * (factors * vec_load(row.d_scores + key, LANES) - row.mean);
        vec_store(row.scores + key, p * factors, LANES);
        vec_store(row.d_scores + key, d_score * score.slope, LANES);
    }
}

INLINE void softmax_row_backward(const head_view *view, strip part, int64_t row) {
    const head_layout *at = &view->at;
    const bs_launch *launch = view->launch;
    const int64_t query = part.first + row, token = view->first_query + query;
    float *d_scores = view->scratch + at->d_scores + row * at->key_pitch;
    const score_row own = {.scores = view->scratch + at->scores + row * at->key_pitch,
                           .d_scores = d_scores,
                           .log_sum = bs_row(&launch->in[IN_LOG_SUM], token)[view->head],
                           .mean = dot(view->scratch + at->dy + row * at->pitch,
                                       bs_row(&launch->in[IN_Y], token) + view->column, at->size),
                           .kept = token_mask(view->dropout, launch, token, view->head),
                           .query = query};
    FOR_EACH_SCORING(view, part, query, store_score_gradients, own, view);
    if (launch->out[3].data && query >= view->fully_masked) /* a bias comes with no window */
        add_to(view->scratch + at->d_distance + (view->queries - 1 - query), d_scores,
               part.end_column);
}

/* sums [keys, size] += a strip of weights, transposed, times a strip of rows. */
static void add_to_keys(const head_view *view, strip part, int64_t sums, int64_t weights,
                        int64_t rows) {
    multiply((small_gemm){.c = view->scratch + sums + part.keys.first * view->at.pitch,
                          .c_stride = view->at.pitch,
                          .a = view->scratch + weights + part.keys.first,
                          .a_row_step = 1,
                          .a_depth_step = view->at.key_pitch,
                          .b = view->scratch + rows,
                          .b_stride = view->at.pitch,
                          .rows = part.keys.end - part.keys.first,
                          .columns = view->at.pitch,
                          .depth = part.count,
                          .scale = 1,
                          .add = true});
}

/* Sets the head's dq, and adds to the dk, dv and d_bias in scratch. */
static void attend_backward(const head_view *shared_view) {
    const head_view copy = *shared_view, *view = &copy; /* local, so stores cannot alias it */
    const head_layout *at = &view->at;
    const bs_launch *launch = view->launch;
    memset(view->scratch + at->d_distance, 0, (size_t)at->distances * sizeof(float));

    for (int64_t first = view->skipped; first < view->queries; first += strip_queries(view)) {
        if (bs_share_is_stopped(view->share)) return;
        const strip part = open_strip(view, first);
        gather_rows(view, at->dy, IN_DY, view->first_query + first, part.count, 1);
        dot_with_keys(view, part, at->d_scores, at->dy, at->values_transposed);
        for (int64_t row = 0; row < part.count; row++) softmax_row_backward(view, part, row);
        add_to_keys(view, part, at->dv, at->scores, at->dy);
        add_to_keys(view, part, at->dk, at->d_scores, at->queries);
        weigh_rows(view, part, at->d_scores, at->keys);
        for (int64_t row = 0; row < part.count; row++)
            scale_into(bs_row(&launch->out[0], view->first_query + first + row) + view->column,
                       view->scratch + at->result + row * at->pitch, (float)launch->settings.scale,
                       at->size);
    }

    float *d_bias = view->scratch + at->d_bias + view->head;
    for (int64_t index = 0; launch->out[3].data && index < view->queries + view->keys - 1; index++)
        d_bias[bucket_of(view, index) * launch->settings.heads] +=
            view->scratch[at->d_distance + index];
}

/* Moves a run's dk and dv from scratch to the outputs, which it sets or adds to. */
static void deliver_key_gradients(const head_view *view, bool add) {
    const head_layout *at = &view->at;
    for (int output = 1; output <= 2; output++) {
        const float *from = view->scratch + (output == 1 ? at->dk : at->dv);
        for (int64_t key = 0; key < view->keys; key++, from += at->pitch) {
            float *to =
                bs_row(&view->launch->out[output], view->first_key + key) + view->key_column;
            if (add)
                add_to(to, from, at->size);
            else
                scale_into(to, from, 1, at->size);
        }
    }
}

INLINE bool starts_group(const head_view *view) {
    return view->head % heads_per_group(view->launch) == 0;
}

static void attend_run_backward(const head_view *view) {
    const head_layout *at = &view->at;
    gather_keys(view, at->keys, IN_K);
    gather_transposed(view, at->values_transposed, IN_V);
    memset(view->scratch + at->dk, 0, (size_t)(view->keys * at->pitch) * sizeof(float));
    memset(view->scratch + at->dv, 0, (size_t)(view->keys * at->pitch) * sizeof(float));
    for (head_view next = *view; next.head < next.end_head; next.head++) {
        open_head(&next);
        attend_backward(&next);
    }
    if (starts_group(view)) deliver_key_gradients(view, false);
}

/* All the heads of a group add to the same dk and dv, so a group is split only to occupy idle
 * threads. No thread then has a second run, so its partial sums can stay in its scratch until all
 * threads have finished. */
static int backward_runs(const bs_share *share) {
    const int64_t threads_per_group = share->threads / group_count(share->launch);
    return (int)bs_max(1, bs_min(threads_per_group, heads_per_group(share->launch)));
}

static void attention_backward(const bs_share *share) {
    const bs_matrix *d_bias = &share->launch->out[3];
    memset(bs_share_scratch(share, share->thread) + lay_out_head(share->launch).d_bias, 0,
           (size_t)(d_bias->rows * d_bias->width) * sizeof(float));
    for_own_runs(share, backward_runs(share), attend_run_backward);
}

static void attention_backward_finish(const bs_share *share) {
    const int runs = backward_runs(share);
    for (int thread = 0; runs > 1 && thread < group_count(share->launch) * runs; thread++) {
        head_view view = thread_view(share, thread);
        find_run(&view, thread, runs);
        if (!starts_group(&view)) deliver_key_gradients(&view, true);
    }

    const bs_matrix *d_bias = &share->launch->out[3];
    const int64_t start = lay_out_head(share->launch).d_bias;
    for (int thread = 0; d_bias->data && thread < share->threads; thread++)
        for (int64_t bucket = 0; bucket < d_bias->rows; bucket++)
            add_to(bs_row(d_bias, bucket),
                   bs_share_scratch(share, thread) + start + bucket * d_bias->width, d_bias->width);
}

#endif
