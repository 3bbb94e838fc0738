/* An op list: values, and the ops that set and read them, in running order.
 *
 * Each value is set by exactly one op, except for parameters' gradients and caches. But an op
 * that `adds` or `fills` may follow the op that set its output, before anything reads it. */
#ifndef BS_GRAPH_LIST_H
#define BS_GRAPH_LIST_H

#include "base/heap.h"
#include "base/text.h"
#include "graph/ops.h"

/* The streams of packed tokens. A value has one row for each token of its side. In generation, the
 * target is each sequence's new tokens, the history is all of the sequence's tokens so far, and the
 * window is those that a sliding window still sees. The pooled side has the one token of each
 * sequence that a classifier reads. */
typedef enum { BS_SOURCE, BS_TARGET, BS_HISTORY, BS_WINDOW, BS_POOLED, BS_SIDE_COUNT } bs_side;

/* BS_WEIGHTS has the ops that compute only weight gradients, if the schedule defers them. */
typedef enum { BS_FORWARD, BS_BACKWARD, BS_WEIGHTS, BS_PHASE_COUNT } bs_phase;

/* The columns that a batch supplies. Each column that an embedding looks up is followed by its
 * order: the token indices, sorted by that column. */
typedef enum {
    BS_INPUT_IDS,
    BS_INPUT_ID_ORDER,
    BS_INPUT_POSITIONS,
    BS_INPUT_POSITION_ORDER,
    BS_INPUT_TOKEN_TYPES,
    BS_INPUT_TOKEN_TYPE_ORDER,
    BS_INPUT_LANGUAGES,
    BS_INPUT_LANGUAGE_ORDER,
    BS_INPUT_LABELS,
    BS_INPUT_LABEL_WEIGHTS,
    BS_INPUT_TARGETS,     /* a float for each class */
    BS_INPUT_CACHE_ROWS,  /* where each token's keys and values are kept */
    BS_INPUT_WINDOW_ROWS, /* the same in a windowed layer's cache, or -1 if they are not needed */
    BS_INPUT_POOLED_ROWS, /* the token's index on the other of the target and pooled sides, or -1 */
    BS_INPUT_BALANCE,     /* BS_OP_ROUTE_BACKWARD's; it has a row for each expert, not each token */
    BS_INPUT_COUNT
} bs_input;

typedef enum {
    BS_ROLE_ACTIVATION, /* set by an op */
    BS_ROLE_INPUT,      /* `index` is a bs_input */
    BS_ROLE_PARAMETER,  /* `index` is the parameter */
    BS_ROLE_GRADIENT,   /* of parameter `index` */
    BS_ROLE_CACHE,      /* key/value cache `index`, whose rows are not known until it runs */
} bs_role;

typedef struct {
    bs_role role;
    int index;
    bs_side side; /* activations and inputs */
    int64_t rows; /* if they do not depend on the tokens, as a parameter's do not; otherwise 0 */
    int repeats; /* the rows for each token, if there is one for each of its experts; otherwise 0 */
    int64_t width;
    bs_dtype dtype;
    int64_t first;     /* a gradient's offset among its parameter's trained elements */
    bool may_overflow; /* an activation that can exceed float16's range */
} bs_value;

/* How many rows a value has in a micro-batch with `tokens` tokens on its side. */
static inline int64_t bs_value_rows(const bs_value *value, int64_t tokens) {
    return value->rows ? value->rows : tokens * (value->repeats ? value->repeats : 1);
}

/* Columns [column, column + width) of a value. Values count from 1, so all zeros means absent. */
typedef struct {
    int value;
    int64_t column, width;
} bs_operand;

/* Some of a micro-batch's tokens, in eighths. A count of 0 stands for all of them. */
enum { BS_EIGHTHS = 8 };
typedef struct {
    int first, count;
} bs_eighths;

typedef struct {
    bs_op_kind kind;
    bs_op_settings settings;
    bs_operand out[BS_MAX_OUTPUTS], in[BS_MAX_INPUTS];
    int unit; /* the part of the model that it belongs to */
    bs_phase phase;
    bs_side side, key_side;
    bs_eighths rows; /* the tokens that it works on; its outputs' other rows are not set */
    bool fills;      /* it sets those rows of a value that an earlier op created */
    bool is_adapter; /* it adds an adapter's term, which a request may leave out */
    /* On tensor-parallel rank r, an EMBED has the r-th run of ids, and a CONVERT reads the r-th run
     * of columns. Each run is as long as the first input. */
    bool depends_on_rank;
} bs_op;

/* Outputs, then inputs, for passes that treat them alike. */
static inline bs_operand bs_op_operand(const bs_op *op, int index) {
    return index < BS_MAX_OUTPUTS ? op->out[index] : op->in[index - BS_MAX_OUTPUTS];
}

static inline bool bs_op_is_loss(const bs_op *op) {
    return op->kind == BS_OP_CROSS_ENTROPY || op->kind == BS_OP_TARGET_LOSS ||
           op->kind == BS_OP_HEAD_LOSS;
}

static inline bool bs_op_is_weight_gemm(const bs_op *op) {
    return op->kind == BS_OP_LINEAR_BACKWARD_WEIGHT ||
           op->kind == BS_OP_GROUPED_LINEAR_BACKWARD_WEIGHT;
}

/* Whether `flags`, which has an entry for each value, is set for any of the op's outputs. */
static inline bool bs_op_sets_any(const bs_op *op, const bool *flags) {
    for (int i = 0; i < BS_MAX_OUTPUTS; i++)
        if (op->out[i].value && flags[op->out[i].value]) return true;
    return false;
}

/* Whether an output begins its value's life. Otherwise it adds to the value, or fills later
 * columns or rows. */
static inline bool bs_op_creates(const bs_op *op, int output) {
    return op->out[output].column == 0 && !op->settings.adds && !op->fills;
}

/* Zero-initialise it. The first failure to append is kept in `status`, and later appends do
 * nothing, so that builders and passes check once, at their end. */
typedef struct {
    BS_LIST(bs_value) values; /* item 0 is a placeholder */
    BS_LIST(bs_op) ops;
    bs_status status;
} bs_op_list;

/* Returns the whole of the new value, or an absent operand after a failure. */
bs_operand bs_op_list_add_value(bs_op_list *list, bs_value value);

/* A new float32 activation. */
bs_operand bs_op_list_add_activation(bs_op_list *list, bs_side side, int64_t width);

/* One of the batch's columns. */
bs_operand bs_op_list_add_input(bs_op_list *list, bs_side side, bs_input column);

/* Appends an op that converts the whole of an activation, in the unit and phase of `reader`. */
bs_operand bs_op_list_convert(bs_op_list *list, bs_operand x, bs_dtype dtype, const bs_op *reader);

void bs_op_list_add_op(bs_op_list *list, const bs_op *op);

/* Empties the list of ops, for a pass that writes them again. The caller frees the result. */
bs_op *bs_op_list_take_ops(bs_op_list *list, int *count);

/* The value behind an operand; the placeholder if it is absent. */
static inline bs_value bs_op_list_value(const bs_op_list *list, bs_operand operand) {
    return operand.value ? list->values.items[operand.value] : (bs_value){.role = BS_ROLE_INPUT};
}

/* One line, such as "v7 = linear(v6, w3)". */
void bs_op_format(bs_text *text, const bs_op_list *list, const bs_op *op);

void bs_op_list_free(bs_op_list *list);

#endif
