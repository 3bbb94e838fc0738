/* Activation recomputation: forward ops run again in the backward pass, so that their outputs need
 * not be kept. Dropout masks are counter-based, so the recomputed values are bitwise identical.
 * Each pass takes a list that already has its gradient ops. */
#ifndef BS_GRAPH_RECOMPUTE_H
#define BS_GRAPH_RECOMPUTE_H

#include "graph/graph.h"

/* Whether an op only passes over its rows once, which costs little beside a GEMM on those rows. */
bool bs_is_cheap_to_recompute(const bs_op *op);

/* Recomputes each output of a cheap op, just before its first reader, if the backward ops of its
 * unit keep that op's inputs anyway. That is about a third of what a block keeps. */
bs_status bs_recompute_cheap_values(bs_op_list *list);

/* Runs a block's forward ops again just before its backward ops, so that only the block's inputs
 * are kept. A block whose attention and MLP are on different devices counts as two blocks.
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
