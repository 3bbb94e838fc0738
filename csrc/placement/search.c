/* The searches with a workload, from an earlier placement, without a workload, and beside NCCL. */
#include "placement/search.h"

#include <string.h>

#include "base/sizes.h"
#include "placement/cuts.h"
#include "placement/shapes.h"

/* Moving a placed model must gain this much, which is more than measured times usually vary. */
static const double MOVE_HURDLE = 1.03;

/* bs_search_placement, without `before` and the seconds. */
static bs_status find_best(bs_placement *found, const bs_search *search,
                           const bs_workload *workload) {
    bool fits;
    BS_TRY(bs_search_fitting(found, &fits, search, workload));
    if (search->fixed) return BS_OK;
    if (fits) return bs_speed_up(found, search, workload);
    /* This balance ignores the capacities, so it always gives a placement. */
    const bs_workload finest = bs_setting_of(workload, workload->rows);
    BS_TRY(bs_search_refine(found->devices, &fits, search, &finest,
                            (bs_strategy){.balance = BS_BALANCE_OVERFLOW}, BS_LEAST_EXCESS));
    return bs_search_dry_run(&found->report, search, found->devices, workload);
}

bs_status bs_search_placement(bs_placement *found, const bs_search *search,
                              const bs_workload *workload) {
    bool stays = false;
    if (search->before) BS_TRY(bs_search_adopt(found, &stays, search, search->before, workload));
    if (!stays) BS_TRY(find_best(found, search, workload));
    return found->report.has_update ? BS_OK : bs_time_placement(found, search, workload);
}

/* The fastest placement for `typical` that also holds `largest`. Each attempt that does not hold it
 * lowers the capacities by what it lacked. */
static bs_status find_holding(bs_placement *found, bool *holds, const bs_search *search,
                              const bs_workload *typical, const bs_workload *largest) {
    bs_device_spec lowered[BS_MAX_DEVICES];
    bs_search_copy_specs(lowered, search);
    bs_search anew = *search;
    anew.before = NULL;
    anew.specs = lowered;
    *holds = false;
    for (int attempt = 0; attempt < BS_MOST_ATTEMPTS; attempt++) {
        bs_dry_run_report report;
        BS_TRY(bs_search_placement(found, &anew, typical));
        if (bs_search_excess(&found->report, &anew) > 0) break;
        BS_TRY(bs_search_dry_run(&report, search, found->devices, largest));
        if (bs_search_excess(&report, search) <= 0) {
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
    BS_TRY(bs_search_adopt(found, &fits, search, search->before, typical));
    BS_TRY(bs_time_placement(found, search, typical));
    const double before = found->report.step.seconds;
    bool is_faster = before > least_seconds;
    if (is_faster) BS_TRY(find_holding(found, &is_faster, search, typical, largest));
    if (is_faster) { /* it may have been timed in less memory than there is */
        BS_TRY(bs_search_dry_run(&found->report, search, found->devices, typical));
        BS_TRY(bs_time_placement(found, search, typical));
        const double after = found->report.step.seconds;
        is_faster = after * MOVE_HURDLE < before && after + least_seconds < before;
    }
    if (!is_faster) memcpy(found->devices, search->before, bs_placement_bytes(search));
    return bs_search_dry_run(&found->report, search, found->devices, largest);
}

static void set_seconds(bs_placement *found, const bs_search *search, const bs_cost_model *costs) {
    bs_device_load loads[BS_MAX_DEVICES];
    bs_search_loads(loads, search, costs, found->devices);
    for (int device = 0; device < search->device_count; device++)
        found->seconds[device] = bs_unit_seconds(&loads[device].time);
}

typedef enum { HOLDS_NOTHING, HOLDS_WEIGHTS, HOLDS_TRAINING } headroom;

/* What every device has the capacity for, by the estimates. */
static headroom headroom_of(const int *devices, const bs_search *search, const bs_cost_model *costs,
                            const bs_device_spec *specs) {
    bs_device_load loads[BS_MAX_DEVICES];
    bs_search_loads(loads, search, costs, devices);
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
        BS_TRY(bs_search_by_estimates(devices, search, costs, specs,
                                      (bs_strategy){.balance = search->balance}));
        if (search->balance == BS_BALANCE_TIME && bs_search_ranks(search) == 1)
            BS_TRY(bs_tune_cuts(devices, costs, specs, search->device_count));
        if (present == HOLDS_NOTHING ||
            headroom_of(devices, search, costs, specs) == HOLDS_TRAINING)
            return BS_OK;
    }
    memcpy(devices, kept, bs_placement_bytes(search));
    return BS_OK;
}

bs_status bs_search_without_workload(bs_placement *found, const bs_search *search, bool trains) {
    bs_status status = BS_OK;
    const bs_workload no_rows = {
        .optimizer = trains ? BS_OP_ADAMW : BS_OP_COUNT, .has_mean = trains, .beams = 1};
    bs_device_spec corrected[BS_MAX_DEVICES];
    bs_search_copy_specs(corrected, search);
    bs_cost_model costs;
    bool fits = false;
    BS_TRY_OR_CLEAN(bs_search_costs(&costs, search, NULL, false));
    for (int attempt = 0; attempt < BS_MOST_ATTEMPTS && !fits; attempt++) {
        BS_TRY_OR_CLEAN(place_or_keep(found->devices, search, &costs, corrected));
        BS_TRY_OR_CLEAN(bs_search_dry_run(&found->report, search, found->devices, &no_rows));
        /* The estimates leave out the rounding of a GPU's allocations. */
        bs_device_load loads[BS_MAX_DEVICES];
        bs_search_loads(loads, search, &costs, found->devices);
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
    bs_search_copy_specs(left, search);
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
