/* Issues one device's ops in a step. For a back end that takes lists, it holds them back until
 * something else has to be queued, so that the lists are long and the same from step to step. */
#ifndef BS_BACKENDS_ISSUER_H
#define BS_BACKENDS_ISSUER_H

#include "backends/device.h"
#include "base/heap.h"

/* Only a task on the device's worker may use it. It starts with nothing `held`; free() those items
 * after the step. */
typedef struct {
    bs_device *device;
    bs_crew *crew;
    bs_step_values values;
    BS_LIST(bs_launch) held;
} bs_issuer;

/* Queues the op with the step's values, now or at the next flush. */
bs_status bs_issuer_add(bs_issuer *issuer, const bs_launch *launch);

/* It must come before any other use of the device's compute queue. */
bs_status bs_issuer_flush(bs_issuer *issuer);

#endif
