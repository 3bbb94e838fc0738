/* Launches the ops on the key/value cache. */
#include "backends/cuda/ops/ops.h"

bs_status bs_cuda_store_in_cache(const bs_cuda_context *context, const bs_launch *launch) {
    const bs_matrix from = launch->in[0];
    const bs_embed_arguments arguments = {
        .indexed = bs_typed(launch->out[0]),
        .tokens = bs_typed(from),
        .ids = bs_ints(launch->in[1]),
        .extent = BS_EXTENT(from, launch->out[0]),
    };
    return bs_launch_cache_write(context, bs_grid_for_spans(arguments.extent), arguments);
}

static int64_t scores_bytes(const bs_launch *launch) {
    return bs_cuda_float_bytes(launch->in[2].rows, launch->settings.heads);
}

/* The scratch holds the scores, and then each split's partial result. */
int64_t bs_cuda_cached_attention_scratch(const bs_launch *launch) {
    const bs_matrix q = launch->in[0];
    const int64_t keys = launch->in[2].rows;
    const int64_t parts = keys < BS_FEWEST_SPLIT_KEYS ? 0 : keys / BS_SPLIT_KEYS + q.rows;
    return bs_size_add(scores_bytes(launch),
                       bs_cuda_float_bytes(parts, q.width + INT64_C(2) * launch->settings.heads));
}

bs_status bs_cuda_cached_attention(const bs_cuda_context *context, const bs_launch *launch) {
    const bs_matrix q = launch->in[0], cache = launch->in[1];
    const int heads = launch->settings.heads;
    bs_cached_attention_arguments arguments = {
        .y = bs_typed(launch->out[0]),
        .q = bs_typed(q),
        .cache = bs_typed(cache),
        .places = bs_ints(launch->in[2]),
        .bias = bs_floats(launch->in[3]),
        .buckets = bs_ints(launch->in[4]),
        .scores = launch->scratch,
        .key_offsets = launch->keys.offsets,
        .visible = launch->keys.visible,
        .values = cache.width / 2,
        .heads = heads,
        .head_size = (int)(q.width / heads),
        .group = (int)(2 * q.width / cache.width),
        .radius = (int)(launch->in[4].rows / 2),
        .aligned = BS_ALL_ALIGNED(q, cache) && q.width / heads % BS_WIDE_GROUP == 0,
        .scale = (float)launch->settings.scale,
        .cap = (float)launch->settings.cap,
    };
    enum { BUSY_BLOCKS = 1024 }; /* this many fill any GPU without splitting */
    const int64_t blocks = q.rows * heads;
    if (!context->takes[BS_SPLIT_KEY_DECODING] || !arguments.aligned || blocks >= BUSY_BLOCKS ||
        launch->keys.longest < BS_FEWEST_SPLIT_KEYS) {
        return bs_launch_cached_attention(context, (bs_grid){blocks, BS_BLOCK}, arguments);
    }
    arguments.parts = (float *)((char *)launch->scratch + scores_bytes(launch));
    arguments.splits = (int)bs_divide_up(launch->keys.longest, BS_SPLIT_KEYS);
    BS_TRY(bs_launch_split_attention(context, (bs_grid){blocks * arguments.splits, BS_BLOCK},
                                     arguments));
    const int threads = (int)bs_min(bs_round_up(arguments.head_size, BS_WARP), BS_BLOCK);
    return bs_launch_split_attention_merge(context, (bs_grid){blocks, threads}, arguments);
}
