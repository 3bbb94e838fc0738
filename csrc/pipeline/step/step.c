/* Runs a step: packs the batch, chooses a schedule that fits, allocates, and starts the
 * executor. */
#include "pipeline/step/step.h"

#include <math.h>

#include "base/sizes.h"
#include "pipeline/state/param_buffers.h"
#include "pipeline/step/arenas.h"
#include "pipeline/step/prepare.h"
#include "pipeline/step/step_state.h"

static void forget_plan(bs_step *step) {
    bs_results_close(step);
    bs_layout_free(&step->layout);
    bs_schedule_free(&step->schedule);
    free((void *)step->borders);
    step->borders = NULL;
}

int64_t bs_step_micro_batch_tokens(const bs_placed_model *placed) {
    double flops = 0;
    for (int device = 0; device < placed->device_count; device++)
        if (placed->working >> device & 1U) flops = fmax(flops, placed->facts[device].flops);
    return bs_micro_batch_tokens(placed->graph, flops);
}

static bs_status pack(bs_step *step, const bs_padded_batch *padded, int64_t micro_batches,
                      bool pads) {
    const bool overlaps = step->options->schedule != BS_NAIVE;
    const bs_packing packing = {.rules = step->placed->graph->rules,
                                .loss_only = step->options->request.backward,
                                .balances = step->options->request.balances,
                                .micro_batches = micro_batches,
                                .micro_batch_tokens = bs_step_micro_batch_tokens(step->placed),
                                .pads = pads,
                                .devices =
                                    overlaps ? __builtin_popcountll(step->placed->working) : 1};
    /* After a failure the step may try its next choice, so it keeps the batch that it had. */
    bs_batch packed = {0};
    const bs_status status = bs_batch_pack(&packed, padded, &packing);
    bs_batch_free(status == BS_OK ? &step->batch : &packed);
    BS_TRY(status);
    step->batch = packed;
    bs_batch_lay_out_metadata(&step->batch, &packing.rules);
    return BS_OK;
}

static bs_status agree(const bs_step *step, double *values, int count) {
    if (!bs_mesh_needs_all_ranks(step->placed, step->options->request.backward)) return BS_OK;
    return bs_mesh_agree(step->placed, values, count, false);
}

static bs_status find_size(bs_step *step) {
    const bs_batch *own = &step->batch;
    enum { SEQUENCES, FEWEST, USUAL, MOST, BOUND, TOKENS };
    double most[TOKENS + BS_SIDE_COUNT] = {(double)own->sequences, own->fewest_micro_batches,
                                           own->micro_batch_count, own->most_micro_batches,
                                           (double)bs_step_micro_batch_tokens(step->placed)};
    for (bs_side side = 0; side < BS_SIDE_COUNT; side++)
        most[TOKENS + side] = (double)own->tokens[side];
    BS_TRY(agree(step, most, BS_COUNT_OF(most)));
    step->size = (bs_step_size){.sequences = (int64_t)most[SEQUENCES],
                                .fewest = (int64_t)most[FEWEST],
                                .usual = (int64_t)most[USUAL],
                                .most = (int64_t)most[MOST],
                                .micro_batch_tokens = (int64_t)most[BOUND]};
    for (bs_side side = 0; side < BS_SIDE_COUNT; side++)
        step->size.tokens[side] = (int64_t)most[TOKENS + side];
    return BS_OK;
}

static bs_status lay_out(bs_step *step, bool lean) {
    bs_layout_free(&step->layout);
    return bs_layout_make(&step->layout, step->placed, step->staged, &step->batch, step->kept,
                          step->schedule.depths, lean);
}

static bs_status plan(bs_step *step, const bs_padded_batch *padded, bs_choice choice) {
    forget_plan(step);
    if (choice.micro_batches != step->batch.micro_batch_count)
        BS_TRY(pack(step, padded, choice.micro_batches, true));
    step->choice = choice;
    step->staged = bs_step_program(step, choice);
    bs_estimate_stages(step->stages, step, choice);
    BS_TRY(bs_plan_schedule(&step->schedule, step->kept, &step->choice, step, step->stages));
    BS_TRY(bs_messages_expect(step));
    return lay_out(step, false);
}

static bs_status explain(bs_text *text, const bs_step *step) {
    bs_text_add(text, "# Ops\n");
    bs_staged_format(text, step->staged, step->placed->graph);
    bs_text_add(text, "\n# Schedule (stage or link . micro-batch), estimated at %.3g s\n",
                step->choice.seconds);
    bs_schedule_format(text, &step->schedule, NULL);
    bs_text_add(text, "\n# Working memory\n");
    bs_layout_format(text, &step->layout, step->placed);
    return text->incomplete ? bs_fail(BS_OUT_OF_MEMORY, "the host is out of memory for the text")
                            : BS_OK;
}

