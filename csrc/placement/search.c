/* Alternates estimated placements with dry runs until a placement fits. */
#include "placement/search.h"

#include <math.h>
#include <string.h>

#include "base/sizes.h"
#include "graph/recompute.h"
#include "graph/shared_head.h"
#include "pipeline/step/batch.h"
#include "placement/cuts.h"
#include "placement/placement.h"

enum { MOST_ATTEMPTS = 6, MOST_LOSING_SHAPES = 2, MOST_SETTINGS = 4, MICRO_BATCHES_PER_DEVICE = 4 };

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

/* Moving a placed model must gain this much, which is more than measured times usually vary. */
static const double MOVE_HURDLE = 1.03;

/* Sharing the head is tried once the head takes this much of a device's fair share. */
static const double HEAVY_HEAD = 0.85;

static const bs_strategy LEAST_OVERFLOW = {.balance = BS_BALANCE_OVERFLOW};

static bs_strategy chosen_strategy(const bs_search *search) {
    return (bs_strategy){.balance = search->balance};
}

static size_t placement_bytes(const bs_search *search) {
    return (size_t)search->graph->units.count * sizeof(int);
}

static int ranks_of(const bs_search *search) {
    return search->graph->options.tensor_parallel;
}

/* Placement sees each tensor-parallel group as one device. A rank's costs are the graph's, so the
 * group is as fast and as large as its weakest rank. Returns the number of groups. */
static int find_groups(bs_device_spec *groups, const bs_search *search,
                       const bs_device_spec *specs) {
    const int ranks = ranks_of(search);
    for (int device = 0; device < search->device_count; device++) {
        const bs_device_spec *own = &specs[device];
        bs_device_spec *group = &groups[device / ranks];
        if (device % ranks == 0) *group = *own;
        group->capacity = bs_min(group->capacity, own->capacity);
        group->flops = fmin(group->flops, own->flops);
        group->bytes_per_second = fmin(group->bytes_per_second, own->bytes_per_second);
    }
    return search->device_count / ranks;
}

static bs_status place_units(int *devices, const bs_search *search, const bs_cost_model *costs,
                             const bs_device_spec *specs, bs_strategy strategy) {
    bs_device_spec groups[BS_MAX_DEVICES];
    const int count = find_groups(groups, search, specs);
    BS_TRY(bs_place_units(devices, costs, groups, count, strategy));
    for (int unit = 0; unit < costs->unit_count; unit++) devices[unit] *= ranks_of(search);
    return BS_OK;
}

static void measure(bs_device_load *loads, const bs_search *search, const bs_cost_model *costs,
                    const int *devices) {
    bs_cost_model_measure(loads, costs, devices, search->device_count, ranks_of(search));
}

static bool shares_head(const bs_search *search, const int *devices) {
    return bs_shared_eighths(search->graph, devices) > 0;
}

static void copy_specs(bs_device_spec *specs, const bs_search *search) {
    memcpy(specs, search->specs, (size_t)search->device_count * sizeof *specs);
}

/* In a small model, a CPU would seem to help a GPU by taking over some of its launches. But the
 * transfers between the two, which are not timed, cost more than that saves. */
static bool is_unmeasured_mix(const bs_search *search) {
    bool is_mixed = false;
    for (const bs_device_spec *spec = search->specs; spec < search->specs + search->device_count;
         spec++) {
        if (spec->slowdowns.of_class[BS_OP_LINEAR] > 0) return false;
        is_mixed |= spec->kind != search->specs->kind;
    }
    return is_mixed;
}

static bs_status estimate_costs(bs_cost_model *costs, const bs_search *search,
                                const bs_workload *workload, bool shares_head) {
    bs_device_spec groups[BS_MAX_DEVICES];
    const int count = find_groups(groups, search, search->specs);
    return bs_cost_model_estimate(costs,
                                  &(bs_cost_request){search->graph, groups, count, workload,
                                                     is_unmeasured_mix(search), shares_head});
}

static bs_status run_dry(bs_dry_run_report *report, const bs_search *search, const int *devices,
                         const bs_workload *workload) {
    const int last = devices[search->graph->units.count - 1];
    return bs_dry_run(report, search->graph, devices, search->specs, search->device_count, workload,
                      search->output_device == BS_LAST_DEVICE ? last : search->output_device);
}

/* The most bytes by which any device is over its capacity. It is at most 0 if they all fit. */
static int64_t excess(const bs_dry_run_report *report, const bs_search *search) {
    int64_t most = INT64_MIN;
    for (int device = 0; device < search->device_count; device++)
        most =
            bs_max(most, bs_peak_bytes(&report->devices[device]) - search->specs[device].capacity);
    return most;
}

