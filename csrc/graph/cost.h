/* What an op costs, read off its shapes, and how long that should take on a device. Placement and
 * schedules compare these times. */
#ifndef BS_GRAPH_COST_H
#define BS_GRAPH_COST_H

#include "graph/list.h"

/* The least work that an op needs, whatever the back end. */
typedef struct {
    double flops; /* in GEMMs and attention */
    double bytes; /* of memory traffic */
} bs_cost;

/* The size of a micro-batch. */
typedef struct {
    double sequences;
    double length[BS_SIDE_COUNT];
} bs_work_size;

/* Adds the op's cost to `total`. */
void bs_cost_add_op(bs_cost *total, const bs_op_list *list, const bs_op *op,
                    const bs_work_size *size);

/* An op's class is its kind, and whether it works on the source's tokens. The two sides may have
 * very different numbers of rows, and so run at different rates. */
enum { BS_OP_CLASS_COUNT = 2 * BS_OP_COUNT };

static inline int bs_op_class(bs_op_kind kind, bs_side side) {
    return (int)kind + (side == BS_SOURCE ? BS_OP_COUNT : 0);
}

/* For each class, its measured time on a device over its estimated time; 0 if not measured. */
typedef struct {
    float of_class[BS_OP_CLASS_COUNT];
} bs_slowdowns;

typedef struct {
    double flops, bytes_per_second; /* nominal, in float32 */
    bool uses_tensor_cores;
    bool launches_are_free;
    const bs_slowdowns *slowdowns;
} bs_speed;

/* The estimated time of one op. */
double bs_cost_seconds(bs_cost cost, bs_op_kind kind, bs_side side, const bs_speed *speed);

#endif
