/* Tunes each shape by the estimates, and compares the results by dry runs. */
#include "placement/shapes.h"

#include <math.h>
#include <string.h>

#include "base/sizes.h"
#include "graph/shared_head.h"
#include "placement/cuts.h"

enum { MOST_LOSING_SHAPES = 2 };

/* The shapes that may shorten a training step, from the fewest stages to the most. */
static const bs_strategy SHAPES[] = {{.balance = BS_BALANCE_TIME},
                                     {.balance = BS_BALANCE_V_SHAPE},
                                     {.balance = BS_BALANCE_TIME, .laps = 2},
                                     {.balance = BS_BALANCE_TIME, .laps = 3},
                                     {.balance = BS_BALANCE_TIME, .laps = 4},
                                     {.balance = BS_BALANCE_TIME, .laps = 6}};
enum { PLAIN_SHAPES = 1, SHAPES_UP_TO_V = 2 };

/* A shape must be this much faster than one with fewer stages, since a dry run does not time
 * transfers. */
static const double SHAPE_HURDLE = 1.02;

/* Sharing the head is tried once the head takes this much of a device's fair share. */
static const double HEAVY_HEAD = 0.85;

static bool shares_head(const bs_search *search, const int *devices) {
    return bs_shared_eighths(search->graph, devices) > 0;
}

/* The workload as a step would run it on a placement. */
static bs_workload chosen_setting(const bs_workload *workload, const bs_step_report *step) {
    bs_workload setting = bs_setting_of(workload, 0);
    setting.micro_batches = bs_max(1, step->micro_batches);
    if (step->micro_batches) setting.schedule = step->schedule;
    if (step->in_pairs) setting.pairing = BS_PAIRS_EXPECTED;
    return setting;
}

/* Sets the seconds of a placement that has its report, and adds the update to its step. `costs` is
 * left for the caller to free. */
static bs_status add_times(bs_placement *found, bs_cost_model *costs, const bs_search *search,
                           const bs_workload *workload) {
    bs_step_report *step = &found->report.step;
    const bs_workload setting = chosen_setting(workload, step);
    BS_TRY(bs_search_costs(costs, search, &setting, shares_head(search, found->devices)));
    bs_device_load loads[BS_MAX_DEVICES];
    bs_search_loads(loads, search, costs, found->devices);
    double exchange = 0;
    if (bs_workload_trains(workload))
        BS_TRY(
            bs_estimate_exchange(&exchange, costs, search->graph, search->specs, found->devices));
    const double before_update = step->seconds + exchange;
    found->report.has_update = true;
    for (int device = 0; device < search->device_count; device++) {
        const bs_unit_time *time = &loads[device].time;
        found->seconds[device] =
            (double)setting.micro_batches * bs_unit_seconds(time) + time->update;
        step->seconds = fmax(step->seconds, before_update + time->update);
        step->busy_seconds += time->update;
    }
    return BS_OK;
}

bs_status bs_time_placement(bs_placement *found, const bs_search *search,
                            const bs_workload *workload) {
    bs_cost_model costs;
    const bs_status status = add_times(found, &costs, search, workload);
    bs_cost_model_free(&costs);
    return status;
}

static void copy_placement(bs_placement *to, const bs_placement *from, const bs_search *search) {
    int *devices = memcpy(to->devices, from->devices, bs_placement_bytes(search));
    *to = *from;
    to->devices = devices;
}

/* Times a placement that fits, and moves its cuts if that gives a shorter step that still fits. */
static bs_status tune(bs_placement *found, const bs_search *search, const bs_workload *workload) {
    bs_status status = BS_OK;
    bs_placement tuned = {0};
    bs_device_spec corrected[BS_MAX_DEVICES];
    bs_cost_model costs;
    BS_TRY_OR_CLEAN(add_times(found, &costs, search, workload));
    BS_TRY_OR_CLEAN(BS_NEW(tuned.devices, costs.unit_count));
    copy_placement(&tuned, found, search);
    bs_search_copy_specs(corrected, search);
    bs_correct_capacities(corrected, search, &costs, found->devices, &found->report);
    BS_TRY_OR_CLEAN(bs_tune_cuts(tuned.devices, &costs, corrected, search->device_count));
    if (memcmp(tuned.devices, found->devices, bs_placement_bytes(search)) == 0) goto cleanup;
    BS_TRY_OR_CLEAN(bs_search_dry_run(&tuned.report, search, tuned.devices, workload));
    BS_TRY_OR_CLEAN(bs_time_placement(&tuned, search, workload));
    if (bs_search_excess(&tuned.report, search) <= 0 &&
        tuned.report.step.seconds < found->report.step.seconds)
        copy_placement(found, &tuned, search);
cleanup:
    free(tuned.devices);
    bs_cost_model_free(&costs);
    return status;
}