static bs_status reserve_arenas(bs_step *step) {
    const bs_layout *layout = &step->layout;
    const int devices = step->placed->device_count;
    for (int device = 0; device < devices; device++) {
        if (bs_placed_model_is_idle(step->placed, device)) continue;
        const bs_status status = bs_placed_model_arena(&step->arenas[device], step->placed, device,
                                                       layout->arenas[device].end);
        if (status == BS_OUT_OF_MEMORY &&
            step->batch.micro_batch_count < step->batch.most_micro_batches)
            return bs_fail(status, "%s. Try more micro_batches than %d, or a smaller batch",
                           bs_message(), step->batch.micro_batch_count);
        BS_TRY(status);
        const bs_border *borders = layout->borders + (int64_t)device * layout->value_count;
        for (int value = 0; value < layout->value_count; value++)
            if (borders[value].start >= 0)
                *bs_step_border(step, device, value) = step->arenas[device] + borders[value].start;
    }
    return BS_OK;
}

/* Notes which gradients, and which of their rows, the step is about to add to. */
static bs_status mark_gradients(const bs_step *step) {
    bs_placed_model *placed = step->placed;
    const bs_op_list *program = &step->staged->program;
    for (int i = 0; i < placed->param_copies.count; i++)
        if (placed->param_copies.items[i].dirty) BS_TRY(bs_reduction_reopen(placed, i));
    for (int place = 0; place < program->ops.count; place++) {
        const bs_op *op = bs_staged_op(step->staged, place);
        for (int output = 0; output < BS_MAX_OUTPUTS; output++) {
            const int parameter = bs_op_parameter(program, op, output);
            if (parameter < 0) continue;
            const int index =
                bs_placed_model_param_copy(placed, parameter, placed->unit_device[op->unit]);
            bs_param_copy *param_copy = &placed->param_copies.items[index];
            param_copy->dirty = true;
            step->last_additions[index] = place + 1;
            if (!param_copy->touched) continue;
            const bs_input column = (bs_input)bs_op_list_value(program, op->in[1]).index;
            const int32_t *ids =
                bs_batch_input(&step->batch, step->batch.metadata, op->side, column, 0);
            for (int64_t token = 0; token < step->batch.tokens[op->side]; token++)
                param_copy->touched[ids[token]] = 1;
        }
    }
    return BS_OK;
}

static bool is_within_capacity(const bs_step *step) {
    for (int device = 0; device < step->placed->device_count; device++)
        if (!bs_arena_fits(step->placed, device, step->layout.arenas[device].end)) return false;
    return true;
}

/* Unless `force` is set, exceeding a device's capacity counts as running out of memory. */
static bs_status take_arenas(bs_step *step, bool force) {
    if (!force && !is_within_capacity(step))
        return bs_fail(BS_OUT_OF_MEMORY, "the step exceeds a device's capacity");
    return step->options->explanation ? BS_OK : reserve_arenas(step);
}

/* Falls back to the loss's default chunks if the larger chunks do not fit, as when another user has
 * taken the memory. If the driver refused the allocation, later steps do not try the larger
 * chunks. */
static bs_status take_arenas_or_lean_ones(bs_step *step, bool force) {
    if (!step->layout.head_rows) return take_arenas(step, force);
    const bs_status status = take_arenas(step, false);
    if (status != BS_OUT_OF_MEMORY) return status;
    const bool was_refused = is_within_capacity(step);
    BS_TRY(lay_out(step, true));
    BS_TRY(take_arenas(step, force));
    for (int device = 0; was_refused && device < step->placed->device_count; device++)
        step->placed->sizes[device] = 0;
    return BS_OK;
}

/* Plans the step, and allocates its memory. */
static bs_status try_choice(bs_step *step, const bs_padded_batch *padded, bs_choice choice,
                            bool force) {
    BS_TRY(plan(step, padded, choice));
    if (!step->options->explanation) {
        BS_TRY(
            BS_NEW(step->borders, (int64_t)step->placed->device_count * step->layout.value_count));
        BS_TRY(bs_results_open(step));
    }
    /* The arenas come last, because allocating the results may free the old arenas. */
    return take_arenas_or_lean_ones(step, force);
}

/* It needs no preparing, since it only repeats more of the same ops. */
static bs_status find_saving_program(bs_step *step, bs_choice choice) {
    bs_request request = step->options->request;
    request.in_pairs = choice.in_pairs;
    request.recomputes_cheap = choice.recomputes_cheap;
    request.defers = choice.schedule == BS_ZERO_BUBBLE;
    return bs_placed_model_program(&step->programs[2], step->placed, &request);
}

/* Takes the fastest choice that fits in every process. If none seems to, it tries the most
 * micro-batches anyway. */
