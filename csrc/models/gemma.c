/* Gemma: Llama with scaled embeddings, norms that multiply by 1 + weight, and a gated GELU. */
#include "models/gemma.h"

#include <math.h>
#include <string.h>

void bs_read_gemma_base(bs_model *model, bs_config *config, bs_rotary_form rotary) {
    bs_config_fill(config, BS_FIELDS(BS_INTEGER("vocab_size", 256000), BS_INTEGER("head_dim", 256),
                                     BS_INTEGER("max_position_embeddings", 8192),
                                     BS_TEXT("hidden_act", "gelu_pytorch_tanh"),
                                     BS_FLAG("tie_word_embeddings", true)));
    bs_config_fill_absent(config,
                          BS_FIELDS(BS_INTEGER("pad_token_id", 0), BS_INTEGER("eos_token_id", 1),
                                    BS_INTEGER("bos_token_id", 2)));
    bs_config_refuse(config, "use_bidirectional_attention");
    bs_read_llama_base(model, config, rotary);
    bs_read_attention_bias(model);

    bs_stack *stack = &model->decoder;
    stack->embedding.scale = sqrt((double)stack->hidden_size);
    stack->embedding.rounds_scale = true;
    stack->norm.weight_offset = 1;
    stack->mlp.may_overflow = true; /* these models were trained in bfloat16, and use its range */
    bs_add_init_rule(model, "*norm.weight", 0, 0);
}

static void read_gemma(bs_model *model, bs_config *config) {
    bs_config_fill(config, BS_FIELDS(BS_INTEGER("hidden_size", 3072),
                                     BS_INTEGER("intermediate_size", 24576),
                                     BS_INTEGER("num_hidden_layers", 28),
                                     BS_INTEGER("num_attention_heads", 16),
                                     BS_INTEGER("num_key_value_heads", 16)));
    /* The first published configs say "gelu", but mean its tanh form. */
    const bs_field activation = bs_config_get(config, "hidden_act");
    if (activation.kind == BS_FIELD_TEXT && strcmp(activation.text, "gelu") == 0)
        bs_config_set(config, BS_TEXT("hidden_act", "gelu_pytorch_tanh"));
    bs_read_gemma_base(model, config, (bs_rotary_form){0});
}

const bs_family bs_gemma_family = {
    .model_type = "gemma",
    .class_stem = "Gemma",
    .class_endings = BS_DECODER_CLASSES,
    .read = read_gemma,
};
