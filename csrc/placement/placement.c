#include "placement/placement.h"

#include <string.h>

#include "base/crew.h"
#include "base/sizes.h"
#include "graph/program.h"

/* Costs are compared at a typical micro-batch. */
static const bs_work_size TYPICAL = {.sequences = 2, .length = {128, 128}};

/* The weights; and for those that are trained, gradients, AdamW's two moments and any masters. */
static int64_t training_bytes(const bs_graph *graph, int index) {
    const bs_parameter *parameter = &graph->parameters.items[index];
    const int64_t floats = parameter->dtype == BS_FLOAT32 ? 3 : 4;
    return bs_size_add(
        bs_parameter_bytes(parameter),
        bs_size_multiply(bs_trained_elements(graph, index), floats * (int64_t)sizeof(float)));
}

/* A graph and its training program, from which the totals of any set of units follow. */
typedef struct {
    const bs_graph *graph;
    bs_op_list program;
    int *earliest; /* working space, an entry for each parameter */
} survey;

static bs_status open_survey(survey *s, const bs_graph *graph) {
    s->graph = graph;
    BS_TRY(BS_NEW(s->earliest, graph->parameters.count));
    const bool trains = graph->rules.classes > 0;
    const bs_request request = {
        .results = {[BS_RESULT_LOSSES] = trains, [BS_RESULT_HIDDEN] = !trains},
        .dropout = true,
        .backward = trains};
    return bs_program_make(&s->program, graph, &request, NULL);
}

static void close_survey(survey *s) {
    bs_op_list_free(&s->program);
    free(s->earliest);
}

/* Sets sums[g] to the totals of groups `first` to g, for each g in [first, end). A parameter that
 * several of them use counts once. */
static void accumulate(bs_totals *sums, const survey *s, const int *group_of_unit, int first,
                       int end) {
    const bs_graph *graph = s->graph;
    memset(sums + first, 0, (size_t)(end - first) * sizeof *sums);
    for (int unit = 0; unit < graph->units.count; unit++) {
        const int group = group_of_unit[unit];
        const bs_unit_kind kind = graph->units.items[unit].kind;
        if (group >= first && group < end)
            sums[group].workers += kind == BS_UNIT_BLOCK || kind == BS_UNIT_HEAD;
    }

    int *earliest = s->earliest; /* the first of these groups to use each parameter */
    for (int parameter = 0; parameter < graph->parameters.count; parameter++)
        earliest[parameter] = end;
    for (int i = 0; i < s->program.ops.count; i++) {
        const bs_op *op = &s->program.ops.items[i];
        const int group = group_of_unit[op->unit];
        if (group < first || group >= end) continue;
        bs_cost_add_op(&sums[group].cost, &s->program, op, &TYPICAL);
        for (int operand = 0; operand < BS_MAX_OPERANDS; operand++) {
            const int parameter = bs_op_parameter(&s->program, op, operand);
            if (parameter >= 0 && group < earliest[parameter]) earliest[parameter] = group;
        }
    }
    for (int parameter = 0; parameter < graph->parameters.count; parameter++) {
        if (earliest[parameter] == end) continue;
        bs_totals *sum = &sums[earliest[parameter]];
        sum->weight_bytes =
            bs_size_add(sum->weight_bytes, bs_parameter_bytes(&graph->parameters.items[parameter]));
        sum->training_bytes = bs_size_add(sum->training_bytes, training_bytes(graph, parameter));
    }

    for (bs_totals *sum = sums + first + 1; sum < sums + end; sum++) bs_totals_add(sum, sum - 1);
}

/* Item 0 is the embeddings; then come the blocks, each with its lead or tail, and the head. With
 * `head_returns`, the head is in item 0, where a tied one needs no copy of the embedding. */
static bs_status make_row(bs_item_row *r, const survey *s, bool head_returns) {
    const bs_graph *graph = s->graph;
    BS_TRY(BS_NEW(r->item_of_unit, graph->units.count));
    r->items = 1;
    for (int unit = 0; unit < graph->units.count; unit++) {
        const bs_unit_kind kind = graph->units.items[unit].kind;
        if (kind == BS_UNIT_EMBEDDING || (kind == BS_UNIT_HEAD && head_returns)) continue;
        r->item_of_unit[unit] = kind == BS_UNIT_TAIL ? r->items - 1 : r->items;
        if (kind == BS_UNIT_BLOCK || kind == BS_UNIT_HEAD) r->items++;
    }
    BS_TRY(BS_NEW(r->runs, (int64_t)r->items * r->items));
    for (int first = 0; first < r->items; first++)
        accumulate(r->runs + (int64_t)first * r->items, s, r->item_of_unit, first, r->items);
    return BS_OK;
}

bs_status bs_place_units(int *devices, const bs_graph *graph, const bs_device_budget *budgets,
                         int device_count, bs_balance balance) {
    bs_status status = BS_OK;
    survey s = {0};
    bs_item_row rows[2] = {0};
    BS_TRY_OR_CLEAN(open_survey(&s, graph));
    BS_TRY_OR_CLEAN(make_row(&rows[0], &s, false));
    BS_TRY_OR_CLEAN(make_row(&rows[1], &s, true));
    status = bs_cut_rows(devices, &(bs_cutting){rows, 2, graph->units.items, graph->units.count,
                                                budgets, device_count, balance});
cleanup:
    for (int i = 0; i < 2; i++) {
        free(rows[i].item_of_unit);
        free(rows[i].runs);
    }
    close_survey(&s);
    return status;
}

bs_status bs_measure_placement(bs_device_load *loads, const bs_graph *graph, const int *devices,
                               const bs_device_budget *budgets, int device_count) {
    survey s = {0};
    const bs_status status = open_survey(&s, graph);
    for (int device = 0; status == BS_OK && device < device_count; device++) {
        bs_totals sums[BS_MAX_DEVICES];
        accumulate(sums, &s, devices, device, device + 1);
        loads[device] =
            (bs_device_load){.seconds = bs_seconds_on(&budgets[device], sums[device].cost),
                             .weight_bytes = sums[device].weight_bytes,
                             .training_bytes = sums[device].training_bytes};
    }
    close_survey(&s);
    return status;
}
