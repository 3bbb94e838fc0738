/* Estimates each unit's time and bytes from its ops, and totals them for groups of units. */
#include "placement/costs.h"

#include <limits.h>
#include <string.h>

#include "base/sizes.h"
#include "base/worker_group.h"
#include "graph/program.h"
#include "graph/shared_head.h"
#include "pipeline/step/estimate.h"
#include "pipeline/step/layout.h"

/* With more units, whole blocks are fine-grained enough, and placing sub-layers would take four
 * times as long. */
enum { MOST_UNITS_TO_SPLIT = 300 };

typedef struct {
    bs_cost_model *costs;
    const bs_graph *graph;
    const bs_workload *workload;
    bool is_on_gpu;
} estimator;

/* Four micro-batches for each device, of two rows each. */
static bs_workload typical_workload(const bs_cost_request *request) {
    const bool trains = request->graph->options.tensor_parallel == 1;
    const int64_t count = 4 * (int64_t)request->device_count;
    return (bs_workload){.rows = 2 * count,
                         .length = {128, 128},
                         .optimizer = trains ? BS_OP_ADAMW : BS_OP_COUNT,
                         .has_mean = trains,
                         .micro_batches = count,
                         .schedule = request->graph->options.recomputes ? BS_1F1B : BS_ZERO_BUBBLE};
}

/* This rank's shard of a buffer. On a GPU, the next buffer starts at an aligned address. */
static int64_t own_part(const estimator *e, int64_t bytes, bs_zero sharded_from) {
    const bs_graph_options *options = &e->graph->options;
    if (options->zero >= sharded_from) bytes = bs_divide_up(bytes, options->data_count);
    return e->is_on_gpu ? bs_aligned(bytes) : bytes;
}

static bs_totals parameter_totals(const estimator *e, int index) {
    const bs_parameter *parameter = &e->graph->parameters.items[index];
    if (parameter->is_offloaded) return (bs_totals){0};
    const bs_workload *workload = e->workload;
    const int state = (parameter->dtype != BS_FLOAT32) + workload->has_mean +
                      (workload->optimizer == BS_OP_ADAMW);
    const bs_graph_options *options = &e->graph->options;
    const int64_t floats =
        bs_workload_trains(workload)
            ? bs_size_multiply(bs_trained_elements(e->graph, index), sizeof(float))
            : 0;
    const int64_t bytes = own_part(e, bs_parameter_bytes(parameter), BS_SHARDS_WEIGHTS);
    const int64_t more = bs_size_add(own_part(e, floats, BS_SHARDS_GRADIENTS),
                                     bs_size_multiply(own_part(e, floats, BS_SHARDS_STATE),
                                                      options->offloads_state ? 0 : state));
    return (bs_totals){.weight_bytes = bytes, .training_bytes = bs_size_add(bytes, more)};
}

int64_t bs_least_parameter_bytes(const bs_graph *graph, const bs_workload *workload) {
    const estimator e = {.graph = graph, .workload = workload};
    int64_t bytes = 0;
    for (int i = 0; i < graph->parameters.count; i++)
        bytes = bs_size_add(bytes, parameter_totals(&e, i).training_bytes);
    return bytes;
}

static int64_t cache_bytes(const estimator *e, const bs_op *op, bs_dtype dtype) {
    const bs_workload *w = e->workload;
    if (w->new_tokens == 0 || !bs_op_has_cache(op) || op->phase != BS_FORWARD) return 0;
    const bs_cached_tokens tokens = {.source_length = w->length[BS_SOURCE],
                                     .prompt_length =
                                         e->graph->rules.has_source ? 1 : w->length[BS_TARGET],
                                     .slots = w->beams,
                                     .steps = w->new_tokens};
    return bs_size_multiply(bs_size_multiply(w->rows, bs_op_cache_rows(op, tokens)),
                            bs_op_cache_width(op) * bs_dtype_bytes(dtype));
}

