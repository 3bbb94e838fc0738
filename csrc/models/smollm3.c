/* SmolLM3: Llama in which every fourth block has no rotary embedding, and may have a window. */
#include "models/llama.h"

/* Despite its name, no_rope_layers has a 1 for each block that does rotate. */
static void read_unrotated_blocks(bs_stack *stack, bs_config *config) {
    const int64_t period = bs_config_size(config, "no_rope_layer_interval", 4, BS_MAX_LAYERS);
    const bs_field list = bs_config_get(config, "no_rope_layers");
    const bool is_listed =
        bs_field_is_given(list) && bs_check_layers(config, list, stack->block_count);
    for (int64_t i = 0; i < stack->block_count; i++)
        stack->traits[i].unrotated =
            is_listed ? !bs_check_flag(config, bs_field_item(list, i)) : (i + 1) % period == 0;
}

static void read_smollm3(bs_model *model, bs_config *config) {
    bs_config_fill(config,
                   BS_FIELDS(BS_INTEGER("vocab_size", 128256), BS_INTEGER("hidden_size", 2048),
                             BS_INTEGER("num_hidden_layers", 36),
                             BS_INTEGER("num_attention_heads", 16),
                             BS_INTEGER("max_position_embeddings", 32768),
                             BS_FLAG("tie_word_embeddings", true)));
    bs_config_fill_absent(
        config, BS_FIELDS(BS_INTEGER("num_key_value_heads", 4), BS_INTEGER("pad_token_id", 128004),
                          BS_INTEGER("bos_token_id", 128000), BS_INTEGER("eos_token_id", 128001)));
    bs_read_llama_base(model, config, (bs_rotary_form){.theta = 2e6});
    bs_read_attention_bias(model);

    bs_stack *stack = &model->decoder;
    stack->mlp.biased = bs_config_option(config, "mlp_bias");
    read_unrotated_blocks(stack, config);
    const bool slides = bs_config_option(config, "use_sliding_window");
    for (int64_t i = 0; i < stack->block_count; i++)
        stack->traits[i].windowed = slides && stack->traits[i].unrotated;
    bs_read_layer_types(model);
}

const bs_family bs_smollm3_family = {
    .model_type = "smollm3",
    .class_stem = "SmolLM3",
    .class_endings = BS_DECODER_CLASSES,
    .read = read_smollm3,
};
