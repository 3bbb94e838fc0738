/* The balancing loss of a mixture of experts, over the whole batch of all replicas.
 *
 * Take each of the N pairs of an unmasked token and a block with experts. If f[e] is the share of
 * them that are sent to expert e, and p[e] is their mean probability of e, the loss is
 * E * Σ f[e] * p[e]. Its gradient needs f, which is known only after the last micro-batch's forward
 * pass. So a training step first runs a routing pass: a forward pass without the head.
 * It takes a slice of the rows at a time, since it holds all the routers' logits for those rows. */
#ifndef BS_PIPELINE_STEP_BALANCE_H
#define BS_PIPELINE_STEP_BALANCE_H

#include "pipeline/step/step.h"

typedef struct {
    bs_padded_batch padded;
    bs_step_options options;
} bs_routing_slice;

/* The slice that starts at `row`, of the routing pass for a training step with these arguments. No
 * slice is larger than the first. */
bs_routing_slice bs_routing_slice_at(const bs_placed_model *placed, const bs_padded_batch *padded,
                                     const bs_step_options *options, int64_t row);

/* Allocates what counting the experts' load needs on the output device. It is held throughout a
 * pass that returns the routers' logits. Release it with bs_device_release. */
bs_status bs_balance_allocate(bs_buffer **buffer, bs_placed_model *placed,
                              const bs_padded_batch *padded, int device);

/* Like bs_step_run, and sets `*loss`. A forward request must want the routers' logits. A backward
 * request must be one that `balances`, and adds the gradients of `scale` times the loss. */
bs_status bs_balanced_step_run(bs_step_results *results, double *loss, bs_placed_model *placed,
                               const bs_padded_batch *padded, const bs_step_options *options,
                               double scale);

#endif
