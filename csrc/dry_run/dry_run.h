/* Finds the memory that a workload takes, by running it on meta devices. A dry run makes the same
 * calls to allocate as a real run does, so its bytes are exact. Any thread may start a dry run. */
#ifndef BS_DRY_RUN_DRY_RUN_H
#define BS_DRY_RUN_DRY_RUN_H

#include "dry_run/meta_devices.h"
#include "dry_run/workload.h"
#include "pipeline/step/step.h"

/* One device's bytes. */
typedef struct {
    int64_t weights, gradients;
    int64_t optimizer;   /* its state, and any master weights */
    int64_t activations; /* everything else, at its peak */
} bs_device_bytes;

static inline int64_t bs_peak_bytes(const bs_device_bytes *bytes) {
    return bytes->weights + bytes->gradients + bytes->optimizer + bytes->activations;
}

typedef struct {
    bs_device_bytes devices[BS_MAX_DEVICES];
    int64_t host_bytes;  /* what is offloaded */
    bs_step_report step; /* zeros if the workload only generates, or has no rows */
    bool has_update; /* a search has added the update's time to the step's; a dry run does not */
} bs_dry_run_report;

/* Sets `report`, for unit u on specs[unit_device[u]]. The capacities guide the choice of
 * micro-batches, but exceeding them is no error. */
bs_status bs_dry_run(bs_dry_run_report *report, const bs_graph *graph, const int *unit_device,
                     const bs_device_spec *specs, int device_count, const bs_workload *workload,
                     int output_device);

/* Sets bytes[d] to an estimate of what NCCL allocates for device d, which a report leaves out. Of
 * `mesh` it reads only `processes` and `always_communicates`. */
bs_status bs_dry_run_nccl(int64_t *bytes, const bs_graph *graph, const int *unit_device,
                          const bs_device_spec *specs, int device_count, bs_mesh mesh);

#endif
