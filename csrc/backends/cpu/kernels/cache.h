/* The key/value cache: storing rows, and one query's attention to the rows of its sequence. */
#ifndef BS_BACKENDS_CPU_KERNELS_CACHE_H
#define BS_BACKENDS_CPU_KERNELS_CACHE_H

#include "backends/cpu/kernels/activate.h"
#include "backends/cpu/kernels/loss.h"

static void cache_write(const bs_share *share) {
    const bs_matrix *from = &share->launch->in[0], *places = &share->launch->in[1];
    const bs_range rows = bs_share_range(share, from->rows, 1);
    for (int64_t row = rows.first; row < rows.end; row++) {
        const int32_t place = bs_integer(places, row);
        if (place < 0) continue;
        memcpy(bs_row(&share->launch->out[0], place), bs_row(from, row),
               (size_t)from->width * sizeof(float));
    }
}

static int64_t cached_attention_scratch(const bs_launch *launch) {
    return launch->keys.longest;
}

/* A masked key keeps its score of -inf. */
static void cap_scores(float *scores, const int32_t *visible, int64_t keys, float cap) {
    for (int64_t key = 0; key < keys; key += LANES)
        vec_store(scores + key, soft_cap(vec_load(scores + key, keys - key), cap).value,
                  keys - key);
    for (int64_t key = 0; key < keys; key++)
        if (!visible[key]) scores[key] = -INFINITY;
}

/* Cache rows are far apart and in any order, so the processor cannot foresee them. */
enum { KEYS_AHEAD = 8 };

INLINE void prefetch_head(const float *key, int64_t values, int64_t size) {
    for (int64_t i = 0; i < size; i += LINE_FLOATS) {
        __builtin_prefetch(key + i);
        __builtin_prefetch(key + values + i, 0, 2);
    }
}

enum { SUMMED_VECTORS = 4 };

/* Sets SUMMED_VECTORS vectors of y from `column` on, whose sums stay in registers. */
INLINE void weigh_values(float *y, const bs_launch *launch, const float *weights, float factor,
                         bs_range keys, bs_matrix values, int64_t column) {
    const int64_t left = values.width - column;
    vec sums[SUMMED_VECTORS] = {0};
    for (int64_t key = keys.first; key < keys.end; key++) {
        if (!launch->keys.visible[key]) continue;
        const float *v = bs_row(&values, bs_integer(&launch->in[2], key)) + column;
        const vec weight = vec_all(weights[key - keys.first] * factor);
#pragma GCC unroll 4
        for (int64_t i = 0; i < SUMMED_VECTORS; i++)
            sums[i] = vec_fma(weight, vec_load(v + i * LANES, left - i * LANES), sums[i]);
    }
    for (int64_t i = 0; i < SUMMED_VECTORS; i++)
        vec_store(y + column + i * LANES, sums[i], left - i * LANES);
}

static void attend_to_cache(const bs_launch *launch, float *scores, int64_t sequence,
                            int64_t head) {
    const bs_matrix *cache = &launch->in[1], *places = &launch->in[2];
    const bs_matrix *bias = &launch->in[3], *buckets = &launch->in[4];
    const int64_t size = launch->in[0].width / launch->settings.heads, values = cache->width / 2;
    const int64_t group = launch->in[0].width / values, column = head / group * size;
    const int64_t first = launch->keys.offsets[sequence],
                  keys = launch->keys.offsets[sequence + 1] - first;
    const float *q = bs_row(&launch->in[0], sequence) + head * size;
    for (int64_t key = 0; key < keys; key++) {
        if (head % group == 0 && key + KEYS_AHEAD < keys)
            prefetch_head(bs_row(cache, bs_integer(places, first + key + KEYS_AHEAD)) + column,
                          values, size);
        scores[key] = -INFINITY;
        if (!launch->keys.visible[first + key]) continue;
        const float *k = bs_row(cache, bs_integer(places, first + key)) + column;
        scores[key] = (float)launch->settings.scale * dot(q, k, size);
        if (bias->data)
            scores[key] += bs_row(
                bias, bs_integer(buckets, bs_max(0, key + 1 - keys + buckets->rows / 2)))[head];
    }
    if (launch->settings.cap > 0)
        cap_scores(scores, launch->keys.visible + first, keys, (float)launch->settings.cap);
    const float inverse = 1 / (float)sum_of_exps(scores, scores, row_largest(scores, keys), keys);

    float *y = bs_row(&launch->out[0], sequence) + head * size;
    const bs_matrix head_values = bs_matrix_tile(
        cache, (bs_tile){{0, cache->rows}, {values + column, values + column + size}});
    for (int64_t i = 0; i < size; i += (int64_t)SUMMED_VECTORS * LANES)
        weigh_values(y, launch, scores, inverse, (bs_range){first, first + keys}, head_values, i);
}

static void cached_attention(const bs_share *share) {
    const int heads = share->launch->settings.heads;
    const bs_range items = bs_share_range(share, share->launch->in[0].rows * heads, 1);
    for (int64_t item = items.first; item < items.end; item++)
        attend_to_cache(share->launch, bs_share_scratch(share, share->thread), item / heads,
                        item % heads);
}

#endif