/* For each value, `setters` has 1 + the unit whose forward pass set it, or 0 once the value has
 * been counted as kept for the backward pass. */
static bs_status count_op_bytes(const estimator *e, const bs_op_list *program, const bs_op *op,
                                int *setters) {
    const bs_workload *w = e->workload;
    const int64_t rows = bs_divide_up(w->rows, w->micro_batches);
    const int64_t length[BS_SIDE_COUNT] = {w->length[BS_SOURCE], w->length[BS_TARGET],
                                           [BS_POOLED] = 1};
    bs_totals *own = &e->costs->unit_totals[op->unit];
    /* Caches are allocated after a step's arena is freed, so they count only without training. */
    if (!bs_workload_trains(w))
        own->training_bytes = bs_size_add(
            own->training_bytes, cache_bytes(e, op, bs_op_list_value(program, op->out[0]).dtype));
    for (int i = 0; i < BS_MAX_OPERANDS; i++) {
        const bs_operand operand = bs_op_operand(op, i);
        if (!operand.value) continue;
        const bs_value *value = &program->values.items[operand.value];
        if (value->role == BS_ROLE_PARAMETER)
            BS_TRY(BS_APPEND(e->costs->uses, (bs_unit_parameter){op->unit, value->index}));
        if (value->role == BS_ROLE_PARAMETER && op->kind == BS_OP_HEAD_LOSS &&
            e->costs->shares_head)
            BS_TRY(BS_APPEND(e->costs->uses,
                             (bs_unit_parameter){op->unit - BS_HEAD_PARTS, value->index}));
        if (op->phase == BS_FORWARD && i < BS_MAX_OUTPUTS) setters[operand.value] = op->unit + 1;
        if (op->phase == BS_BACKWARD && setters[operand.value]) {
            int64_t *kept = &e->costs->unit_totals[setters[operand.value] - 1].kept_bytes;
            *kept = bs_size_add(*kept,
                                bs_value_bytes(value, bs_size_multiply(rows, length[value->side])));
            setters[operand.value] = 0;
        }
    }
    return BS_OK;
}

/* The workload's program, if all the devices were of the estimator's kind. The caller frees it. */
static bs_status make_program(bs_op_list *program, const estimator *e) {
    const bs_graph *graph = e->graph;
    const bool has_loss = graph->rules.classes > 0;
    const bs_request request = {
        .results = {[BS_RESULT_LOSSES] = has_loss, [BS_RESULT_HIDDEN] = !has_loss},
        .dropout = bs_workload_trains(e->workload),
        .in_pairs = e->workload->pairing == BS_PAIRS_EXPECTED,
        .backward = has_loss && bs_workload_trains(e->workload)};
    bool *half_precision_units;
    BS_TRY(BS_NEW(half_precision_units, graph->units.count));
    for (int unit = 0; unit < graph->units.count; unit++) half_precision_units[unit] = e->is_on_gpu;
    const bs_status status = bs_program_make(program, graph, &request, half_precision_units, NULL);
    free(half_precision_units);
    return status;
}

static bs_status estimate_bytes(const estimator *e) {
    bs_status status = BS_OK;
    bs_cost_model *costs = e->costs;
    bs_op_list program = {0};
    int *setters = NULL;
    for (int i = 0; i < costs->parameter_count; i++) costs->parameters[i] = parameter_totals(e, i);
    for (int unit = 0; unit < costs->unit_count; unit++)
        costs->unit_totals[unit].workers =
            costs->units[unit].kind == BS_UNIT_BLOCK || costs->units[unit].kind == BS_UNIT_HEAD;
    BS_TRY_OR_CLEAN(make_program(&program, e));
    BS_TRY_OR_CLEAN(BS_NEW(setters, program.values.count));
    for (int i = 0; i < program.ops.count; i++)
        BS_TRY_OR_CLEAN(count_op_bytes(e, &program, &program.ops.items[i], setters));
cleanup:
    free(setters);
    bs_op_list_free(&program);
    return status;
}