static bs_status choose(bs_step *step, const bs_padded_batch *padded) {
    const bs_choice last = {.micro_batches =
                                step->options->micro_batches ? step->size.usual : step->size.most,
                            .schedule = step->options->schedule,
                            .in_pairs = bs_may_pair(step),
                            .recomputes_cheap = bs_may_recompute_cheap(step)};
    for (int for_memory = 0; for_memory < 2; for_memory++) {
        if (for_memory && (last.in_pairs || last.recomputes_cheap))
            BS_TRY(find_saving_program(step, last));
        bs_choice choices[BS_MOST_CHOICES];
        int count;
        BS_TRY(bs_choices_list(choices, &count, step, for_memory));
        for (int i = 0; i < count; i++) {
            const bs_status status = try_choice(step, padded, choices[i], false);
            if (status != BS_OUT_OF_MEMORY) BS_TRY(status);
            double is_short = status != BS_OK;
            BS_TRY(agree(step, &is_short, 1));
            if (is_short == 0) return BS_OK;
        }
    }
    return try_choice(step, padded, last, true);
}

static void report(bs_step_report *result, const bs_step *step) {
    *result = (bs_step_report){step->batch.micro_batch_count, step->choice.schedule,
                               step->choice.in_pairs, step->choice.seconds, 0};
    for (int stage = 0; stage < step->staged->stage_count; stage++)
        for (bs_phase phase = BS_FORWARD; phase < BS_PHASE_COUNT; phase++)
            result->busy_seconds += result->micro_batches * step->stages[stage].seconds[phase];
}

static bs_status find_programs(bs_step *step) {
    bs_request request = step->options->request;
    request.recomputes_cheap = bs_always_recomputes_cheap(step);
    BS_TRY(bs_placed_model_program(&step->staged, step->placed, &request));
    step->programs[0] = step->staged;
    request.defers = bs_may_defer(step);
    return bs_placed_model_program(&step->programs[1], step->placed, &request);
}

static bs_status check_can_train(const bs_placed_model *placed) {
    const bs_graph *graph = placed->graph;
    BS_TRY(bs_placed_model_check_trainable(placed));
    for (int i = 0; graph->options.offloads_weights && i < graph->parameters.count; i++)
        if (graph->parameters.items[i].is_offloaded && bs_trained_elements(graph, i) > 0)
            return bs_fail(
                BS_INVALID,
                "offload=\"weights\" keeps the weights on the host, where they cannot be trained; "
                "call add_lora(), or freeze() the weights that are to be offloaded");
    return BS_OK;
}

static bs_status upload_batch(const bs_step *step, int device) {
    if (bs_step_actions(step, device)->count == 0) return BS_OK;
    return bs_upload((bs_place){step->placed->devices[device], step->arenas[device]},
                     step->batch.metadata, step->batch.metadata_count * (int64_t)sizeof(int32_t));
}

static bool has_communicators(const bs_placed_model *placed) {
    for (int kind = 0; kind < BS_COMMUNICATOR_KIND_COUNT; kind++)
        for (int device = 0; device < placed->device_count; device++)
            if (placed->communicators[kind][device]) return true;
    return false;
}

/* Capturing graphs and loading cuBLAS's kernels may allocate, which on one GPU can deadlock with
 * NCCL's work on another. So if there are communicators, each device waits here until all of this
 * process's devices have prepared. */
static bs_status prepare_lists(bs_step *step, bs_worker_group *worker_group, int device) {
    const bs_placed_model *placed = step->placed;
    BS_TRY(bs_device_prepare_lists(placed->devices[device]));
    if (!has_communicators(placed)) return BS_OK;
    if (placed->mesh.uses_nccl && placed->mesh.device_count > 1)
        BS_TRY(bs_warm_up(step, worker_group, device));
    bs_worker_group_signal(worker_group, &step->prepared[device]);
    for (int i = 0; i < placed->mesh.device_count; i++)
        BS_TRY(bs_worker_group_await(worker_group, &step->prepared[placed->mesh.first_device + i]));
    return BS_OK;
}

static bs_status upload_and_execute(bs_worker_group *worker_group, void *context, int device) {
    BS_TRY(prepare_lists(context, worker_group, device));
    BS_TRY(upload_batch(context, device));
    return bs_execute(worker_group, context, device);
}

static bs_status execute(bs_step_results *results, bs_step *step) {
    bs_placed_model *placed = step->placed;
    const bs_step_options *options = step->options;
    const bool backward = options->request.backward;
    BS_TRY(bs_messages_open(step));
    BS_TRY(BS_NEW(step->last_additions, placed->param_copies.count));
    BS_TRY(BS_NEW(step->first_writes, placed->param_copies.count));
    BS_TRY(agree(step, NULL, 0));
    placed->additions += backward;
    bs_status status = backward ? mark_gradients(step) : BS_OK;
    if (status == BS_OK) status = bs_mesh_run(placed, upload_and_execute, step, options->interrupt);
    if (status == BS_OK) status = bs_results_share(step);
    status = bs_mesh_abort_on_error(placed, status);
    for (int device = 0; device < placed->device_count && status == BS_OK; device++)
        if (!options->caches) status = bs_trace_finish(bs_step_trace(step, device));
    if (status == BS_OK) status = bs_results_deliver(results, step);
    if (backward && status != BS_OK) placed->gradients_incomplete = true;
    return status;
}

