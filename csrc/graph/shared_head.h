/* Shares a heavy head between two devices, by tokens.
 *
 * A large vocabulary can make the head more than one device's fair share of a training step. So a
 * language model has some units just before its head, its *parts*, which have no ops. They are
 * normally on the head's device. Each part that is on the previous unit's device instead gives that
 * device an eighth of each micro-batch's tokens, and the device then has a copy of the head's
 * parameters, as it would of a tied weight. With three such parts:
 *
 *     previous device   ... norm --+--> head, rows 0 to 3/8 --+--> norm's backward ...
 *     head's device                +--> head, rows 3/8 on ----+
 *
 * A token's loss and input gradient depend on no other token, so the result is exact. Only training
 * steps are shared. */
#ifndef BS_GRAPH_SHARED_HEAD_H
#define BS_GRAPH_SHARED_HEAD_H

#include "graph/graph.h"

/* The first of the head's parts, or -1 if the graph's head cannot be shared. */
int bs_first_head_part(const bs_graph *graph);

/* How many eighths of the head's tokens a placement gives to the previous device. */
int bs_shared_eighths(const bs_graph *graph, const int *unit_device);

/* The second unit that runs one of the graph's ops under a placement, or -1 if there is none. */
int bs_sharing_unit(const bs_graph *graph, const int *unit_device, const bs_op *op);

/* Shares the head of a program that has its gradient ops, if the placement says so. */
bs_status bs_share_head(bs_op_list *program, const bs_graph *graph, const int *unit_device,
                        const bool *half_precision_units);

#endif
