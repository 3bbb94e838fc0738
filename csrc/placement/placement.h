/* Chooses a device for each unit of a graph, and says what a choice costs. It needs no open device
 * and reads no weight. */
#ifndef BS_PLACEMENT_PLACEMENT_H
#define BS_PLACEMENT_PLACEMENT_H

#include "graph/graph.h"

typedef struct {
    double flops, bytes_per_second;
    int64_t capacity; /* bytes that it may hold */
} bs_device_budget;

typedef enum {
    BS_BALANCE_TIME,   /* the least time for the slowest device in a training step */
    BS_BALANCE_WEIGHTS /* the fewest weight bytes on the fullest device */
} bs_balance;

/* Sets devices[u] for each unit. It leaves room for gradients and AdamW's state if that is
 * possible, else for the weights alone. If not even those fit, it fails with BS_PLACEMENT and the
 * numbers. */
bs_status bs_place_units(int *devices, const bs_graph *graph, const bs_device_budget *budgets,
                         int device_count, bs_balance balance);

/* What one device carries. */
typedef struct {
    double seconds; /* estimated, for a micro-batch's training step */
    int64_t weight_bytes;
    int64_t training_bytes; /* with gradients and AdamW's state */
} bs_device_load;

/* Sets loads[d] for each device, given the device of each unit. */
bs_status bs_measure_placement(bs_device_load *loads, const bs_graph *graph, const int *devices,
                               const bs_device_budget *budgets, int device_count);

#endif
