/* Measures the best rates that a model's devices reach, which a trace compares its ops with. */
#ifndef BS_PIPELINE_STEP_PEAK_H
#define BS_PIPELINE_STEP_PEAK_H

#include "pipeline/state/placed_model.h"

typedef struct {
    double flops;            /* each second, in a large GEMM of the model's type */
    double bytes_per_second; /* in reading more than the caches hold */
} bs_peak;

/* Sets `peaks` [devices] for this process's devices, which all run at once, as they do in a step.
 * It takes a fraction of a second, and borrows up to 384 MiB on each, as far as that is free. */
bs_status bs_measure_peaks(bs_peak *peaks, const bs_placed_model *placed,
                           const bs_interrupt *interrupt);

#endif