/* Sets `found` to a given placement and its report. */
static bs_status adopt(bs_placement *found, bool *fits, const bs_search *search, const int *devices,
                       const bs_workload *workload) {
    memcpy(found->devices, devices, placement_bytes(search));
    BS_TRY(run_dry(&found->report, search, devices, workload));
    *fits = excess(&found->report, search) <= 0;
    return BS_OK;
}

static void set_seconds(bs_placement *found, const bs_search *search, const bs_cost_model *costs) {
    bs_device_load loads[BS_MAX_DEVICES];
    measure(loads, search, costs, found->devices);
    for (int device = 0; device < search->device_count; device++)
        found->seconds[device] = bs_unit_seconds(&loads[device].time);
}

/* A setting is a workload with its micro-batches and schedule decided, as the estimates need. */
static bs_workload setting_of(const bs_workload *workload, int64_t default_micro_batches) {
    bs_workload setting = *workload;
    if (!setting.micro_batches) setting.micro_batches = default_micro_batches;
    setting.chooses_schedule = false;
    setting.pairing = BS_PAIRS_NEVER;
    return setting;
}

/* The micro-batches that a step takes by default: enough to overlap, and each bounded in tokens. */
static bs_workload usual_setting(const bs_search *search, const bs_workload *workload) {
    const int device_count = search->device_count / ranks_of(search);
    double fastest = 0;
    for (int device = 0; device < search->device_count; device++)
        fastest = fmax(fastest, search->specs[device].flops);
    const int64_t length = bs_max(workload->length[BS_SOURCE], workload->length[BS_TARGET]);
    const int64_t bounded =
        bs_divide_up(workload->rows * length, bs_micro_batch_tokens(search->graph, fastest));
    const int overlapping = device_count > 1 ? MICRO_BATCHES_PER_DEVICE * device_count : 1;
    return setting_of(workload, bs_min(workload->rows, bs_max(overlapping, bounded)));
}

/* Lists the settings that a step may choose, from the fastest to the smallest, and counts them. */
static int list_settings(bs_workload *settings, const bs_search *search,
                         const bs_workload *workload) {
    const int device_count = search->device_count / ranks_of(search);
    bs_workload finest = setting_of(workload, workload->rows);
    int count = 0;
    settings[count++] = usual_setting(search, workload);
    if (finest.micro_batches != settings[0].micro_batches) settings[count++] = finest;
    if (bs_workload_trains(workload) && workload->schedule != BS_ZERO_BUBBLE &&
        bs_can_recompute_in_pairs(search->graph)) {
        finest.pairing = BS_PAIRS_EXPECTED;
        settings[count++] = finest;
    }
    if (workload->chooses_schedule && bs_workload_trains(workload) && finest.micro_batches > 1 &&
        device_count > 1) {
        finest.schedule = BS_NAIVE;
        settings[count++] = finest;
    }
    return count;
}

/* Subtracts the estimates' error from the capacity of each device that the placement uses. */
static void correct_capacities(bs_device_spec *corrected, const bs_search *search,
                               const bs_cost_model *costs, const int *devices,
                               const bs_dry_run_report *report) {
    bs_device_load loads[BS_MAX_DEVICES];
    measure(loads, search, costs, devices);
    for (int device = 0; device < search->device_count; device++) {
        if (loads[device].training_bytes == 0) continue;
        const int64_t missed =
            bs_peak_bytes(&report->devices[device]) - loads[device].training_bytes;
        corrected[device].capacity = bs_min(search->specs[device].capacity - missed, BS_SIZE_LIMIT);
    }
}

typedef enum { FIRST_THAT_FITS, LEAST_EXCESS } goal;

/* Places for one setting, correcting the capacities after each attempt. Sets `best` to the attempt
 * with the least excess, or leaves it as it is if even the estimates do not fit. */
