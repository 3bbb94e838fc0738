/* Implements BS_OP_HEAD_LOSS for every back end. The logits of one chunk of rows are computed,
 * turned into their gradient, and consumed before the next chunk starts. */
#ifndef BS_BACKENDS_HEAD_H
#define BS_BACKENDS_HEAD_H

#include "backends/backend.h"

/* The scratch for one chunk's logits, their gradient, and the chunk's ops. */
int64_t bs_head_scratch_bytes(const bs_backend *backend, const bs_device_context *context,
                              const bs_launch *head);

enum { BS_MOST_HEAD_LAUNCHES = 7 };

/* The launches for the rows that end at `end`. */
typedef struct {
    int64_t end;
    int count;
    bs_launch launches[BS_MOST_HEAD_LAUNCHES];
} bs_head_chunk;

/* Advances to the head's next chunk; a zeroed `chunk` advances to the first. Returns false after
 * the last chunk. */
bool bs_head_next_chunk(bs_head_chunk *chunk, const bs_backend *backend, const bs_launch *head);

#endif
