/* Qwen2: Llama with biases on Q, K and V, and an optional sliding window in its later blocks. */
#include "models/qwen2.h"

void bs_read_qwen_base(bs_model *model, bs_config *config) {
    bs_config_fill(config, BS_FIELDS(BS_INTEGER("vocab_size", 151936),
                                     BS_INTEGER("intermediate_size", 22016),
                                     BS_INTEGER("max_position_embeddings", 32768)));
    bs_config_fill_absent(config, BS_FIELDS(BS_INTEGER("num_key_value_heads", 32),
                                            BS_INTEGER("sliding_window", 4096)));
    bs_read_llama_base(model, config, (bs_rotary_form){0});
    if (bs_config_option(config, "use_sliding_window")) {
        const double first = bs_config_number(config, "max_window_layers", 28);
        bs_window_blocks_from(model, first < BS_MAX_LAYERS ? (int64_t)first : BS_MAX_LAYERS);
    } else {
        bs_config_set(config, (bs_field){.key = "sliding_window", .kind = BS_FIELD_NULL});
    }
    bs_read_layer_types(model);
}

static void read_qwen2(bs_model *model, bs_config *config) {
    bs_read_qwen_base(model, config);
    model->decoder.attention.qkv_bias = true;
}

const bs_family bs_qwen2_family = {
    .model_type = "qwen2",
    .class_stem = "Qwen2",
    .class_endings = BS_DECODER_CLASSES,
    .read = read_qwen2,
};
