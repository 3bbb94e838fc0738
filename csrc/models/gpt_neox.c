/* GPT-NeoX and Pythia: layer norms, a rotary embedding on part of each head, and sub-layers that
 * both read the block's input. */
#include "models/family.h"

static bs_operand build_parallel_block(bs_builder *builder, bs_stack *stack, int index,
                                       bs_operand x) {
    (void)index;
    bs_operand normed = bs_build_norm(builder, &stack->norm, stack->around_attention.before, x);
    const bs_operand sum = bs_add_residual(
        builder, stack, x, bs_build_self_attention(builder, &stack->attention, normed));

    bs_begin_mlp_unit(builder, stack->mlp_unit);
    normed = bs_build_norm(builder, &stack->norm, stack->around_mlp.before, x);
    return bs_add_residual(builder, stack, sum, bs_build_mlp(builder, &stack->mlp, normed));
}

static void read_gpt_neox(bs_model *model, bs_config *config) {
    bs_config_fill_absent(config,
                          BS_FIELDS(BS_INTEGER("bos_token_id", 0), BS_INTEGER("eos_token_id", 2)));
    model->rules.vocabulary = bs_config_size(config, "vocab_size", 50432, BS_MAX_VOCABULARY);
    const int64_t hidden_size = bs_config_size(config, "hidden_size", 6144, BS_MAX_WIDTH);
    const double dropout = bs_config_rate(config, "hidden_dropout", 0);
    const bool is_parallel = bs_config_flag(config, "use_parallel_residual", true);
    bs_config_rate(config, "classifier_dropout", 0.1);

    bs_attention_layer attention =
        bs_read_plain_attention(config, "hidden_size", "num_attention_heads", 64);
    attention.module = "attention.";
    attention.query = "query_key_value";
    attention.key = attention.value = NULL;
    attention.output = "dense";
    attention.grouped_by_head = true;
    attention.qkv_bias = attention.output_bias = bs_config_flag(config, "attention_bias", true);
    attention.dropout = bs_config_rate(config, "attention_dropout", 0);

    model->decoder = (bs_stack){
        .name = "gpt_neox",
        .hidden_size = hidden_size,
        .embedding = {.tokens = "embed_in",
                      .scale = 1,
                      .padding_id = -1,
                      .dropout = {true, dropout}},
        .blocks = "layers",
        .block_count = bs_config_size(config, "num_hidden_layers", 44, BS_MAX_LAYERS),
        .build_block = is_parallel ? build_parallel_block : bs_build_block,
        .norm = {.kind = BS_LAYER_NORM,
                 .epsilon = bs_config_number(config, "layer_norm_eps", 1e-5)},
        .attention = attention,
        .mlp = {.module = "mlp.",
                .up = "dense_h_to_4h",
                .down = "dense_4h_to_h",
                .size = bs_config_size(config, "intermediate_size", 24576, BS_MAX_WIDTH),
                .activation = bs_config_activation(config, "hidden_act", "gelu"),
                .biased = true},
        .around_attention.before = "input_layernorm",
        .around_mlp.before = "post_attention_layernorm",
        .mlp_unit = "mlp",
        .residual_dropout = dropout,
        .final_norm = "final_layer_norm",
    };
    bs_read_decoder_rotary(model, (bs_rotary_form){.theta_key = "rotary_emb_base",
                                                   .fraction = 0.25,
                                                   .fraction_key = "rotary_pct"});

    model->checkpoint = (bs_checkpoint_layout){
        .prefix = "gpt_neox.",
        .junk = {"*.attention.bias", "*.attention.masked_bias", "*.rotary_emb.inv_freq"},
        .renames = {{.stored = "embed_out.", .own = "lm_head."}},
        .lora_targets = {"query_key_value"},
    };
    bs_read_decoder_head(model, false, "classifier");
    bs_add_usual_init_rules(model, bs_config_number(config, "initializer_range", 0.02));
}

const bs_family bs_gpt_neox_family = {
    .model_type = "gpt_neox",
    .class_stem = "GPTNeoX",
    .class_endings = BS_DECODER_CLASSES,
    .read = read_gpt_neox,
};
