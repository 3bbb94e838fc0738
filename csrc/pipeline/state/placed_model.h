/* A model on its devices: where each unit runs, and the memory that lasts from step to step.
 *
 * Under tensor parallelism, each run of that many devices is a *group*, whose ranks all run the
 * same units. Placements, stages and schedules name only a group's first device, its *leader*.
 *
 * One thread at a time may use a placed model. The model borrows its graph and its devices. */
#ifndef BS_PIPELINE_STATE_PLACED_MODEL_H
#define BS_PIPELINE_STATE_PLACED_MODEL_H

#include "backends/slabs.h"
#include "backends/transfer.h"
#include "comm/request_queue.h"
#include "graph/cost.h"
#include "graph/flat_param.h"
#include "pipeline/schedule/stages.h"

/* A parameter's copy on one of the devices that use it. One copy is the *owner*: gradients are
 * summed there, the optimizer's state lives only there, and the other copies get the updated
 * weights. A group's copies are adjacent, in order of rank, and an owner is on a leader. */
typedef struct {
    int parameter, device;
    bool is_owner;
    bool lookups_only; /* only embedding lookups use it, so its gradient is sparse */
    bool dirty;        /* its gradient may not be zero */
    bool unset;        /* its gradient counts as zero, but the memory is uninitialized */
    uint8_t *touched;  /* [rows] which have a gradient; only for a lookups_only non-owner */
} bs_param_copy;

/* A parameter buffer holds one kind of tensor for every weight: the weight itself, its gradient,
 * its float32 master weight, or one tensor of an optimizer's state. Only the buffer of weights
 * includes the frozen weights, and only it is split among tensor-parallel ranks. A model is not
 * trained under tensor parallelism, but its leaders keep the other buffers for later. */
typedef struct {
    bs_slab_part *parts;      /* [parameter copies], zeroed where empty; NULL if unallocated */
    int64_t *updates;         /* [weights] for optimizer state: the number of updates so far */
    bool factored;            /* a matrix has one value for each row and column, not each element */
    char incomplete_call[32]; /* the call that left it partly written; or empty */
} bs_param_buffer;

enum { BS_BUFFER_WEIGHTS, BS_BUFFER_GRADIENTS, BS_BUFFER_MASTERS, BS_FIRST_STATE_BUFFER };

/* This process's place among several: see pipeline/state/mesh.h. */
typedef struct {
    int first_device, device_count; /* this process's range of the pipeline's devices */
    int processes[BS_MAX_DEVICES];  /* the pipeline rank of each device's process */
    int data_rank;                  /* the pipeline's data-parallel rank */
    bool always_communicates;       /* communicators also link devices within a process */
    bool is_connected, uses_nccl;
    /* These three are borrowed, and are NULL for a single process. */
    bs_request_queue *request_queue;
    bs_status (*agree)(void *context, double *values, int count, bool sums);
    void *context;
} bs_mesh;

/* A device has a communicator for its pipeline, and another for its data-parallel group: the
 * devices at the same position in each replica. */
typedef enum {
    BS_STAGE_COMMUNICATOR,
    BS_DATA_COMMUNICATOR,
    BS_COMMUNICATOR_KIND_COUNT
} bs_communicator_kind;

