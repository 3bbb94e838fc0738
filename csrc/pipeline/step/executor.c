/* The one executor: each device's worker walks its own list of actions. It waits for another device
 * only in a transfer or a collective, and on a GPU it runs ahead of the work that it has queued.
 *
 * A pass's ops reach the back end as one launch list, unless other work has to come between them.
 * Launches stay identical while the batch's shape is the same, so the back end can replay a
 * list. */
#include <string.h>

#include "pipeline/state/param_buffers.h"
#include "pipeline/step/step_state.h"

static const bs_slab_part *cache_of(const bs_executor *executor, const bs_value *cache) {
    const int ranks = bs_placed_model_ranks(executor->step->placed);
    return &executor->step->options->caches[cache->index * ranks + executor->launch_queue.rank];
}

/* Row 0, column 0 of a value in this micro-batch. */
static char *address_of(const bs_executor *executor, int unit, int index) {
    const bs_step *step = executor->step;
    const bs_placed_model *placed = step->placed;
    const int micro_batch = executor->action->micro_batch;
    const bs_value *value = &step->staged->program.values.items[index];
    char *arena = step->arenas[executor->device];
    if (value->role == BS_ROLE_INPUT)
        return (char *)bs_batch_input(&step->batch, (int32_t *)arena, value->side,
                                      (bs_input)value->index, micro_batch);
    if (value->role == BS_ROLE_CACHE) return cache_of(executor, value)->data;
    if (value->role == BS_ROLE_PARAMETER && bs_is_prefetched(placed->graph, value->index))
        return executor->weights +
               bs_flat_param_find(&placed->flat_params[unit], value->index)->weights;
    if (value->role == BS_ROLE_GRADIENT && placed->graph->options.zero >= BS_SHARDS_GRADIENTS)
        return executor->reductions[executor->end].start +
               bs_flat_param_find(&placed->flat_params[unit], value->index)->gradient +
               value->first * bs_dtype_bytes(value->dtype);
    if (value->role != BS_ROLE_ACTIVATION) {
        const int buffer_id =
            value->role == BS_ROLE_GRADIENT ? BS_BUFFER_GRADIENTS : BS_BUFFER_WEIGHTS;
        const int param_copy = bs_placed_model_param_copy(placed, value->index, executor->device);
        return (char *)bs_param_buffer_place(placed, buffer_id, param_copy).data +
               value->first * bs_dtype_bytes(value->dtype);
    }

    const bs_value_use *use = &step->staged->uses[index];
    if (use->storage == BS_STORE_BORDER)
        return bs_step_border_rows(step, executor->device, index, micro_batch);
    if (use->storage == BS_STORE_TEMPORARY)
        return arena + step->layout.arenas[executor->device].temporaries +
               step->layout.offsets[index];
    /* Micro-batches leave a stage in the order they came, so they can take its slots in turn. */
    const bs_slots *slots = &step->layout.slots[use->setter.stage];
    return arena + slots->start + micro_batch % slots->count * slots->bytes +
           step->layout.offsets[index];
}

/* The tokens of the executor's micro-batch that an op works on. */
typedef struct {
    int64_t first, count;
} token_range;

static token_range tokens_of(const bs_executor *executor, const bs_op *op) {
    const int64_t all =
        executor->step->batch.micro_batches[executor->action->micro_batch].tokens[op->side];
    if (!op->rows.count) return (token_range){0, all};
    const int64_t first = all * op->rows.first / BS_EIGHTHS;
    return (token_range){first, all * (op->rows.first + op->rows.count) / BS_EIGHTHS - first};
}

static bs_launch bind_operands(const bs_executor *executor, const bs_op *op) {
    const bs_step *step = executor->step;
    const int micro_batch = executor->action->micro_batch;
    const bs_batch *batch = &step->batch;
    bs_launch launch =
        bs_launch_shapes(&step->staged->program, op, &batch->micro_batches[micro_batch]);
    for (int i = 0; i < BS_MAX_OPERANDS; i++) {
        const bs_operand operand = bs_op_operand(op, i);
        bs_matrix *matrix = bs_launch_operand(&launch, i);
        const bs_value value = bs_op_list_value(&step->staged->program, operand);
        if (value.role == BS_ROLE_CACHE)
            matrix->rows = cache_of(executor, &value)->bytes / bs_value_bytes(&value, 1);
        if (operand.value)
            matrix->data = address_of(executor, op->unit, operand.value) +
                           operand.column * bs_dtype_bytes(matrix->dtype);
        if (op->rows.count && !value.rows) {
            const token_range own = tokens_of(executor, op);
            *matrix = bs_matrix_rows(*matrix, own.first, own.count);
        }
    }
    char *arena = step->arenas[executor->device];
    launch.queries = bs_batch_sequences(batch, (const int32_t *)arena, op->side, micro_batch);
    launch.keys = bs_batch_sequences(batch, (const int32_t *)arena, op->key_side, micro_batch);
    launch.queries.first_sample += step->options->first_sample;
    const bs_arena_layout *at = &step->layout.arenas[executor->device];
    launch.scratch = arena + (op->kind == BS_OP_HEAD_LOSS ? at->head_scratch : at->scratch);
    launch.settings.label_smoothing = step->options->label_smoothing;
    launch.settings.z_loss = step->options->z_loss;
    /* Only the head's own device has the scratch for larger chunks. */
    if (op->kind == BS_OP_HEAD_LOSS && op->unit == step->placed->graph->units.count - 1)
        launch.settings.chunk_rows = step->layout.head_rows;
    if (op->depends_on_rank) bs_launch_for_rank(&launch, executor->launch_queue.rank);
    return launch;
}

