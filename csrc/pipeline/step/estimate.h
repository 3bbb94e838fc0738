/* The cost model's time for a pass. Every rank of a mesh gets the same figures. */
#ifndef BS_PIPELINE_STEP_ESTIMATE_H
#define BS_PIPELINE_STEP_ESTIMATE_H

#include "graph/cost.h"
#include "pipeline/state/placed_model.h"

/* A rough bandwidth for weights and gradients between a GPU and the host, a peer or another rank.
 */
#define BS_TRANSFER_BYTES_PER_SECOND 20e9

/* The estimated seconds of one pass over a micro-batch, on its stage's device. */
double bs_pass_seconds(const bs_placed_model *placed, const bs_staged *staged, bs_pass pass,
                       const bs_work_size *size);

#endif