/* An op runs once for a micro-batch. In generation it may run in a prefill, which has no head, and
 * in each of the decode steps after it. */
typedef struct {
    bs_cost once, each_step;
    int runs, steps;
} op_work;

static op_work work_of(const estimator *e, const bs_op_list *program, const bs_op *op) {
    const bs_workload *w = e->workload;
    bs_work_size size = {
        (double)w->rows / (double)w->micro_batches,
        {(double)w->length[BS_SOURCE], (double)w->length[BS_TARGET], [BS_POOLED] = 1}};
    const bool decodes = w->new_tokens && !bs_workload_trains(w) && op->side != BS_SOURCE;
    const bool sees_prompt =
        !e->graph->rules.has_source && e->graph->units.items[op->unit].kind != BS_UNIT_HEAD;
    op_work work = {.runs = !decodes || sees_prompt, .steps = decodes ? w->new_tokens : 0};
    bs_cost_add_op(&work.once, program, op, &size);
    size.sequences *= w->beams;
    size.length[BS_TARGET] = 1;
    if (decodes) bs_cost_add_op(&work.each_step, program, op, &size);
    return work;
}

static bs_speed speed_of(const bs_cost_request *request, int device) {
    const bs_device_spec *spec = &request->specs[device];
    return (bs_speed){.flops = spec->flops,
                      .bytes_per_second = spec->bytes_per_second,
                      .uses_tensor_cores = spec->kind == BS_DEVICE_CUDA &&
                                           request->graph->options.dtype != BS_FLOAT32,
                      .launches_are_free = request->launches_are_free,
                      .slowdowns = &spec->slowdowns};
}

typedef void (*time_visitor)(void *context, const bs_op *op, int device, double seconds);

static double seconds_of(const op_work *work, const bs_op *op, const bs_speed *speed) {
    return work->runs * bs_cost_seconds(work->once, op->kind, op->side, speed) +
           work->steps * bs_cost_seconds(work->each_step, op->kind, op->side, speed);
}

/* Both of a shared head's devices read its weights, which the head and its first part pay for. */
static void time_shared_head(const estimator *e, const bs_op_list *program, bs_op op, int device,
                             const bs_speed *speed, time_visitor visit, void *context) {
    double seconds[2];
    for (op.rows.count = 1; op.rows.count <= 2; op.rows.count++) {
        const op_work work = work_of(e, program, &op);
        seconds[op.rows.count - 1] = seconds_of(&work, &op, speed);
    }
    for (int back = 0; back <= BS_HEAD_PARTS; back++, op.unit--)
        visit(context, &op, device, back % BS_HEAD_PARTS ? seconds[1] - seconds[0] : seconds[0]);
}

/* Passes each op's time on each device to `visit`. Each kind of device has its own program. */
static bs_status time_ops(const bs_cost_request *request, const bs_workload *workload,
                          time_visitor visit, void *context) {
    bs_status status = BS_OK;
    for (int is_on_gpu = 0; is_on_gpu < 2 && status == BS_OK; is_on_gpu++) {
        int alike[BS_MAX_DEVICES], count = 0;
        for (int device = 0; device < request->device_count; device++)
            if ((request->specs[device].kind == BS_DEVICE_CUDA) == is_on_gpu)
                alike[count++] = device;
        if (count == 0) continue;
        const estimator e = {.graph = request->graph, .workload = workload, .is_on_gpu = is_on_gpu};
        bs_op_list program = {0};
        status = make_program(&program, &e);
        for (int i = 0; status == BS_OK && i < program.ops.count; i++) {
            const bs_op *op = &program.ops.items[i];
            const op_work work = work_of(&e, &program, op);
            for (const int *device = alike; device < alike + count; device++) {
                const bs_speed speed = speed_of(request, *device);
                if (op->kind == BS_OP_HEAD_LOSS && request->shares_head)
                    time_shared_head(&e, &program, *op, *device, &speed, visit, context);
                else
                    visit(context, op, *device, seconds_of(&work, op, &speed));
            }
        }
        bs_op_list_free(&program);
    }
    return status;
}