/* Whether the op uses a result's buffer, which is allocated anew in each step. Generation reuses
 * its buffer. */
static bool uses_new_buffer(const bs_step *step, const bs_op *op) {
    for (int i = 0; i < BS_MAX_OPERANDS && !step->options->caches; i++)
        if (step->staged->uses[bs_op_operand(op, i).value].has_own_buffer) return true;
    return false;
}

/* Whether prefetching weights or reducing gradients may queue work before or after the run. */
static bool needs_own_list(const bs_executor *executor, bs_run run) {
    const bs_step *step = executor->step;
    const bs_flat_param *flat_param = &step->placed->flat_params[run.unit];
    if (flat_param->weight_bytes) return true;
    if (executor->action->kind == BS_ACTION_FORWARD) return false;
    return flat_param->gradient_bytes ||
           (step->placed->graph->options.data_count > 1 &&
            executor->action->micro_batch == step->batch.micro_batch_count - 1);
}

static bs_status compute_op(bs_executor *executor, int place) {
    const bs_step *step = executor->step;
    const bs_op *op = bs_staged_op(step->staged, place);
    bs_launch launch = bind_operands(executor, op);
    launch.settings.overwrites = bs_zeroing_overwrites(executor, place);
    bs_trace *trace = bs_step_trace(step, executor->device);
    const bool alone = uses_new_buffer(step, op) || bs_trace_times_ops(trace);
    if (alone) BS_TRY(bs_launch_queue_flush(&executor->launch_queue));
    if (bs_trace_times_ops(trace))
        BS_TRY(bs_trace_begin_op(trace, bs_describe_op(&step->staged->program, op, &step->batch,
                                                       executor->action->micro_batch)));
    BS_TRY(bs_op_is_collective(op->kind) ? bs_collective_add(executor, &launch)
                                         : bs_launch_queue_add(&executor->launch_queue, &launch));
    if (alone) BS_TRY(bs_launch_queue_flush(&executor->launch_queue));
    return bs_trace_end_op(trace);
}

static bs_status compute_run(bs_executor *executor, bs_run run) {
    const bs_step *step = executor->step;
    const bool apart = needs_own_list(executor, run);
    if (apart) BS_TRY(bs_launch_queue_flush(&executor->launch_queue));
    BS_TRY(bs_weights_prefetch(executor, run));
    BS_TRY(bs_reduction_before(executor, run));
    for (int place = run.first; place < run.end; place++) {
        const bs_op *op = bs_staged_op(step->staged, place);
        if (tokens_of(executor, op).count > 0) BS_TRY(compute_op(executor, place));
    }
    if (apart) BS_TRY(bs_launch_queue_flush(&executor->launch_queue));
    return bs_reduction_after(executor, run);
}

static const char *span_name(const bs_step *step, bs_phase phase) {
    static const char *const names[] = {
        [BS_ENCODE] = "encode", [BS_PREFILL] = "prefill", [BS_DECODE] = "decode"};
    const uint8_t use = step->options->request.cache;
    return use == BS_WITHOUT_CACHE ? bs_phase_span_name(phase) : names[use];
}

static bs_status compute(bs_executor *executor) {
    const bs_step *step = executor->step;
    const bs_pass pass = {executor->action->index, (bs_phase)executor->action->kind};
    /* Generation's programs leave some stages without ops, as the prefill does the head's. */
    const int *starts = &step->staged->pass_starts[bs_pass_number(step->staged, pass)];
    if (step->options->caches && starts[0] == starts[1]) return BS_OK;
    bs_trace *trace = bs_step_trace(step, executor->device);
    BS_TRY(bs_trace_begin(
        trace, step->placed->devices[executor->device],
        (bs_trace_span){.kind = span_name(step, pass.phase),
                        .stage = pass.stage,
                        .micro_batch = step->options->first_traced + executor->action->micro_batch,
                        .queue = BS_QUEUE_COMPUTE}));
    for (bs_run run = {0}; bs_next_run(&run, step->staged, pass);) {
        BS_TRY(compute_run(executor, run));
        BS_TRY(bs_pacing_after(executor, pass, run));
    }
    BS_TRY(bs_launch_queue_flush(&executor->launch_queue));
    return bs_trace_end(trace);
}

