/* Places a row of items in order, in a V shape, or interleaved. */
#include "placement/placement.h"

#include "base/sizes.h"
#include "placement/cuts.h"

/* The partitioner sees each stage as a device, with a share of its device's speed and capacity. */
typedef struct {
    int count;
    int device[BS_MAX_DEVICES];
    double share[BS_MAX_DEVICES];
} stage_list;

static bs_status time_stages(bs_item_row *row, const bs_cost_model *costs,
                             const stage_list *stages) {
    const int64_t pitch = row->items + 1;
    bs_unit_time *elapsed;
    BS_TRY(BS_NEW(row->elapsed, stages->count * pitch));
    BS_TRY(BS_NEW(elapsed, pitch));
    for (int stage = 0; stage < stages->count; stage++) {
        bs_cost_model_time_row(elapsed, costs, row, stages->device[stage]);
        for (int item = 0; item < pitch; item++)
            row->elapsed[stage * pitch + item] =
                bs_unit_seconds(&elapsed[item]) / stages->share[stage];
    }
    free(elapsed);
    return BS_OK;
}

static bs_status place_stages(int *devices, const bs_cost_model *costs, const bs_device_spec *specs,
                              const stage_list *stages, bs_balance balance) {
    bs_status status = BS_OK;
    bs_item_row rows[4] = {0};
    const bool may_split_blocks = balance == BS_BALANCE_TIME && bs_may_split_blocks(costs);
    const int count = costs->item_of_unit ? 1 : may_split_blocks ? 4 : 2;
    int held[BS_MAX_DEVICES];
    bs_cost_model_count_held(held, costs, stages->count);
    bs_device_spec parts[BS_MAX_DEVICES];
    for (int stage = 0; stage < stages->count; stage++) {
        parts[stage] = specs[stages->device[stage]];
        if (stages->share[stage] < 1)
            parts[stage].capacity = (int64_t)((double)parts[stage].capacity * stages->share[stage]);
    }
    for (int i = 0; i < count; i++) {
        BS_TRY_OR_CLEAN(
            bs_cost_model_make_row(&rows[i], costs, i % 2 && !costs->shares_head, i / 2));
        BS_TRY_OR_CLEAN(time_stages(&rows[i], costs, stages));
    }
    BS_TRY_OR_CLEAN(
        bs_split_rows(devices, &(bs_split_problem){.rows = rows,
                                                   .row_count = count,
                                                   .units = costs->units,
                                                   .unit_count = costs->unit_count,
                                                   .specs = parts,
                                                   .device_count = stages->count,
                                                   .balance = balance,
                                                   .held = costs->is_typical ? NULL : held}));
    for (int unit = 0; unit < costs->unit_count; unit++)
        devices[unit] = stages->device[devices[unit]];
    bs_gather_head_parts(devices, costs);
cleanup:
    for (int i = 0; i < count; i++) bs_item_row_free(&rows[i]);
    return status;
}

/* At the turn of a V, the way up and the way down share a stage. */
static stage_list stages_of(int device_count, int legs, bool turns) {
    stage_list stages = {0};
    for (int leg = 0; leg < legs; leg++) {
        for (int step = 0; step < device_count; step++) {
            const int device = turns && leg ? device_count - 1 - step : step;
            stages.count += stages.count == 0 || stages.device[stages.count - 1] != device;
            stages.device[stages.count - 1] = device;
            stages.share[stages.count - 1] += 1.0 / legs;
        }
    }
    return stages;
}

bs_status bs_place_units(int *devices, const bs_cost_model *costs, const bs_device_spec *specs,
                         int device_count, bs_strategy strategy) {
    const bool turns = strategy.balance == BS_BALANCE_V_SHAPE;
    const int legs = turns ? 2 : (int)bs_max(1, strategy.laps);
    if (device_count * legs > BS_MAX_DEVICES)
        return bs_fail(BS_PLACEMENT, "%s takes at most %d devices",
                       turns ? "device_map=\"v\"" : "interleaving", BS_MAX_DEVICES / legs);
    const stage_list stages = stages_of(device_count, legs, turns);
    BS_TRY(
        place_stages(devices, costs, specs, &stages, turns ? BS_BALANCE_TIME : strategy.balance));
    return legs > 1 ? bs_even_out_cuts(devices, costs, specs, device_count) : BS_OK;
}
