#include "placement/placement.h"

#include <math.h>
#include <string.h>

#include "base/crew.h"
#include "base/sizes.h"
#include "graph/cost.h"
#include "graph/program.h"
#include "placement/partition.h"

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

typedef struct {
    bs_cost cost;
    int64_t weight_bytes, training_bytes;
    int workers; /* blocks and heads */
} totals;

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
static void accumulate(totals *sums, const survey *s, const int *group_of_unit, int first,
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
        totals *sum = &sums[earliest[parameter]];
        sum->weight_bytes =
            bs_size_add(sum->weight_bytes, bs_parameter_bytes(&graph->parameters.items[parameter]));
        sum->training_bytes = bs_size_add(sum->training_bytes, training_bytes(graph, parameter));
    }

    for (totals *sum = sums + first + 1; sum < sums + end; sum++) {
        sum->cost.flops += sum[-1].cost.flops;
        sum->cost.bytes += sum[-1].cost.bytes;
        sum->weight_bytes = bs_size_add(sum->weight_bytes, sum[-1].weight_bytes);
        sum->training_bytes = bs_size_add(sum->training_bytes, sum[-1].training_bytes);
        sum->workers += sum[-1].workers;
    }
}

static double seconds_on(const bs_device_budget *budget, bs_cost cost) {
    return bs_cost_seconds(cost, budget->flops, budget->bytes_per_second);
}

/* The row that the partitioner cuts. Item 0 is the embeddings; then come the blocks, each with its
 * lead or tail, and the head. */
typedef struct {
    int *item_of_unit;
    int items;
    totals *runs; /* [items, items]: of items `first` to `last` */
} row;

/* With `head_returns`, the head is in item 0, where a tied one needs no copy of the embedding. */
static bs_status make_row(row *r, const survey *s, bool head_returns) {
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

typedef struct {
    const row *row;
    const bs_device_budget *budgets;
    bs_balance balance;
    bool trains;
    double margin;  /* what the bytes are multiplied by, as room for activations */
    bool must_work; /* no device may hold only embeddings */
} attempt;

static double run_load(const void *context, int device, int first, int end) {
    const attempt *a = context;
    const totals *run = &a->row->runs[(int64_t)first * a->row->items + end - 1];
    const int64_t bytes = a->trains ? run->training_bytes : run->weight_bytes;
    if ((double)bytes * a->margin > (double)a->budgets[device].capacity) return INFINITY;
    if (a->must_work && run->workers == 0) return INFINITY;
    return a->balance == BS_BALANCE_TIME ? seconds_on(&a->budgets[device], run->cost)
                                         : (double)run->weight_bytes;
}

/* Tries both rows, and sets `devices` if either can be split. A returning head costs one more stage
 * border, so it has to earn its place: by fitting, by a load a tenth lighter, or, where weights are
 * what counts, by saving a copy. */
static bs_status try_rows(int *devices, bool *found, const row *rows, attempt a, int units,
                          int device_count) {
    const bool tied = rows[1].runs[0].weight_bytes == rows[0].runs[0].weight_bytes;
    const double hurdle = tied && a.balance == BS_BALANCE_WEIGHTS ? 1 : 0.9;
    double best = INFINITY;
    for (a.row = rows; a.row < rows + 2; a.row++) {
        int ends[BS_MAX_DEVICES];
        double heaviest;
        BS_TRY(bs_partition(ends, &heaviest, a.row->items, device_count, run_load, &a));
        if (isinf(heaviest) || heaviest > hurdle * best) continue;
        best = heaviest;
        for (int unit = 0; unit < units; unit++)
            for (devices[unit] = 0; ends[devices[unit]] <= a.row->item_of_unit[unit];)
                devices[unit]++;
    }
    *found = !isinf(best);
    return BS_OK;
}

static bs_status refuse(const row *r, const bs_graph *graph, const bs_device_budget *budgets,
                        int device_count) {
    int64_t capacity = 0, roomiest = 0, largest = 0;
    const char *name = "";
    for (int device = 0; device < device_count; device++) {
        capacity = bs_size_add(capacity, budgets[device].capacity);
        roomiest = bs_max(roomiest, budgets[device].capacity);
    }
    for (int unit = 0; unit < graph->units.count; unit++) {
        const int64_t bytes = r->runs[(int64_t)r->item_of_unit[unit] * (r->items + 1)].weight_bytes;
        if (bytes <= largest) continue;
        largest = bytes;
        name = graph->units.items[unit].name;
    }
    return bs_fail(BS_PLACEMENT,
                   "the weights do not fit. They take %s, and the largest part that cannot be "
                   "split, %s, takes %s. The devices may hold %s in all, and at most %s each. Add "
                   "devices or raise max_memory",
                   bs_format_bytes(r->runs[r->items - 1].weight_bytes).text, name,
                   bs_format_bytes(largest).text, bs_format_bytes(capacity).text,
                   bs_format_bytes(roomiest).text);
}

bs_status bs_place_units(int *devices, const bs_graph *graph, const bs_device_budget *budgets,
                         int device_count, bs_balance balance) {
    bs_status status = BS_OK;
    survey s = {0};
    row rows[2] = {0};
    BS_TRY_OR_CLEAN(open_survey(&s, graph));
    BS_TRY_OR_CLEAN(make_row(&rows[0], &s, false));
    BS_TRY_OR_CLEAN(make_row(&rows[1], &s, true));

    /* Each bit gives something up, the lowest most readily. */
    bool found = false;
    for (unsigned concessions = 0; concessions < 8 && !found; concessions++) {
        const attempt a = {.budgets = budgets,
                           .balance = balance,
                           .must_work = !(concessions & 1U),
                           .margin = concessions & 2U ? 1 : 1.25,
                           .trains = !(concessions & 4U)};
        BS_TRY_OR_CLEAN(try_rows(devices, &found, rows, a, graph->units.count, device_count));
    }
    if (!found) status = refuse(&rows[0], graph, budgets, device_count);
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
        totals sums[BS_MAX_DEVICES];
        accumulate(sums, &s, devices, device, device + 1);
        loads[device] = (bs_device_load){.seconds = seconds_on(&budgets[device], sums[device].cost),
                                         .weight_bytes = sums[device].weight_bytes,
                                         .training_bytes = sums[device].training_bytes};
    }
    close_survey(&s);
    return status;
}