typedef struct {
    const bs_graph *graph;
    bs_device *devices[BS_MAX_DEVICES];
    bs_device_facts facts[BS_MAX_DEVICES];
    bs_slowdowns slowdowns[BS_MAX_DEVICES]; /* zeros, unless the user asked for measured costs */
    int device_count;
    bs_device *host; /* for a graph that offloads its state; set by the caller, and borrowed */
    /* The bytes that each device should hold at most. A capacity starts as the device's `limit`,
     * but unlike the limit it only guides a step's choice of micro-batches. */
    int64_t capacities[BS_MAX_DEVICES];
    /* Each device's share of its total memory, which unlike the free memory is the same in every
     * run. It starts as 0, and with 0 a step takes no optional memory. */
    int64_t sizes[BS_MAX_DEVICES];
    int *unit_device;
    bool *half_precision_units; /* [units] whether the unit's device computes in 16 bits */
    uint64_t working; /* a bit for each leader that has a unit; other groups hold nothing */
    bs_route *routes; /* [from, to] */
    bs_flat_param *flat_params; /* [units] */

    bs_mesh mesh;
    bs_communicator
        *communicators[BS_COMMUNICATOR_KIND_COUNT][BS_MAX_DEVICES]; /* NULL where none is needed */
    int *owner_ranks; /* [weights] see pipeline/state/shards.h */

    BS_LIST(bs_param_copy) param_copies;
    int *param_copy_index; /* [parameters, devices], or -1 */
    int *owner;            /* [parameters] the index of the owner in `param_copies` */
    BS_LIST(bs_param_buffer) param_buffers;
    bool gradients_incomplete; /* a step stopped half way through adding to the gradients */
    int64_t additions;         /* how many steps have begun to add to the gradients */

    BS_LIST(bs_staged *) programs;     /* one for each kind of request seen so far */
    bs_buffer *arenas[BS_MAX_DEVICES]; /* a step's working memory, kept for the next */
    bs_buffer *staging;                /* for transfers through the host */
    bool prepared_kinds[BS_OP_COUNT];  /* see pipeline/step/prepare.h */
} bs_placed_model;

/* The staged program for a request, made on first use. The placed model owns it. */
bs_status bs_placed_model_program(const bs_staged **staged, bs_placed_model *placed,
                                  const bs_request *request);

static inline bs_route bs_placed_model_route(const bs_placed_model *placed, int from, int to) {
    return placed->routes[from * placed->device_count + to];
}

/* The size of a group, and a device's rank and leader in its group. */
static inline int bs_placed_model_ranks(const bs_placed_model *placed) {
    return placed->graph->options.tensor_parallel;
}

static inline int bs_placed_model_rank(const bs_placed_model *placed, int device) {
    return device % bs_placed_model_ranks(placed);
}

static inline int bs_placed_model_leader(const bs_placed_model *placed, int device) {
    return device - bs_placed_model_rank(placed, device);
}

static inline bool bs_placed_model_is_own(const bs_placed_model *placed, int device) {
    return device >= placed->mesh.first_device &&
           device < placed->mesh.first_device + placed->mesh.device_count;
}

/* `device` if it belongs to this process, and otherwise the local device that receives its
 * results. */
static inline int bs_placed_model_home(const bs_placed_model *placed, int device) {
    return bs_placed_model_is_own(placed, device) ? device : placed->mesh.first_device;
}

/* Whether this process runs nothing on the device. */
static inline bool bs_placed_model_is_idle(const bs_placed_model *placed, int device) {
    return !(placed->working >> bs_placed_model_leader(placed, device) & 1U) ||
           !bs_placed_model_is_own(placed, device);
}

/* Whether a communicator carries the transfers from one of the devices to another. */
static inline bool bs_mesh_uses_communicator(const bs_placed_model *placed, int from, int to) {
    return placed->mesh.always_communicates ||
           placed->mesh.processes[from] != placed->mesh.processes[to];
}

/* The index of a parameter's copy on a device, or -1. */
static inline int bs_placed_model_param_copy(const bs_placed_model *placed, int parameter,
                                             int device) {
    return placed->param_copy_index[parameter * placed->device_count + device];
}

static inline bool bs_placed_model_in_owner_group(const bs_placed_model *placed, int param_copy) {
    const int device = placed->param_copies.items[param_copy].device;
    return placed->param_copies.items[param_copy - bs_placed_model_rank(placed, device)].is_owner;
}

/* Fails with BS_INVALID under tensor parallelism. */
bs_status bs_placed_model_check_trainable(const bs_placed_model *placed);

/* Whether anything has been added to the gradients since they were cleared. */
bool bs_gradients_present(const bs_placed_model *placed);

/* Like bs_device_allocate on one of the devices, whose arena must hold nothing of use. If memory
 * runs out, it frees the arena and tries again, so that a large step does not block later
 * allocations. */
bs_status bs_placed_model_allocate(bs_buffer **buffer, bs_placed_model *placed, int device,
                                   int64_t bytes, const char *purpose);

void bs_placed_model_release_arenas(bs_placed_model *placed);

/* Makes a device's arena at least this large, and returns its start. Its contents are lost. */
bs_status bs_placed_model_arena(char **start, bs_placed_model *placed, int device, int64_t bytes);

#endif
