/* What the forward and backward attention kernels share: one head of one sequence, copied into a
 * thread's scratch in the shapes that the GEMMs need, and its scores a strip at a time.
 *
 * A strip is up to QUERY_TILE queries against all the keys that any of them can see, so memory is
 * linear in length, and a row's softmax needs no rescaling. A *group* is the query heads of one
 * sequence that share their keys and values, and a *run* is consecutive heads of a group that one
 * thread takes together. */
#ifndef BS_BACKENDS_CPU_KERNELS_ATTENTION_HEAD_H
#define BS_BACKENDS_CPU_KERNELS_ATTENTION_HEAD_H

#include "backends/cpu/kernels/activate.h"
#include "backends/cpu/kernels/small_gemm.h"

enum { QUERY_TILE = 48 };
enum { IN_Q, IN_K, IN_V, IN_BIAS, IN_BUCKETS, IN_Y, IN_LOG_SUM, IN_DY };
enum { IN_CACHE = IN_Y, IN_PLACES }; /* of a chunk */

/* Offsets into a thread's scratch, in floats. */
typedef struct {
    int64_t size, pitch; /* a head's elements, and that padded to whole vectors */
    int64_t key_pitch;   /* the longest sequence, padded */
    int64_t distances;   /* how many values of j - i there can be, padded */
    int64_t keys_transposed, values, masked, bias, queries, scores, result;
    int64_t keys, values_transposed, dy, d_scores, dk, dv, d_distance, d_bias; /* backward only */
    int64_t total;
} head_layout;

INLINE int64_t take(int64_t *total, int64_t rows, int64_t pitch) {
    const int64_t start = *total;
    *total = bs_size_add(start, bs_round_up(bs_size_multiply(rows, pitch), 16));
    return start;
}

static head_layout lay_out_head(const bs_launch *launch) {
    head_layout at = {.size = launch->in[IN_Q].width / launch->settings.heads};
    const int64_t keys = launch->keys.longest;
    at.pitch = bs_round_up(at.size, LANES);
    /* An odd number of cache lines, so that a column does not fall into one cache set. */
    at.key_pitch = bs_round_up(keys, 16) | 16;
    at.distances = launch->queries.longest + at.key_pitch;
    at.keys_transposed = take(&at.total, at.size, at.key_pitch);
    at.values = take(&at.total, keys, at.pitch);
    at.masked = take(&at.total, 1, at.key_pitch);
    at.bias = take(&at.total, 1, at.distances);
    at.queries = take(&at.total, QUERY_TILE, at.pitch);
    at.scores = take(&at.total, QUERY_TILE, at.key_pitch);
    at.result = take(&at.total, QUERY_TILE, at.pitch);
    if (launch->kind != BS_OP_ATTENTION_BACKWARD) return at;
    at.keys = at.values; /* the backward pass wants keys by rows and values across */
    at.values_transposed = take(&at.total, at.size, at.key_pitch);
    at.dy = take(&at.total, QUERY_TILE, at.pitch);
    at.d_scores = take(&at.total, QUERY_TILE, at.key_pitch);
    at.dk = take(&at.total, keys, at.pitch);
    at.dv = take(&at.total, keys, at.pitch);
    at.d_distance = take(&at.total, 1, at.distances);
    at.d_bias = take(&at.total, launch->in[IN_BIAS].rows, launch->settings.heads);
    return at;
}

static int64_t attention_scratch(const bs_launch *launch) {
    return lay_out_head(launch).total;
}

typedef struct {
    const bs_share *share;
    const bs_launch *launch;
    head_layout at;
    float *scratch;
    bs_dropout dropout;
    float cap;                      /* or 0 */
    uint32_t window;                /* a causal query sees the keys at a distance below this */
    int head, end_head;             /* the current query head, and the end of the run */
    int64_t column, key_column;     /* where the head starts in a row of q, and of k or v */
    int64_t first_query, first_key; /* among all the queries, and among all the keys */
    int64_t queries, keys;
    /* For a chunk: the leading keys that are in the cache, and the key at which query 0 stands. */
    int64_t listed, past;
    /* The number of leading queries that see no key. With `masked_row_sees_all` they weigh all keys
     * equally and count as `fully_masked`. Otherwise they give zeros and count as `skipped`. */
    int64_t fully_masked, skipped;
    bs_range visible; /* the longest run of keys that starts at the first visible one */
} head_view;

