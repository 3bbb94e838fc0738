/* Chooses a device for each unit of a model, going by a cost model's estimates. For a graph,
 * placement/search.h then checks the choice against exact bytes.
 *
 * Most balances give each device one run of blocks, in order. With BS_BALANCE_V_SHAPE the blocks
 * run up the devices and back down:
 *
 *     device 0   stage 0                               stage 4
 *     device 1            stage 1             stage 3
 *     device 2                      stage 2
 *
 * Stages are then half as long, so the pipeline fills and drains sooner, and a tied head comes back
 * to its embedding's device. An interleaved placement shortens the stages further, by going round
 * the devices several times:
 *
 *     device 0   stage 0           stage 2           stage 4
 *     device 1            stage 1           stage 3           stage 5 */
#ifndef BS_PLACEMENT_PLACEMENT_H
#define BS_PLACEMENT_PLACEMENT_H

#include "placement/costs.h"

typedef struct {
    bs_balance balance;
    int laps;         /* for an interleaved placement, the stages on each device; otherwise 0 */
    bool shares_head; /* as the cost model must; see graph/shared_head.h */
} bs_strategy;

/* Sets devices[u] for each unit. If nothing fits, it fails as bs_split_rows does. */
bs_status bs_place_units(int *devices, const bs_cost_model *costs, const bs_device_spec *specs,
                         int device_count, bs_strategy strategy);

#endif
