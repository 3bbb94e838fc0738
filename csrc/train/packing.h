/* Packs short sequences into rows of a fixed capacity, so that every update has a like number of
 * tokens. */
#ifndef BS_TRAIN_PACKING_H
#define BS_TRAIN_PACKING_H

#include <stdint.h>

#include "base/status.h"

/* Best fit decreasing: from the longest sequence to the shortest, each goes into the fullest pack
 * that has space for it. Sets packs[i] to the pack of sequence i; the packs count from 0, with no
 * gaps. Each length must be from 1 to `capacity`. The result depends only on the arguments. */
bs_status bs_pack_sequences(int32_t *packs /* [count] */, const int32_t *lengths /* [count] */,
                            int32_t count, int32_t capacity);

#endif
