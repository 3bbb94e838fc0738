/* Estimates of the time and the bytes that each unit of a model takes. They need no open device and
 * read no weight. A cost model holds working space, so only one thread may use it at a time. */
#ifndef BS_PLACEMENT_COSTS_H
#define BS_PLACEMENT_COSTS_H

#include "dry_run/workload.h"
#include "placement/rows.h"

/* The unit reads the parameter. */
typedef struct {
    int unit, parameter;
} bs_unit_parameter;

/* The seconds that some units take on one device. */
typedef struct {
    double passes[BS_PHASE_COUNT]; /* for a micro-batch, with the weight gradients apart */
    double update;                 /* for a step */
} bs_unit_time;

static inline double bs_unit_seconds(const bs_unit_time *time) {
    return time->passes[BS_FORWARD] + time->passes[BS_BACKWARD] + time->passes[BS_WEIGHTS];
}

void bs_unit_time_add(bs_unit_time *sum, const bs_unit_time *term, double factor);

/* bs_cost_model_estimate fills this in for a graph. For a PyTorch module, the caller zeroes it and
 * sets the first five fields and the last four. The model owns all its arrays but `units`.
 *
 * Its devices are those of the pipeline, with each tensor-parallel group counted as one. */
typedef struct {
    const bs_unit *units; /* [unit_count] */
    int unit_count;
    bs_totals *unit_totals; /* [unit_count], without the parameters below */
    bs_unit_time *times;    /* [devices, unit_count] */
    int *item_of_unit;      /* [unit_count]; with NULL, the units' kinds decide the items */

    bs_totals *parameters; /* [parameter_count] */
    int *earliest;         /* [parameter_count], working space */
    int parameter_count;
    BS_LIST(bs_unit_parameter) uses;

    /* The head's first part is with the unit before it, and each other part is an item. */
    bool shares_head;

    bool is_typical; /* the workload is not known, so activations are not counted */
    int64_t micro_batches;
    bs_schedule_kind schedule;
    int later_stages; /* after the last device's: 1 if item 0 has a head that runs last */
} bs_cost_model;

typedef struct {
    const bs_graph *graph;
    const bs_device_spec *specs; /* [device_count] */
    int device_count;
    /* It needs at least one micro-batch. NULL stands for a typical batch, with AdamW unless the
     * graph is tensor-parallel. */
    const bs_workload *workload;
    bool launches_are_free;
    bool shares_head; /* the graph's head must allow it */
} bs_cost_request;

/* The graph must outlive `costs`, which the caller frees even after a failure. */
bs_status bs_cost_model_estimate(bs_cost_model *costs, const bs_cost_request *request);

void bs_cost_model_free(bs_cost_model *costs);

/* Adds each op's estimated time in a whole step to seconds[d][its class], where its unit is on d.
 */
bs_status bs_estimate_op_classes(double (*seconds)[BS_OP_CLASS_COUNT],
                                 const bs_cost_request *request, const int *devices);

/* The bytes of one copy of each parameter, with the gradients and optimizer state that the workload
 * needs. No placement takes less. */
int64_t bs_least_parameter_bytes(const bs_graph *graph, const bs_workload *workload);

/* The seconds that each update spends on parameters that have copies on several devices. */
bs_status bs_estimate_exchange(double *seconds, const bs_cost_model *costs, const bs_graph *graph,
                               const bs_device_spec *specs, const int *devices);

/* Whether a block's attention and its MLP may go to different devices. */
bool bs_may_split_blocks(const bs_cost_model *costs);

/* Sets all of `row` but `elapsed`. The caller frees it, even after a failure.
 *
 * Item 0 is the embeddings. Then come the blocks, each with its pre-block or post-block module, and
 * then the head. With `head_returns` the head is in item 0, where a tied head needs no copy of the
 * embedding. With `splits_blocks`, a block's attention and MLP are separate items. */
bs_status bs_cost_model_make_row(bs_item_row *row, const bs_cost_model *costs, bool head_returns,
                                 bool splits_blocks);

/* Only two devices can share a head, so this gives the head any part that is on a third. */
void bs_gather_head_parts(int *devices, const bs_cost_model *costs);

/* Sets elapsed[i] to the time of the row's items before i on a device, for i up to its length. */
void bs_cost_model_time_row(bs_unit_time *elapsed, const bs_cost_model *costs,
                            const bs_item_row *row, int device);

/* Sets held[d] to the micro-batches that device d keeps at once, supposing that it runs one stage.
 * Without a workload they are all 0. */
void bs_cost_model_count_held(int *held, const bs_cost_model *costs, int device_count);

/* What one device carries. */
typedef struct {
    bs_unit_time time;
    int64_t weight_bytes;
    int64_t training_bytes; /* all that placement counts */
} bs_device_load;

/* Sets loads[d] for each device, where unit u is on devices[u]. Here the devices are the ranks of
 * tensor-parallel groups, and each carries its leader's load. */
void bs_cost_model_measure(bs_device_load *loads, const bs_cost_model *costs, const int *devices,
                           int device_count, int ranks);

#endif