static bs_unit_time *time_on(const bs_cost_model *costs, int device, int unit) {
    return &costs->times[(int64_t)device * costs->unit_count + unit];
}

static void add_to_unit(void *costs, const bs_op *op, int device, double seconds) {
    const bs_phase phase = bs_op_is_weight_gemm(op) ? BS_WEIGHTS : op->phase;
    time_on(costs, device, op->unit)->passes[phase] += seconds;
}

/* An update reads each gradient, and reads and writes the weight and the state. A tied weight is
 * updated where its last user is. An update on the host does not depend on the placement. */
static void time_updates(bs_cost_model *costs, const bs_cost_request *request,
                         const bs_workload *workload) {
    const bs_graph *graph = request->graph;
    if (!bs_workload_trains(workload) || graph->options.offloads_state) return;
    const int passes = 3 + 2 * (workload->has_mean + (workload->optimizer == BS_OP_ADAMW));
    const int shards = graph->options.zero ? graph->options.data_count : 1;
    int *last_user = costs->earliest;
    for (int i = 0; i < costs->parameter_count; i++) last_user[i] = 0;
    for (const bs_unit_parameter *use = costs->uses.items;
         use < costs->uses.items + costs->uses.count; use++)
        last_user[use->parameter] = (int)bs_max(last_user[use->parameter], use->unit);
    for (int i = 0; i < costs->parameter_count; i++) {
        const double floats = (double)bs_trained_elements(graph, i) / shards;
        for (int device = 0; floats > 0 && device < request->device_count; device++) {
            const bs_speed speed = speed_of(request, device);
            time_on(costs, device, last_user[i])->update +=
                bs_cost_seconds((bs_cost){.bytes = passes * floats * sizeof(float)},
                                workload->optimizer, BS_TARGET, &speed);
        }
    }
}

bs_status bs_cost_model_estimate(bs_cost_model *costs, const bs_cost_request *request) {
    const bs_graph *graph = request->graph;
    const bs_workload typical = typical_workload(request);
    const bs_workload *workload = request->workload ? request->workload : &typical;
    const estimator e = {costs, graph, workload, request->specs[0].kind == BS_DEVICE_CUDA};
    *costs = (bs_cost_model){.units = graph->units.items,
                             .unit_count = graph->units.count,
                             .parameter_count = graph->parameters.count,
                             .shares_head = request->shares_head,
                             .is_typical = !request->workload,
                             .micro_batches = workload->micro_batches,
                             .schedule = workload->schedule};
    BS_TRY(BS_NEW(costs->earliest, costs->parameter_count));
    BS_TRY(BS_NEW(costs->parameters, costs->parameter_count));
    BS_TRY(BS_NEW(costs->unit_totals, costs->unit_count));
    BS_TRY(BS_NEW(costs->times, (int64_t)request->device_count * costs->unit_count));
    BS_TRY(estimate_bytes(&e));
    time_updates(costs, request, workload);
    return time_ops(request, workload, add_to_unit, costs);
}

typedef struct {
    double (*seconds)[BS_OP_CLASS_COUNT];
    const int *devices;
    double micro_batches;
} class_tally;

static void add_to_class(void *context, const bs_op *op, int device, double seconds) {
    const class_tally *tally = context;
    if (tally->devices[op->unit] == device)
        tally->seconds[device][bs_op_class(op->kind, op->side)] += tally->micro_batches * seconds;
}

bs_status bs_estimate_op_classes(double (*seconds)[BS_OP_CLASS_COUNT],
                                 const bs_cost_request *request, const int *devices) {
    class_tally tally = {seconds, devices, (double)request->workload->micro_batches};
    return time_ops(request, request->workload, add_to_class, &tally);
}

/* Each further copy gets the new weights. It sends its whole gradient, unless it serves only
 * embedding lookups. */
