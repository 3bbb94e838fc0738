/* The layout of a windowed layer's cache. Host code and CUDA kernels both compile this file.
 *
 * Each slot (a beam or a sample) writes its new tokens around its own ring of cache rows. The first
 * slot of each prompt has the prompt's last tokens in its ring too. A prompt's slots advance
 * together, so a token is overwritten only when it has left the window of them all. A slot can
 * therefore read the other slots' rings, and beams change their parents without a copy. */
#ifndef BS_GRAPH_RINGS_H
#define BS_GRAPH_RINGS_H

#include "base/random.h"

typedef struct {
    int window; /* 0: no layer has one */
    int slots_per_row;
    int first_size,
        size; /* the rows in the ring of a prompt's first slot, and in each other ring */
} bs_rings;

/* `longest` is the length of a prompt and its `steps` new tokens. */
BS_SHARED_FUNCTION bs_rings bs_rings_make(int window, int slots_per_row, long long longest,
                                          int steps) {
    const bs_rings rings = {window, slots_per_row, longest < window ? (int)longest : window,
                            steps < window ? steps : window};
    return rings;
}

BS_SHARED_FUNCTION long long bs_ring_rows_per_prompt(bs_rings rings) {
    return rings.first_size + (long long)(rings.slots_per_row - 1) * rings.size;
}

/* The cache row of the token that `slot` wrote at `position`. */
BS_SHARED_FUNCTION int bs_ring_row(bs_rings rings, int slot, int position) {
    const int ring = slot % rings.slots_per_row;
    const int first = (int)(slot / rings.slots_per_row * bs_ring_rows_per_prompt(rings));
    if (ring == 0) return first + position % rings.first_size;
    return first + rings.first_size + (ring - 1) * rings.size + position % rings.size;
}

#endif
