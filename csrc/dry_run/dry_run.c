/* Runs a workload's steps, update and generation on meta devices, and reads their peak bytes. */
#include "dry_run/dry_run.h"

#include "base/sizes.h"
#include "dry_run/meta_devices.h"
#include "generate/generate.h"
#include "pipeline/state/lifecycle.h"
#include "pipeline/state/param_buffers.h"
#include "pipeline/step/balance.h"
#include "train/optimizer.h"

typedef struct {
    bs_dry_run_report *report;
    const bs_workload *workload;
    bs_placed_model *placed;
    bs_padded_batch batch; /* no padding, and as many distinct ids as possible */
    int output_device;
} dry_run;

static bs_status allocate_param_buffers(dry_run *run, bs_optimizer *optimizer) {
    bs_placed_model *placed = run->placed;
    BS_TRY(bs_param_buffer_allocate(placed, BS_BUFFER_WEIGHTS));
    for (int i = 0; i < placed->device_count; i++)
        run->report->devices[i].weights = placed->devices[i]->held;
    if (!bs_workload_trains(run->workload)) return BS_OK;

    BS_TRY(bs_param_buffer_allocate(placed, BS_BUFFER_GRADIENTS));
    for (int i = 0; i < placed->device_count; i++)
        run->report->devices[i].gradients =
            placed->devices[i]->held - run->report->devices[i].weights;
    BS_TRY(bs_param_buffer_allocate(placed, BS_BUFFER_MASTERS));
    if (run->workload->has_mean)
        BS_TRY(bs_param_buffer_add(&optimizer->mean_buffer, placed, false));
    if (optimizer->kind != BS_OP_SGD)
        BS_TRY(bs_param_buffer_add(&optimizer->square_buffer, placed,
                                   optimizer->kind == BS_OP_ADAFACTOR));
    for (int i = 0; i < placed->device_count; i++) {
        bs_device_bytes *own = &run->report->devices[i];
        own->optimizer = placed->devices[i]->held - own->weights - own->gradients;
    }
    return BS_OK;
}

static bs_status run_pass(const dry_run *run, const bs_step_options *options) {
    bs_status status = BS_OK;
    const int count = run->placed->graph->results.count;
    bs_step_results results = {0};
    bs_buffer *load = NULL;
    if (options->request.results[BS_RESULT_ROUTER_LOGITS])
        BS_TRY(bs_balance_allocate(&load, run->placed, &run->batch, run->output_device));
    BS_TRY_OR_CLEAN(BS_NEW(results.losses, run->batch.rows * run->batch.length[BS_TARGET]));
    BS_TRY_OR_CLEAN(BS_NEW(results.buffers, count));
    status = bs_step_run(&results, run->placed, &run->batch, options);
    for (int i = 0; i < count; i++) bs_buffer_release(results.buffers[i]);
cleanup:
    bs_device_release(run->placed->devices[run->output_device], &load);
    free(results.losses);
    free((void *)results.buffers);
    return status;
}

static bs_status run_step(const dry_run *run) {
    const bs_batch_rules *rules = &run->placed->graph->rules;
    const bool trains = bs_workload_trains(run->workload);
    const bs_step_options options = {
        .request = {.results = {[BS_RESULT_LOSSES] = trains,
                                [BS_RESULT_LOGITS] = !trains,
                                [BS_RESULT_HIDDEN] = !trains,
                                [BS_RESULT_ENCODER_HIDDEN] = !trains,
                                [BS_RESULT_ROUTER_LOGITS] = !trains && rules->balances},
                    .dropout = trains,
                    .backward = trains,
                    .balances = trains && rules->balances},
        .schedule = run->workload->schedule,
        .chooses_schedule = run->workload->chooses_schedule,
        .never_pairs = run->workload->pairing == BS_PAIRS_NEVER,
        .micro_batches = run->workload->micro_batches,
        .output_device = run->output_device,
        .report = &run->report->step};
    if (!options.request.balances) return run_pass(run, &options);
    /* From the second step on, the routing pass allocates its results beside the step's arena. */
    const bs_routing_slice slice = bs_routing_slice_at(run->placed, &run->batch, &options, 0);
    BS_TRY(run_pass(run, &options));
    dry_run routing = *run;
    routing.batch = slice.padded;
    return run_pass(&routing, &slice.options);
}

static bs_status run_update(const dry_run *run, bs_optimizer optimizer) {
    double *decay, norm;
    BS_TRY(BS_NEW(decay, run->placed->graph->weights.count));
    optimizer.weight_decay = decay;
    optimizer.steps = &(int64_t){0};
    const bs_status status = bs_optimizer_step(&norm, run->placed, &optimizer);
    free(decay);
    return status;
}

static bs_status run_generation(const dry_run *run) {
    bs_padded_prompts batch = {.prompts = run->batch, .most_steps = run->workload->new_tokens};
    if (run->placed->graph->rules.has_source) batch.prompts.length[BS_TARGET] = 1;
    const bs_generation options = {.beams = run->workload->beams, .returned = 1};
    return bs_generate_dry_run(run->placed, &batch, &options);
}

static bs_status run_workload(dry_run *run) {
    const bs_workload *w = run->workload;
    bs_optimizer optimizer = {.kind = w->optimizer,
                              .settings.scales_by_weight = true,
                              .mean_buffer = BS_NO_BUFFER,
                              .square_buffer = BS_NO_BUFFER};
    BS_TRY(allocate_param_buffers(run, &optimizer));
    if (w->rows == 0) return BS_OK;
    if (bs_workload_trains(w) || w->new_tokens == 0) BS_TRY(run_step(run));
    /* A second forward pass allocates its results while the first pass's arena is still held. */
    if (!bs_workload_trains(w) && w->new_tokens == 0) BS_TRY(run_step(run));
    if (bs_workload_trains(w)) BS_TRY(run_update(run, optimizer));
    return w->new_tokens ? run_generation(run) : BS_OK;
}

