/* Asynchronous decoding: the search runs on the GPUs, so the host can queue steps ahead of them.
 *
 * A decode step is planned once, for a set of rows and a bucket of lengths, and is then queued for
 * each token with identical launches. The host reads a step's next tokens while later steps run, so
 * it learns late that a row has ended. Until then the row keeps running, and its tokens are
 * ignored. The GPUs are drained only to plan again, when the histories outgrow their bucket or half
 * of the batch has ended, or the caches need a refill. What is queued depends only on the tokens,
 * never on timing. */
#ifndef BS_GENERATE_ASYNC_DECODE_H
#define BS_GENERATE_ASYNC_DECODE_H

#include "generate/decoder.h"
#include "generate/gpu_search.h"

/* A group of the batch's rows. The struct must not move once it is open. */
typedef struct {
    bs_gpu_search search;
    bs_decoder decoder;
    bs_static_step *step;
    bs_continuation *live; /* [slots] working space */
    int64_t bucket;        /* the longest sequence that the step takes */
} bs_async_decode_group;

/* Sets `gpus` to the devices that decode. Their count is 0 if the search must run on the host, or
 * if BLOCKSPREAD_SEARCH asks for that. Call it after bs_decoder_prepare. */
bs_status bs_async_decode_find_gpus(bs_search_gpus *gpus, bs_placed_model *placed, int beams);

/* Allocates the group's memory and runs its prefill. Several groups may be opened at once. `group`
 * starts zeroed, and must be closed even after a failure. The other arguments are as for
 * bs_gpu_search_open and bs_decoder_open. */
bs_status bs_async_decode_open(bs_async_decode_group *group, int64_t *sequences,
                               const bs_placed_model *placed, const bs_padded_batch *prompts,
                               int64_t first_row, const bs_generation *options,
                               bs_decoding decoding, const bs_search_gpus *gpus);

/* Plans the decode steps from `step` on, and allocates their memory. The GPUs must be drained. */
bs_status bs_async_decode_plan(bs_async_decode_group *group, int step);

/* Generates for all of a call's groups, on the caller's thread, and leaves the GPUs drained. Each
 * GPU takes the groups in turn, so that they overlap. */
bs_status bs_async_decode_run(bs_async_decode_group *groups, int count);

void bs_async_decode_close(bs_async_decode_group *group);

#endif