/* This head's part of one of the sequence's keys or values. */
INLINE const float *key_row(const head_view *view, int operand, int64_t key) {
    const bs_matrix *in = view->launch->in;
    if (key < view->listed)
        return bs_row(&in[IN_CACHE], bs_integer(&in[IN_PLACES], view->first_key + key)) +
               (operand == IN_V ? in[IN_CACHE].width / 2 : 0) + view->key_column;
    const bool is_chunk = view->launch->kind == BS_OP_CHUNK_ATTENTION;
    const int64_t first = is_chunk ? view->first_query - view->listed : view->first_key;
    return bs_row(&in[operand], first + key) + view->key_column;
}

/* Copies a row, scaled, and pads it with zeros. */
INLINE void copy_padded(float *to, const float *from, int64_t size, float factor) {
    for (int64_t i = 0; i < size; i += LANES)
        vec_store(to + i, vec_load(from + i, size - i) * factor, LANES);
}

/* Copies this head's part of some rows of q or dy. */
static void gather_rows(const head_view *view, int64_t to, int operand, int64_t first,
                        int64_t count, float factor) {
    for (int64_t row = 0; row < count; row++)
        copy_padded(view->scratch + to + row * view->at.pitch,
                    bs_row(&view->launch->in[operand], first + row) + view->column, view->at.size,
                    factor);
}

/* Copies this head's keys or values. */
static void gather_keys(const head_view *view, int64_t to, int operand) {
    for (int64_t key = 0; key < view->keys; key++)
        copy_padded(view->scratch + to + key * view->at.pitch, key_row(view, operand, key),
                    view->at.size, 1);
}

/* Copies this head's keys or values transposed, and pads them with zeros to whole vectors. */
static void gather_transposed(const head_view *view, int64_t to, int operand) {
    const int64_t size = view->at.size, pitch = view->at.key_pitch;
    for (int64_t key = 0; key < view->keys; key += LANES) {
        const int64_t count = bs_min(LANES, view->keys - key);
        const float *rows[LANES];
        for (int i = 0; i < LANES; i++)
            rows[i] = key_row(view, operand, key + bs_min(i, count - 1));
        for (int64_t first = 0; first < size; first += LANES) {
            vec block[LANES];
#pragma GCC unroll 16
            for (int i = 0; i < LANES; i++)
                block[i] = i < count ? vec_load(rows[i] + first, size - first) : (vec){0};
            vec_transpose(block);
            float *copy = view->scratch + to + first * pitch + key;
#pragma GCC unroll 16
            for (int i = 0; i < LANES; i++)
                if (first + i < size) vec_store(copy + i * pitch, block[i], LANES);
        }
    }
}

/* The bucket of entry `index` in a table by distance, which starts at the distance from the last
 * query to key 0. */
INLINE int64_t bucket_of(const head_view *view, int64_t index) {
    const bs_matrix *buckets = &view->launch->in[IN_BUCKETS];
    const int64_t row = index - (view->past + view->queries - 1) + buckets->rows / 2;
    return bs_integer(buckets, bs_max(0, bs_min(row, buckets->rows - 1)));
}

INLINE int key_heads(const bs_launch *launch) {
    const bool is_chunk = launch->kind == BS_OP_CHUNK_ATTENTION;
    const int64_t width = is_chunk ? launch->in[IN_CACHE].width / 2 : launch->in[IN_K].width;
    return (int)(width * launch->settings.heads / launch->in[IN_Q].width);
}

INLINE int heads_per_group(const bs_launch *launch) {
    return launch->settings.heads / key_heads(launch);
}

INLINE int64_t group_count(const bs_launch *launch) {
    return (int64_t)launch->queries.count * key_heads(launch);
}

/* Points `view` at the first head of a run, where each group is split into `runs` runs. */
static void find_run(head_view *view, int64_t run, int runs) {
    const bs_launch *launch = view->launch;
    const int64_t sequence = run / runs / key_heads(launch);
    const int64_t key_head = run / runs % key_heads(launch), heads = heads_per_group(launch);
    view->head = (int)(key_head * heads + run % runs * heads / runs);
    view->end_head = (int)(key_head * heads + (run % runs + 1) * heads / runs);
    view->key_column = key_head * view->at.size;
    view->first_query = launch->queries.offsets[sequence];
    view->first_key = launch->keys.offsets[sequence];
    view->queries = launch->queries.offsets[sequence + 1] - view->first_query;
    view->keys = launch->keys.offsets[sequence + 1] - view->first_key;
    if (launch->kind == BS_OP_CHUNK_ATTENTION) {
        view->past = launch->settings.causal ? view->keys - view->queries : 0;
        view->listed = launch->settings.causal ? view->past : view->keys;
    }
    const int64_t first_visible = launch->keys.first_visible[sequence];
    int64_t fully_masked =
        launch->settings.causal ? bs_min(bs_max(0, first_visible - view->past), view->queries) : 0;
    if (first_visible == view->keys) fully_masked = view->queries;
    view->fully_masked = launch->settings.masked_row_sees_all ? fully_masked : 0;
    view->skipped = fully_masked - view->fully_masked;
}

