/* Launches the ops that work on each row by itself. */
#include "backends/cuda/ops.h"

_Static_assert(BS_KERNEL_RELU == (int)BS_RELU && BS_KERNEL_GELU_ERF == (int)BS_GELU_ERF &&
                   BS_KERNEL_GELU_TANH == (int)BS_GELU_TANH && BS_KERNEL_SILU == (int)BS_SILU &&
                   BS_ACTIVATION_COUNT == 4,
               "the kernels know every activation by its number");

static bs_token_dropout token_dropout(const bs_cuda_engine *engine, const bs_launch *launch) {
    const bs_op_settings *settings = &launch->settings;
    const bs_dropout dropout = bs_dropout_make(settings->dropout, settings->seed, settings->site);
    if (dropout.threshold == 0) return (bs_token_dropout){.dropout = dropout};
    return (bs_token_dropout){.dropout = dropout,
                              .site = {engine->step_scalars, settings->site},
                              .offsets = launch->queries.offsets,
                              .owner = launch->queries.owner,
                              .first_sample = launch->queries.first_sample};
}

bs_status bs_cuda_embed(const bs_cuda_engine *engine, const bs_launch *launch) {
    const bs_matrix y = launch->out[0];
    const bs_embed_arguments arguments = {
        .tokens = bs_typed(y),
        .table = bs_typed(launch->in[0]),
        .ids = bs_ints(launch->in[1]),
        .extent = BS_EXTENT(y, launch->in[0]),
        .scale = (float)launch->settings.scale,
    };
    return bs_launch_embed(engine, bs_grid_for_spans(arguments.extent), arguments);
}

bs_status bs_cuda_embed_backward(const bs_cuda_engine *engine, const bs_launch *launch) {
    const bs_matrix dy = launch->in[0];
    const bs_embed_arguments arguments = {
        .table = bs_typed(launch->out[0]),
        .tokens = bs_typed(dy),
        .ids = bs_ints(launch->in[1]),
        .order = bs_ints(launch->in[2]),
        .extent = BS_EXTENT(dy),
        .scale = (float)launch->settings.scale,
        .skipped_id = launch->settings.skips_padding ? launch->settings.padding_id : -1,
    };
    return bs_launch_embed_backward(engine, bs_grid_for_elements(dy.rows, dy.width), arguments);
}

bs_status bs_cuda_norm(const bs_cuda_engine *engine, const bs_launch *launch) {
    const bs_matrix x = launch->in[0], sum = launch->out[1];
    const bs_norm_arguments arguments = {
        .out = bs_typed(launch->out[0]),
        .x = bs_typed(sum.data ? sum : x),
        .update = bs_typed(sum.data ? x : (bs_matrix){0}),
        .addend = bs_typed(launch->in[3]),
        .mask = token_dropout(engine, launch),
        .gain = launch->in[1].data,
        .bias = launch->in[2].data,
        .extent = BS_EXTENT(x, launch->out[0], sum, launch->in[1], launch->in[2], launch->in[3]),
        .epsilon = (float)launch->settings.epsilon,
    };
    const bs_grid grid = bs_grid_for(x.rows, BS_BLOCK_WARPS);
    return launch->settings.centered ? bs_launch_layer_norm(engine, grid, arguments)
                                     : bs_launch_rms_norm(engine, grid, arguments);
}

/* For the gain's gradient, each row's scale and then its center. What the column sums need comes
 * last. Offsets are in bytes. */
typedef struct {
    int64_t centers_offset, sums_offset, bytes;
} norm_layout;

static norm_layout lay_out_norm(const bs_launch *launch) {
    const bs_matrix d_gain = launch->out[1], d_bias = launch->out[2], x = launch->in[1];
    norm_layout layout = {0};
    if (!d_gain.data && !d_bias.data) return layout;
    const int64_t center_floats =
        launch->settings.centered ? sizeof(bs_row_center) / sizeof(float) : 0;
    layout.centers_offset = bs_cuda_float_bytes(x.rows, 1);
    layout.sums_offset =
        bs_size_add(layout.centers_offset, bs_cuda_float_bytes(x.rows, center_floats));
    layout.bytes = bs_size_add(layout.sums_offset, bs_cuda_sum_columns_scratch(x.rows, x.width));
    return layout;
}

int64_t bs_cuda_norm_backward_scratch(const bs_launch *launch) {
    return lay_out_norm(launch).bytes;
}