/* Chooses and allocates the best plan. The batch must be packed, and `step->size` set. */
static bs_status plan_best(bs_step *step, const bs_padded_batch *padded) {
    BS_TRY(find_programs(step));
    /* The two programs differ only in the order of their ops. */
    if (!step->options->explanation) BS_TRY(bs_prepare_program(step->placed, step->staged));
    BS_TRY(BS_NEW(step->stages, step->staged->stage_count));
    BS_TRY(BS_NEW(step->kept, step->staged->stage_count));
    if (step->options->request.backward && !step->options->explanation)
        BS_TRY(bs_param_buffer_allocate(step->placed, BS_BUFFER_GRADIENTS));
    BS_TRY(choose(step, padded));
    const bs_placed_model *placed = step->placed;
    const bs_metadata_use use = placed->devices[placed->mesh.first_device]->is_meta ? BS_FOR_DRY_RUN
                                : step->options->request.backward ? BS_FOR_BACKWARD
                                                                  : BS_FOR_FORWARD;
    return bs_batch_write_metadata(&step->batch, padded, &placed->graph->rules, use);
}

static void close_step(bs_step *step) {
    bs_messages_close(step);
    forget_plan(step);
    bs_batch_free(&step->batch);
    free(step->last_additions);
    free(step->first_writes);
    free(step->kept);
    free(step->stages);
}

bs_status bs_step_run(bs_step_results *results, bs_placed_model *placed,
                      const bs_padded_batch *padded, const bs_step_options *options) {
    bs_status status = BS_OK;
    bs_step step = {.placed = placed, .options = options};
    BS_TRY_OR_CLEAN(bs_device_check_process(placed->devices[0]));
    BS_TRY_OR_CLEAN(bs_param_buffer_check_complete(placed, BS_BUFFER_WEIGHTS));
    if (options->request.backward) BS_TRY_OR_CLEAN(check_can_train(placed));
    if (!options->caches) BS_TRY_OR_CLEAN(bs_padded_check(padded, &placed->graph->rules));
    BS_TRY_OR_CLEAN(pack(&step, padded, options->micro_batches, false));
    BS_TRY_OR_CLEAN(find_size(&step));
    if (step.size.usual == 0) goto cleanup; /* no label counts: nothing to add */

    BS_TRY_OR_CLEAN(plan_best(&step, padded));
    if (options->report) report(options->report, &step);
    status = options->explanation ? explain(options->explanation, &step) : execute(results, &step);
cleanup:
    close_step(&step);
    return status;
}

struct bs_static_step {
    bs_step step;
    bs_step_options options;
};

bs_status bs_static_step_open(bs_static_step **static_step, bs_placed_model *placed,
                              const bs_padded_batch *padded, const bs_step_options *options) {
    BS_TRY(BS_NEW(*static_step, 1));
    (*static_step)->options = *options;
    bs_step *step = &(*static_step)->step;
    *step = (bs_step){.placed = placed, .options = &(*static_step)->options};
    BS_TRY(pack(step, padded, options->micro_batches, false));
    BS_TRY(find_size(step));
    BS_TRY(plan_best(step, padded));
    BS_TRY(bs_messages_open(step));
    for (int device = 0; device < placed->device_count; device++)
        BS_TRY(upload_batch(step, device));
    return BS_OK;
}

int32_t *bs_static_step_input(const bs_static_step *static_step, int device, bs_side side,
                              bs_input input) {
    const bs_step *step = &static_step->step;
    return bs_batch_input(&step->batch, (int32_t *)step->arenas[device], side, input, 0);
}

int32_t *bs_static_step_offsets(const bs_static_step *static_step, int device, bs_side side) {
    const bs_step *step = &static_step->step;
    return (int32_t *)step->arenas[device] + step->batch.sections[side].offsets;
}

bs_status bs_static_step_queue(bs_static_step *static_step, bs_worker_group *worker_group,
                               int device) {
    /* A static step uses no communicator, so any data-parallel communicators are idle. */
    BS_TRY(bs_device_prepare_lists(static_step->step.placed->devices[device]));
    return bs_execute(worker_group, &static_step->step, device);
}

void bs_static_step_rewind(bs_static_step *static_step) {
    bs_messages_rewind(&static_step->step);
}

void bs_static_step_close(bs_static_step *static_step) {
    if (static_step) close_step(&static_step->step);
    free(static_step);
}
