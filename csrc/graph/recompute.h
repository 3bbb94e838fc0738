/* Activation recomputation. A block's forward ops run again just before its backward ops, so only
 * the block's inputs are kept from the forward pass. Dropout masks are counter-based, so the
 * recomputed values are bitwise identical. */
#ifndef BS_GRAPH_RECOMPUTE_H
#define BS_GRAPH_RECOMPUTE_H

#include "graph/graph.h"

/* The list must already have its gradient ops. A block whose attention and MLP are on different
 * devices counts as two blocks.
 *
 * With `in_pairs`, a stage keeps only every second block's input. The second block of a pair runs
 * the first again to get its input, which costs half a forward pass in all. */
bs_status bs_recompute_blocks(bs_op_list *list, const bs_graph *graph, const int *unit_device,
                              bool in_pairs);

/* A block can run its neighbour's ops only if that block's weights stay on the device. */
static inline bool bs_can_recompute_in_pairs(const bs_graph *graph) {
    const bs_graph_options *options = &graph->options;
    return options->recomputes && !options->offloads_weights && options->zero < BS_SHARDS_WEIGHTS;
}

#endif
