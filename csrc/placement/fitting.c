/* Alternates estimated placements with dry runs until a placement fits. */
#include "placement/fitting.h"

#include <math.h>
#include <string.h>

#include "base/sizes.h"
#include "graph/recompute.h"
#include "pipeline/step/batch.h"

enum { MOST_SETTINGS = 4 };

size_t bs_placement_bytes(const bs_search *search) {
    return (size_t)search->graph->units.count * sizeof(int);
}

int bs_search_ranks(const bs_search *search) {
    return search->graph->options.tensor_parallel;
}

/* Placement sees each tensor-parallel group as one device. A rank's costs are the graph's, so the
 * group is as fast and as large as its weakest rank. Returns the number of groups. */
static int find_groups(bs_device_spec *groups, const bs_search *search,
                       const bs_device_spec *specs) {
    const int ranks = bs_search_ranks(search);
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

bs_status bs_search_by_estimates(int *devices, const bs_search *search, const bs_cost_model *costs,
                                 const bs_device_spec *specs, bs_strategy strategy) {
    bs_device_spec groups[BS_MAX_DEVICES];
    const int count = find_groups(groups, search, specs);
    BS_TRY(bs_place_units(devices, costs, groups, count, strategy));
    for (int unit = 0; unit < costs->unit_count; unit++) devices[unit] *= bs_search_ranks(search);
    return BS_OK;
}

void bs_search_loads(bs_device_load *loads, const bs_search *search, const bs_cost_model *costs,
                     const int *devices) {
    bs_cost_model_measure(loads, costs, devices, search->device_count, bs_search_ranks(search));
}

void bs_search_copy_specs(bs_device_spec *specs, const bs_search *search) {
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

bs_status bs_search_costs(bs_cost_model *costs, const bs_search *search,
                          const bs_workload *workload, bool shares_head) {
    bs_device_spec groups[BS_MAX_DEVICES];
    const int count = find_groups(groups, search, search->specs);
    return bs_cost_model_estimate(costs,
                                  &(bs_cost_request){search->graph, groups, count, workload,
                                                     is_unmeasured_mix(search), shares_head});
}

bs_status bs_search_dry_run(bs_dry_run_report *report, const bs_search *search, const int *devices,
                            const bs_workload *workload) {
    const int last = devices[search->graph->units.count - 1];
    return bs_dry_run(report, search->graph, devices, search->specs, search->device_count, workload,
                      search->output_device == BS_LAST_DEVICE ? last : search->output_device);
}

int64_t bs_search_excess(const bs_dry_run_report *report, const bs_search *search) {
    int64_t most = INT64_MIN;
    for (int device = 0; device < search->device_count; device++)
        most =
            bs_max(most, bs_peak_bytes(&report->devices[device]) - search->specs[device].capacity);
    return most;
}

bs_status bs_search_adopt(bs_placement *found, bool *fits, const bs_search *search,
                          const int *devices, const bs_workload *workload) {
    memcpy(found->devices, devices, bs_placement_bytes(search));
    BS_TRY(bs_search_dry_run(&found->report, search, devices, workload));
    *fits = bs_search_excess(&found->report, search) <= 0;
    return BS_OK;
}

bs_workload bs_setting_of(const bs_workload *workload, int64_t default_micro_batches) {
    bs_workload setting = *workload;
    if (!setting.micro_batches) setting.micro_batches = default_micro_batches;
    setting.chooses_schedule = false;
    setting.pairing = BS_PAIRS_NEVER;
    return setting;
}

bs_workload bs_usual_setting(const bs_search *search, const bs_workload *workload) {
    const int device_count = search->device_count / bs_search_ranks(search);
    double fastest = 0;
    for (int device = 0; device < search->device_count; device++)
        fastest = fmax(fastest, search->specs[device].flops);
    const int64_t length = bs_max(workload->length[BS_SOURCE], workload->length[BS_TARGET]);
    const int64_t bounded =
        bs_divide_up(workload->rows * length, bs_micro_batch_tokens(search->graph, fastest));
    const int overlapping = device_count > 1 ? BS_MICRO_BATCHES_PER_DEVICE * device_count : 1;
    return bs_setting_of(workload, bs_min(workload->rows, bs_max(overlapping, bounded)));
}

/* Lists the settings that a step may choose, from the fastest to the smallest, and counts them. */
static int list_settings(bs_workload *settings, const bs_search *search,
                         const bs_workload *workload) {
    const int device_count = search->device_count / bs_search_ranks(search);
    bs_workload finest = bs_setting_of(workload, workload->rows);
    int count = 0;
    settings[count++] = bs_usual_setting(search, workload);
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

void bs_correct_capacities(bs_device_spec *corrected, const bs_search *search,
                           const bs_cost_model *costs, const int *devices,
                           const bs_dry_run_report *report) {
    bs_device_load loads[BS_MAX_DEVICES];
    bs_search_loads(loads, search, costs, devices);
    for (int device = 0; device < search->device_count; device++) {
        if (loads[device].training_bytes == 0) continue;
        const int64_t missed =
            bs_peak_bytes(&report->devices[device]) - loads[device].training_bytes;
        corrected[device].capacity = bs_min(search->specs[device].capacity - missed, BS_SIZE_LIMIT);
    }
}

bs_status bs_search_refine(int *best, bool *fits, const bs_search *search,
                           const bs_workload *setting, bs_strategy strategy, bs_search_goal until) {
    bs_status status = BS_OK;
    bs_device_spec corrected[BS_MAX_DEVICES], lean_specs[BS_MAX_DEVICES];
    bs_search_copy_specs(corrected, search);
    /* A step uses more memory on a large device, but that must not push blocks away. */
    bs_search_copy_specs(lean_specs, search);
    for (int device = 0; device < search->device_count; device++) lean_specs[device].size = 0;
    bs_search lean = *search;
    lean.specs = lean_specs;

    const int64_t units = search->graph->units.count;
    int64_t least = INT64_MAX;
    int *attempts = NULL; /* [BS_MOST_ATTEMPTS, units] */
    bs_cost_model costs;
    BS_TRY_OR_CLEAN(bs_search_costs(&costs, search, setting, strategy.shares_head));
    BS_TRY_OR_CLEAN(BS_NEW(attempts, BS_MOST_ATTEMPTS * units));
    for (int attempt = 0; attempt < BS_MOST_ATTEMPTS; attempt++) {
        int *devices = attempts + attempt * units;
        const bs_status placed =
            bs_search_by_estimates(devices, search, &costs, corrected, strategy);
        if (placed == BS_PLACEMENT) break;
        BS_TRY_OR_CLEAN(placed);
        const int *same = attempts;
        while (memcmp(same, devices, bs_placement_bytes(search)) != 0) same += units;
        if (same != devices) break;

        bs_dry_run_report report;
        BS_TRY_OR_CLEAN(bs_search_dry_run(&report, &lean, devices, setting));
        if (bs_search_excess(&report, search) < least) {
            least = bs_search_excess(&report, search);
            memcpy(best, devices, bs_placement_bytes(search));
        }
        if (least <= 0 && until == BS_FIRST_THAT_FITS) break;
        bs_correct_capacities(corrected, search, &costs, devices, &report);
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
    bs_status status = bs_search_costs(&costs, search, setting, false);
    if (status == BS_OK)
        status = bs_search_by_estimates(scratch, search, &costs, search->specs,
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
    return bs_least_parameter_bytes(search->graph, workload) <= capacity / bs_search_ranks(search);
}

/* The balance is tried with each setting, and then any placement at all is tried with the smallest
 * setting. The report is for the settings that a step would choose. */
bs_status bs_search_fitting(bs_placement *found, bool *fits, const bs_search *search,
                            const bs_workload *workload) {
    if (search->fixed) return bs_search_adopt(found, fits, search, search->fixed, workload);
    bs_workload settings[MOST_SETTINGS];
    const int count = list_settings(settings, search, workload);
    const bs_workload *smallest = &settings[count - 1];
    bool may_fit = false;
    *fits = false;
    if (!parameters_fit(search, workload)) return BS_OK;
    for (int i = 0; i < count && !*fits; i++)
        BS_TRY(bs_search_refine(found->devices, fits, search, &settings[i],
                                (bs_strategy){.balance = search->balance}, BS_FIRST_THAT_FITS));
    if (!*fits) BS_TRY(estimates_fit(&may_fit, found->devices, search, smallest));
    if (may_fit)
        BS_TRY(bs_search_refine(found->devices, fits, search, smallest,
                                (bs_strategy){.balance = BS_BALANCE_OVERFLOW}, BS_FIRST_THAT_FITS));
    return *fits ? bs_search_dry_run(&found->report, search, found->devices, workload) : BS_OK;
}
