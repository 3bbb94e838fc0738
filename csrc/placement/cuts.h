/* Improves a placement by moving the cuts between its stages.
 *
 * The partitioner evens out stages. But a device may host several, and a step also waits for the
 * pipeline to fill and drain, and for the slowest device's update. These functions keep the order
 * of the stages and their devices. They empty no stage, and by the estimates they push no device
 * past its capacity. Their effort is counted and not timed, so the same input gives the same cuts.
 */
#ifndef BS_PLACEMENT_CUTS_H
#define BS_PLACEMENT_CUTS_H

#include "placement/costs.h"

/* Evens out the devices' loads. Unit u is on specs[devices[u]], before and after. */
bs_status bs_even_out_cuts(int *devices, const bs_cost_model *costs, const bs_device_spec *specs,
                           int device_count);

/* Shortens a training step of the cost model's micro-batches and schedule, by simulating it. */
bs_status bs_tune_cuts(int *devices, const bs_cost_model *costs, const bs_device_spec *specs,
                       int device_count);

#endif
