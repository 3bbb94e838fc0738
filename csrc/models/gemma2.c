/* Gemma 2: Gemma with a norm after each sub-layer too, caps on the scores and the logits, and a
 * sliding window in every other block. */
#include <math.h>

#include "models/gemma.h"

/* A cap that is null is none. */
static double read_cap(bs_config *config, const char *key) {
    return bs_field_is_given(bs_config_get(config, key)) ? bs_config_divisor(config, key, 1) : 0;
}

void bs_read_gemma2_base(bs_model *model, bs_config *config, bs_rotary_form rotary,
                         int64_t period) {
    bs_config_fill(
        config,
        BS_FIELDS(BS_INTEGER("query_pre_attn_scalar", 256), BS_INTEGER("hidden_size", 2304),
                  BS_INTEGER("intermediate_size", 9216), BS_INTEGER("num_hidden_layers", 26),
                  BS_INTEGER("num_attention_heads", 8), BS_INTEGER("num_key_value_heads", 4),
                  BS_TEXT("hidden_activation", "gelu_pytorch_tanh")));
    bs_config_fill_absent(config, BS_FIELDS(BS_INTEGER("sliding_window", 4096)));
    bs_config_activation(config, "hidden_activation", "");
    bs_config_alias(config, "hidden_activation", "hidden_act");
    bs_read_gemma_base(model, config, rotary);

    bs_stack *stack = &model->decoder;
    stack->around_attention.after = "post_attention_layernorm";
    stack->around_mlp =
        (bs_sublayer){.before = "pre_feedforward_layernorm", .after = "post_feedforward_layernorm"};
    stack->attention.scale = 1 / sqrt(bs_config_divisor(config, "query_pre_attn_scalar", 256));
    for (int64_t i = 0; i < stack->block_count; i++)
        stack->traits[i].windowed = (i + 1) % period != 0;
    bs_read_layer_types(model);
    if (model->task == BS_CAUSAL_LM) model->head.cap = read_cap(config, "final_logit_softcapping");
}

static void read_gemma2(bs_model *model, bs_config *config) {
    bs_config_fill_absent(config, BS_FIELDS(BS_REAL("attn_logit_softcapping", 50.0),
                                            BS_REAL("final_logit_softcapping", 30.0)));
    bs_read_gemma2_base(model, config, (bs_rotary_form){0}, 2);
    model->decoder.attention.cap = read_cap(config, "attn_logit_softcapping");
}

const bs_family bs_gemma2_family = {
    .model_type = "gemma2",
    .class_stem = "Gemma2",
    .class_endings = BS_DECODER_CLASSES,
    .read = read_gemma2,
};
