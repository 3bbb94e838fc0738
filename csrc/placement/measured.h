/* Corrects the estimates by the measured times of real training steps. */
#ifndef BS_PLACEMENT_MEASURED_H
#define BS_PLACEMENT_MEASURED_H

#include "placement/costs.h"

typedef struct {
    bs_workload size; /* with its micro-batches, and the mean length of its sequences */
    double seconds[BS_MAX_DEVICES]
                  [BS_OP_CLASS_COUNT]; /* what each device spent in each class of op */
} bs_timed_step;

/* Sets the slowdowns of each device that ran an op, where unit u was on specs[devices[u]]. Each is
 * the median over the steps, so that one stall does not count.
 *
 * A class of op that a device did not run gets its slowdown on the devices of the same kind that
 * did run it, scaled by how the devices compare in the ops that both ran. Failing that, it gets the
 * slowdown of its kind on the other side, or else the median of the device's slowdowns. */
bs_status bs_find_slowdowns(bs_device_spec *specs, int device_count, const bs_graph *graph,
                            const int *devices, const bs_timed_step *steps, int step_count);

#endif
