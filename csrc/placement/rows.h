/* Splits a model, seen as a row of items, into one run for each device. Native models and PyTorch
 * modules differ only in how their items' costs are found. */
#ifndef BS_PLACEMENT_ROWS_H
#define BS_PLACEMENT_ROWS_H

#include "dry_run/meta_devices.h"
#include "graph/graph.h"

/* Without a workload, a device is taken to have memory for activations if its capacity is this many
 * times the bytes of its weights, gradients and optimizer state. */
#define BS_ACTIVATION_MARGIN 1.25

typedef enum {
    BS_BALANCE_TIME,       /* the least time for the slowest device */
    BS_BALANCE_MEMORY,     /* the fewest bytes on the fullest device */
    BS_BALANCE_LOW_FIRST,  /* as little as possible on the first device; the rest by memory */
    BS_BALANCE_SEQUENTIAL, /* each device as full as it can be, in turn */
    BS_BALANCE_OVERFLOW,   /* the lowest ratio of bytes to capacity, which may exceed 1 */
    BS_BALANCE_V_SHAPE,    /* by time, with two runs for each device: see placement.h */
    BS_BALANCE_COUNT
} bs_balance;

/* What some units hold together. */
typedef struct {
    int64_t weight_bytes;
    int64_t training_bytes; /* the weights, plus gradients, optimizer state and caches */
    int64_t kept_bytes;     /* for each micro-batch, from its forward to its backward pass */
    int64_t working_bytes;  /* only while one unit runs, so the total is the largest unit's */
    int workers;            /* blocks and heads */
} bs_totals;

void bs_totals_add(bs_totals *sum, const bs_totals *term);

/* The units of an item stay together. */
typedef struct {
    int *item_of_unit;
    bs_totals *runs; /* [items, items]: of items `first` to `last` */
    double *elapsed; /* [devices, items + 1]: a micro-batch's seconds in the items before each */
    int items;
    bool head_returns, splits_blocks;
} bs_item_row;

/* The totals of items [first, end), where first < end. */
static inline const bs_totals *bs_item_run(const bs_item_row *row, int first, int end) {
    return &row->runs[(int64_t)first * row->items + end - 1];
}

void bs_item_row_free(bs_item_row *row);

typedef struct {
    const bs_item_row *rows; /* alternative groupings; the first is the plain grouping */
    int row_count;
    const bs_unit *units;
    int unit_count;
    const bs_device_spec *specs;
    int device_count;
    bs_balance balance; /* not BS_BALANCE_V_SHAPE */
    const int *held;    /* for a known workload: the micro-batches that each device keeps at once */
} bs_split_problem;

/* Sets devices[u] for each unit. Without a workload it leaves memory for training if possible, and
 * otherwise fits only the weights. If nothing fits, it fails with BS_PLACEMENT and a message that
 * gives the sizes. */
bs_status bs_split_rows(int *devices, const bs_split_problem *problem);

#endif