/* Replaces `found` with the tuned placement of a shape, if one fits a setting and is faster. */
static bs_status try_shape(bs_placement *found, bool *fits, bs_placement *shaped,
                           const bs_search *search, const bs_workload *workload,
                           const bs_workload *setting, bs_strategy shape, double to_beat) {
    BS_TRY(bs_search_refine(shaped->devices, fits, search, setting, shape, BS_FIRST_THAT_FITS));
    if (!*fits) return BS_OK;
    BS_TRY(bs_search_dry_run(&shaped->report, search, shaped->devices, workload));
    BS_TRY(tune(shaped, search, workload));
    if (shaped->report.step.seconds < fmin(to_beat, found->report.step.seconds))
        copy_placement(found, shaped, search);
    return BS_OK;
}

/* Tries SHAPES[first] and those after it, until some in a row have gained nothing. */
static bs_status try_shapes(bs_placement *found, bs_placement *shaped, const bs_search *search,
                            const bs_workload *workload, int first, bool with_shared_head) {
    /* A model that generates keeps its shape, since it would wait for its returning tokens. */
    const int end = workload->new_tokens        ? PLAIN_SHAPES
                    : search->never_interleaves ? SHAPES_UP_TO_V
                                                : BS_COUNT_OF(SHAPES);
    const bs_workload usual = bs_usual_setting(search, workload),
                      finest = bs_setting_of(workload, workload->rows);
    for (int i = first, losses = 0; i < end && losses < MOST_LOSING_SHAPES; i++) {
        const double to_beat = found->report.step.seconds / SHAPE_HURDLE;
        if (found->report.step.busy_seconds > to_beat * search->device_count) break;
        bs_strategy shape = SHAPES[i];
        shape.shares_head = with_shared_head;
        bool fits;
        BS_TRY(try_shape(found, &fits, shaped, search, workload, &usual, shape, to_beat));
        if (!fits && finest.micro_batches > usual.micro_batches)
            BS_TRY(try_shape(found, &fits, shaped, search, workload, &finest, shape, to_beat));
        losses = found->report.step.seconds < to_beat ? 0 : losses + 1;
    }
    return BS_OK;
}

/* Whether the head can be shared, and is nearly as long as a device's fair share of the work. */
static bs_status is_head_heavy(bool *is_heavy, const bs_placement *found, const bs_search *search,
                               const bs_workload *workload) {
    const bs_graph_options *options = &search->graph->options;
    /* Two devices would each fetch the weights, or reduce the gradient, for every micro-batch. */
    *is_heavy = bs_first_head_part(search->graph) >= 0 && !options->offloads_weights &&
                options->zero < BS_SHARDS_GRADIENTS;
    for (int device = 0; device < search->device_count; device++)
        *is_heavy &= search->specs[device].kind == search->specs[0].kind;
    if (!*is_heavy) return BS_OK;
    const bs_workload setting = chosen_setting(workload, &found->report.step);
    bs_cost_model costs;
    const bs_status status = bs_search_costs(&costs, search, &setting, false);
    if (status == BS_OK) {
        const int head = costs.unit_count - 1;
        const bs_unit_time *time =
            &costs.times[(int64_t)found->devices[head] * costs.unit_count + head];
        *is_heavy = (double)setting.micro_batches * bs_unit_seconds(time) * search->device_count >
                    HEAVY_HEAD * found->report.step.busy_seconds;
    }
    bs_cost_model_free(&costs);
    return status;
}

bs_status bs_speed_up(bs_placement *found, const bs_search *search, const bs_workload *workload) {
    bs_status status = BS_OK;
    const bool is_timed =
        search->balance == BS_BALANCE_TIME || search->balance == BS_BALANCE_V_SHAPE;
    if (!is_timed || !bs_workload_trains(workload) || found->report.step.micro_batches < 2 ||
        found->report.step.schedule == BS_NAIVE || search->device_count == 1)
        return BS_OK;
    BS_TRY(tune(found, search, workload));
    if (search->balance != BS_BALANCE_TIME) return BS_OK;

    bool is_heavy;
    bs_placement shaped = {0};
    BS_TRY(is_head_heavy(&is_heavy, found, search, workload));
    BS_TRY(BS_NEW(shaped.devices, search->graph->units.count));
    BS_TRY_OR_CLEAN(try_shapes(found, &shaped, search, workload, PLAIN_SHAPES, false));
    if (is_heavy) BS_TRY_OR_CLEAN(try_shapes(found, &shaped, search, workload, 0, true));
cleanup:
    free(shaped.devices);
    return status;
}
