/* Llama: rotary positions, grouped keys, a gated MLP, and an RMS norm before each sub-layer. */
#include "models/llama.h"

#include <math.h>

#include "base/sizes.h"

static bs_attention_layer read_attention(bs_config *config, int64_t hidden_size) {
    const int64_t heads = bs_config_size(config, "num_attention_heads", 32, BS_MAX_HEADS);
    const int64_t key_heads = bs_config_size(config, "num_key_value_heads", heads, BS_MAX_HEADS);
    const int64_t head_size = bs_config_size(config, "head_dim", hidden_size / heads, BS_MAX_HEADS);
    bs_config_check_divides(config, "num_key_value_heads", "num_attention_heads");
    return (bs_attention_layer){
        .module = "self_attn.",
        .query = "q_proj",
        .key = "k_proj",
        .value = "v_proj",
        .output = "o_proj",
        .heads = heads,
        .key_heads = key_heads,
        .head_size = head_size,
        .scale = 1 / sqrt((double)head_size),
        .dropout = bs_config_rate(config, "attention_dropout", 0),
    };
}

void bs_read_llama_base(bs_model *model, bs_config *config, bs_rotary_form rotary) {
    model->rules.vocabulary = bs_config_size(config, "vocab_size", 32000, BS_MAX_VOCABULARY);
    const int64_t hidden_size = bs_config_size(config, "hidden_size", 4096, BS_MAX_WIDTH);

    model->decoder = (bs_stack){
        .name = "model",
        .hidden_size = hidden_size,
        .embedding = {.tokens = "embed_tokens",
                      .scale = 1,
                      .padding_id = bs_read_padding_id(model)},
        .blocks = "layers",
        .block_count = bs_config_size(config, "num_hidden_layers", 32, BS_MAX_LAYERS),
        .norm = {.kind = BS_RMS_NORM, .epsilon = bs_config_number(config, "rms_norm_eps", 1e-6)},
        .attention = read_attention(config, hidden_size),
        .mlp = {.module = "mlp.",
                .gate = "gate_proj",
                .up = "up_proj",
                .down = "down_proj",
                .size = bs_config_size(config, "intermediate_size", 11008, BS_MAX_WIDTH),
                .activation = bs_config_activation(config, "hidden_act", "silu")},
        .around_attention.before = "input_layernorm",
        .around_mlp.before = "post_attention_layernorm",
        .mlp_unit = "mlp",
        .final_norm = "norm",
    };
    bs_read_decoder_rotary(model, rotary);

    model->checkpoint = (bs_checkpoint_layout){
        .prefix = "model.",
        .junk = {"*.rotary_emb.inv_freq"},
        .lora_targets = {"q_proj", "v_proj"},
    };
    bs_read_decoder_head(model, false, "score");
    bs_add_usual_init_rules(model, bs_config_number(config, "initializer_range", 0.02));
}

void bs_read_attention_bias(bs_model *model) {
    bs_attention_layer *attention = &model->decoder.attention;
    attention->qkv_bias = attention->output_bias =
        bs_config_option(&model->config, "attention_bias");
}

void bs_window_blocks_from(bs_model *model, int64_t first) {
    for (int64_t i = first; i < model->decoder.block_count; i++)
        model->decoder.traits[i].windowed = true;
}

void bs_read_sliding_window(bs_model *model) {
    bs_config *config = &model->config;
    const bool is_given = bs_field_is_given(bs_config_get(config, "sliding_window"));
    bool is_used = false;
    for (int64_t i = 0; i < model->decoder.block_count; i++)
        is_used |= model->decoder.traits[i].windowed &= is_given;
    /* No sequence is longer than this, and the kernels' sums of indices stay within 32 bits. */
    if (is_used)
        model->rules.window = bs_min(
            bs_config_required_size(config, "sliding_window", BS_MAX_POSITIONS), INT32_MAX / 2);
}

void bs_read_layer_types(bs_model *model) {
    static const char *const types[] = {"full_attention", "sliding_attention", NULL};
    bs_config *config = &model->config;
    bs_stack *stack = &model->decoder;
    const bs_field list = bs_config_get(config, "layer_types");
    if (bs_field_is_given(list) && bs_check_layers(config, list, stack->block_count))
        for (int64_t i = 0; i < stack->block_count; i++)
            stack->traits[i].windowed = bs_check_choice(config, bs_field_item(list, i), types);
    bs_read_sliding_window(model);
}

static void read_llama(bs_model *model, bs_config *config) {
    bs_config_fill_absent(config,
                          BS_FIELDS(BS_INTEGER("bos_token_id", 1), BS_INTEGER("eos_token_id", 2)));
    bs_read_llama_base(model, config, (bs_rotary_form){0});
    bs_read_attention_bias(model);
    model->decoder.mlp.biased = bs_config_option(config, "mlp_bias");
}

const bs_family bs_llama_family = {
    .model_type = "llama",
    .class_stem = "Llama",
    .class_endings = BS_DECODER_CLASSES,
    .read = read_llama,
};