static bs_status walk(bs_executor *executor, const bs_action_list *actions) {
    BS_TRY(bs_zeroing_start(executor));
    for (executor->action = actions->items; executor->action < actions->items + actions->count;
         executor->action++) {
        BS_TRY(executor->action->kind <= BS_ACTION_WEIGHTS ? compute(executor)
                                                           : bs_message_act(executor));
    }
    return bs_reduction_finish(executor);
}

bs_status bs_execute(bs_worker_group *worker_group, void *context, int device) {
    const bs_step *step = context;
    const bs_action_list *actions = bs_step_actions(step, device);
    if (actions->count == 0) return BS_OK;
    bs_device *target = step->placed->devices[device];
    BS_TRY(bs_trace_start(bs_step_trace(step, device), target));
    BS_TRY(bs_trace_trim(bs_step_trace(step, device)));
    const bs_step_values values = {step->options->seed, step->options->gradient_scale};
    const int ranks = bs_placed_model_ranks(step->placed);
    bs_executor executor = {
        .step = step,
        .worker_group = worker_group,
        .device = device,
        .launch_queue = {.device = target,
                         .worker_group = worker_group,
                         .values = values,
                         .group = step->launch_groups ? &step->launch_groups[device / ranks] : NULL,
                         .rank = device % ranks},
        .bucket = {.placed = step->placed, .device = device}};
    const bs_status status = walk(&executor, actions);
    bs_pacing_close(&executor);
    free(executor.launch_queue.held.items);
    free(executor.bucket.comm_ops.items);
    return status;
}

static bool repeats_earlier_shape(const bs_batch *batch, int micro_batch) {
    const bs_micro_batch *own = &batch->micro_batches[micro_batch];
    for (const bs_micro_batch *other = batch->micro_batches; other < own; other++)
        if (memcmp(other->tokens, own->tokens, sizeof own->tokens) == 0) return true;
    return false;
}

/* Adds the launches of the executor's action to its launch queue. A weight-gradient GEMM is added
 * both with and without `overwrites`, since the micro-batch that overwrites changes from step to
 * step. */
static bs_status collect_launches(bs_executor *executor) {
    const bs_step *step = executor->step;
    const bs_pass pass = {executor->action->index, (bs_phase)executor->action->kind};
    const int *starts = &step->staged->pass_starts[bs_pass_number(step->staged, pass)];
    for (int place = starts[0]; place < starts[1]; place++) {
        const bs_op *op = bs_staged_op(step->staged, place);
        if (tokens_of(executor, op).count == 0) continue;
        bs_launch launch = bind_operands(executor, op);
        BS_TRY(bs_launch_queue_add(&executor->launch_queue, &launch));
        launch.settings.overwrites = true;
        if (bs_op_is_weight_gemm(op) || op->kind == BS_OP_HEAD_LOSS)
            BS_TRY(bs_launch_queue_add(&executor->launch_queue, &launch));
    }
    return BS_OK;
}

bs_status bs_warm_up(const bs_step *step, bs_worker_group *worker_group, int device) {
    bs_status status = BS_OK;
    bs_device *target = step->placed->devices[device];
    const bs_action_list *actions = bs_step_actions(step, device);
    if (!target->backend->warm_up || actions->count == 0) return BS_OK;
    /* Prefetched weights and sharded gradients have the same alignment at both ends of their
     * regions, so the low end stands for both. */
    const bs_arena_layout *arena = &step->layout.arenas[device];
    bs_executor executor = {.step = step,
                            .device = device,
                            .launch_queue = {.device = target, .worker_group = worker_group},
                            .weights = step->arenas[device] + arena->prefetched,
                            .reductions[0].start = step->arenas[device] + arena->gradients};
    for (executor.action = actions->items; executor.action < actions->items + actions->count;
         executor.action++) {
        if (executor.action->kind > BS_ACTION_WEIGHTS ||
            repeats_earlier_shape(&step->batch, executor.action->micro_batch))
            continue;
        BS_TRY_OR_CLEAN(bs_worker_group_check(worker_group));
        BS_TRY_OR_CLEAN(collect_launches(&executor));
    }
    status = target->backend->warm_up(
        target->context,
        (bs_launch_list){executor.launch_queue.held.items, executor.launch_queue.held.count});
cleanup:
    free(executor.launch_queue.held.items);
    return status;
}
