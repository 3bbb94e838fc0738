/* Reads and writes a plane's numbers for one weight, from float32 on the host. Every call has
 * finished on the devices when it returns. */
#ifndef BS_PIPELINE_ACCESS_H
#define BS_PIPELINE_ACCESS_H

#include "pipeline/planes.h"

/* Elements [first, first + count) of what a plane has for a weight. */
typedef struct {
    int plane;
    const bs_weight *weight;
    int64_t first, count;
} bs_piece;

/* From the owner. A weight is read from its master, if it has one. */
bs_status bs_piece_read(float *values, const bs_spread *spread, bs_piece piece);

/* A weight is written to its master and, rounded, to every copy. One that is too large for float16
 * is refused. */
bs_status bs_piece_write(bs_spread *spread, bs_piece piece, const float *values);

/* Gives a master back the digits that rounding took from it: it is set to `values` if they round to
 * the weight, and is otherwise left alone. */
bs_status bs_piece_refine(bs_spread *spread, bs_piece piece, const float *values);

#endif
