/* How a model family writes its forward pass: each call appends one op and returns its result.
 *
 * Nothing here needs checking as it goes. After a failure the calls do nothing, and the cause is in
 * `graph->list.status`. */
#ifndef BS_GRAPH_BUILDER_H
#define BS_GRAPH_BUILDER_H

#include "graph/graph.h"

/* The weight `alias` is the same tensor as `target`, which has the name that is kept. */
typedef struct {
    const char *alias, *target;
} bs_tie;

typedef struct {
    bs_graph *graph;
    const bs_tie *ties;
    int tie_count;
    int sites; /* dropout sites so far */
} bs_builder;

/* Starts a unit. The ops and weights that follow belong to it. */
void bs_begin_unit(bs_builder *builder, bs_unit_kind kind, const char *name_format, ...)
    __attribute__((format(printf, 3, 4)));

/* A parameter that stacks the matrices "<unit>.<module><part>.weight", each [rows, width]. `parts`
 * ends with NULL. */
bs_operand bs_stacked_weights(bs_builder *builder, const char *module, const char *const *parts,
                              int64_t rows, int64_t width);

/* The matrix "<unit>.<module>.weight", or "<unit>.weight" for an empty `module`. Weights that are
 * tied give the same parameter. */
bs_operand bs_matrix_weight(bs_builder *builder, const char *module, int64_t rows, int64_t width);

/* Likewise, a vector. */
bs_operand bs_vector_weight(bs_builder *builder, const char *module, int64_t width);

/* A constant int32 column. Fill it in through `*values`, unless that is NULL after a failure. */
bs_operand bs_constant_column(bs_builder *builder, int32_t **values, int64_t rows);

/* Part `index` of `count` equal runs of columns. */
bs_operand bs_columns(bs_operand whole, int index, int count);

/* The ops. graph/ops.h has their formulas; optional operands may be BS_ABSENT. */

#define BS_ABSENT ((bs_operand){0})

bs_operand bs_embed(bs_builder *builder, bs_side side, bs_operand table);

bs_operand bs_linear(bs_builder *builder, bs_operand x, bs_operand weight, double scale);

bs_operand bs_norm(bs_builder *builder, bs_operand x, bs_operand gain, double epsilon);

bs_operand bs_activate(bs_builder *builder, bs_operand x, bs_operand gate, bs_activation activation,
                       double dropout);

bs_operand bs_dropout_add(bs_builder *builder, bs_operand x, bs_operand addend, double dropout);

typedef struct {
    bs_operand q, k, v, bias, buckets;
    int heads;
    bool causal;
    double scale, dropout;
} bs_attention_inputs;

bs_operand bs_attention(bs_builder *builder, bs_attention_inputs inputs);

/* Each token's loss against the batch's labels. */
bs_operand bs_cross_entropy(bs_builder *builder, bs_operand logits);

#endif