static void count_in_cycles(int64_t *ids, int64_t count, int64_t period) {
    for (int64_t i = 0, id = 0; i < count; i++, id = id + 1 < period ? id + 1 : 0) ids[i] = id;
}

static bs_status make_batch(bs_padded_batch *batch, int64_t **ids, const bs_workload *w,
                            const bs_batch_rules *rules) {
    const int64_t count =
        bs_size_multiply(w->rows, bs_max(w->length[BS_SOURCE], w->length[BS_TARGET]));
    BS_TRY(BS_NEW(*ids, bs_size_multiply(3, count)));
    int64_t *source = *ids, *target = source + count, *labels = target + count;
    const int64_t lengths[] = {rules->has_source ? w->length[BS_SOURCE] : 0, w->length[BS_TARGET]};
    count_in_cycles(source, rules->has_source ? count : 0, bs_side_vocabulary(rules, BS_SOURCE));
    count_in_cycles(target, count, rules->vocabulary);
    /* A classifier reads the last token of each row, so that none is dropped. */
    for (int64_t row = 1; row <= w->rows; row++) {
        int64_t *last = &target[row * lengths[BS_TARGET] - 1];
        if (rules->pooling == BS_POOL_LAST && *last == rules->pad_id)
            *last = (*last + 1) % rules->vocabulary;
        if (rules->pooling == BS_POOL_LAST_EOS)
            source[row * lengths[BS_SOURCE] - 1] = rules->eos_id;
    }
    const bool pools = rules->pooling != BS_NO_POOLING;
    *batch =
        (bs_padded_batch){.rows = w->rows,
                          .length = {lengths[BS_SOURCE], lengths[BS_TARGET], [BS_POOLED] = pools},
                          .ids = {rules->has_source ? source : NULL, target},
                          .labels = bs_workload_trains(w) ? labels : NULL};
    return BS_OK;
}

static void add_up(bs_dry_run_report *report, const bs_placed_model *placed) {
    for (int i = 0; i < placed->device_count; i++) {
        bs_device_bytes *own = &report->devices[i];
        own->activations =
            placed->devices[i]->peak - own->weights - own->gradients - own->optimizer;
    }
    report->host_bytes = placed->host->peak;
    for (int param_copy = 0; param_copy < placed->param_copies.count; param_copy++)
        if (!bs_param_buffer_place(placed, BS_BUFFER_WEIGHTS, param_copy).device)
            report->host_bytes += bs_param_buffer_bytes(placed, BS_BUFFER_WEIGHTS, param_copy);
}

/* The caller frees both results, even after a failure. */
static bs_status place_on_meta_devices(bs_placed_model **placed, bs_meta_devices **meta,
                                       const bs_graph *graph, const int *unit_device,
                                       const bs_device_spec *specs, const bs_mesh *mesh) {
    const int count = mesh->device_count;
    BS_TRY(BS_NEW(*meta, 1));
    bs_meta_devices_init(*meta, specs, count);
    bs_device *devices[BS_MAX_DEVICES];
    for (int i = 0; i < count; i++) devices[i] = &(*meta)->devices[i];
    BS_TRY(bs_placed_model_create(placed, graph, devices, count, unit_device, false, mesh));
    (*placed)->host = &(*meta)->devices[count];
    for (int i = 0; i < count; i++) {
        (*placed)->capacities[i] = specs[i].capacity;
        (*placed)->sizes[i] = specs[i].size;
        (*placed)->slowdowns[i] = specs[i].slowdowns;
    }
    return BS_OK;
}

bs_status bs_dry_run_nccl(int64_t *bytes, const bs_graph *graph, const int *unit_device,
                          const bs_device_spec *specs, int device_count, bs_mesh mesh) {
    bs_placed_model *placed = NULL;
    bs_meta_devices *meta = NULL;
    mesh.device_count = device_count;
    bs_status status = place_on_meta_devices(&placed, &meta, graph, unit_device, specs, &mesh);
    if (status == BS_OK) status = bs_mesh_estimate_nccl(bytes, placed);
    bs_placed_model_free(placed);
    free(meta);
    return status;
}

bs_status bs_dry_run(bs_dry_run_report *report, const bs_graph *graph, const int *unit_device,
                     const bs_device_spec *specs, int device_count, const bs_workload *workload,
                     int output_device) {
    bs_status status = BS_OK;
    *report = (bs_dry_run_report){0};
    dry_run run = {.report = report, .workload = workload, .output_device = output_device};
    int64_t *ids = NULL;
    bs_meta_devices *meta = NULL;
    /* Simulate the data-parallel rank that holds the most memory. */
    const bs_mesh mesh = {.device_count = device_count,
                          .data_rank =
                              graph->options.shards_whole ? 0 : graph->options.data_count - 1};
    BS_TRY_OR_CLEAN(place_on_meta_devices(&run.placed, &meta, graph, unit_device, specs, &mesh));
    BS_TRY_OR_CLEAN(make_batch(&run.batch, &ids, workload, &graph->rules));
    BS_TRY_OR_CLEAN(run_workload(&run));
    add_up(report, run.placed);
cleanup:
    bs_placed_model_free(run.placed);
    free(ids);
    free(meta);
    return status;
}
