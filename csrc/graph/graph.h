/* A model's description: its forward ops, its parameters, and the units that can be placed. It
 * holds no weights, and does not change once it is built (see graph/builder.h). */
#ifndef BS_GRAPH_GRAPH_H
#define BS_GRAPH_GRAPH_H

#include "graph/list.h"
#include "graph/split.h"

enum { BS_NAME_BYTES = 128 };

typedef enum {
    BS_UNIT_BLOCK,
    BS_UNIT_MLP, /* a block's MLP sub-layer; the unit before it has the rest of the block */
    BS_UNIT_HEAD,
    BS_UNIT_HEAD_PART,  /* it has no ops: see graph/shared_head.h */
    BS_UNIT_EMBEDDING,  /* reads no activation, so it may run in any earlier stage */
    BS_UNIT_PRE_BLOCK,  /* goes with the next unit, as the embeddings' norm does */
    BS_UNIT_POST_BLOCK, /* goes with the previous unit, as a final norm does */
} bs_unit_kind;

enum { BS_HEAD_PARTS = BS_EIGHTHS - 1 };

/* A unit of placement: consecutive ops that are always on one device. It has the name of its
 * transformers module. */
typedef struct {
    char name[BS_NAME_BYTES];
    bs_unit_kind kind;
} bs_unit;

static inline bool bs_is_in_block(bs_unit_kind kind) {
    return kind == BS_UNIT_BLOCK || kind == BS_UNIT_MLP;
}

/* What a parameter is used for. BS_USE_OTHER keeps its own type, which for a weight is float32. The
 * other kinds are the large parameters, which are stored in the model's dtype or quantized. */
typedef enum {
    BS_USE_OTHER,
    BS_USE_EMBEDDING,  /* token or position embeddings, and a head that is tied to them */
    BS_USE_PROJECTION, /* a linear layer before the head */
    BS_USE_EXPERTS,    /* the stacked matrices of a mixture's experts */
    BS_USE_HEAD,
} bs_parameter_use;

/* One matrix in device memory. It is a stack of checkpoint weights, so that Q, K and V are one
 * GEMM; or it is a constant table that the builder computed. */
typedef struct {
    int64_t rows, width;
    int64_t rank_rows, rank_width; /* what each tensor-parallel rank holds, and its ops read */
    bs_dtype dtype;
    void *constant; /* owned; NULL for what comes from a checkpoint */
    int first_weight, weight_count;
    bs_parameter_use use;
    bool is_offloaded; /* it stays on the host, and is prefetched each time its unit runs */
} bs_parameter;

/* One tensor of a checkpoint: rows [first_row, first_row + rows) of a parameter. */
typedef struct {
    char name[BS_NAME_BYTES];
    int parameter;
    int64_t first_row, rows;
    int64_t experts; /* if this is not 0, its shape is [experts, rows / experts, width] */
    bool is_vector;  /* its shape is [rows]; the parameter is one column, which ops read as a row */
    bool frozen;     /* it gets no gradient */
    bs_split split;
} bs_weight;

/* What a step can return. */
typedef enum {
    BS_RESULT_LOSSES,
    BS_RESULT_LOGITS,
    BS_RESULT_HIDDEN,
    BS_RESULT_ENCODER_HIDDEN,
    BS_RESULT_STATES, /* one for each block: its input */
    BS_RESULT_ENCODER_STATES,
    BS_RESULT_ROUTER_LOGITS, /* one for each block that has experts */
    BS_RESULT_KIND_COUNT
} bs_result_kind;

typedef struct {
    bs_result_kind kind;
    int value;
} bs_result;

/* How a token's position is found, if the batch gives none. */
typedef enum {
    BS_COUNT_COLUMNS,  /* it is the token's column in the padded batch */
    BS_COUNT_UNMASKED, /* it counts the unmasked tokens before it; a masked token is at -1 */
    BS_COUNT_NON_PAD,  /* likewise, but the tokens with `pad_id` are those that do not count */
} bs_position_rule;

/* Which token of a row a sequence classifier reads. */
typedef enum {
    BS_NO_POOLING,
    BS_POOL_FIRST,
    BS_POOL_LAST,     /* the last whose id is not `pad_id` */
    BS_POOL_LAST_EOS, /* the target's token in the column of the source's last `eos_id` */
} bs_pooling;

