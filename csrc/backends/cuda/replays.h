/* An engine's lists of ops that recur, and their graphs.
 *
 *   the first step with a list    its ops are launched, and its hash is noted
 *   the second                    its ops are launched, and it is kept
 *   the start of the next step    it is captured
 *   from then on                  it is one launch
 *
 * So a list that never recurs costs a hash. A graph is captured from the kept copy, and is launched
 * only for a list with the same bytes. */
#ifndef BS_BACKENDS_CUDA_REPLAYS_H
#define BS_BACKENDS_CUDA_REPLAYS_H

#include "backends/cuda/engine.h"

/* On the worker thread, with the card's context current. Closing accepts an engine that has none.
 */
bs_status bs_cuda_open_replays(bs_cuda_engine *engine);
void bs_cuda_close_replays(bs_cuda_engine *engine);

/* Any thread may call these two, with the card's context current. They serve all of its engines. */

/* Drops the lists that use memory which is about to be freed. */
void bs_cuda_forget_replays(const bs_card *card, const void *data, int64_t bytes);

/* Drops every list, to make room on the card. Returns whether any had a graph. */
bool bs_cuda_shed_replays(const bs_card *card);

#endif
