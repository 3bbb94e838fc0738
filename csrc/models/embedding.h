/* A stack's input: the sum of the embeddings of its tokens and of what else is known about them. */
#ifndef BS_MODELS_EMBEDDING_H
#define BS_MODELS_EMBEDDING_H

#include "models/layers.h"

typedef enum {
    BS_LEARNT_POSITIONS,
    BS_STORED_POSITIONS,   /* a weight that is never trained */
    BS_COMPUTED_POSITIONS, /* BS_SINUSOIDS_TO_THE_END, which no checkpoint holds */
} bs_position_table;

/* The names are modules' names, relative to the stack's. All but `tokens` may be NULL. The numbers
 * of rows are in bs_batch_rules. */
typedef struct {
    const char *tokens;
    double scale;      /* of the token embeddings */
    bool rounds_scale; /* to the weights' type */
    int padding_id;    /* the row that gets no gradient, or -1 */
    /* A linear layer from token embeddings of another size to the hidden size. */
    const char *projection;
    int64_t size;

    const char *positions;
    bs_position_table position_table;
    /* If the rules have token types but this is NULL, the token embedding has their rows. */
    const char *token_types;
    const char *languages;

    const char *sum; /* the unit that adds them up; without it, that of `positions` does */
    bool normed;     /* that unit is a norm, which follows the sum */
    bs_dropout_layer dropout;
} bs_embedding_layer;

/* What an embedding takes from its stack. */
typedef struct {
    const char *name;
    int64_t hidden_size;
    const bs_norm_layer *norm;
    bs_side side;
} bs_embedding_place;

bs_operand bs_build_embedding(bs_builder *builder, const bs_embedding_layer *layer,
                              bs_embedding_place place);

#endif
