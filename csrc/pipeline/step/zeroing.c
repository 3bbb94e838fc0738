/* Zeroes gradients lazily. Clearing the gradients only marks them as unset. The first GEMM that
 * writes a matrix's gradient then overwrites it, which saves writing zeros and reading them back.
 * This file zeroes the gradients that no GEMM sets as a whole: biases, norm weights, embeddings,
 * stacked parameters that are trained in several parts, and whatever an empty batch leaves out.
 *
 * Which op comes first follows from the schedule and the batch's shape, so the launch lists can
 * still be replayed. */
#include "base/sizes.h"
#include "pipeline/state/param_buffers.h"
#include "pipeline/step/step_state.h"

/* Which of an op's outputs `overwrites` is about, or -1. A shared head may get no rows at all. */
static int overwritten_output(const bs_op *op) {
    if (bs_op_is_weight_gemm(op)) return 0;
    return op->kind == BS_OP_HEAD_LOSS && !op->rows.count ? 2 : -1;
}

/* The parameter copy whose gradient an output is, or -1. */
static int param_copy_behind(const bs_executor *executor, const bs_op *op, int output) {
    const bs_value value = bs_op_list_value(&executor->step->staged->program, op->out[output]);
    if (value.role != BS_ROLE_GRADIENT) return -1;
    return bs_placed_model_param_copy(executor->step->placed, value.index, executor->device);
}

/* Notes the gradients that an action's ops in [first, end) are the first to write, and returns how
 * many of them there are. */
static int note_first_writes(const bs_executor *executor, const bs_action *action, int first,
                             int end) {
    const bs_step *step = executor->step;
    const bs_graph *graph = step->placed->graph;
    int count = 0;
    for (int place = first; place < end; place++) {
        const bs_op *op = bs_staged_op(step->staged, place);
        if (step->batch.micro_batches[action->micro_batch].tokens[op->side] == 0) continue;
        for (int output = 0; output < BS_MAX_OUTPUTS; output++) {
            const int param_copy = param_copy_behind(executor, op, output);
            if (param_copy < 0 || step->first_writes[param_copy].action) continue;
            const bs_value value = bs_op_list_value(&step->staged->program, op->out[output]);
            const bool is_whole =
                value.rows * value.width == bs_trained_elements(graph, value.index);
            step->first_writes[param_copy] =
                (bs_first_write){action, place, is_whole && output == overwritten_output(op)};
            count++;
        }
    }
    return count;
}

/* Bytes that wait to be zeroed, so that neighbours in one allocation take one fill. */
typedef struct {
    const bs_device *device;
    const bs_buffer *buffer;
    char *start;
    int64_t bytes;
} fill;

static bs_status flush(const fill *f) {
    return f->bytes ? f->device->backend->clear(f->device->context, f->start, f->bytes) : BS_OK;
}

static bs_status add_to_fill(fill *f, const bs_buffer *buffer, char *start, int64_t bytes) {
    if (f->start && buffer == f->buffer && start - f->start == bs_aligned(f->bytes)) {
        f->bytes = start - f->start + bytes;
        return BS_OK;
    }
    BS_TRY(flush(f));
    *f = (fill){f->device, buffer, start, bytes};
    return BS_OK;
}

/* The search stops once it has found the first writes of `count` gradients. */
static void find_first_writes(const bs_executor *executor, int count) {
    const bs_staged *staged = executor->step->staged;
    const bs_action_list *actions = &executor->step->schedule.actions[executor->device];
    for (const bs_action *action = actions->items;
         count > 0 && action < actions->items + actions->count; action++) {
        if (action->kind != BS_ACTION_BACKWARD && action->kind != BS_ACTION_WEIGHTS) continue;
        const bs_pass pass = {action->index, (bs_phase)action->kind};
        const int *starts = &staged->pass_starts[bs_pass_number(staged, pass)];
        count -= note_first_writes(executor, action, starts[0], starts[1]);
    }
}

bs_status bs_zeroing_start(bs_executor *executor) {
    const bs_step *step = executor->step;
    bs_placed_model *placed = step->placed;
    if (!step->options->request.backward) return BS_OK;
    const bs_slab_part *parts = placed->param_buffers.items[BS_BUFFER_GRADIENTS].parts;
    int count = 0;
    for (int i = 0; i < placed->param_copies.count; i++)
        count += placed->param_copies.items[i].device == executor->device && parts[i].data;
    /* No op writes a sharded gradient directly: its shard of each reduce-scatter is added to it. */
    if (placed->graph->options.zero < BS_SHARDS_GRADIENTS) find_first_writes(executor, count);

    fill pending = {.device = placed->devices[executor->device]};
    for (int i = 0; i < placed->param_copies.count; i++) {
        bs_param_copy *param_copy = &placed->param_copies.items[i];
        if (param_copy->device != executor->device) continue;
        step->first_writes[i].overwrites &= param_copy->unset;
        if (param_copy->unset && parts[i].data && !step->first_writes[i].overwrites)
            BS_TRY(add_to_fill(&pending, parts[i].slab, parts[i].data, parts[i].bytes));
        param_copy->unset = false;
    }
    return flush(&pending);
}

bs_status bs_zeroing_start_run(bs_executor *executor, bs_run run, char *start) {
    const bs_step *step = executor->step;
    const bs_placed_model *placed = step->placed;
    const bs_flat_param *flat_param = &placed->flat_params[run.unit];
    const bs_flat_param_entry *const first = flat_param->parameters.items,
                                     *end = first + flat_param->parameters.count;
    for (const bs_flat_param_entry *entry = first; entry < end; entry++)
        step->first_writes[bs_placed_model_param_copy(placed, entry->parameter, executor->device)] =
            (bs_first_write){0};
    note_first_writes(executor, executor->action, run.first, run.end);

    fill pending = {.device = placed->devices[executor->device]};
    for (const bs_flat_param_entry *entry = first; entry < end; entry++) {
        const int param_copy =
            bs_placed_model_param_copy(placed, entry->parameter, executor->device);
        if (step->first_writes[param_copy].overwrites ||
            !bs_run_uses(step->staged, run, entry->parameter, BS_ROLE_GRADIENT))
            continue;
        const int64_t floats = bs_trained_elements(placed->graph, entry->parameter);
        BS_TRY(add_to_fill(&pending, placed->arenas[executor->device], start + entry->gradient,
                           floats * (int64_t)sizeof(float)));
    }
    return flush(&pending);
}

bool bs_zeroing_overwrites(const bs_executor *executor, int place) {
    const bs_op *op = bs_staged_op(executor->step->staged, place);
    const int output = overwritten_output(op);
    const int param_copy = output < 0 ? -1 : param_copy_behind(executor, op, output);
    if (param_copy < 0) return false;
    const bs_first_write *first = &executor->step->first_writes[param_copy];
    return first->overwrites && first->action == executor->action && first->place == place;
}