bs_status bs_estimate_exchange(double *seconds, const bs_cost_model *costs, const bs_graph *graph,
                               const bs_device_spec *specs, const int *devices) {
    struct {
        uint64_t all, dense; /* a bit for each device */
    } *users;
    BS_TRY(BS_NEW(users, costs->parameter_count));
    for (int i = 0; i < costs->uses.count; i++) {
        const bs_unit_parameter use = costs->uses.items[i];
        const uint64_t device = UINT64_C(1) << devices[use.unit];
        users[use.parameter].all |= device;
        if (costs->units[use.unit].kind != BS_UNIT_EMBEDDING) users[use.parameter].dense |= device;
    }
    double bytes = 0;
    for (int i = 0; i < costs->parameter_count; i++) {
        const int64_t copies = bs_max(0, __builtin_popcountll(users[i].all) - 1);
        const int64_t dense = bs_max(0, __builtin_popcountll(users[i].dense) - 1);
        const int64_t each = copies * bs_dtype_bytes(graph->parameters.items[i].dtype) +
                             dense * (int64_t)sizeof(float);
        bytes += (double)bs_trained_elements(graph, i) * (double)each;
    }
    free(users);
    const bool is_on_gpus = specs[0].kind == BS_DEVICE_CUDA;
    *seconds = bytes / (is_on_gpus ? BS_TRANSFER_BYTES_PER_SECOND : specs[0].bytes_per_second / 2);
    return BS_OK;
}

void bs_cost_model_free(bs_cost_model *costs) {
    free(costs->unit_totals);
    free(costs->times);
    free(costs->item_of_unit);
    free(costs->parameters);
    free(costs->earliest);
    free(costs->uses.items);
}

void bs_unit_time_add(bs_unit_time *sum, const bs_unit_time *term, double factor) {
    for (bs_phase phase = BS_FORWARD; phase < BS_PHASE_COUNT; phase++)
        sum->passes[phase] += factor * term->passes[phase];
    sum->update += factor * term->update;
}

/* Sets sums[g] to the totals of groups `first` to g, for each g in [first, end). A parameter that
 * several of those groups use counts once. */
static void add_up(bs_totals *sums, const bs_cost_model *costs, const int *group_of_unit, int first,
                   int end) {
    memset(sums + first, 0, (size_t)(end - first) * sizeof *sums);
    for (int unit = 0; unit < costs->unit_count; unit++)
        if (group_of_unit[unit] >= first && group_of_unit[unit] < end)
            bs_totals_add(&sums[group_of_unit[unit]], &costs->unit_totals[unit]);

    int *earliest = costs->earliest; /* the first of these groups to use each parameter */
    for (int parameter = 0; parameter < costs->parameter_count; parameter++)
        earliest[parameter] = end;
    for (int i = 0; i < costs->uses.count; i++) {
        const bs_unit_parameter use = costs->uses.items[i];
        const int group = group_of_unit[use.unit];
        if (group >= first && group < earliest[use.parameter]) earliest[use.parameter] = group;
    }
    for (int parameter = 0; parameter < costs->parameter_count; parameter++)
        if (earliest[parameter] < end)
            bs_totals_add(&sums[earliest[parameter]], &costs->parameters[parameter]);
    for (bs_totals *sum = sums + first + 1; sum < sums + end; sum++) bs_totals_add(sum, sum - 1);
}

bool bs_may_split_blocks(const bs_cost_model *costs) {
    return costs->unit_count <= MOST_UNITS_TO_SPLIT;
}

