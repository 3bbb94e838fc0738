/* Counts how the routers spread a batch over the experts, and runs a step that balances them. */
#include "pipeline/step/balance.h"

#include <math.h>

#include "backends/transfer.h"
#include "base/sizes.h"
#include "pipeline/state/mesh.h"

/* The two arrays are one allocation, so that the ranks can sum them at once. */
typedef struct {
    int experts;
    double pairs;          /* of a token and a block with experts */
    double *choices;       /* [experts] how many of the pairs are sent to each */
    double *probabilities; /* [experts] summed over the pairs */
} expert_load;

/* The matrices of BS_OP_EXPERT_LOAD are in one buffer: the choices, the probabilities, and then
 * the column of counted tokens. A block's logits stay on the device, since they are much larger. */
typedef struct {
    int64_t places, rows, sums; /* `sums` counts the elements of both outputs */
    int64_t bytes;
} load_layout;

static load_layout layout_for(const bs_padded_batch *padded, int experts) {
    enum { TOKENS_PER_ROW = 32 };
    load_layout layout = {.places = padded->rows * padded->length[BS_TARGET]};
    layout.rows = bs_divide_up(layout.places, TOKENS_PER_ROW);
    layout.sums = 2 * layout.rows * experts;
    layout.bytes = (layout.sums + layout.places) * (int64_t)sizeof(float);
    return layout;
}

bs_status bs_balance_allocate(bs_buffer **buffer, bs_placed_model *placed,
                              const bs_padded_batch *padded, int device) {
    const int64_t bytes = layout_for(padded, placed->graph->rules.experts).bytes;
    return bs_placed_model_allocate(buffer, placed, device, bytes, "the experts' load");
}

static bs_status upload_counted(bs_place to, const bs_padded_batch *padded, int64_t places) {
    int32_t *counted;
    BS_TRY(BS_NEW(counted, places));
    for (int64_t place = 0; place < places; place++)
        counted[place] = bs_padded_is_visible(padded, BS_TARGET, place);
    const bs_status status = bs_upload(to, counted, places * (int64_t)sizeof *counted);
    free(counted);
    return status;
}

/* Adds the blocks whose logits this process holds. `buffer` has the layout, on `device`. */
static bs_status add_blocks(const expert_load *load, const bs_graph *graph,
                            const bs_padded_batch *padded, bs_buffer *const *logits,
                            bs_place buffer, const bs_interrupt *interrupt) {
    const int experts = load->experts;
    const load_layout layout = layout_for(padded, experts);
    float *on_device = buffer.data, *sums;
    bs_launch launch = {
        .kind = BS_OP_EXPERT_LOAD,
        .settings.active_experts = graph->rules.active_experts,
        .out = {bs_matrix_make(on_device, layout.rows, experts, BS_FLOAT32),
                bs_matrix_make(on_device + layout.sums / 2, layout.rows, experts, BS_FLOAT32)},
        .in[1] = bs_matrix_make(on_device + layout.sums, layout.places, 1, BS_INT32)};
    BS_TRY(upload_counted((bs_place){buffer.device, launch.in[1].data}, padded, layout.places));
    bs_status status = BS_OK;
    BS_TRY(BS_NEW(sums, layout.sums));
    for (int i = 0; i < graph->results.count; i++) {
        if (graph->results.items[i].kind != BS_RESULT_ROUTER_LOGITS || !logits[i]) continue;
        launch.in[0] = bs_matrix_make(logits[i]->data, layout.places, experts, BS_FLOAT32);
        BS_TRY_OR_CLEAN(bs_device_run_once(buffer.device, &launch, interrupt));
        BS_TRY_OR_CLEAN(bs_download(sums, buffer, layout.sums * (int64_t)sizeof *sums));
        for (int64_t first = 0; first < layout.sums / 2; first += experts)
            for (int e = 0; e < experts; e++) {
                load->choices[e] += sums[first + e];
                load->probabilities[e] += sums[layout.sums / 2 + first + e];
            }
    }
cleanup:
    free(sums);
    return status;
}

/* Runs a pass that returns the routers' logits, and adds to the load unless that is NULL. */
static bs_status run_and_count(const expert_load *load, bs_step_results *results,
                               bs_placed_model *placed, const bs_padded_batch *padded,
                               const bs_step_options *options) {
    bs_device *device = placed->devices[options->output_device];
    bs_buffer *buffer;
    BS_TRY(bs_balance_allocate(&buffer, placed, padded, options->output_device));
    bs_status status = bs_step_run(results, placed, padded, options);
    if (status == BS_OK && load)
        status = add_blocks(load, placed->graph, padded, results->buffers,
                            (bs_place){device, buffer->data}, options->interrupt);
    bs_device_release(device, &buffer);
    return status;
}

/* Sums the load over all processes. Where each process of a pipeline holds every block's logits,
 * each sum grows by one factor, which the loss cancels. */
static bs_status sum_over_processes(expert_load *load, const bs_placed_model *placed) {
    BS_TRY(bs_mesh_agree(placed, load->choices, 2 * load->experts, true));
    for (int e = 0; e < load->experts; e++) load->pairs += load->choices[e];
    load->pairs /= placed->graph->rules.active_experts;
    return BS_OK;
}

