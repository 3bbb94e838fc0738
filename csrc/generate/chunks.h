/* Cuts a prefill's tokens into steps, and each step into chunks. It touches no device.
 *
 *   sequences   |-------------- 0 --------------|--- 1 ---|------ 2 ------|
 *   steps       |------------- 0 ------------|------------- 1 ------------|
 *   chunks      |---- 0 ----|--- 1 ---|-- 2 -|--- 0 ---|--- 1 ---|--- 2 --|
 *
 * A step's chunks have equal costs, so a chunk that attends to more keys has fewer tokens. */
#ifndef BS_GENERATE_CHUNKS_H
#define BS_GENERATE_CHUNKS_H

#include "pipeline/state/placed_model.h"

/* With fewer tokens, reading the weights again would cost more than any overlap saves. */
enum { BS_SMALLEST_CHUNK = 64 };

/* The tokens of one sequence. There may be none. */
typedef struct {
    int64_t length;
    bool is_whole; /* they must all be in one chunk */
} bs_token_run;

typedef struct {
    const bs_placed_model *placed;
    const bs_staged *staged;  /* the program, for BS_ENCODE or BS_PREFILL */
    const bs_token_run *runs; /* [count] one for each sequence */
    int64_t count;
    double source_length; /* the mean over the sequences */
    int64_t chunk_tokens; /* if this is not 0, each chunk is filled with up to this many */
} bs_chunking;

/* The tokens [first, end) of a sequence that are in one chunk. Chunks count from 0 in each step. */
typedef struct {
    int64_t sequence, first, end;
    int chunk;
} bs_chunk_piece;

/* Step s has the pieces [step_starts[s], step_starts[s + 1]), and none is empty. */
typedef struct {
    BS_LIST(bs_chunk_piece) pieces;
    BS_LIST(int) step_starts;
} bs_chunks;

/* The most tokens that a step takes if memory is plentiful, and the fewest that keep the stages
 * reasonably busy. Neither reads the runs. */
int64_t bs_ample_step_tokens(const bs_chunking *how);
int64_t bs_modest_step_tokens(const bs_chunking *how);

/* The most chunks that a step of up to `step_tokens` tokens can have. */
int bs_most_chunks(const bs_chunking *how, int64_t step_tokens);

/* Replaces the contents of `chunks`, which starts zeroed. No step has more than `step_tokens`
 * tokens, unless it is one whole run. Free `chunks` even after a failure. */
bs_status bs_chunks_cut(bs_chunks *chunks, const bs_chunking *how, int64_t step_tokens);

void bs_chunks_free(bs_chunks *chunks);

#endif
