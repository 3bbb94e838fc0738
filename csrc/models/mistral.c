/* Mistral: Llama with a sliding window, and never a bias. */
#include "models/llama.h"

static void read_mistral(bs_model *model, bs_config *config) {
    bs_config_fill(config, BS_FIELDS(BS_INTEGER("intermediate_size", 14336),
                                     BS_INTEGER("max_position_embeddings", 131072)));
    bs_config_fill_absent(
        config, BS_FIELDS(BS_INTEGER("num_key_value_heads", 8), BS_INTEGER("sliding_window", 4096),
                          BS_INTEGER("bos_token_id", 1), BS_INTEGER("eos_token_id", 2)));
    bs_read_llama_base(model, config, (bs_rotary_form){0});
    bs_window_blocks_from(model, 0);
    bs_read_layer_types(model);
}

const bs_family bs_mistral_family = {
    .model_type = "mistral",
    .class_stem = "Mistral",
    .class_endings = BS_DECODER_CLASSES,
    .read = read_mistral,
};
