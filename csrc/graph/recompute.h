/* The pass that trades time for memory: a block's backward ops read values that are computed again
 * just before them, so only the block's inputs are kept from the forward pass. Dropout's masks are
 * counter-based, so the values are the same to the bit. */
#ifndef BS_GRAPH_RECOMPUTE_H
#define BS_GRAPH_RECOMPUTE_H

#include "graph/graph.h"

/* For a list that has its gradient ops. A block whose halves are on two devices counts as two. */
bs_status bs_recompute_blocks(bs_op_list *list, const bs_graph *graph, const int *unit_device);

#endif
