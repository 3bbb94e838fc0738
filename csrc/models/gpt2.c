/* GPT-2: learnt positions, a layer norm before each sub-layer, and a fused Q, K and V. */
#include <math.h>

#include "models/family.h"

static bs_operand build_block(bs_builder *builder, bs_stack *stack, int index, bs_operand x) {
    const double scale = stack->attention.scale;
    if (bs_field_is_set(bs_config_get(stack->config, "scale_attn_by_inverse_layer_idx")))
        stack->attention.scale /= index + 1;
    x = bs_build_block(builder, stack, index, x);
    stack->attention.scale = scale;
    return x;
}

static void read_gpt2(bs_model *model, bs_config *config) {
    bs_config_alias(config, "hidden_size", "n_embd");
    bs_config_alias(config, "num_attention_heads", "n_head");
    bs_config_alias(config, "num_hidden_layers", "n_layer");
    bs_config_alias(config, "max_position_embeddings", "n_positions");
    bs_config_fill_absent(
        config, BS_FIELDS(BS_INTEGER("bos_token_id", 50256), BS_INTEGER("eos_token_id", 50256)));
    bs_config_refuse(config, "add_cross_attention");
    model->refuses_token_types = true;

    model->rules.vocabulary = bs_config_size(config, "vocab_size", 50257, BS_MAX_VOCABULARY);
    model->rules.positions = bs_config_size(config, "n_positions", 1024, BS_MAX_VOCABULARY);
    model->positions = (double)model->rules.positions;
    const int64_t hidden_size = bs_config_size(config, "n_embd", 768, BS_MAX_WIDTH);
    const int64_t heads = bs_config_size(config, "n_head", 12, BS_MAX_HEADS);
    bs_config_check_divides(config, "n_head", "n_embd");
    const bool scaled = bs_config_flag(config, "scale_attn_weights", true);
    bs_config_flag(config, "scale_attn_by_inverse_layer_idx", false);

    model->decoder = (bs_stack){
        .name = "transformer",
        .hidden_size = hidden_size,
        .embedding = {.tokens = "wte",
                      .scale = 1,
                      .padding_id = -1,
                      .positions = "wpe",
                      .sum = "drop",
                      .dropout = {true, bs_config_rate(config, "embd_pdrop", 0.1)}},
        .blocks = "h",
        .block_count = bs_config_size(config, "n_layer", 12, BS_MAX_LAYERS),
        .build_block = build_block,
        .norm = {.kind = BS_LAYER_NORM,
                 .epsilon = bs_config_number(config, "layer_norm_epsilon", 1e-5)},
        .attention = {.module = "attn.",
                      .query = "c_attn",
                      .output = "c_proj",
                      .heads = heads,
                      .key_heads = heads,
                      .head_size = hidden_size / heads,
                      .qkv_bias = true,
                      .output_bias = true,
                      .scale = scaled ? sqrt((double)heads / (double)hidden_size) : 1,
                      .dropout = bs_config_rate(config, "attn_pdrop", 0.1)},
        .mlp = {.module = "mlp.",
                .up = "c_fc",
                .down = "c_proj",
                .size = bs_config_size(config, "n_inner", 4 * hidden_size, BS_MAX_WIDTH),
                .activation = bs_config_activation(config, "activation_function", "gelu_new"),
                .biased = true},
        .around_attention.before = "ln_1",
        .around_mlp.before = "ln_2",
        .mlp_unit = "mlp",
        .residual_dropout = bs_config_rate(config, "resid_pdrop", 0.1),
        .final_norm = "ln_f",
    };

    model->checkpoint = (bs_checkpoint_layout){
        .prefix = "transformer.",
        .junk = {"*.attn.bias", "*.attn.masked_bias"}, /* a causal mask, and its filler */
        .transposed = {"*.c_attn.weight", "*.c_proj.weight", "*.c_fc.weight"},
        .lora_targets = {"c_attn"},
    };
    bs_read_decoder_head(model, true, "classifier");

    const double deviation = bs_config_number(config, "initializer_range", 0.02);
    bs_add_usual_init_rules(model, deviation);
    bs_add_init_rule(model, "*.ln_*.weight", 1, 0);
    /* The more sub-layers add to the residual stream, the smaller each one starts. */
    const double sublayers = 2 * (double)model->decoder.block_count;
    bs_add_init_rule(model, "*.c_proj.weight", 0, deviation * pow(sublayers, -0.5));
}

const bs_family bs_gpt2_family = {
    .model_type = "gpt2",
    .class_stem = "GPT2",
    .class_endings = {[BS_CAUSAL_LM] = "LMHeadModel",
                      [BS_TOKEN_CLASSIFICATION] = "ForTokenClassification",
                      [BS_SEQUENCE_CLASSIFICATION] = "ForSequenceClassification"},
    .read = read_gpt2,
};
