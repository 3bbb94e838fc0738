/* The tables of positions that are computed: sinusoids, and the buckets of a relative bias. */
#ifndef BS_MODELS_POSITIONS_H
#define BS_MODELS_POSITIONS_H

#include "graph/builder.h"

/* Sines and cosines of the position, at frequencies that fall from 1 towards 1/10,000. */
typedef enum {
    BS_NO_SINUSOIDS,
    BS_SINUSOIDS_INTERLEAVED, /* each sine is followed by its cosine */
    BS_SINUSOIDS_IN_HALVES,   /* the sines, and then the cosines */
    BS_SINUSOIDS_TO_THE_END,  /* likewise, but the last frequency is 1/10,000; needs 4 columns */
} bs_sinusoids;

/* Sets rows [first, end) of a table with a row for each position. */
void bs_fill_sinusoids(float *table, int64_t first, int64_t end, int64_t width, bs_sinusoids kind);

/* The [2 * max_distance + 1] bucket of each offset from a query to a key, for bs_attention. */
bs_operand bs_relative_buckets(bs_builder *builder, int buckets, int max_distance, bool causal);

#endif