/* Prepares what both passes need of the keys: their mask and their transposed copy. */
static void open_keys(head_view *view) {
    const int32_t *visible = view->launch->keys.visible + view->first_key;
    float *masked = view->scratch + view->at.masked;
    for (int64_t key = 0; key < bs_round_up(view->keys, LANES); key++)
        masked[key] = key < view->keys && visible[key] ? 0.0F : 1.0F;
    bs_range run = {0};
    while (run.first < view->keys && !visible[run.first]) run.first++;
    for (run.end = run.first; run.end < view->keys && visible[run.end];) run.end++;
    view->visible = run;
    gather_transposed(view, view->at.keys_transposed, IN_K);
}

/* Fills in the bias of the current head, and zeroes the skipped rows of its y or dq. */
static void open_head(head_view *view) {
    view->column = view->head * view->at.size;
    const bs_matrix *bias_weight = &view->launch->in[IN_BIAS];
    float *bias = view->scratch + view->at.bias;
    for (int64_t index = 0; index < view->queries + bs_round_up(view->keys, LANES); index++)
        bias[index] =
            bias_weight->data ? bs_row(bias_weight, bucket_of(view, index))[view->head] : 0;
    for (int64_t query = 0; query < view->skipped; query++)
        memset(bs_row(&view->launch->out[0], view->first_query + query) + view->column, 0,
               (size_t)view->at.size * sizeof(float));
}

/* Some consecutive queries, and the keys that any of them attends to. A row of scores is indexed
 * by key, and holds nothing outside these keys. */
typedef struct {
    int64_t first, count;
    bs_range keys;      /* they start at a whole vector */
    int64_t end_column; /* the end of the keys, padded to a whole vector */
} strip;

/* Sets `dots` to the dot product of each row of a strip with each key or value. */
static void dot_with_keys(const head_view *view, strip part, int64_t dots, int64_t rows,
                          int64_t transposed) {
    multiply((small_gemm){.c = view->scratch + dots + part.keys.first,
                          .c_stride = view->at.key_pitch,
                          .a = view->scratch + rows,
                          .a_row_step = view->at.pitch,
                          .a_depth_step = 1,
                          .b = view->scratch + transposed + part.keys.first,
                          .b_stride = view->at.key_pitch,
                          .rows = part.count,
                          .columns = part.end_column - part.keys.first,
                          .depth = view->at.size,
                          .scale = 1});
}

/* A causal strip also computes the scores above its diagonal, which in a short sequence are many.
 */
INLINE int64_t strip_queries(const head_view *view) {
    return view->launch->settings.causal && view->keys <= 512 ? QUERY_TILE / 2 : QUERY_TILE;
}

/* Gathers a strip's queries, times the score scale, and computes their dot products with the
 * keys. */
static strip open_strip(const head_view *view, int64_t first) {
    const head_layout *at = &view->at;
    strip part = {.first = first, .count = bs_min(strip_queries(view), view->queries - first)};
    const bool all_keys = !view->launch->settings.causal || first < view->fully_masked;
    const int64_t position = view->past + first;
    part.keys.end = all_keys ? view->keys : bs_min(view->keys, position + part.count);
    part.keys.first = bs_min(bs_max(0, position + 1 - view->window), part.keys.end) / LANES * LANES;
    part.end_column = bs_round_up(part.keys.end, LANES);
    gather_rows(view, at->queries, IN_Q, view->first_query + first, part.count,
                (float)view->launch->settings.scale);
    dot_with_keys(view, part, at->scores, at->queries, at->keys_transposed);
    return part;
}

/* The whole vectors of a strip's keys whose scores for this query are *plain*: they are their dot
 * products, with no mask, bias or cap. In a long sequence nearly all are. */
