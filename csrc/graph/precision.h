/* The pass that chooses the activations' types in a float16 or bfloat16 model.
 *
 * On a device that computes in 16 bits, activations are half precision. These stay in float32:
 *   - the residual stream, whose small updates bfloat16 would lose and whose magnitude
 *     float16 cannot hold;
 *   - in float16, what is added to that stream, and what the builder says may overflow;
 *   - statistics, losses, routers' logits and gates, and results for the caller;
 *   - whatever another kind of device sets or reads. */
#ifndef BS_GRAPH_PRECISION_H
#define BS_GRAPH_PRECISION_H

#include "graph/graph.h"

/* Rewrites a forward list. `half_precision_units` says which units are on a device that computes in
 * 16 bits, and `results` says which of the graph's results are wanted. A conversion is added where
 * a half-precision GEMM reads a float32 value. */
bs_status bs_use_half_activations(bs_op_list *list, const bs_graph *graph,
                                  const bool *half_precision_units,
                                  const bool results[BS_RESULT_KIND_COUNT]);

#endif
