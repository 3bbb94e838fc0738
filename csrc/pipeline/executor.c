/* The one executor: each device's worker walks its own list of actions. It waits for another device
 * only in a receive, and on a GPU it runs ahead of the work that it has queued. */
#include "pipeline/planes.h"
#include "pipeline/running.h"

typedef struct {
    const bs_step *step;
    int device, micro_batch;
    const bs_stream *stream;
} position;

/* Row 0, column 0 of a value in this micro-batch. */
static char *address_of(position at, int index) {
    const bs_step *step = at.step;
    const bs_value *value = &step->staged->program.values.items[index];
    char *arena = step->arenas[at.device];
    if (value->role == BS_ROLE_INPUT)
        return (char *)bs_batch_input(&step->batch, (int32_t *)arena, value->side,
                                      (bs_input)value->index, at.micro_batch);
    if (value->role == BS_ROLE_CACHE) return step->options->caches[value->index]->data;
    if (value->role == BS_ROLE_PARAMETER &&
        step->spread->graph->parameters.items[value->index].streamed)
        return at.stream->current + step->layout.offsets[index];
    if (value->role != BS_ROLE_ACTIVATION) {
        const int plane = value->role == BS_ROLE_GRADIENT ? BS_PLANE_GRADIENTS : BS_PLANE_WEIGHTS;
        const int replica = bs_spread_replica(step->spread, value->index, at.device);
        return (char *)bs_plane_place(step->spread, plane, replica).data +
               value->first * bs_dtype_bytes(value->dtype);
    }

    const bs_value_use *use = &step->staged->uses[index];
    if (use->storage == BS_STORE_WHOLE) {
        const int32_t first = step->batch.micro_batches[at.micro_batch].first_token[value->side];
        return *bs_step_whole(step, at.device, index) + bs_value_bytes(value, first);
    }
    if (use->storage == BS_STORE_TEMPORARY)
        return arena + step->layout.arenas[at.device].temporaries + step->layout.offsets[index];
    /* Micro-batches leave a stage in the order they came, so they can take its slots in turn. */
    const bs_slots *slots = &step->layout.slots[use->setter.stage];
    return arena + slots->start + at.micro_batch % slots->count * slots->bytes +
           step->layout.offsets[index];
}

static bs_launch bind_operands(position at, const bs_op *op) {
    const bs_step *step = at.step;
    const bs_batch *batch = &step->batch;
    bs_launch launch =
        bs_launch_shapes(&step->staged->program, op, &batch->micro_batches[at.micro_batch]);
    for (int i = 0; i < BS_MAX_OPERANDS; i++) {
        const bs_operand operand = bs_op_operand(op, i);
        bs_matrix *matrix = bs_launch_operand(&launch, i);
        const bs_value value = bs_op_list_value(&step->staged->program, operand);
        if (value.role == BS_ROLE_CACHE)
            matrix->rows = step->options->caches[value.index]->bytes / bs_value_bytes(&value, 1);
        if (operand.value)
            matrix->data =
                address_of(at, operand.value) + operand.column * bs_dtype_bytes(matrix->dtype);
    }
    char *arena = step->arenas[at.device];
    launch.queries = bs_batch_sequences(batch, (const int32_t *)arena, op->side, at.micro_batch);
    launch.keys = bs_batch_sequences(batch, (const int32_t *)arena, op->key_side, at.micro_batch);
    launch.scratch = arena + step->layout.arenas[at.device].scratch;
    launch.settings.seed = step->options->seed;
    launch.settings.label_smoothing = step->options->label_smoothing;
    launch.settings.z_loss = step->options->z_loss;
    launch.settings.gradient_scale = step->options->gradient_scale;
    return launch;
}

static bs_status compute(const bs_step *step, bs_crew *crew, int device, const bs_action *action,
                         bs_stream *stream) {
    const bs_staged *staged = step->staged;
    const bs_pass pass = {action->index, (bs_phase)action->kind};
    const position at = {step, device, action->micro_batch, stream};
    const bs_micro_batch *size = &step->batch.micro_batches[action->micro_batch];
    bs_device *target = step->spread->devices[device];
    BS_TRY(bs_trace_begin(bs_step_trace(step, device), target,
                          (bs_trace_span){.kind = pass.phase == BS_FORWARD ? "forward" : "backward",
                                          .stage = pass.stage,
                                          .micro_batch = action->micro_batch,
                                          .queue = BS_QUEUE_COMPUTE}));
    const int *starts = &staged->pass_starts[bs_pass_number(staged, pass)];
    for (int place = starts[0]; place < starts[1]; place++) {
        const bs_op *op = bs_staged_op(staged, place);
        BS_TRY(bs_stream_advance(stream, step, device, action, place));
        if (size->tokens[op->side] == 0) continue;
        const bs_launch launch = bind_operands(at, op);
        BS_TRY(bs_device_issue(target, crew, &launch));
    }
    return bs_trace_end(bs_step_trace(step, device));
}

bs_status bs_execute(bs_crew *crew, void *context, int device) {
    const bs_step *step = context;
    const bs_action_list *actions = &step->schedule.actions[device];
    if (actions->count == 0) return BS_OK;
    BS_TRY(bs_upload((bs_place){step->spread->devices[device], step->arenas[device]},
                     step->batch.words, step->batch.word_count * (int64_t)sizeof(int32_t)));
    bs_stream stream = {0};
    for (const bs_action *action = actions->items; action < actions->items + actions->count;
         action++) {
        switch (action->kind) {
        case BS_ACTION_SEND: BS_TRY(bs_message_send(step, crew, *action)); break;
        case BS_ACTION_RECEIVE: BS_TRY(bs_message_receive(step, crew, *action)); break;
        default: BS_TRY(compute(step, crew, device, action, &stream));
        }
    }
    return BS_OK;
}
