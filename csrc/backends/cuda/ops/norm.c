/* Launches the norms. */
#include "backends/cuda/ops/ops.h"

/* Enough blocks to fill any GPU, and few enough for one launch to add up their partial sums. */
enum { MOST_SHARES = 512 };

bs_variant bs_norm_variant(const bs_launch *launch) {
    return (bs_variant){.centered = launch->settings.centered};
}

bs_status bs_cuda_norm(const bs_cuda_context *context, const bs_launch *launch) {
    const bs_matrix x = launch->in[0], sum = launch->out[1];
    const bs_norm_arguments arguments = {
        .out = bs_typed(launch->out[0]),
        .x = bs_typed(sum.data ? sum : x),
        .update = bs_typed(sum.data ? x : (bs_matrix){0}),
        .addend = bs_typed(launch->in[3]),
        .mask = bs_cuda_token_dropout(context, launch),
        .norm_weight = launch->in[1].data,
        .bias = launch->in[2].data,
        .extent = BS_EXTENT(x, launch->out[0], sum, launch->in[1], launch->in[2], launch->in[3]),
        .epsilon = (float)launch->settings.epsilon,
        .weight_offset = (float)launch->settings.weight_offset,
    };
    const bs_grid grid = bs_grid_for_rows(x.rows, bs_divide_up(x.width, BS_WIDE_GROUP));
    return bs_launch_norm(context, bs_norm_variant(launch), grid, arguments);
}

static int64_t count_shares(bs_matrix x) {
    return bs_min(bs_divide_up(x.rows, BS_BLOCK_WARPS), MOST_SHARES);
}

/* Each block's partial sum (its *share*) of d_norm_weight or d_bias is an aligned row. */
static int64_t share_stride(bs_matrix x) {
    return bs_round_up(x.width, BS_GROUP);
}

static int64_t shares_bytes(bs_matrix gradient, bs_matrix x) {
    return gradient.data ? bs_cuda_float_bytes(count_shares(x), share_stride(x)) : 0;
}

int64_t bs_cuda_norm_backward_scratch(const bs_launch *launch) {
    return bs_size_add(shares_bytes(launch->out[1], launch->in[1]),
                       shares_bytes(launch->out[2], launch->in[1]));
}

bs_status bs_cuda_norm_backward(const bs_cuda_context *context, const bs_launch *launch) {
    const bs_matrix d_norm_weight = launch->out[1], d_bias = launch->out[2];
    const bs_matrix dy = launch->in[0], x = launch->in[1];
    const bs_variant variant = bs_norm_variant(launch);
    char *scratch = launch->scratch;
    const bs_norm_backward_arguments arguments = {
        .dx = bs_typed(launch->out[0]),
        .dy = bs_typed(dy),
        .x = bs_typed(x),
        .addend = bs_typed(launch->in[3]),
        .norm_weight = launch->in[2].data,
        .sums = {d_norm_weight.data, d_bias.data},
        .shares = {{d_norm_weight.data ? scratch : NULL, share_stride(x), BS_KERNEL_FLOAT32},
                   {d_bias.data ? scratch + shares_bytes(d_norm_weight, x) : NULL, share_stride(x),
                    BS_KERNEL_FLOAT32}},
        .share_count = (int)count_shares(x),
        .extent = BS_EXTENT(x, launch->out[0], dy, launch->in[2], launch->in[3]),
        .epsilon = (float)launch->settings.epsilon,
        .weight_offset = (float)launch->settings.weight_offset,
    };
    if (!d_norm_weight.data && !d_bias.data)
        return bs_launch_norm_backward(context, variant, bs_grid_for(x.rows, BS_BLOCK_WARPS),
                                       arguments);
    BS_TRY(bs_launch_norm_backward(context, variant, (bs_grid){arguments.share_count, BS_BLOCK},
                                   arguments));
    /* One warp takes eight shares, so that their loads are in flight together. */
    const int64_t warps = bs_min(bs_divide_up(arguments.share_count, 8), BS_WARP);
    const bs_grid grid = {bs_divide_up(x.width, BS_WARP), (int)warps * BS_WARP};
    return bs_launch_norm_backward_sums(context, variant, grid, arguments);
}