INLINE bs_range plain_keys(const head_view *view, strip part, int64_t query) {
    const int64_t after = view->launch->settings.causal ? view->past + query + 1 : view->keys;
    const int64_t first = bs_max(view->visible.first, after - view->window);
    const bs_range plain = {bs_round_up(first, LANES),
                            bs_min(view->visible.end, after) / LANES * LANES};
    const bool has_any =
        plain.first < plain.end && !view->launch->in[IN_BIAS].data && view->cap == 0;
    return has_any ? plain : (bs_range){part.keys.first, part.keys.first};
}

/* How a range of keys gets its scores. It is a constant, so each model pays only for what it has.
 */
typedef enum { PLAIN, MASKED, CAPPED } scoring;

/* Calls function(arguments..., keys, scoring) for ranges that cover the strip's keys in order. */
#define FOR_EACH_SCORING(view, part, query, function, ...)                                         \
    do {                                                                                           \
        const bs_range plain = plain_keys(view, part, query);                                      \
        const bs_range after = {plain.end, (part).end_column};                                     \
        function(__VA_ARGS__, (bs_range){(part).keys.first, plain.first}, MASKED);                 \
        function(__VA_ARGS__, plain, PLAIN);                                                       \
        if ((view)->cap > 0)                                                                       \
            function(__VA_ARGS__, after, CAPPED);                                                  \
        else                                                                                       \
            function(__VA_ARGS__, after, MASKED);                                                  \
    } while (0)

/* The final scores of one query for LANES keys, which are -inf for the masked keys, and their
 * slopes with respect to the dot products. */
INLINE activated finish_scores(const head_view *view, const float *dots, int64_t query, int64_t key,
                               const scoring how) {
    if (how == PLAIN) return (activated){vec_load(dots + key, LANES), vec_all(1)};
    const mask keys = lane_numbers() + (int32_t)key;
    if (query < view->fully_masked)
        return (activated){vec_keep(keys >= (int32_t)view->keys, vec_all(-INFINITY)), vec_all(1)};
    const float *bias = view->scratch + view->at.bias + (view->queries - 1 - query);
    mask masked = vec_load(view->scratch + view->at.masked + key, LANES) > 0;
    /* The distance to a future key wraps around, and so exceeds every window. */
    if (view->launch->settings.causal)
        masked |= (bits)((int32_t)(view->past + query) - keys) >= view->window;
    activated score = {vec_load(dots + key, LANES) + vec_load(bias + key, LANES), vec_all(1)};
    if (how == CAPPED) score = soft_cap(score.value, view->cap);
    score.value = vec_select(masked, vec_all(-INFINITY), score.value);
    return score;
}

/* Sets `result` to a strip of weights, one for each key, times rows of keys or values. Those rows
 * are taken a few at a time, so that they stay in L1 for the whole strip. */
static void weigh_rows(const head_view *view, strip part, int64_t weights, int64_t rows) {
    const int64_t together = bs_max(32, 4096 / view->at.pitch);
    int64_t key = part.keys.first;
    do {
        multiply((small_gemm){.c = view->scratch + view->at.result,
                              .c_stride = view->at.pitch,
                              .a = view->scratch + weights + key,
                              .a_row_step = view->at.key_pitch,
                              .a_depth_step = 1,
                              .b = view->scratch + rows + key * view->at.pitch,
                              .b_stride = view->at.pitch,
                              .rows = part.count,
                              .columns = view->at.pitch,
                              .depth = bs_min(together, part.keys.end - key),
                              .scale = 1,
                              .add = key > part.keys.first});
        key += together;
    } while (key < part.keys.end);
}

static head_view thread_view(const bs_share *share, int thread) {
    const bs_op_settings *settings = &share->launch->settings;
    return (head_view){.share = share,
                       .launch = share->launch,
                       .at = lay_out_head(share->launch),
                       .scratch = bs_share_scratch(share, thread),
                       .dropout = launch_dropout(share->launch),
                       .cap = (float)settings->cap,
                       .window = settings->window ? (uint32_t)settings->window : INT32_MAX};
}

/* Calls `work` on this thread's runs of heads; each group has `runs` runs. Runs are assigned
 * round-robin, which balances ragged sequences and is deterministic. */
static void for_own_runs(const bs_share *share, int runs, void (*work)(const head_view *view)) {
    head_view view = thread_view(share, share->thread);
    const int64_t count = group_count(share->launch) * runs;
    for (int64_t run = share->thread; run < count && !bs_share_is_stopped(share);
         run += share->threads) {
        find_run(&view, run, runs);
        open_keys(&view);
        work(&view);
    }
}

#endif
