/* A mixture of experts: a router sends each token to a few of many gated MLPs. */
#ifndef BS_MODELS_EXPERTS_H
#define BS_MODELS_EXPERTS_H

#include "graph/builder.h"

/* The numbers of experts are in bs_batch_rules. */
typedef struct {
    int64_t size; /* of each expert's MLP */
    bs_activation activation;
    bool normalizes; /* a token's gates are rescaled to sum to 1 */
} bs_experts_layer;

/* The weights are "mlp.gate.weight", "mlp.experts.gate_up_proj" and "mlp.experts.down_proj". */
bs_operand bs_build_experts(bs_builder *builder, const bs_experts_layer *layer, bs_operand x);

#endif