bs_status bs_cuda_norm_backward(const bs_cuda_engine *engine, const bs_launch *launch) {
    const bs_matrix d_gain = launch->out[1], d_bias = launch->out[2];
    const bs_matrix dy = launch->in[0], x = launch->in[1];
    const bool centered = launch->settings.centered;
    const norm_layout layout = lay_out_norm(launch);
    char *scratch = launch->scratch;
    const bs_norm_arguments arguments = {
        .out = bs_typed(launch->out[0]),
        .dy = bs_typed(dy),
        .x = bs_typed(x),
        .gain = launch->in[2].data,
        .addend = bs_typed(launch->in[3]),
        .row_centers = d_gain.data && centered ? (void *)(scratch + layout.centers_offset) : NULL,
        .row_scales = d_gain.data ? launch->scratch : NULL,
        .extent = BS_EXTENT(x, launch->out[0], dy, launch->in[2], launch->in[3]),
        .epsilon = (float)launch->settings.epsilon,
    };
    const bs_grid grid = bs_grid_for(x.rows, BS_BLOCK_WARPS);
    BS_TRY(centered ? bs_launch_layer_norm_backward(engine, grid, arguments)
                    : bs_launch_rms_norm_backward(engine, grid, arguments));
    if (d_gain.data) {
        const bs_column_sums sums = {
            .sum = d_gain,
            .x = x,
            .factor = dy,
            .row_centers = arguments.row_centers,
            .row_scales = arguments.row_scales,
            .scratch = scratch + layout.sums_offset,
        };
        BS_TRY(bs_cuda_sum_columns(engine, sums));
    }
    if (!d_bias.data) return BS_OK;
    const bs_column_sums sums = {.sum = d_bias, .x = dy, .scratch = scratch + layout.sums_offset};
    return bs_cuda_sum_columns(engine, sums);
}

bs_status bs_cuda_activate(const bs_cuda_engine *engine, const bs_launch *launch) {
    const bs_matrix x = launch->in[0];
    const bs_activate_arguments arguments = {
        .out = bs_typed(launch->out[0]),
        .x = bs_typed(x),
        .gate = bs_typed(launch->in[1]),
        .mask = token_dropout(engine, launch),
        .extent = BS_EXTENT(x, launch->out[0], launch->in[1]),
        .activation = (int)launch->settings.activation,
    };
    return bs_launch_activate(engine, bs_grid_for_spans(arguments.extent), arguments);
}

bs_status bs_cuda_activate_backward(const bs_cuda_engine *engine, const bs_launch *launch) {
    const bs_matrix x = launch->in[1];
    const bs_activate_arguments arguments = {
        .out = bs_typed(launch->out[0]),
        .d_gate = bs_typed(launch->out[1]),
        .dy = bs_typed(launch->in[0]),
        .x = bs_typed(x),
        .gate = bs_typed(launch->in[2]),
        .mask = token_dropout(engine, launch),
        .extent = BS_EXTENT(x, launch->out[0], launch->out[1], launch->in[0], launch->in[2]),
        .activation = (int)launch->settings.activation,
    };
    return bs_launch_activate_backward(engine, bs_grid_for_spans(arguments.extent), arguments);
}

bs_status bs_cuda_dropout_add(const bs_cuda_engine *engine, const bs_launch *launch) {
    const bs_matrix x = launch->in[0];
    const bs_dropout_add_arguments arguments = {
        .y = bs_typed(launch->out[0]),
        .x = bs_typed(x),
        .addend = bs_typed(launch->in[1]),
        .mask = token_dropout(engine, launch),
        .extent = BS_EXTENT(x, launch->out[0], launch->in[1]),
    };
    return bs_launch_dropout_add(engine, bs_grid_for_spans(arguments.extent), arguments);
}

bs_status bs_cuda_convert_rows(const bs_cuda_engine *engine, bs_matrix to, bs_matrix from) {
    const bs_dropout_add_arguments arguments = {
        .y = bs_typed(to), .x = bs_typed(from), .extent = BS_EXTENT(to, from)};
    return bs_launch_dropout_add(engine, bs_grid_for_spans(arguments.extent), arguments);
}

bs_status bs_cuda_convert(const bs_cuda_engine *engine, const bs_launch *launch) {
    return bs_cuda_convert_rows(engine, launch->out[0], launch->in[0]);
}

bs_status bs_cuda_rotary(const bs_cuda_engine *engine, const bs_launch *launch) {
    const bs_matrix x = launch->in[0], frequencies = launch->in[2];
    const bs_rotary_arguments arguments = {
        .y = bs_typed(launch->out[0]),
        .x = bs_typed(x),
        .frequencies = bs_floats(frequencies),
        .positions = bs_ints(launch->in[1]),
        .rows = x.rows,
        .width = x.width,
        .pairs = frequencies.rows,
        .heads = launch->settings.heads,
        .inverse = launch->settings.inverse,
    };
    return bs_launch_rotary(engine, bs_grid_for_elements(x.rows, arguments.pairs), arguments);
}

bs_status bs_cuda_cross_entropy(const bs_cuda_engine *engine, const bs_launch *launch) {
    enum { LOGITS_PER_THREAD = 16 }; /* with fewer, the block's reductions would dominate */
    const bs_matrix logits = launch->in[0];
    const bs_cross_entropy_arguments arguments = {
        .losses = bs_floats(launch->out[0]),
        .d_logits = bs_typed(launch->out[1]),
        .logits = bs_floats(logits),
        .labels = bs_ints(launch->in[1]),
        .weights = bs_floats(launch->in[2]),
        .extent = BS_EXTENT(logits, launch->out[1]),
        .step = engine->step_scalars,
        .label_smoothing = (float)launch->settings.label_smoothing,
        .z_loss = (float)launch->settings.z_loss,
        .gradient_scale = (float)launch->settings.gradient_scale,
    };
    const int64_t threads = bs_round_up(bs_divide_up(logits.width, LOGITS_PER_THREAD), BS_WARP);
    bs_grid grid = bs_grid_for(logits.rows, 1);
    grid.threads = (int)bs_min(threads, BS_LARGEST_BLOCK);
    return bs_launch_cross_entropy(engine, grid, arguments);
}
