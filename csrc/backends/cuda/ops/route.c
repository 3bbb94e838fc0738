/* Launches the router of a mixture of experts. */
#include "backends/cuda/ops/ops.h"

_Static_assert(BS_KERNEL_MAX_EXPERTS == (int)BS_MAX_EXPERTS, "shared memory holds every expert");
_Static_assert(BS_MAX_ACTIVE_EXPERTS <= (int)BS_WARP, "each of a token's experts has a lane");

static int64_t count_chunks(bs_matrix logits) {
    return bs_divide_up(logits.rows, BS_ROUTED_CHUNK);
}

/* The scratch has `members` and then `earlier`, and each gets this many bytes. */
static int64_t table_bytes(bs_matrix logits) {
    const int64_t chunks = count_chunks(logits);
    return chunks > 1 ? bs_aligned((chunks + 1) * logits.width * (int64_t)sizeof(int32_t)) : 0;
}

int64_t bs_cuda_route_scratch(const bs_launch *launch) {
    return 2 * table_bytes(launch->in[0]);
}

bs_status bs_cuda_route(const bs_cuda_context *context, const bs_launch *launch) {
    enum { CHUNKS_PER_WARP = 8 }; /* in bs_route_counts, as far as a block has warps */
    const bs_matrix logits = launch->in[0];
    const int64_t chunks = count_chunks(logits);
    bs_route_arguments arguments = {
        .logits = bs_floats(logits),
        .gates = bs_floats(launch->out[0]),
        .rows = bs_int_matrix(launch->out[1]),
        .tokens = bs_int_matrix(launch->out[2]),
        .offsets = bs_int_matrix(launch->out[3]),
        .token_count = (int)logits.rows,
        .chunks = (int)chunks,
        .experts = (int)logits.width,
        .active = (int)launch->out[0].width,
        .normalizes = launch->settings.normalizes,
    };
    const bs_grid by_chunk = {chunks, (int)bs_min(logits.rows, BS_ROUTED_CHUNK) * BS_WARP};
    if (chunks == 1) return bs_launch_route(context, by_chunk, arguments);

    arguments.members = launch->scratch;
    arguments.earlier = (int *)((char *)launch->scratch + table_bytes(logits));
    const int64_t warps = bs_min(bs_divide_up(chunks, CHUNKS_PER_WARP), BS_LARGEST_BLOCK / BS_WARP);
    const bs_grid by_expert = {bs_divide_up(logits.width, BS_WARP), (int)warps * BS_WARP};
    BS_TRY(bs_launch_route(context, by_chunk, arguments));
    BS_TRY(bs_launch_route_counts(context, by_expert, arguments));
    return bs_launch_route_rows(context, by_chunk, arguments);
}

bs_status bs_cuda_route_backward(const bs_cuda_context *context, const bs_launch *launch) {
    const bs_matrix d_gates = launch->in[0], logits = launch->in[1], balance = launch->in[2];
    const bs_route_backward_arguments arguments = {
        .d_logits = bs_floats(launch->out[0]),
        .d_gates = bs_floats(d_gates),
        .logits = bs_floats(logits),
        .balance = bs_floats(balance),
        .visible = balance.data ? launch->queries.visible : NULL,
        .token_count = (int)logits.rows,
        .experts = (int)logits.width,
        .active = (int)d_gates.width,
        .normalizes = launch->settings.normalizes,
    };
    return bs_launch_route_backward(context, bs_grid_for(logits.rows, BS_BLOCK_WARPS), arguments);
}

bs_status bs_cuda_expert_load(const bs_cuda_context *context, const bs_launch *launch) {
    const bs_matrix choices = launch->out[0], logits = launch->in[0];
    const bs_expert_load_arguments arguments = {
        .choices = bs_floats(choices),
        .probabilities = bs_floats(launch->out[1]),
        .logits = bs_floats(logits),
        .counted = bs_int_matrix(launch->in[1]),
        .token_count = (int)logits.rows,
        .rows = (int)choices.rows,
        .experts = (int)logits.width,
        .active = launch->settings.active_experts,
    };
    return bs_launch_expert_load(context, bs_grid_for(choices.rows, BS_BLOCK_WARPS), arguments);
}
