/* A placed model whose devices are in several processes, and which may be one of several
 * data-parallel replicas.
 *
 * Every process of a pipeline has the whole placed model and plans the whole step. Other processes'
 * devices are meta devices, and hold nothing. With one process, these functions communicate
 * nothing.
 *
 * A collective call exchanges its status with the other ranks (bs_mesh_agree) just before its first
 * transfer. Until then it may simply fail, and its caller tells the other ranks. From then on it
 * must pass its status through bs_mesh_abort_on_error. */
#ifndef BS_PIPELINE_STATE_MESH_H
#define BS_PIPELINE_STATE_MESH_H

#include "comm/nccl.h"
#include "pipeline/state/placed_model.h"

/* Selects the transport: NCCL if `ids` is given, and otherwise MPI's `channels`. In both arrays,
 * entry 0 is for the pipeline, and entry 1 + i is for the data-parallel group of this process's
 * i-th device. */
typedef struct {
    const bs_nccl_id *ids;
    const int *channels;
} bs_comm_setup;

/* Closes any communicators that the model has, and opens new ones. All processes call it. For each
 * of this process's devices, `taken_bytes` is set to the GPU memory that NCCL took. */
bs_status bs_mesh_connect(int64_t *taken_bytes, bs_placed_model *placed, bs_comm_setup comm_setup,
                          const bs_interrupt *interrupt);

/* Sets bytes[d] to an estimate of NCCL's memory on each of the pipeline's devices. It needs no
 * GPU. */
bs_status bs_mesh_estimate_nccl(int64_t *bytes, bs_placed_model *placed);

/* Whether the model is not connected, or a failure has cancelled one of its communicators. */
bool bs_mesh_is_disconnected(const bs_placed_model *placed);

void bs_mesh_disconnect(bs_placed_model *placed);

/* All-reduces `values` over all the processes, by maximum or with `sums` by sum. It fails if any
 * process has failed. Only the thread that the model was called on may call it. */
bs_status bs_mesh_agree(const bs_placed_model *placed, double *values, int count, bool sums);

/* Returns `status`. On a failure it also stops the request queue, which aborts the mesh, because
 * other ranks may be waiting for this one. */
bs_status bs_mesh_abort_on_error(const bs_placed_model *placed, bs_status status);

/* Whether every process must take part in a step. */
bool bs_mesh_needs_all_ranks(const bs_placed_model *placed, bool backward);

/* bs_mesh_agree by maximum if every process takes part in a forward step, and otherwise nothing. */
bs_status bs_mesh_agree_on_forward(const bs_placed_model *placed, double *values, int count);

/* Like bs_devices_run on this process's devices, but the task gets each device's index in the
 * pipeline. It also waits for the devices' communicators, and aborts the mesh on an error. */
bs_status bs_mesh_run(const bs_placed_model *placed, bs_task task, void *context,
                      const bs_interrupt *interrupt);

/* Memory on one of the devices. `buffer` and `data` are ignored for a device of another process. */
typedef struct {
    int device;
    bs_buffer *buffer;
    char *data;
} bs_spot;

/* bs_transfer between any two of the devices, while none is running. All of the pipeline's
 * processes call it. */
bs_status bs_mesh_transfer(const bs_placed_model *placed, bs_spot to, bs_spot from, int64_t bytes);

#endif
