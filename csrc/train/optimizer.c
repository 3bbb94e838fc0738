/* Clips the gradients, launches each weight's update, and distributes the new weights. */
#include "train/optimizer.h"

#include <math.h>

#include "base/sizes.h"
#include "pipeline/state/param_buffers.h"
#include "pipeline/step/prepare.h"
#include "train/gradients.h"

typedef struct {
    bs_placed_model *placed;
    const bs_optimizer *optimizer;
    double clipping; /* what the gradients are multiplied by */
    char *scratch[BS_MAX_DEVICES];
    bs_buffer
        *on_host[BS_MAX_DEVICES]; /* with offloaded state: holds one weight and its gradient */
} updating;

/* Each weight has its own update count, since it may have been frozen or absent for some steps. The
 * count is kept with the optimizer's state, so this returns NULL if there is no state. */
static int64_t *updates_of(const updating *u, int weight) {
    const bs_optimizer *optimizer = u->optimizer;
    const int buffer_id = optimizer->square_buffer != BS_NO_BUFFER ? optimizer->square_buffer
                                                                   : optimizer->mean_buffer;
    return buffer_id == BS_NO_BUFFER ? NULL
                                     : &u->placed->param_buffers.items[buffer_id].updates[weight];
}

static bs_op_settings settings_for(const updating *u, int weight) {
    const bs_optimizer *optimizer = u->optimizer;
    const int64_t *updates = updates_of(u, weight);
    const double t = updates ? (double)(*updates + 1) : 1;
    bs_op_settings settings = optimizer->settings;
    settings.gradient_scale *= u->clipping;
    settings.weight_decay = optimizer->weight_decay[weight];
    if (optimizer->kind == BS_OP_ADAMW) {
        settings.decay = 1 - settings.step_size * settings.weight_decay;
        settings.step_size /= 1 - pow(settings.beta1, t);
        settings.square_correction = 1 / sqrt(1 - pow(settings.beta2, t));
    } else if (optimizer->kind == BS_OP_SGD) {
        if (t == 1) settings.dampening = 0; /* the momentum starts as the gradient */
    } else {
        settings.beta2 = 1 - pow(t, optimizer->decay_rate);
        settings.factored = !u->placed->graph->weights.items[weight].is_vector;
        settings.matrices = (int)u->placed->graph->weights.items[weight].experts;
        if (optimizer->relative_step)
            settings.step_size = fmin(optimizer->warmup_init ? 1e-6 * t : 1e-2, 1 / sqrt(t));
    }
    return settings;
}

static bool is_updated(const bs_placed_model *placed, const bs_weight *weight) {
    return !weight->frozen && placed->param_copies.items[placed->owner[weight->parameter]].dirty;
}

/* Sets `launch` and returns true if this device updates part of the weight. */
static bool update_launch(bs_launch *launch, const updating *u, int index, int device) {
    const bs_placed_model *placed = u->placed;
    const bs_weight *weight = &placed->graph->weights.items[index];
    const int owner = placed->owner[weight->parameter];
    if (placed->param_copies.items[owner].device != device || !is_updated(placed, weight))
        return false;
    const bs_shard part = placed->graph->options.zero
                              ? bs_shard_of(placed, weight)
                              : (bs_shard){0, bs_weight_elements(placed->graph, weight)};
    const bs_matrix own = bs_param_buffer_slice(placed, BS_BUFFER_WEIGHTS, owner, weight, part);
    const bs_matrix master = bs_param_buffer_weight(placed, BS_BUFFER_MASTERS, owner, weight);
    *launch = (bs_launch){
        .kind = u->optimizer->kind,
        .settings = settings_for(u, index),
        .out = {master.data ? master : own,
                bs_param_buffer_weight(placed, u->optimizer->mean_buffer, owner, weight),
                bs_param_buffer_weight(placed, u->optimizer->square_buffer, owner, weight),
                master.data ? own : (bs_matrix){0}},
        .in = {bs_param_buffer_slice(placed, BS_BUFFER_GRADIENTS, owner, weight, part)},
        .scratch = u->scratch[device]};
    return own.data != NULL;
}

static bs_status reserve_scratch(updating *u, int device) {
    bs_placed_model *placed = u->placed;
    const bool offloads = placed->graph->options.offloads_state;
    int64_t scratch = 0, largest = 0;
    bs_launch launch;
    for (int i = 0; i < placed->graph->weights.count; i++) {
        if (!update_launch(&launch, u, i, device)) continue;
        scratch = bs_max(scratch, bs_device_scratch_bytes(
                                      offloads ? placed->host : placed->devices[device], &launch));
        largest = bs_max(largest, bs_aligned(bs_matrix_bytes(launch.in[0])));
    }
    if (offloads)
        return bs_device_allocate(&u->on_host[device], placed->host, 2 * largest + scratch,
                                  "an offloaded update");
    return scratch ? bs_placed_model_arena(&u->scratch[device], placed, device, scratch) : BS_OK;
}

typedef struct {
    bs_device *host;
    const bs_launch *launch;
} hosted_op;