static void group_by_kind(bs_item_row *row, const bs_cost_model *costs) {
    for (int unit = 0; unit < costs->unit_count; unit++) {
        const bs_unit_kind kind = costs->units[unit].kind;
        const bool is_part = kind == BS_UNIT_HEAD_PART;
        if (kind == BS_UNIT_EMBEDDING || ((kind == BS_UNIT_HEAD || is_part) && row->head_returns))
            continue;
        const bool joins = kind == BS_UNIT_POST_BLOCK ||
                           (kind == BS_UNIT_MLP && !row->splits_blocks) ||
                           (is_part && costs->shares_head && costs->units[unit - 1].kind != kind);
        const bool leads = kind == BS_UNIT_PRE_BLOCK || (is_part && !costs->shares_head);
        row->item_of_unit[unit] = row->items - joins;
        if (!joins && !leads) row->items++;
    }
}

static void group_as_given(bs_item_row *row, const bs_cost_model *costs) {
    for (int unit = 0; unit < costs->unit_count; unit++) {
        row->item_of_unit[unit] = costs->item_of_unit[unit];
        row->items = (int)bs_max(row->items, row->item_of_unit[unit] + 1);
    }
}

bs_status bs_cost_model_make_row(bs_item_row *row, const bs_cost_model *costs, bool head_returns,
                                 bool splits_blocks) {
    *row = (bs_item_row){.items = 1, .head_returns = head_returns, .splits_blocks = splits_blocks};
    BS_TRY(BS_NEW(row->item_of_unit, costs->unit_count));
    if (costs->item_of_unit)
        group_as_given(row, costs);
    else
        group_by_kind(row, costs);
    BS_TRY(BS_NEW(row->runs, (int64_t)row->items * row->items));
    for (int first = 0; first < row->items; first++)
        add_up(row->runs + (int64_t)first * row->items, costs, row->item_of_unit, first,
               row->items);
    return BS_OK;
}

void bs_gather_head_parts(int *devices, const bs_cost_model *costs) {
    const int head = costs->unit_count - 1;
    for (int unit = head - BS_HEAD_PARTS; costs->shares_head && unit < head; unit++)
        if (devices[unit] != devices[unit - 1] ||
            devices[unit] != devices[head - BS_HEAD_PARTS - 1])
            devices[unit] = devices[head];
}

void bs_cost_model_time_row(bs_unit_time *elapsed, const bs_cost_model *costs,
                            const bs_item_row *row, int device) {
    memset(elapsed, 0, (size_t)(row->items + 1) * sizeof *elapsed);
    for (int unit = 0; unit < costs->unit_count; unit++)
        bs_unit_time_add(&elapsed[row->item_of_unit[unit] + 1], time_on(costs, device, unit), 1);
    for (int item = 0; item < row->items; item++)
        bs_unit_time_add(&elapsed[item + 1], &elapsed[item], 1);
}

void bs_cost_model_count_held(int *held, const bs_cost_model *costs, int device_count) {
    const int stage_count = device_count + costs->later_stages;
    for (int device = 0; device < device_count; device++) {
        const int64_t most = costs->schedule == BS_GPIPE         ? INT_MAX
                             : costs->schedule == BS_NAIVE       ? 1
                             : costs->schedule == BS_ZERO_BUBBLE ? stage_count + !device
                                                                 : stage_count - device;
        held[device] = costs->is_typical ? 0 : (int)bs_min(costs->micro_batches, most);
    }
}

void bs_cost_model_measure(bs_device_load *loads, const bs_cost_model *costs, const int *devices,
                           int device_count, int ranks) {
    int held[BS_MAX_DEVICES];
    bs_totals sums[BS_MAX_DEVICES];
    bs_cost_model_count_held(held, costs, device_count);
    for (int device = 0; device < device_count; device++) {
        const int leader = device - device % ranks;
        add_up(sums, costs, devices, leader, leader + 1);
        loads[device] = (bs_device_load){
            .weight_bytes = sums[leader].weight_bytes,
            .training_bytes = bs_size_add(sums[leader].training_bytes,
                                          bs_size_multiply(held[leader], sums[leader].kept_bytes))};
        for (int unit = 0; unit < costs->unit_count; unit++)
            if (devices[unit] == leader)
                bs_unit_time_add(&loads[device].time, time_on(costs, device / ranks, unit), 1);
    }
}
