#include "train/adamw.h"

#include <math.h>

#include "pipeline/planes.h"
#include "train/gradients.h"

typedef struct {
    const bs_spread *spread;
    const bs_adamw *options;
    bs_op_settings settings;
} updating;

static bs_matrix part_of(const bs_spread *spread, int plane, const bs_weight *weight) {
    return bs_matrix_rows(bs_plane_matrix(spread, plane, spread->owner[weight->parameter]),
                          weight->first_row, weight->rows);
}

static bs_status update_own(bs_crew *crew, void *context, int device) {
    const updating *update = context;
    const bs_spread *spread = update->spread;
    const bs_adamw *options = update->options;
    bs_trace *trace = options->traces ? &options->traces[device] : NULL;
    BS_TRY(bs_trace_begin(
        trace, spread->devices[device],
        (bs_trace_span){
            .kind = "optimizer", .stage = -1, .micro_batch = -1, .queue = BS_QUEUE_COMPUTE}));
    for (int i = 0; i < spread->graph->weights.count; i++) {
        const bs_weight *weight = &spread->graph->weights.items[i];
        const bs_replica *owner = &spread->replicas.items[spread->owner[weight->parameter]];
        if (owner->device != device || !owner->dirty) continue;
        bs_launch launch = {.kind = BS_OP_ADAMW,
                            .settings = update->settings,
                            .out = {part_of(spread, BS_PLANE_WEIGHTS, weight),
                                    part_of(spread, options->mean_plane, weight),
                                    part_of(spread, options->square_plane, weight)},
                            .in = {part_of(spread, BS_PLANE_GRADIENTS, weight)}};
        launch.settings.decay = 1 - options->rate * options->weight_decay[i];
        BS_TRY(bs_device_issue(spread->devices[device], crew, &launch));
    }
    return bs_trace_end(trace);
}

/* Copying, rather than updating each copy, keeps them identical even where a CPU and a GPU would
 * round differently. */
static bs_status refresh_copies(const bs_spread *spread) {
    for (int index = 0; index < spread->replicas.count; index++) {
        const bs_replica *copy = &spread->replicas.items[index];
        const int owner = spread->owner[copy->parameter];
        if (copy->is_owner || !spread->replicas.items[owner].dirty) continue;
        BS_TRY(bs_transfer(
            bs_plane_place(spread, BS_PLANE_WEIGHTS, index),
            bs_plane_place(spread, BS_PLANE_WEIGHTS, owner),
            bs_parameter_bytes(&spread->graph->parameters.items[copy->parameter]),
            bs_spread_route(spread, spread->replicas.items[owner].device, copy->device)));
    }
    return BS_OK;
}

bs_status bs_adamw_step(double *norm, bs_spread *spread, const bs_adamw *options) {
    BS_TRY(bs_gradients_check_whole(spread));
    BS_TRY(bs_gradients_sum(spread));
    BS_TRY(bs_gradients_norm(norm, spread));
    if (!isfinite(*norm)) return BS_OK;

    const double step = (double)++*options->steps;
    updating update = {.spread = spread,
                       .options = options,
                       .settings = {.gradient_scale = fmin(1, options->max_norm / (*norm + 1e-6)),
                                    .beta1 = options->beta1,
                                    .beta2 = options->beta2,
                                    .epsilon = options->epsilon,
                                    .step_size = options->rate / (1 - pow(options->beta1, step)),
                                    .square_correction = 1 / sqrt(1 - pow(options->beta2, step))}};
    BS_TRY(bs_devices_run(spread->devices, spread->device_count, update_own, &update, NULL));
    BS_TRY(refresh_copies(spread));
    for (int device = 0; options->traces && device < spread->device_count; device++)
        BS_TRY(bs_trace_finish(&options->traces[device]));
    return BS_OK;
}