static bs_status issue_on_host(bs_worker_group *worker_group, void *context, int index) {
    (void)index;
    const hosted_op *op = context;
    return bs_device_issue(op->host, worker_group, op->launch);
}

/* Copies the gradient to the host, updates there, and copies the new weight back. The old weight is
 * copied to the host too, if it has no master weight there. One device's copies overlap the host's
 * work for another device. */
static bs_status update_on_host(const updating *u, int device, bs_launch launch) {
    bs_device *user = u->placed->devices[device], *host = u->placed->host;
    bs_matrix *gradient = &launch.in[0], *weight = &launch.out[launch.out[3].data ? 3 : 0];
    const bs_place home = {user, weight->data};
    const int64_t bytes = bs_aligned(bs_matrix_bytes(*gradient));
    char *near = u->on_host[device]->data;
    BS_TRY(bs_download(near, (bs_place){user, gradient->data}, bs_matrix_bytes(*gradient)));
    gradient->data = near;
    weight->data = near + bytes;
    launch.scratch = near + 2 * bytes;
    if (weight == &launch.out[0]) BS_TRY(bs_download(weight->data, home, bs_matrix_bytes(*weight)));
    BS_TRY(bs_devices_run(&host, 1, issue_on_host, &(hosted_op){host, &launch}, NULL));
    return bs_upload(home, weight->data, bs_matrix_bytes(*weight));
}

/* Under ZeRO stages 1 and 2, each rank updates its shard of a weight that all ranks hold, so this
 * adds an all-gather of the weight to the bucket. */
static bs_status gather_later(bs_bucket *bucket, const bs_weight *weight) {
    const bs_placed_model *placed = bucket->placed;
    const bs_zero zero = placed->graph->options.zero;
    const int owner = placed->owner[weight->parameter];
    if (zero == BS_SHARDS_NOTHING || zero == BS_SHARDS_WEIGHTS || !is_updated(placed, weight) ||
        placed->param_copies.items[owner].device != bucket->device)
        return BS_OK;
    return bs_bucket_add(bucket, BS_COMM_ALL_GATHER, weight,
                         bs_param_buffer_spot(placed, BS_BUFFER_WEIGHTS, owner).buffer,
                         bs_param_buffer_weight(placed, BS_BUFFER_WEIGHTS, owner, weight));
}

static bs_status update_weights(const updating *u, bs_worker_group *worker_group,
                                bs_bucket *bucket) {
    const int device = bucket->device, count = u->placed->graph->weights.count;
    bs_op_batch batch = {.device = u->placed->devices[device]};
    bs_launch launch;
    for (int i = 0, ticket; i < count; i++) {
        if (update_launch(&launch, u, i, device))
            BS_TRY(u->on_host[device] ? update_on_host(u, device, launch)
                                      : bs_op_batch_add(&batch, worker_group, &launch));
        BS_TRY(gather_later(bucket, &u->placed->graph->weights.items[i]));
        if (!bs_bucket_is_full(bucket) && i < count - 1) continue;
        BS_TRY(bs_op_batch_flush(&batch, worker_group));
        BS_TRY(bs_bucket_start(&ticket, bucket, worker_group));
    }
    return BS_OK;
}

static bs_trace *trace_of(const updating *u, int device) {
    return u->optimizer->traces && bs_placed_model_is_own(u->placed, device)
               ? &u->optimizer->traces[device]
               : NULL;
}

/* All of a device's updates count as one op. Each reads the gradient, and reads and writes the
 * rest. */
static bs_traced_op describe_updates(const updating *u, int device) {
    bs_traced_op op = {.name = bs_op_name(u->optimizer->kind), .unit = -1};
    bs_launch launch;
    for (int weight = 0; weight < u->placed->graph->weights.count; weight++) {
        if (!update_launch(&launch, u, weight, device)) continue;
        op.cost.bytes += (double)bs_matrix_bytes(launch.in[0]);
        for (int i = 0; i < BS_MAX_OUTPUTS; i++)
            op.cost.bytes += 2 * (double)bs_matrix_bytes(launch.out[i]);
    }
    return op;
}

static bs_status update_own(bs_worker_group *worker_group, void *context, int device) {
    const updating *u = context;
    bs_bucket bucket = {.placed = u->placed, .device = device};
    const bs_status status = update_weights(u, worker_group, &bucket);
    free(bucket.comm_ops.items);
    BS_TRY(status);
    BS_TRY(bs_trace_end_op(trace_of(u, device)));
    return bs_trace_end(trace_of(u, device));
}

/* Copying, rather than updating each copy, keeps the copies identical even where a CPU and a GPU
 * would round differently. */
static bs_status refresh_copies(const bs_placed_model *placed) {
    for (int index = 0; index < placed->param_copies.count; index++) {
        const bs_param_copy *copy = &placed->param_copies.items[index];
        const int owner = placed->owner[copy->parameter];
        if (copy->is_owner || !placed->param_copies.items[owner].dirty) continue;
        BS_TRY(bs_mesh_transfer(placed, bs_param_buffer_spot(placed, BS_BUFFER_WEIGHTS, index),
                                bs_param_buffer_spot(placed, BS_BUFFER_WEIGHTS, owner),
                                bs_param_buffer_bytes(placed, BS_BUFFER_WEIGHTS, owner)));
    }
    return BS_OK;
}