static bs_status refine(int *best, bool *fits, const bs_search *search, const bs_workload *setting,
                        bs_strategy strategy, goal until) {
    bs_status status = BS_OK;
    bs_device_spec corrected[BS_MAX_DEVICES], lean_specs[BS_MAX_DEVICES];
    copy_specs(corrected, search);
    /* A step uses more memory on a large device, but that must not push blocks away. */
    copy_specs(lean_specs, search);
    for (int device = 0; device < search->device_count; device++) lean_specs[device].size = 0;
    bs_search lean = *search;
    lean.specs = lean_specs;

    const int64_t units = search->graph->units.count;
    int64_t least = INT64_MAX;
    int *attempts = NULL; /* [MOST_ATTEMPTS, units] */
    bs_cost_model costs;
    BS_TRY_OR_CLEAN(estimate_costs(&costs, search, setting, strategy.shares_head));
    BS_TRY_OR_CLEAN(BS_NEW(attempts, MOST_ATTEMPTS * units));
    for (int attempt = 0; attempt < MOST_ATTEMPTS; attempt++) {
        int *devices = attempts + attempt * units;
        const bs_status placed = place_units(devices, search, &costs, corrected, strategy);
        if (placed == BS_PLACEMENT) break;
        BS_TRY_OR_CLEAN(placed);
        const int *same = attempts;
        while (memcmp(same, devices, placement_bytes(search)) != 0) same += units;
        if (same != devices) break;

        bs_dry_run_report report;
        BS_TRY_OR_CLEAN(run_dry(&report, &lean, devices, setting));
        if (excess(&report, search) < least) {
            least = excess(&report, search);
            memcpy(best, devices, placement_bytes(search));
        }
        if (least <= 0 && until == FIRST_THAT_FITS) break;
        correct_capacities(corrected, search, &costs, devices, &report);
    }
cleanup:
    *fits = least <= 0;
    free(attempts);
    bs_cost_model_free(&costs);
    return status;
}

/* If even the estimates do not fit, dry runs would be wasted. It overwrites `scratch`, [units]. */
static bs_status estimates_fit(bool *fit, int *scratch, const bs_search *search,
                               const bs_workload *setting) {
    bs_cost_model costs;
    bs_status status = estimate_costs(&costs, search, setting, false);
    if (status == BS_OK)
        status = place_units(scratch, search, &costs, search->specs,
                             (bs_strategy){.balance = BS_BALANCE_MEMORY});
    bs_cost_model_free(&costs);
    *fit = status == BS_OK;
    return status == BS_PLACEMENT ? BS_OK : status;
}

/* Whether all the devices together could hold the parameters, with any gradients and optimizer
 * state. This rules out most of what advice tries, for a small part of a search's time. */
static bool parameters_fit(const bs_search *search, const bs_workload *workload) {
    int64_t capacity = 0;
    for (int device = 0; device < search->device_count; device++)
        capacity = bs_size_add(capacity, search->specs[device].capacity);
    return bs_least_parameter_bytes(search->graph, workload) <= capacity / ranks_of(search);
}

/* The balance is tried with each setting, and then any placement at all is tried with the smallest
 * setting. The report is for the settings that a step would choose. */
bs_status bs_search_fitting(bs_placement *found, bool *fits, const bs_search *search,
                            const bs_workload *workload) {
    if (search->fixed) return adopt(found, fits, search, search->fixed, workload);
    bs_workload settings[MOST_SETTINGS];
    const int count = list_settings(settings, search, workload);
    const bs_workload *smallest = &settings[count - 1];
    bool may_fit = false;
    *fits = false;
    if (!parameters_fit(search, workload)) return BS_OK;
    for (int i = 0; i < count && !*fits; i++)
        BS_TRY(refine(found->devices, fits, search, &settings[i], chosen_strategy(search),
                      FIRST_THAT_FITS));
    if (!*fits) BS_TRY(estimates_fit(&may_fit, found->devices, search, smallest));
    if (may_fit)
        BS_TRY(refine(found->devices, fits, search, smallest, LEAST_OVERFLOW, FIRST_THAT_FITS));
    return *fits ? run_dry(&found->report, search, found->devices, workload) : BS_OK;
}