/* The derivative of the loss by any pair's probability of an expert. */
static double slope(const expert_load *load, int expert) {
    const double pairs = fmax(1, load->pairs);
    return load->experts * load->choices[expert] / (pairs * pairs);
}

static const int64_t *ids_from(const int64_t *ids, int64_t place) {
    return ids ? ids + place : NULL;
}

/* Some rows of a model that has only the target side. */
static bs_padded_batch rows_of(const bs_padded_batch *padded, int64_t first, int64_t count) {
    const int64_t place = first * padded->length[BS_TARGET];
    const uint8_t *mask = padded->mask[BS_TARGET];
    return (bs_padded_batch){.rows = count,
                             .length[BS_TARGET] = padded->length[BS_TARGET],
                             .ids[BS_TARGET] = padded->ids[BS_TARGET] + place,
                             .mask[BS_TARGET] = mask ? mask + place : NULL,
                             .positions = ids_from(padded->positions, place),
                             .token_types = ids_from(padded->token_types, place),
                             .languages = ids_from(padded->languages, place),
                             .labels = ids_from(padded->labels, place)};
}

bs_routing_slice bs_routing_slice_at(const bs_placed_model *placed, const bs_padded_batch *padded,
                                     const bs_step_options *options, int64_t row) {
    enum { MICRO_BATCHES_PER_DEVICE = 8 }; /* so that filling the pipeline again costs little */
    const int64_t each = bs_max(1, bs_step_micro_batch_tokens(placed) / padded->length[BS_TARGET]);
    const int64_t most = each * MICRO_BATCHES_PER_DEVICE * __builtin_popcountll(placed->working);
    bs_routing_slice slice = {rows_of(padded, row, bs_min(most, padded->rows - row)), *options};
    bs_step_options *routing = &slice.options;
    routing->request.results[BS_RESULT_LOSSES] = routing->request.backward =
        routing->request.balances = false;
    routing->request.results[BS_RESULT_ROUTER_LOGITS] = routing->leaves_results = true;
    routing->schedule = options->schedule == BS_NAIVE ? BS_NAIVE : BS_1F1B;
    routing->micro_batches = bs_divide_up(options->micro_batches * slice.padded.rows, padded->rows);
    routing->report = NULL;
    return slice;
}

static bs_status run_slice(const expert_load *load, bs_placed_model *placed,
                           const bs_routing_slice *slice) {
    bs_step_results results = {0};
    BS_TRY(BS_NEW(results.buffers, placed->graph->results.count));
    const bs_status status = run_and_count(load, &results, placed, &slice->padded, &slice->options);
    for (int i = 0; i < placed->graph->results.count; i++) bs_buffer_release(results.buffers[i]);
    free((void *)results.buffers);
    return status;
}

static int32_t count_sequences(const bs_padded_batch *padded) {
    int32_t count = 0;
    for (int64_t place = 0; place < padded->rows * padded->length[BS_TARGET]; place++)
        count += bs_padded_starts_sequence(padded, place);
    return count;
}

/* A replica that has run out of rows repeats its last row without counting it, so that it still
 * joins the collectives. */
static bs_status run_routing_pass(const expert_load *load, bs_placed_model *placed,
                                  const bs_padded_batch *padded, const bs_step_options *options) {
    BS_TRY(bs_padded_check(padded, &placed->graph->rules));
    const int64_t rows = bs_routing_slice_at(placed, padded, options, 0).padded.rows;
    double slices = (double)bs_divide_up(padded->rows, rows);
    BS_TRY(bs_mesh_agree(placed, &slices, 1, false));
    int32_t sequences = 0;
    for (int64_t row = 0; row < (int64_t)slices * rows; row += rows) {
        bs_routing_slice slice =
            bs_routing_slice_at(placed, padded, options, bs_min(row, padded->rows - 1));
        slice.options.first_sample += sequences;
        BS_TRY(run_slice(row < padded->rows ? load : NULL, placed, &slice));
        sequences += count_sequences(&slice.padded);
    }
    return BS_OK;
}

bs_status bs_balanced_step_run(bs_step_results *results, double *loss, bs_placed_model *placed,
                               const bs_padded_batch *padded, const bs_step_options *options,
                               double scale) {
    bs_status status = BS_OK;
    expert_load load = {.experts = placed->graph->rules.experts};
    BS_TRY(BS_NEW(load.choices, 2 * (int64_t)load.experts));
    load.probabilities = load.choices + load.experts;
    if (options->request.backward) {
        BS_TRY_OR_CLEAN(run_routing_pass(&load, placed, padded, options));
        BS_TRY_OR_CLEAN(sum_over_processes(&load, placed));
        float balance[BS_MAX_EXPERTS];
        for (int e = 0; e < load.experts; e++) balance[e] = (float)(scale * slope(&load, e));
        bs_padded_batch balanced = *padded;
        balanced.balance = balance;
        BS_TRY_OR_CLEAN(bs_step_run(results, placed, &balanced, options));
    } else {
        BS_TRY_OR_CLEAN(run_and_count(&load, results, placed, padded, options));
        BS_TRY_OR_CLEAN(sum_over_processes(&load, placed));
    }
    *loss = 0;
    for (int e = 0; e < load.experts; e++) *loss += slope(&load, e) * load.probabilities[e];
cleanup:
    free(load.choices);
    return status;
}
