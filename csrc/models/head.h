/* What follows the last stack: pooling, a hidden layer, the logits and their loss. */
#ifndef BS_MODELS_HEAD_H
#define BS_MODELS_HEAD_H

#include "models/layers.h"

/* norm(activation(dense(dropout(x)))). The names are whole modules' names. */
typedef struct {
    const char *dense; /* NULL if the head has no hidden layer */
    bs_dropout_layer dropout;
    bs_activation activation;
    const char *norm; /* may be NULL */
} bs_head_transform;

/* The logits are cap(scale * name(dropout(transform(x))) + bias). If the rules pool, x has only the
 * pooled tokens. */
typedef struct {
    const char *name;
    int64_t classes;
    double scale, cap; /* a cap of 0 is none */
    bs_head_transform transform;
    bs_dropout_layer dropout;
    bool biased;
    const char *bias_alias;  /* the name that a tied head keeps its bias under, or NULL */
    const char *bias_buffer; /* the full name of a bias that is saved but never trained, or NULL */
} bs_head_layer;

void bs_build_head(bs_builder *builder, const bs_head_layer *layer, const bs_norm_layer *norm,
                   bs_operand x);

#endif
