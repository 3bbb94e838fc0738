/* Counts how the routers spread a batch over the experts, and runs a step that balances them. */
#include "pipeline/step/balance.h"

#include <math.h>

#include "backends/transfer.h"
#include "pipeline/state/mesh.h"

/* One array, so that the ranks can sum it at once. */
typedef struct {
    int experts;
    double *pairs;         /* [1], and then the others */
    double *choices;       /* [experts] how many of the pairs are sent to each */
    double *probabilities; /* [experts] summed over the pairs */
} expert_load;

/* It overwrites the logits. */
static void count_token(const expert_load *load, float *logits, int active_experts) {
    float exponentials[BS_MAX_EXPERTS], largest = -INFINITY, sum = 0;
    for (int e = 0; e < load->experts; e++) largest = fmaxf(largest, logits[e]);
    for (int e = 0; e < load->experts; e++) sum += exponentials[e] = expf(logits[e] - largest);
    for (int e = 0; e < load->experts; e++) load->probabilities[e] += exponentials[e] / sum;
    for (int choice = 0; choice < active_experts; choice++) {
        int best = 0;
        for (int e = 1; e < load->experts; e++)
            if (logits[e] > logits[best]) best = e;
        load->choices[best]++;
        logits[best] = -INFINITY;
    }
    ++*load->pairs;
}

/* Counts the blocks whose logits this process holds, and then sums over the processes. Where each
 * process of a pipeline holds them all, every sum grows by one factor, which the loss cancels. */
static bs_status count_load(const expert_load *load, const bs_placed_model *placed,
                            const bs_padded_batch *padded, bs_buffer *const *buffers, int device) {
    const bs_graph *graph = placed->graph;
    const int64_t places = padded->rows * padded->length[BS_TARGET];
    bs_status status = BS_OK;
    float *logits;
    BS_TRY(BS_NEW(logits, places * load->experts));
    for (int i = 0; i < graph->results.count; i++) {
        if (graph->results.items[i].kind != BS_RESULT_ROUTER_LOGITS || !buffers[i]) continue;
        BS_TRY_OR_CLEAN(bs_interrupt_check());
        BS_TRY_OR_CLEAN(bs_download(logits, (bs_place){placed->devices[device], buffers[i]->data},
                                    places * load->experts * (int64_t)sizeof *logits));
        for (int64_t place = 0; place < places; place++)
            if (bs_padded_is_visible(padded, BS_TARGET, place))
                count_token(load, logits + place * load->experts, graph->rules.active_experts);
    }
    status = bs_mesh_agree(placed, load->pairs, 1 + 2 * load->experts, true);
cleanup:
    free(logits);
    return status;
}

/* The derivative of the loss by any pair's probability of an expert. */
static double slope(const expert_load *load, int expert) {
    const double pairs = fmax(1, *load->pairs);
    return load->experts * load->choices[expert] / (pairs * pairs);
}

bs_step_options bs_routing_pass_options(const bs_step_options *options) {
    bs_step_options routing = *options;
    routing.request.results[BS_RESULT_LOSSES] = routing.request.backward =
        routing.request.balances = false;
    routing.request.results[BS_RESULT_ROUTER_LOGITS] = routing.leaves_results = true;
    routing.schedule = options->schedule == BS_NAIVE ? BS_NAIVE : BS_1F1B;
    routing.traces = NULL;
    routing.report = NULL;
    return routing;
}

static bs_status run_routing_pass(const expert_load *load, bs_placed_model *placed,
                                  const bs_padded_batch *padded, const bs_step_options *options) {
    const bs_step_options routing = bs_routing_pass_options(options);
    bs_step_results results = {0};
    BS_TRY(BS_NEW(results.buffers, placed->graph->results.count));
    bs_status status = bs_step_run(&results, placed, padded, &routing);
    if (status == BS_OK)
        status = count_load(load, placed, padded, results.buffers, options->output_device);
    for (int i = 0; i < placed->graph->results.count; i++) bs_buffer_release(results.buffers[i]);
    free((void *)results.buffers);
    return status;
}

bs_status bs_balanced_step_run(bs_step_results *results, double *loss, bs_placed_model *placed,
                               const bs_padded_batch *padded, const bs_step_options *options,
                               double scale) {
    bs_status status = BS_OK;
    expert_load load = {.experts = placed->graph->rules.experts};
    BS_TRY(BS_NEW(load.pairs, 1 + 2 * load.experts));
    load.choices = load.pairs + 1;
    load.probabilities = load.choices + load.experts;
    if (options->request.backward) {
        BS_TRY_OR_CLEAN(run_routing_pass(&load, placed, padded, options));
        float balance[BS_MAX_EXPERTS];
        for (int e = 0; e < load.experts; e++) balance[e] = (float)(scale * slope(&load, e));
        bs_padded_batch balanced = *padded;
        balanced.balance = balance;
        BS_TRY_OR_CLEAN(bs_step_run(results, placed, &balanced, options));
    } else {
        BS_TRY_OR_CLEAN(bs_step_run(results, placed, padded, options));
        BS_TRY_OR_CLEAN(
            count_load(&load, placed, padded, results->buffers, options->output_device));
    }
    *loss = 0;
    for (int e = 0; e < load.experts; e++) *loss += slope(&load, e) * load.probabilities[e];
cleanup:
    free(load.pairs);
    return status;
}