/* The workload as a step would run it on a placement. */
static bs_workload chosen_setting(const bs_workload *workload, const bs_step_report *step) {
    bs_workload setting = setting_of(workload, 0);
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
    BS_TRY(estimate_costs(costs, search, &setting, shares_head(search, found->devices)));
    bs_device_load loads[BS_MAX_DEVICES];
    measure(loads, search, costs, found->devices);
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

static bs_status time_placement(bs_placement *found, const bs_search *search,
                                const bs_workload *workload) {
    bs_cost_model costs;
    const bs_status status = add_times(found, &costs, search, workload);
    bs_cost_model_free(&costs);
    return status;
}

static void copy_placement(bs_placement *to, const bs_placement *from, const bs_search *search) {
    int *devices = memcpy(to->devices, from->devices, placement_bytes(search));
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
    copy_specs(corrected, search);
    correct_capacities(corrected, search, &costs, found->devices, &found->report);
    BS_TRY_OR_CLEAN(bs_tune_cuts(tuned.devices, &costs, corrected, search->device_count));
    if (memcmp(tuned.devices, found->devices, placement_bytes(search)) == 0) goto cleanup;
    BS_TRY_OR_CLEAN(run_dry(&tuned.report, search, tuned.devices, workload));
    BS_TRY_OR_CLEAN(time_placement(&tuned, search, workload));
    if (excess(&tuned.report, search) <= 0 &&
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
    BS_TRY(refine(shaped->devices, fits, search, setting, shape, FIRST_THAT_FITS));
    if (!*fits) return BS_OK;
    BS_TRY(run_dry(&shaped->report, search, shaped->devices, workload));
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
    const bs_workload usual = usual_setting(search, workload),
                      finest = setting_of(workload, workload->rows);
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
    const bs_status status = estimate_costs(&costs, search, &setting, false);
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

/* Shortens the training step of a placement that fits: by its cuts, by its shape, and then by
 * sharing its head. */
static bs_status speed_up(bs_placement *found, const bs_search *search,
                          const bs_workload *workload) {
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

/* bs_search_placement, without `before` and the seconds. */
static bs_status find_best(bs_placement *found, const bs_search *search,
                           const bs_workload *workload) {
    bool fits;
    BS_TRY(bs_search_fitting(found, &fits, search, workload));
    if (search->fixed) return BS_OK;
    if (fits) return speed_up(found, search, workload);
    /* This balance ignores the capacities, so it always gives a placement. */
    const bs_workload finest = setting_of(workload, workload->rows);
    BS_TRY(refine(found->devices, &fits, search, &finest, LEAST_OVERFLOW, LEAST_EXCESS));
    return run_dry(&found->report, search, found->devices, workload);
}

bs_status bs_search_placement(bs_placement *found, const bs_search *search,
                              const bs_workload *workload) {
    bool stays = false;
    if (search->before) BS_TRY(adopt(found, &stays, search, search->before, workload));
    if (!stays) BS_TRY(find_best(found, search, workload));
    return found->report.has_update ? BS_OK : time_placement(found, search, workload);
}

/* The fastest placement for `typical` that also holds `largest`. Each attempt that does not hold it
 * lowers the capacities by what it lacked. */
static bs_status find_holding(bs_placement *found, bool *holds, const bs_search *search,
                              const bs_workload *typical, const bs_workload *largest) {
    bs_device_spec lowered[BS_MAX_DEVICES];
    copy_specs(lowered, search);
    bs_search anew = *search;
    anew.before = NULL;
    anew.specs = lowered;
    *holds = false;
    for (int attempt = 0; attempt < MOST_ATTEMPTS; attempt++) {
        bs_dry_run_report report;
        BS_TRY(bs_search_placement(found, &anew, typical));
        if (excess(&found->report, &anew) > 0) break;
        BS_TRY(run_dry(&report, search, found->devices, largest));
        if (excess(&report, search) <= 0) {
            *holds = report.step.schedule != BS_NAIVE || largest->schedule == BS_NAIVE;
            break;
        }
        for (int device = 0; device < search->device_count; device++) {
            const int64_t lacking =
                bs_peak_bytes(&report.devices[device]) - search->specs[device].capacity;
            if (lacking <= 0) continue;
            /* A step fills what it is given, so the capacity falls by a bounded share. */
            const int64_t used = bs_peak_bytes(&found->report.devices[device]);
            lowered[device].capacity = used - bs_min(lacking, used / 4);
        }
    }
    return BS_OK;
}

bs_status bs_search_faster(bs_placement *found, const bs_search *search, const bs_workload *typical,
                           const bs_workload *largest, double least_seconds) {
    bool fits;
    BS_TRY(adopt(found, &fits, search, search->before, typical));
    BS_TRY(time_placement(found, search, typical));
    const double before = found->report.step.seconds;
    bool is_faster = before > least_seconds;
    if (is_faster) BS_TRY(find_holding(found, &is_faster, search, typical, largest));
    if (is_faster) { /* it may have been timed in less memory than there is */
        BS_TRY(run_dry(&found->report, search, found->devices, typical));
        BS_TRY(time_placement(found, search, typical));
        const double after = found->report.step.seconds;
        is_faster = after * MOVE_HURDLE < before && after + least_seconds < before;
    }
    if (!is_faster) memcpy(found->devices, search->before, placement_bytes(search));
    return run_dry(&found->report, search, found->devices, largest);
}

typedef enum { HOLDS_NOTHING, HOLDS_WEIGHTS, HOLDS_TRAINING } headroom;

/* What every device has the capacity for, by the estimates. */
static headroom headroom_of(const int *devices, const bs_search *search, const bs_cost_model *costs,
                            const bs_device_spec *specs) {
    bs_device_load loads[BS_MAX_DEVICES];
    measure(loads, search, costs, devices);
    headroom result = HOLDS_TRAINING;
    for (int device = 0; device < search->device_count; device++) {
        const int64_t capacity = specs[device].capacity;
        if (loads[device].weight_bytes > capacity) return HOLDS_NOTHING;
        if (BS_ACTIVATION_MARGIN * (double)loads[device].training_bytes > (double)capacity)
            result = HOLDS_WEIGHTS;
    }
    return result;
}

/* The model moves only if its weights no longer fit, or if moving lets it train. */
static bs_status place_or_keep(int *devices, const bs_search *search, const bs_cost_model *costs,
                               const bs_device_spec *specs) {
    const int *kept = search->fixed ? search->fixed : search->before;
    const headroom present = search->fixed ? HOLDS_TRAINING
                             : kept        ? headroom_of(kept, search, costs, specs)
                                           : HOLDS_NOTHING;
    if (present != HOLDS_TRAINING) {
        BS_TRY(place_units(devices, search, costs, specs, chosen_strategy(search)));
        if (search->balance == BS_BALANCE_TIME && ranks_of(search) == 1)
            BS_TRY(bs_tune_cuts(devices, costs, specs, search->device_count));
        if (present == HOLDS_NOTHING ||
            headroom_of(devices, search, costs, specs) == HOLDS_TRAINING)
            return BS_OK;
    }
    memcpy(devices, kept, placement_bytes(search));
    return BS_OK;
}

bs_status bs_search_without_workload(bs_placement *found, const bs_search *search, bool trains) {
    bs_status status = BS_OK;
    const bs_workload no_rows = {
        .optimizer = trains ? BS_OP_ADAMW : BS_OP_COUNT, .has_mean = trains, .beams = 1};
    bs_device_spec corrected[BS_MAX_DEVICES];
    copy_specs(corrected, search);
    bs_cost_model costs;
    bool fits = false;
    BS_TRY_OR_CLEAN(estimate_costs(&costs, search, NULL, false));
    for (int attempt = 0; attempt < MOST_ATTEMPTS && !fits; attempt++) {
        BS_TRY_OR_CLEAN(place_or_keep(found->devices, search, &costs, corrected));
        BS_TRY_OR_CLEAN(run_dry(&found->report, search, found->devices, &no_rows));
        /* The estimates leave out the rounding of a GPU's allocations. */
        bs_device_load loads[BS_MAX_DEVICES];
        measure(loads, search, &costs, found->devices);
        fits = true;
        for (int device = 0; device < search->device_count; device++) {
            const int64_t spare =
                search->specs[device].capacity - found->report.devices[device].weights;
            corrected[device].capacity = bs_max(0, bs_size_add(spare, loads[device].weight_bytes));
            fits = fits && spare >= 0;
        }
    }
    set_seconds(found, search, &costs);
cleanup:
    bs_cost_model_free(&costs);
    return status;
}

bs_status bs_search_nccl_bytes(int64_t *bytes, const bs_search *search, const bs_workload *workload,
                               const bs_mesh *mesh) {
    bs_status status = BS_OK;
    bs_device_spec left[BS_MAX_DEVICES];
    copy_specs(left, search);
    bs_search beside_nccl = *search;
    beside_nccl.specs = left;
    memset(bytes, 0, (size_t)search->device_count * sizeof *bytes);
    bs_placement found = {0};
    BS_TRY(BS_NEW(found.devices, search->graph->units.count));
    for (bool has_risen = true; has_risen;) {
        int64_t needed[BS_MAX_DEVICES];
        BS_TRY_OR_CLEAN(find_best(&found, &beside_nccl, workload));
        BS_TRY_OR_CLEAN(bs_dry_run_nccl(needed, search->graph, found.devices, search->specs,
                                        search->device_count, *mesh));
        has_risen = false;
        for (int device = 0; device < search->device_count; device++) {
            if (needed[device] <= bytes[device]) continue;
            has_risen = true;
            bytes[device] = needed[device];
            left[device].capacity = bs_max(0, search->specs[device].capacity - bytes[device]);
        }
    }
cleanup:
    free(found.devices);
    return status;
}
