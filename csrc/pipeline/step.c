#include "pipeline/step.h"

#include "graph/cost.h"
#include "pipeline/planes.h"
#include "pipeline/running.h"

static bs_status estimate_stages(bs_step *step) {
    const bs_staged *staged = step->staged;
    const bs_batch *batch = &step->batch;
    BS_TRY(BS_NEW(step->stages, staged->stage_count));
    bs_work_size size = {.sequences = (double)batch->rows / batch->micro_batch_count};
    for (bs_side side = 0; side < BS_SIDE_COUNT; side++)
        size.length[side] = (double)batch->tokens[side] / (double)batch->rows;

    for (int number = 0; number < 2 * staged->stage_count; number++) {
        bs_cost cost = {0};
        for (int place = staged->pass_starts[number]; place < staged->pass_starts[number + 1];
             place++)
            bs_cost_add_op(&cost, &staged->program, bs_staged_op(staged, place), &size);
        const bs_pass pass = bs_numbered_pass(staged, number);
        bs_stage *stage = &step->stages[pass.stage];
        stage->device = staged->stage_device[pass.stage];
        const bs_engine_facts *facts = &step->spread->facts[stage->device];
        stage->seconds[pass.phase] = bs_cost_seconds(cost, facts->flops, facts->bytes_per_second);
    }
    return BS_OK;
}

static bs_status plan(bs_step *step, double *estimated_seconds) {
    const bs_step_options *options = step->options;
    BS_TRY(bs_spread_program(&step->staged, step->spread, &options->request));
    BS_TRY(estimate_stages(step));
    step->schedule = (bs_schedule){.stages = step->stages,
                                   .stage_count = step->staged->stage_count,
                                   .links = step->staged->links.items,
                                   .link_count = step->staged->links.count,
                                   .device_count = step->spread->device_count,
                                   .micro_batches = step->batch.micro_batch_count,
                                   .backward = options->request.backward};
    BS_TRY(bs_schedule_order(&step->schedule, options->schedule));
    BS_TRY(bs_schedule_add_transfers(&step->schedule));
    BS_TRY(BS_NEW(step->kept, step->staged->stage_count));
    BS_TRY(bs_schedule_simulate(estimated_seconds, step->kept, &step->schedule));
    return bs_layout_make(&step->layout, step->spread, step->staged, &step->batch, step->kept);
}

static void explain(bs_text *text, const bs_step *step, double estimated_seconds) {
    bs_text_add(text, "# Ops\n");
    bs_staged_format(text, step->staged, step->spread->graph);
    bs_text_add(text, "\n# Schedule (stage or link . micro-batch), estimated at %.3g s\n",
                estimated_seconds);
    bs_schedule_format(text, &step->schedule, NULL);
    bs_text_add(text, "\n# Working memory\n");
    bs_layout_format(text, &step->layout, step->spread);
}

static bs_status reserve_arenas(bs_step *step) {
    const bs_layout *layout = &step->layout;
    const int devices = step->spread->device_count;
    for (int device = 0; device < devices; device++) {
        if (bs_spread_is_spare(step->spread, device)) continue;
        const bs_status status = bs_spread_arena(&step->arenas[device], step->spread, device,
                                                 layout->arenas[device].end);
        if (status == BS_OUT_OF_MEMORY)
            return bs_fail(status, "%s. Try more micro_batches than %d, or a smaller batch",
                           bs_message(), step->batch.micro_batch_count);
        BS_TRY(status);
        const int64_t *offsets = layout->whole_offsets + (int64_t)device * layout->value_count;
        for (int value = 0; value < layout->value_count; value++)
            if (offsets[value] >= 0)
                *bs_step_whole(step, device, value) = step->arenas[device] + offsets[value];
    }
    return BS_OK;
}

/* Notes which gradients, and which of their rows, the step is about to add to. */
static void mark_gradients(const bs_step *step) {
    bs_spread *spread = step->spread;
    const bs_op_list *program = &step->staged->program;
    for (const bs_op *op = program->ops.items; op < program->ops.items + program->ops.count; op++) {
        for (int output = 0; output < BS_MAX_OUTPUTS; output++) {
            const int parameter = bs_op_parameter(program, op, output);
            if (parameter < 0) continue;
            const int index = bs_spread_replica(spread, parameter, spread->unit_device[op->unit]);
            bs_replica *replica = &spread->replicas.items[index];
            replica->dirty = true;
            if (!replica->touched) continue;
            const bs_input column = (bs_input)bs_op_list_value(program, op->in[1]).index;
            const int32_t *ids =
                bs_batch_input(&step->batch, step->batch.words, op->side, column, 0);
            for (int64_t token = 0; token < step->batch.tokens[op->side]; token++)
                replica->touched[ids[token]] = 1;
        }
    }
}

static bs_status execute(bs_step_results *results, bs_step *step) {
    bs_spread *spread = step->spread;
    const bs_step_options *options = step->options;
    const bool backward = options->request.backward;
    if (backward) BS_TRY(bs_plane_allocate(spread, BS_PLANE_GRADIENTS));
    BS_TRY(BS_NEW(step->wholes, (int64_t)spread->device_count * step->layout.value_count));
    BS_TRY(bs_results_open(step));
    BS_TRY(reserve_arenas(step)); /* last, because the others may give the old arenas up */
    BS_TRY(bs_messages_open(step));

    if (backward) mark_gradients(step);
    bs_status status =
        bs_devices_run(spread->devices, spread->device_count, bs_execute, step, options->interrupt);
    for (int device = 0; device < spread->device_count && status == BS_OK; device++)
        status = bs_trace_finish(bs_step_trace(step, device));
    if (status == BS_OK) status = bs_results_deliver(results, step);
    if (backward && status != BS_OK) spread->gradients_torn = true;
    return status;
}

bs_status bs_step_run(bs_step_results *results, bs_spread *spread, const bs_padded_batch *padded,
                      const bs_step_options *options) {
    bs_status status = BS_OK;
    bs_step step = {.spread = spread, .options = options};
    const bool overlaps = options->schedule != BS_NAIVE;
    const bs_packing packing = {.rules = spread->graph->rules,
                                .loss_only = options->request.backward,
                                .micro_batches = options->micro_batches,
                                .devices = overlaps ? __builtin_popcountll(spread->working) : 1};
    BS_TRY_OR_CLEAN(bs_device_check_process(spread->devices[0]));
    if (!options->caches) BS_TRY_OR_CLEAN(bs_batch_check(padded, &packing.rules));
    BS_TRY_OR_CLEAN(bs_batch_pack(&step.batch, padded, &packing));
    if (step.batch.micro_batch_count == 0) goto cleanup; /* no label counts: nothing to add */

    double estimated_seconds;
    BS_TRY_OR_CLEAN(plan(&step, &estimated_seconds));
    if (options->explanation)
        explain(options->explanation, &step, estimated_seconds);
    else
        status = execute(results, &step);
cleanup:
    bs_messages_close(&step);
    bs_results_close(&step);
    bs_layout_free(&step.layout);
    bs_schedule_free(&step.schedule);
    bs_batch_free(&step.batch);
    free((void *)step.wholes);
    free(step.kept);
    free(step.stages);
    return status;
}
