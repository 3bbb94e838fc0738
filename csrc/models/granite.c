/* Granite: Llama with multipliers on the embeddings, the scores, the sub-layers and the logits. */
#include "models/llama.h"

static void read_granite(bs_model *model, bs_config *config) {
    bs_config_fill_absent(config,
                          BS_FIELDS(BS_INTEGER("bos_token_id", 1), BS_INTEGER("eos_token_id", 2)));
    bs_read_llama_base(model, config, (bs_rotary_form){0});
    bs_read_attention_bias(model);

    bs_stack *stack = &model->decoder;
    stack->mlp.biased = bs_config_option(config, "mlp_bias");
    stack->embedding.scale = bs_config_number(config, "embedding_multiplier", 1);
    stack->attention.scale = bs_config_divisor(config, "attention_multiplier", 1);
    stack->residual_scale = bs_config_number(config, "residual_multiplier", 1);
    stack->scales_residual = stack->residual_scale != 1;
    model->head.scale = 1 / bs_config_divisor(config, "logits_scaling", 1);
}

const bs_family bs_granite_family = {
    .model_type = "granite",
    .class_stem = "Granite",
    .class_endings = {[BS_CAUSAL_LM] = "ForCausalLM"},
    .read = read_granite,
};
