/* An encoder or a decoder: embeddings, blocks, and a final norm. */
#ifndef BS_MODELS_STACK_H
#define BS_MODELS_STACK_H

#include "models/embedding.h"
#include "models/experts.h"
#include "models/rotary.h"

/* Where a sub-layer f has its norms, by their names. Any may be NULL.
 *
 *   x = after_sum(x + dropout(after(f(before(x))))) */
typedef struct {
    const char *before, *after, *after_sum;
    bool skips_dropout;
} bs_sublayer;

/* How one block differs from the others of its stack. */
typedef struct {
    bool windowed;    /* its attention has the rules' sliding window */
    bool unrotated;   /* it has no rotary embedding */
    bool has_experts; /* in place of the MLP */
} bs_block_traits;

typedef struct bs_stack bs_stack;

/* A forward pass through the block `index`, whose unit has begun. It may change `stack`, which is a
 * copy, to hand something on to later blocks. */
typedef bs_operand bs_block_builder(bs_builder *builder, bs_stack *stack, int index, bs_operand x);

struct bs_stack {
    const char *name; /* such as "model.decoder", or ""; the other names are relative to it */
    int64_t hidden_size;
    bs_embedding_layer embedding;
    bs_rotary_table rotary, window_rotary; /* windowed blocks take the second, if there is one */

    const char *blocks; /* the block `index` is "<name>.<blocks>.<index>" */
    int64_t block_count;
    bs_block_traits traits[BS_MAX_LAYERS];
    bs_block_builder *build_block; /* NULL stands for bs_build_block */

    bs_norm_layer norm; /* every norm of the stack */
    bs_attention_layer attention, cross_attention;
    bs_mlp_layer mlp;
    bs_experts_layer experts;
    bs_sublayer around_attention, around_cross_attention, around_mlp;
    const char *mlp_unit;    /* the module after which the MLP sub-layer's unit is named */
    double residual_dropout; /* on each sub-layer's output */
    bool scales_residual;    /* that output is multiplied by `residual_scale` */
    double residual_scale;

    const char *final_norm;       /* may be NULL */
    const char *final_projection; /* a linear layer back to the embedding's size, or NULL */
    bs_dropout_layer final_dropout;

    /* A module that holds no weight but that a device map may name, and the unit that it runs with.
     * Both may be NULL. */
    const char *weightless, *weightless_unit;

    /* These are set for `build_block` while the graph is built. */
    const bs_config *config; /* for the family's own fields, which its reader has checked */
    bs_operand encoded;      /* the encoder's output, in a decoder that has one */
};

bs_operand bs_build_stack(bs_builder *builder, bs_stack stack, bs_side side);

/* The usual block: self-attention, cross-attention if there is an encoder, and an MLP or experts.
 */
bs_block_builder bs_build_block;

/* Adds a sub-layer's output, after the residual dropout, to the residual stream `x`. */
bs_operand bs_add_residual(bs_builder *builder, const bs_stack *stack, bs_operand x,
                           bs_operand output);

#endif
