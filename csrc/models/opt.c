/* OPT: a decoder with BART's layers, whose positions skip the padding. Its norms come before or
 * after the sub-layers, and its token embeddings may be narrower than its blocks. */
#include "models/family.h"

static void read_norms(bs_stack *stack, bs_config *config) {
    if (!bs_config_flag(config, "layer_norm_elementwise_affine", true))
        bs_config_fail(
            config, "layer_norm_elementwise_affine is False, which blockspread does not compute");
    if (!bs_config_flag(config, "do_layer_norm_before", true)) {
        stack->around_attention.after_sum = "self_attn_layer_norm";
        stack->around_mlp.after_sum = "final_layer_norm";
        return;
    }
    stack->around_attention.before = "self_attn_layer_norm";
    stack->around_mlp.before = "final_layer_norm";
    if (!bs_config_flag(config, "_remove_final_layer_norm", false))
        stack->final_norm = "final_layer_norm";
}

static void read_opt(bs_model *model, bs_config *config) {
    bs_config_fill_absent(config,
                          BS_FIELDS(BS_INTEGER("pad_token_id", 1), BS_INTEGER("bos_token_id", 2),
                                    BS_INTEGER("eos_token_id", 2)));
    bs_batch_rules *rules = &model->rules;
    rules->vocabulary = bs_config_size(config, "vocab_size", 50272, BS_MAX_VOCABULARY);
    rules->positions = bs_config_size(config, "max_position_embeddings", 2048, BS_MAX_VOCABULARY);
    rules->position_rule = BS_COUNT_UNMASKED;
    rules->position_offset = 2;
    model->positions = (double)rules->positions;
    bs_read_untrainable_rate(model, "layerdrop", 0);
    const int64_t hidden_size = bs_config_size(config, "hidden_size", 768, BS_MAX_WIDTH);
    const int64_t token_size =
        bs_config_size(config, "word_embed_proj_dim", hidden_size, BS_MAX_WIDTH);
    const bool projects = token_size != hidden_size,
               biased = bs_config_flag(config, "enable_bias", true);

    bs_stack *stack = &model->decoder;
    *stack = (bs_stack){
        .name = "model.decoder",
        .hidden_size = hidden_size,
        .embedding = {.tokens = "embed_tokens",
                      .scale = 1,
                      .padding_id = bs_read_padding_id(model),
                      .projection = projects ? "project_in" : NULL,
                      .size = token_size,
                      .positions = "embed_positions"},
        .blocks = "layers",
        .block_count = bs_config_size(config, "num_hidden_layers", 12, BS_MAX_LAYERS),
        .norm = {.kind = BS_LAYER_NORM, .epsilon = 1e-5},
        .attention = bs_read_plain_attention(config, "hidden_size", "num_attention_heads", 12),
        .mlp = {.module = "",
                .up = "fc1",
                .down = "fc2",
                .size = bs_config_size(config, "ffn_dim", 3072, BS_MAX_WIDTH),
                .activation = bs_config_activation(config, "activation_function", "relu"),
                .biased = biased},
        .mlp_unit = "fc1",
        .residual_dropout = bs_config_rate(config, "dropout", 0.1),
        .final_projection = projects ? "project_out" : NULL,
    };
    stack->attention.qkv_bias = stack->attention.output_bias = biased;
    stack->attention.dropout = bs_config_rate(config, "attention_dropout", 0);
    read_norms(stack, config);

    model->checkpoint = (bs_checkpoint_layout){
        .prefix = "model.", .junk = {"*decoder.version"}, .lora_targets = {"q_proj", "v_proj"}};
    bs_read_decoder_head(model, true, NULL);
    bs_add_usual_init_rules(model, bs_config_number(config, "init_std", 0.02));
}

const bs_family bs_opt_family = {
    .model_type = "opt",
    .class_stem = "OPT",
    .class_endings = {[BS_CAUSAL_LM] = "ForCausalLM",
                      [BS_SEQUENCE_CLASSIFICATION] = "ForSequenceClassification"},
    .read = read_opt,
};
