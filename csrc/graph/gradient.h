/* The backward pass: walks an op list in reverse, and appends each op's gradient ops. */
#ifndef BS_GRAPH_GRADIENT_H
#define BS_GRAPH_GRADIENT_H

#include "graph/graph.h"

/* The list must end with BS_OP_HEAD_LOSS, which moves to the backward phase and computes the loss
 * and its gradients together. A gradient op belongs to the unit of its forward op. Only the ops
 * that a trained weight's gradient needs are emitted. */
bs_status bs_append_gradient_ops(bs_op_list *list, const bs_graph *graph, bool balances);

#endif
