/* One AdamW step, as PyTorch's. Each device updates the parameters that it owns, all at once. */
#ifndef BS_TRAIN_ADAMW_H
#define BS_TRAIN_ADAMW_H

#include "pipeline/spread.h"
#include "pipeline/trace.h"

typedef struct {
    double rate, beta1, beta2, epsilon;
    double max_norm;            /* INFINITY: no clipping */
    const double *weight_decay; /* one for each of the graph's weights */
    int64_t *steps;             /* updates so far; this one is added */
    int mean_plane, square_plane;
    bs_trace *traces; /* NULL, or one for each device */
} bs_adamw;

/* Sets `*norm` to the gradient's norm before clipping. If that is not finite, nothing is updated.
 * It cannot be interrupted, so that the weights never hold half an update. */
bs_status bs_adamw_step(double *norm, bs_spread *spread, const bs_adamw *options);

#endif
