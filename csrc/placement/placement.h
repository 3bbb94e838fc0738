/* Chooses a device for each unit of a graph, and says what a choice costs. It needs no open device
 * and reads no weight. */
#ifndef BS_PLACEMENT_PLACEMENT_H
#define BS_PLACEMENT_PLACEMENT_H

#include "placement/rows.h"

/* bs_cut_rows, for a graph. Training takes gradients, masters and AdamW's state. */
bs_status bs_place_units(int *devices, const bs_graph *graph, const bs_device_budget *budgets,
                         int device_count, bs_balance balance);

/* What one device carries. */
typedef struct {
    double seconds; /* estimated, for a micro-batch's training step */
    int64_t weight_bytes;
    int64_t training_bytes; /* with gradients and AdamW's state */
} bs_device_load;

/* Sets loads[d] for each device, given the device of each unit. */
bs_status bs_measure_placement(bs_device_load *loads, const bs_graph *graph, const int *devices,
                               const bs_device_budget *budgets, int device_count);

#endif
