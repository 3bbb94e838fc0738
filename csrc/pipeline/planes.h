/* A spread's weights, gradients and optimizer state: allocating, reading, writing and moving them.
 * Every call has finished on the devices when it returns. */
#ifndef BS_PIPELINE_PLANES_H
#define BS_PIPELINE_PLANES_H

#include "pipeline/spread.h"

static inline bool bs_plane_exists(const bs_spread *spread, int plane) {
    return plane >= 0 && plane < spread->planes.count && spread->planes.items[plane].buffers;
}

/* Allocates a plane, unless it exists. Weights hold anything until they are written, but for the
 * graph's constants; other planes start as zeros. After a failure the plane does not exist. */
bs_status bs_plane_allocate(bs_spread *spread, int plane);

/* The same for a new plane of optimizer state, whose number it returns. */
bs_status bs_plane_add(int *plane, bs_spread *spread);

void bs_plane_free(bs_spread *spread, int plane);

/* One replica's part of a plane. Its data is NULL if the plane has nothing there. */
bs_matrix bs_plane_matrix(const bs_spread *spread, int plane, int replica);
bs_place bs_plane_place(const bs_spread *spread, int plane, int replica);

/* Sets `count` elements of a weight from `first` on, in every copy, from host memory. */
bs_status bs_write_weight(bs_spread *spread, const bs_weight *weight, int64_t first,
                          const float *values, int64_t count);

/* Copies the owner's part of a plane for one whole weight to the host. */
bs_status bs_read_weight(float *values, const bs_spread *spread, int plane,
                         const bs_weight *weight);

/* Gives `to`, which has no planes, all those of `from`, whose gradients have been summed. What
 * stays in the same memory is shared and not copied, so only one of the two may be used afterwards.
 * After a failure that is `from`, which is unchanged. */
bs_status bs_planes_move(bs_spread *to, const bs_spread *from);

#endif