static bs_status check_state(const bs_placed_model *placed, const bs_optimizer *optimizer) {
    const bs_graph_options *options = &placed->graph->options;
    if (optimizer->kind == BS_OP_ADAFACTOR && options->zero && !options->shards_whole)
        return bs_fail(BS_INVALID, "Adafactor needs a model that is sharded by whole tensors");
    const int mean = optimizer->mean_buffer, squares = optimizer->square_buffer;
    const bool has_mean = mean >= BS_FIRST_STATE_BUFFER && bs_param_buffer_exists(placed, mean) &&
                          !placed->param_buffers.items[mean].factored;
    const bool has_squares =
        squares >= BS_FIRST_STATE_BUFFER && bs_param_buffer_exists(placed, squares) &&
        placed->param_buffers.items[squares].factored == (optimizer->kind == BS_OP_ADAFACTOR);
    if ((has_mean || (mean == BS_NO_BUFFER && optimizer->kind != BS_OP_ADAMW)) &&
        (optimizer->kind == BS_OP_SGD ? squares == BS_NO_BUFFER : has_squares))
        return BS_OK;
    return bs_fail(BS_INVALID, "the optimizer's state is not this model's");
}

/* Makes all of the update's allocations, without involving other processes. */
static bs_status prepare(updating *u) {
    bs_placed_model *placed = u->placed;
    const bs_trace_span span = {
        .kind = "optimizer", .stage = -1, .micro_batch = -1, .queue = BS_QUEUE_COMPUTE};
    BS_TRY(bs_param_buffer_allocate(placed, BS_BUFFER_MASTERS));
    for (int device = 0; device < placed->device_count; device++) {
        if (!bs_placed_model_is_idle(placed, device)) BS_TRY(reserve_scratch(u, device));
        BS_TRY(bs_trace_begin(trace_of(u, device), placed->devices[device], span));
        if (bs_trace_times_ops(trace_of(u, device)))
            BS_TRY(bs_trace_begin_op(trace_of(u, device), describe_updates(u, device)));
    }
    return BS_OK;
}

static void mark_incomplete(const updating *u, const char *call) {
    bs_param_buffer_mark_incomplete(u->placed, BS_BUFFER_WEIGHTS, call);
    bs_param_buffer_mark_incomplete(u->placed, u->optimizer->mean_buffer, call);
    bs_param_buffer_mark_incomplete(u->placed, u->optimizer->square_buffer, call);
}

static bs_status write_update(updating *u) {
    bs_placed_model *placed = u->placed;
    mark_incomplete(u, "optimizer.step()");
    BS_TRY(bs_mesh_run(placed, update_own, u, NULL));
    BS_TRY(bs_mesh_abort_on_error(placed, refresh_copies(placed)));
    mark_incomplete(u, "");
    ++*u->optimizer->steps;
    for (int i = 0; i < placed->graph->weights.count; i++) {
        int64_t *updates = updates_of(u, i);
        if (updates) *updates += is_updated(placed, &placed->graph->weights.items[i]);
    }
    return BS_OK;
}

static bs_status update_all(updating *u) {
    BS_TRY(prepare(u));
    BS_TRY(bs_mesh_agree(u->placed, NULL, 0, false));
    bs_status status = write_update(u);
    if (status != BS_OK)
        return bs_fail(status,
                       "%s. The update had begun, so the model cannot be used until "
                       "load_checkpoint() has restored it",
                       bs_message());
    for (int device = 0; device < u->placed->device_count && status == BS_OK; device++)
        status = bs_trace_finish(trace_of(u, device));
    return status == BS_OK
               ? BS_OK
               : bs_fail(status, "the update was made, but not its trace: %s", bs_message());
}

bs_status bs_optimizer_step(double *norm, bs_placed_model *placed, const bs_optimizer *optimizer) {
    BS_TRY(bs_placed_model_check_trainable(placed));
    BS_TRY(check_state(placed, optimizer));
    BS_TRY(bs_param_buffer_check_complete(placed, BS_BUFFER_WEIGHTS));
    BS_TRY(bs_param_buffer_check_complete(placed, optimizer->mean_buffer));
    BS_TRY(bs_param_buffer_check_complete(placed, optimizer->square_buffer));
    BS_TRY(bs_gradients_check_complete(placed));
    if (!placed->graph->options.offloads_state) BS_TRY(bs_prepare_kind(placed, optimizer->kind));
    BS_TRY(bs_gradients_sum(placed));
    BS_TRY(bs_gradients_norm(norm, placed));
    *norm *= fabs(optimizer->settings.gradient_scale);
    if (!isfinite(*norm)) return BS_OK;

    updating u = {.placed = placed,
                  .optimizer = optimizer,
                  .clipping = fmin(1, optimizer->max_norm / (*norm + 1e-6))};
    const bs_status status = update_all(&u);
    for (int device = 0; device < placed->device_count; device++)
        bs_device_release(placed->host, &u.on_host[device]);
    return status;
}
