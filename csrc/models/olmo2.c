/* OLMo 2: Llama with its norms on the sub-layers' outputs, and on the whole of Q and of K. */
#include "models/llama.h"

static void read_olmo2(bs_model *model, bs_config *config) {
    bs_config_fill(config,
                   BS_FIELDS(BS_INTEGER("vocab_size", 50304), BS_REAL("rms_norm_eps", 1e-5)));
    bs_config_fill_absent(
        config, BS_FIELDS(BS_INTEGER("pad_token_id", 1), BS_INTEGER("eos_token_id", 50279)));
    bs_read_llama_base(model, config, (bs_rotary_form){0});
    bs_read_attention_bias(model);

    bs_stack *stack = &model->decoder;
    stack->attention.qk_norm = BS_NORM_ALL_HEADS;
    stack->around_attention = (bs_sublayer){.after = "post_attention_layernorm"};
    stack->around_mlp = (bs_sublayer){.after = "post_feedforward_layernorm"};
}

const bs_family bs_olmo2_family = {
    .model_type = "olmo2",
    .class_stem = "Olmo2",
    .class_endings = {[BS_CAUSAL_LM] = "ForCausalLM",
                      [BS_SEQUENCE_CLASSIFICATION] = "ForSequenceClassification"},
    .read = read_olmo2,
};
