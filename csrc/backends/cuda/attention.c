/* Launches attention. */
#include "backends/cuda/ops.h"

typedef bs_status launcher(const bs_cuda_engine *, bs_grid, bs_attention_arguments);

/* A thread keeps its part of the result in registers, so larger heads have kernels of their own. */
typedef struct {
    int largest_head, threads;
    launcher *forward, *backward_queries, *backward_keys;
} kernel_set;

#define KERNEL_SET(name, size, backward_size, threads)                                             \
    {size, threads, bs_launch_##name##_##size,                                                     \
     bs_launch_##name##_backward_queries_##backward_size,                                          \
     bs_launch_##name##_backward_keys_##backward_size}
static const kernel_set plain_sets[] = {KERNEL_SET(attention, 64, 64, BS_BLOCK),
                                        KERNEL_SET(attention, 128, 256, BS_BLOCK),
                                        KERNEL_SET(attention, 256, 256, BS_BLOCK)};
static const kernel_set tensor_sets[] = {KERNEL_SET(tensor_attention, 64, 64, BS_TENSOR_BLOCK),
                                         KERNEL_SET(tensor_attention, 128, 128, BS_TENSOR_BLOCK)};

static bool suits_tensor_cores(const bs_launch *launch) {
    const bs_matrix *in = launch->in, *out = launch->out;
    if (in[0].dtype == BS_FLOAT32 || in[0].width / launch->settings.heads % BS_WIDE_GROUP != 0)
        return false;
    if (launch->kind == BS_OP_ATTENTION) return BS_ALL_ALIGNED(in[0], in[1], in[2], out[0]);
    if (out[3].data && in[4].rows / 2 > BS_LARGEST_TENSOR_RADIUS) return false;
    return BS_ALL_ALIGNED(in[0], in[1], in[2], in[5], in[7], out[0], out[1], out[2]);
}

static bs_status choose_kernels(const kernel_set **kernels, const bs_cuda_engine *engine,
                                const bs_launch *launch) {
    const int64_t head_size = launch->in[0].width / launch->settings.heads;
    if (engine->takes[BS_TENSOR_ATTENTION] && suits_tensor_cores(launch)) {
        for (int i = 0; i < BS_COUNT_OF(tensor_sets); i++) {
            *kernels = &tensor_sets[i];
            if (head_size <= tensor_sets[i].largest_head) return BS_OK;
        }
    }
    for (int i = 0; i < BS_COUNT_OF(plain_sets); i++) {
        *kernels = &plain_sets[i];
        if (head_size <= plain_sets[i].largest_head) return BS_OK;
    }
    return bs_fail(BS_INVALID, "attention on CUDA takes heads of up to %d elements, not %lld",
                   (*kernels)->largest_head, (long long)head_size);
}

static int tile_count(const bs_sequences *sequences) {
    return (int)bs_divide_up(sequences->longest, BS_TILE);
}

/* Launches a block for every `block_heads` heads and every tile of `tiled`: the queries or the
 * keys. */
static bs_status launch_tiles(const bs_cuda_engine *engine, launcher *kernel, int threads,
                              const bs_sequences *tiled, bs_attention_arguments arguments) {
    arguments.tiles = tile_count(tiled);
    const int64_t blocks = bs_size_multiply((int64_t)tiled->count * arguments.tiles,
                                            arguments.heads / arguments.block_heads);
    return kernel(engine, (bs_grid){blocks, threads}, arguments);
}

/* What the forward and backward ops have in common. */
static bs_attention_arguments common_arguments(const bs_cuda_engine *engine,
                                               const bs_launch *launch) {
    const bs_op_settings *settings = &launch->settings;
    const bs_matrix bias = launch->in[3], buckets = launch->in[4];
    return (bs_attention_arguments){
        .q = bs_typed(launch->in[0]),
        .k = bs_typed(launch->in[1]),
        .v = bs_typed(launch->in[2]),
        .bias = bs_floats(bias),
        .buckets = bs_ints(buckets),
        .query_offsets = launch->queries.offsets,
        .key_offsets = launch->keys.offsets,
        .first_visible = launch->keys.first_visible,
        .visible = launch->keys.visible,
        .dropout = bs_dropout_make(settings->dropout, settings->seed, settings->site),
        .site = {engine->step_scalars, settings->site},
        .first_sample = launch->queries.first_sample,
        .heads = settings->heads,
        .head_size = (int)(launch->in[0].width / settings->heads),
        .bucket_count = (int)bias.rows,
        .radius = (int)(buckets.rows / 2),
        .causal = settings->causal,
        .blind_sees_all = settings->blind_sees_all,
        .group_heads = (int)(launch->in[0].width / launch->in[1].width),
        .block_heads = 1,
        .scale = (float)settings->scale,
    };
}

bs_status bs_cuda_attention(const bs_cuda_engine *engine, const bs_launch *launch) {
    const kernel_set *kernels;
    BS_TRY(choose_kernels(&kernels, engine, launch));
    bs_attention_arguments arguments = common_arguments(engine, launch);
    arguments.y = bs_typed(launch->out[0]);
    arguments.log_sum = bs_floats(launch->out[1]);
    return launch_tiles(engine, kernels->forward, kernels->threads, &launch->queries, arguments);
}

/* The queries' terms come first. For d_bias there follow a share from each tile of queries, and
 * room to sum those. Offsets are in bytes. */
typedef struct {
    int64_t share_count, share_width;
    int64_t shares_offset, sums_offset, bytes;
} scratch_layout;

static scratch_layout lay_out_scratch(const bs_launch *launch) {
    const bs_matrix d_bias = launch->out[3];
    const int64_t terms = launch->in[0].dtype == BS_FLOAT32 ? 1 : BS_QUERY_TERMS;
    scratch_layout layout = {
        .bytes = bs_cuda_float_bytes(launch->in[0].rows, terms * launch->settings.heads)};
    if (!d_bias.data) return layout;
    layout.share_count = (int64_t)launch->queries.count * tile_count(&launch->queries);
    layout.share_width = bs_size_multiply(d_bias.rows, d_bias.width);
    layout.shares_offset = layout.bytes;
    layout.sums_offset =
        bs_size_add(layout.bytes, bs_cuda_float_bytes(layout.share_count, layout.share_width));
    layout.bytes = bs_size_add(layout.sums_offset,
                               bs_cuda_sum_columns_scratch(layout.share_count, layout.share_width));
    return layout;
}

int64_t bs_cuda_attention_backward_scratch(const bs_launch *launch) {
    return lay_out_scratch(launch).bytes;
}

bs_status bs_cuda_attention_backward(const bs_cuda_engine *engine, const bs_launch *launch) {
    const kernel_set *kernels;
    BS_TRY(choose_kernels(&kernels, engine, launch));
    const bs_matrix d_bias = launch->out[3];
    const scratch_layout layout = lay_out_scratch(launch);
    void *shares = d_bias.data ? (char *)launch->scratch + layout.shares_offset : NULL;

    bs_attention_arguments arguments = common_arguments(engine, launch);
    arguments.dq = bs_typed(launch->out[0]);
    arguments.dk = bs_typed(launch->out[1]);
    arguments.dv = bs_typed(launch->out[2]);
    arguments.y = bs_typed(launch->in[5]);
    arguments.log_sum = bs_floats(launch->in[6]);
    arguments.dy = bs_typed(launch->in[7]);
    arguments.query_terms = launch->scratch;
    arguments.bucket_partial = shares;
    BS_TRY(launch_tiles(engine, kernels->backward_queries, kernels->threads, &launch->queries,
                        arguments));
    arguments.block_heads = arguments.group_heads;
    BS_TRY(
        launch_tiles(engine, kernels->backward_keys, kernels->threads, &launch->keys, arguments));
    if (!d_bias.data) return BS_OK;

    const bs_column_sums sums = {
        .sum = d_bias,
        .x = bs_matrix_make(shares, layout.share_count, layout.share_width, BS_FLOAT32),
        .scratch = (char *)launch->scratch + layout.sums_offset,
    };
    return bs_cuda_sum_columns(engine, sums);
}
