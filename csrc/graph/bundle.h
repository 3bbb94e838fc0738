/* A bundle: the parameters that one unit uses, side by side. A weight that is streamed or sharded,
 * and a gradient that is sharded, is whole on a device only while its unit runs, and only here. */
#ifndef BS_GRAPH_BUNDLE_H
#define BS_GRAPH_BUNDLE_H

#include "graph/graph.h"

typedef struct {
    int parameter;
    int64_t weights, gradient; /* where they start, if they are in the bundle */
} bs_bundled;

typedef struct {
    BS_LIST(bs_bundled) parameters;
    int64_t weight_bytes, gradient_bytes;
} bs_bundle;

/* One for each unit, which is empty if that joins another. Free them even after a failure. */
bs_status bs_bundles_make(bs_bundle **bundles, const bs_graph *graph, const int *unit_device);

/* NULL if the unit does not use that parameter. */
const bs_bundled *bs_bundle_find(const bs_bundle *bundle, int parameter);

/* NULL is allowed. */
void bs_bundles_free(bs_bundle *bundles, const bs_graph *graph);

#endif
