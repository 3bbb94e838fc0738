/* Launches the norm by head. */
#include "backends/cuda/ops/ops.h"

/* A block leaves one partial sum (its *share*) of a weight's gradient. This many blocks for the
 * queries, and as many for the keys, fill any GPU. */
enum { MOST_SHARES = 512 };

enum { QUERIES, KEYS, SIDES };

/* The operands of either pass. */
typedef struct {
    bs_matrix out, x, dy, weights[SIDES], d_weights[SIDES];
    int heads[SIDES];
} operands;

static operands operands_of(const bs_launch *launch) {
    const bs_matrix *in = launch->in, *out = launch->out;
    operands all = {.out = out[0], .heads = {launch->settings.heads, launch->settings.key_heads}};
    if (launch->kind == BS_OP_QK_NORM_BACKWARD) all.dy = *in++;
    all.x = in[0];
    for (int side = 0; side < SIDES; side++) {
        all.weights[side] = in[1 + side];
        all.d_weights[side] = out[1 + side];
    }
    return all;
}

static int count_lanes(int64_t size) {
    if (size > BS_WIDEST_WARP_HEAD) return BS_BLOCK;
    int lanes = 1;
    while (lanes < BS_WARP && (int64_t)lanes * BS_WIDE_GROUP < size) lanes *= 2;
    return lanes;
}

static int64_t count_blocks(const operands *all, int side) {
    const int groups = BS_BLOCK / count_lanes(all->weights[side].width);
    const int64_t heads = bs_size_multiply(all->x.rows, all->heads[side]);
    const int64_t blocks = bs_grid_for(heads, groups).blocks;
    return all->d_weights[side].data ? bs_min(blocks, MOST_SHARES) : blocks;
}

/* A side's scratch has its shares, as aligned rows, and then what adding them up needs. */
static bs_matrix shares_of(const operands *all, int side, void *scratch) {
    const int64_t size = all->weights[side].width;
    if (!all->d_weights[side].data) return (bs_matrix){0};
    return (bs_matrix){scratch, count_blocks(all, side), size, bs_round_up(size, BS_GROUP),
                       .dtype = BS_FLOAT32};
}

static int64_t side_scratch(bs_matrix shares) {
    return bs_size_add(bs_cuda_float_bytes(shares.rows, shares.stride),
                       bs_cuda_sum_columns_scratch(shares.rows, shares.width));
}

int64_t bs_cuda_qk_norm_backward_scratch(const bs_launch *launch) {
    const operands all = operands_of(launch);
    return bs_size_add(side_scratch(shares_of(&all, QUERIES, NULL)),
                       side_scratch(shares_of(&all, KEYS, NULL)));
}

static bs_matrix columns_from(bs_matrix matrix, int64_t first) {
    return bs_matrix_columns(matrix, first, matrix.width - first);
}

static bs_normed_heads describe_side(const operands *all, int side, int64_t first) {
    const bs_matrix out = columns_from(all->out, first), x = columns_from(all->x, first);
    const bs_matrix dy = columns_from(all->dy, first), weight = all->weights[side];
    const bool whole_groups = all->heads[side] == 1 || weight.width % BS_WIDE_GROUP == 0;
    return (bs_normed_heads){.out = bs_typed(out),
                             .x = bs_typed(x),
                             .dy = bs_typed(dy),
                             .norm_weight = weight.data,
                             .heads = all->heads[side],
                             .size = (int)weight.width,
                             .lanes = count_lanes(weight.width),
                             .blocks = (int)count_blocks(all, side),
                             .aligned = whole_groups && BS_ALL_ALIGNED(out, x, dy, weight)};
}

static bs_qk_norm_arguments describe(const operands *all, const bs_op_settings *settings) {
    const int64_t first_key = all->heads[QUERIES] * all->weights[QUERIES].width;
    const int64_t first_copied = first_key + all->heads[KEYS] * all->weights[KEYS].width;
    const bs_matrix to = columns_from(all->out, first_copied);
    const bs_matrix from = columns_from(all->dy.data ? all->dy : all->x, first_copied);
    return (bs_qk_norm_arguments){.queries = describe_side(all, QUERIES, 0),
                                  .keys = describe_side(all, KEYS, first_key),
                                  .rest_to = bs_typed(to.width ? to : (bs_matrix){0}),
                                  .rest_from = bs_typed(to.width ? from : (bs_matrix){0}),
                                  .rest = BS_EXTENT(to, from),
                                  .epsilon = (float)settings->epsilon,
                                  .weight_offset = (float)settings->weight_offset};
}

static bs_grid grid_of(const bs_qk_norm_arguments *arguments) {
    return (bs_grid){arguments->queries.blocks + arguments->keys.blocks, BS_BLOCK};
}

bs_status bs_cuda_qk_norm(const bs_cuda_context *context, const bs_launch *launch) {
    const operands all = operands_of(launch);
    const bs_qk_norm_arguments arguments = describe(&all, &launch->settings);
    return bs_launch_qk_norm(context, grid_of(&arguments), arguments);
}

bs_status bs_cuda_qk_norm_backward(const bs_cuda_context *context, const bs_launch *launch) {
    const operands all = operands_of(launch);
    bs_matrix shares[SIDES] = {shares_of(&all, QUERIES, launch->scratch)};
    shares[KEYS] = shares_of(&all, KEYS, (char *)launch->scratch + side_scratch(shares[QUERIES]));
    bs_qk_norm_arguments arguments = describe(&all, &launch->settings);
    arguments.queries.shares = bs_floats(shares[QUERIES]);
    arguments.keys.shares = bs_floats(shares[KEYS]);
    BS_TRY(bs_launch_qk_norm_backward(context, grid_of(&arguments), arguments));
    for (int side = 0; side < SIDES; side++) {
        const bs_matrix own = shares[side];
        if (own.rows == 0) continue;
        BS_TRY(bs_cuda_sum_columns(context, all.d_weights[side], own,
                                   (char *)own.data + bs_cuda_float_bytes(own.rows, own.stride)));
    }
    return BS_OK;
}
