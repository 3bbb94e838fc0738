/* A program: the op list for one kind of call, made from a graph by a few passes. It does not
 * depend on batch sizes. Of the placement, it depends only on which units compute in 16 bits and
 * which units share a device. */
#ifndef BS_GRAPH_PROGRAM_H
#define BS_GRAPH_PROGRAM_H

#include "graph/cache.h"
#include "graph/graph.h"

/* What the logits are scored against: a label, or a float target for each class. */
typedef enum { BS_CROSS_ENTROPY, BS_SQUARED_ERROR, BS_BINARY_CROSS_ENTROPY, BS_LOSS_COUNT } bs_loss;

/* Every member is one byte, so that requests compare as memory. */
typedef struct {
    bool results[BS_RESULT_KIND_COUNT]; /* which are wanted */
    bool dropout;
    bool backward;         /* needs the losses, and excludes every other result */
    bool balances;         /* the gradients include those of the routers' balancing loss */
    bool defers;           /* the weight-gradient GEMMs get their own passes */
    bool in_pairs;         /* any recomputation keeps only every second block's input */
    bool recomputes_cheap; /* see bs_recompute_cheap_values; unless the graph recomputes blocks */
    bool is_long;          /* see `short_positions` in bs_batch_rules */
    bool without_adapters; /* runs the base model; not with `backward` */
    bool lacks_token_types, lacks_languages; /* their embeddings add nothing */
    uint8_t loss;                            /* a bs_loss */
    uint8_t cache;                           /* a bs_cache_use */
} bs_request;

/* Fills in an empty list. Free it with bs_op_list_free, even after a failure.
 * `half_precision_units` says which units compute in 16 bits; NULL means none. With `unit_device`,
 * each op is assigned to its bs_joined_unit, and adjacent ops on one device may be fused. */
bs_status bs_program_make(bs_op_list *program, const bs_graph *graph, const bs_request *request,
                          const bool *half_precision_units, const int *unit_device);

#endif