/* How the model interprets a batch. A model with one stack has only the target side. */
typedef struct {
    int64_t vocabulary;        /* ids are below this */
    int64_t source_vocabulary; /* unless they are the source's, and this is not 0 */
    int64_t classes;           /* labels are below this; 0 if there is no loss */
    /* Token types and languages are below these. The model reads neither if its count is 0. */
    int64_t token_types, languages;
    bool adds_only_given; /* a batch without them adds no embedding, rather than row 0 */
    int pad_id, eos_id;   /* for the rules that name them; -1 if there is none */

    bs_position_rule position_rule;
    int64_t positions;   /* positions are below this; 0 if they are not limited */
    int position_offset; /* added to each position to give its embedding row */
    bool is_given_rows;  /* the batch's own positions have that offset already */
    /* A batch with a position of at least this takes the long rotary frequencies; 0 if none does.
     */
    int64_t short_positions;
    int64_t window; /* of the layers that have a sliding window; 0 if none has */

    bool has_source;
    bool causal;              /* on the target side */
    bool masked_row_sees_all; /* see BS_OP_ATTENTION */
    bool shifts_labels;       /* each position is scored against the next one's label */
    bs_pooling pooling;

    /* Of a mixture. The balancing loss is a part of every loss if the config `balances`. */
    int experts, active_experts;
    double balance_weight;
    bool balances;
} bs_batch_rules;

/* The side that has the labels and the logits. */
static inline bs_side bs_label_side(const bs_batch_rules *rules) {
    return rules->pooling == BS_NO_POOLING ? BS_TARGET : BS_POOLED;
}

static inline int64_t bs_side_vocabulary(const bs_batch_rules *rules, bs_side side) {
    return side == BS_SOURCE && rules->source_vocabulary ? rules->source_vocabulary
                                                         : rules->vocabulary;
}

/* ZeRO's stages. Each stage also shards what the earlier stages shard. */
typedef enum { BS_SHARDS_NOTHING, BS_SHARDS_STATE, BS_SHARDS_GRADIENTS, BS_SHARDS_WEIGHTS } bs_zero;

typedef struct {
    bs_dtype dtype;        /* of the large parameters, and of activations where the device allows */
    bool recomputes;       /* blocks keep only their inputs for the backward pass */
    bool offloads_state;   /* master weights, optimizer state and the update are on the host */
    bool offloads_weights; /* offloads the frozen large parameters, or all if none is frozen */
    int tensor_parallel;   /* the ranks that share each unit, and run the same ops; at least 1 */
    int data_count;        /* data-parallel replicas of the pipeline; at least 1 */
    bs_zero zero;          /* what the replicas shard; nothing, if there is only one */
    bool shards_whole;     /* shards are whole tensors, as Adafactor's statistics need */
    /* Turns off the overflow protection of graph/precision.h, to show that it is needed. */
    bool half_precision_residual;
} bs_graph_options;

typedef struct {
    bs_op_list list;
    BS_LIST(bs_unit) units; /* in running order */
    BS_LIST(bs_parameter) parameters;
    BS_LIST(bs_weight) weights;
    BS_LIST(bs_result) results; /* no value is there twice */
    bs_batch_rules rules;
    bs_graph_options options;
} bs_graph;

/* The unit that `unit` runs as part of. An MLP unit joins its block unless the two are on different
 * devices, and always joins it if `unit_device` is NULL. */
static inline int bs_joined_unit(const bs_graph *graph, const int *unit_device, int unit) {
    const bool is_mlp = graph->units.items[unit].kind == BS_UNIT_MLP;
    return unit - (is_mlp && (!unit_device || unit_device[unit] == unit_device[unit - 1]));
}

/* The bytes that one device holds of a parameter, before any ZeRO sharding. */
int64_t bs_parameter_bytes(const bs_parameter *parameter);

/* Whether a parameter has to be brought to its device each time that its unit runs. */
static inline bool bs_is_prefetched(const bs_graph *graph, int parameter) {
    const bs_parameter *own = &graph->parameters.items[parameter];
    return own->is_offloaded || (graph->options.zero == BS_SHARDS_WEIGHTS && !own->constant);
}

/* Only ops look inside a quantized row. Buffers, shards and copies take its bytes for float32
 * elements, and these three functions describe a parameter as they see it. */
bs_dtype bs_stored_dtype(const bs_parameter *parameter);
int64_t bs_stored_width(const bs_parameter *parameter);
int64_t bs_weight_elements(const bs_graph *graph, const bs_weight *weight);

/* How many of a parameter's elements are not frozen. */
int64_t bs_trained_elements(const bs_graph *graph, int parameter);

/* The parameter that one of an op's operands is, or is the gradient of; otherwise -1. */
int bs_op_parameter(const bs_op_list *list, const bs_op *op, int operand);

/* NULL is allowed. */
void bs_graph_free(bs_graph *graph);

#endif
