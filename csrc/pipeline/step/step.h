/* One call of forward or forward_backward on a placed model. */
#ifndef BS_PIPELINE_STEP_STEP_H
#define BS_PIPELINE_STEP_STEP_H

#include "pipeline/step/batch.h"
#include "pipeline/step/options.h"

/* With `backward`, the step adds to the gradients. A failure before the devices start changes
 * nothing. A later failure marks the gradients as incomplete. */
bs_status bs_step_run(bs_step_results *results, bs_placed_model *placed,
                      const bs_padded_batch *padded, const bs_step_options *options);

/* The bound on a default micro-batch: the largest bs_micro_batch_tokens of the working devices. */
int64_t bs_step_micro_batch_tokens(const bs_placed_model *placed);

/* A static step is a forward step that is planned once and then queued many times, with the same
 * launches. Between two runs, the caller's own kernels rewrite the batch on the devices. Nothing in
 * the step waits for a device, so the caller must order each run after the previous run on every
 * device, and drain the devices at the end. */
typedef struct bs_static_step bs_static_step;

/* Allocates the step's memory and uploads its batch. It is only for generation, with one
 * micro-batch and no communicator. The placed model must run no other step until this step is
 * closed. Close it even after a failure. */
bs_status bs_static_step_open(bs_static_step **step, bs_placed_model *placed,
                              const bs_padded_batch *padded, const bs_step_options *options);

/* A column of the batch on a device, and the offsets of a side's sequences. */
int32_t *bs_static_step_input(const bs_static_step *step, int device, bs_side side, bs_input input);
int32_t *bs_static_step_offsets(const bs_static_step *step, int device, bs_side side);

/* Queues a device's actions, from its worker. Every device that has ops must call it, in one worker
 * group. */
bs_status bs_static_step_queue(bs_static_step *step, bs_worker_group *worker_group, int device);

/* Resets the step. Call it after each worker group that queued the step, before the next. */
void bs_static_step_rewind(bs_static_step *step);

/* NULL is allowed. */
void bs_static_step_close(bs_static_step *step);

#endif
