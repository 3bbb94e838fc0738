/* The small layers that families are made of. Each declares its weights, under `module` in the
 * current unit, and appends its ops. */
#ifndef BS_MODELS_LAYERS_H
#define BS_MODELS_LAYERS_H

#include "graph/builder.h"

/* The linear layers "<module><part>" as one product, with their results side by side. In a block,
 * each also gets the adapter that its tuning asks for. */
bs_operand bs_project(bs_builder *builder, bs_operand x, const char *module, const bs_part *parts,
                      bool biased);

bs_operand bs_rms_norm(bs_builder *builder, bs_operand x, const char *module, double epsilon);

bs_operand bs_layer_norm(bs_builder *builder, bs_operand x, const char *module, double epsilon);

/* Sets k and v to the halves of a joined projection. */
void bs_split_kv(bs_attention_inputs *inputs, bs_operand kv);

/* Likewise, after `query_width` columns of q. */
void bs_split_qkv(bs_attention_inputs *inputs, bs_operand qkv, int64_t query_width);

/* Offer a block's input, and a stack's output, as hidden states. They return `x`. */
bs_operand bs_offer_state(bs_builder *builder, bs_side side, bs_operand x);
bs_operand bs_offer_last_state(bs_builder *builder, bs_side side, bs_operand x);

/* Ends a model: offers the logits, which a linear op has just made, and their loss. */
void bs_finish_with_loss(bs_builder *builder, bs_operand logits);

#endif
