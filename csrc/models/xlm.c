/* XLM: BERT with an embedding of languages, whose masked tokens are zeroed after each block. */
#include <math.h>

#include "models/bert.h"

/* Each part of a block is in a list of its own, such as "ffns". */
static bs_operand add_and_norm(bs_builder *builder, const bs_stack *stack, const char *norms,
                               int index, bs_operand x, bs_operand output) {
    bs_name_weights_after(builder, "%s.%s.%d", stack->name, norms, index);
    return bs_build_norm(builder, &stack->norm, "", bs_add_residual(builder, stack, x, output));
}

static bs_operand build_block(bs_builder *builder, bs_stack *stack, int index, bs_operand x) {
    x = add_and_norm(builder, stack, "layer_norm1", index, x,
                     bs_build_self_attention(builder, &stack->attention, x));
    bs_begin_unit(builder, BS_UNIT_MLP, "%s.ffns.%d", stack->name, index);
    bs_name_weights_after(builder, "%s.ffns.%d", stack->name, index);
    x = add_and_norm(builder, stack, "layer_norm2", index, x,
                     bs_build_mlp(builder, &stack->mlp, x));
    return bs_scale(builder, x, 1, true);
}

static bs_stack read_encoder(bs_model *model, bs_config *config) {
    const int64_t hidden_size = bs_config_size(config, "emb_dim", 2048, BS_MAX_WIDTH / 4);
    const double dropout = bs_config_rate(config, "dropout", 0.1);
    bs_attention_layer attention = bs_read_plain_attention(config, "emb_dim", "n_heads", 16);
    attention.module = "";
    attention.query = "q_lin";
    attention.key = "k_lin";
    attention.value = "v_lin";
    attention.output = "out_lin";
    attention.dropout = bs_config_rate(config, "attention_dropout", 0.1);
    return (bs_stack){
        .hidden_size = hidden_size,
        .embedding = {.tokens = "embeddings",
                      .scale = 1,
                      .padding_id = bs_read_padding_id(model),
                      .positions = "position_embeddings",
                      .languages = "lang_embeddings",
                      .sum = "layer_norm_emb",
                      .normed = true,
                      .dropout = {true, dropout}},
        .blocks = "attentions",
        .block_count = bs_config_size(config, "n_layers", 12, BS_MAX_LAYERS),
        .build_block = build_block,
        .norm = {.kind = BS_LAYER_NORM,
                 .epsilon = bs_config_number(config, "layer_norm_eps", 1e-12)},
        .attention = attention,
        .mlp = {.module = "",
                .up = "lin1",
                .down = "lin2",
                .size = 4 * hidden_size,
                .activation =
                    bs_config_flag(config, "gelu_activation", true) ? BS_GELU_ERF : BS_RELU,
                .biased = true},
        .residual_dropout = dropout,
    };
}

static void require_flag(bs_config *config, const char *key) {
    if (!bs_config_flag(config, key, true))
        bs_config_fail(config, "%s is False, which blockspread does not compute", key);
}

static void read_summary(bs_model *model, bs_config *config) {
    static const char *const types[] = {"first", NULL};
    bs_config_fill(config, BS_FIELDS(BS_TEXT("summary_type", "first")));
    bs_check_choice(config, bs_config_get(config, "summary_type"), types);
    require_flag(config, "summary_use_proj");
    require_flag(config, "summary_proj_to_labels");
    bs_config_refuse(config, "summary_activation");
    bs_config_refuse(config, "summary_last_dropout");
    bs_read_classifier(model, "sequence_summary.summary",
                       bs_config_rate(config, "summary_first_dropout", 0.1));
}

static void read_xlm(bs_model *model, bs_config *config) {
    bs_config_alias(config, "hidden_size", "emb_dim");
    bs_config_alias(config, "num_attention_heads", "n_heads");
    bs_config_alias(config, "num_hidden_layers", "n_layers");
    bs_config_alias(config, "pad_index", "pad_token_id");
    if (!bs_field_is_given(bs_config_get(config, "vocab_size")))
        bs_config_alias(config, "n_words", "vocab_size");
    bs_config_save(config, (bs_field){.key = "n_words"}); /* it would undo a resizing */
    bs_config_fill_absent(config,
                          BS_FIELDS(BS_INTEGER("pad_token_id", 2), BS_INTEGER("bos_token_id", 0),
                                    BS_INTEGER("eos_token_id", 1)));
    bs_config_refuse(config, "causal");
    require_flag(config, "is_encoder");

    bs_batch_rules *rules = &model->rules;
    rules->token_types = rules->vocabulary =
        bs_config_size(config, "vocab_size", 30145, BS_MAX_VOCABULARY);
    rules->positions = bs_config_size(config, "max_position_embeddings", 512, BS_MAX_VOCABULARY);
    const int64_t languages = bs_config_size(config, "n_langs", 1, BS_MAX_VOCABULARY);
    if (bs_config_flag(config, "use_lang_emb", true) && languages > 1) rules->languages = languages;
    rules->adds_only_given = model->masks_by_length = true;
    model->positions = (double)rules->positions;
    model->encoder = read_encoder(model, config);

    model->checkpoint = (bs_checkpoint_layout){.junk = {"*position_ids", "*pred_layer.*"},
                                               .lora_targets = {"q_lin", "v_lin"}};
    bs_name_encoder(model, "transformer", "transformer.");
    if (model->task == BS_MASKED_LM) {
        bs_config_refuse(config, "asm");
        bs_read_masked_lm_head(model, "pred_layer.proj", NULL, (bs_head_transform){0});
    }
    if (model->task == BS_TOKEN_CLASSIFICATION)
        bs_read_classifier(model, "classifier", model->encoder.residual_dropout);
    if (model->task == BS_SEQUENCE_CLASSIFICATION) read_summary(model, config);

    bs_add_usual_init_rules(model, bs_config_number(config, "init_std", 0.02));
    bs_add_init_rule(model, "*embeddings.weight", 0,
                     bs_config_number(config, "embed_init_std", pow(2048, -0.5)));
    if (bs_config_option(config, "sinusoidal_embeddings"))
        bs_add_sinusoid_rule(model, "*position_embeddings.weight", BS_SINUSOIDS_INTERLEAVED);
}

const bs_family bs_xlm_family = {
    .model_type = "xlm",
    .class_stem = "XLM",
    .class_endings = {[BS_MASKED_LM] = "WithLMHeadModel",
                      [BS_ENCODER] = "Model",
                      [BS_TOKEN_CLASSIFICATION] = "ForTokenClassification",
                      [BS_SEQUENCE_CLASSIFICATION] = "ForSequenceClassification"},
    .read = read_xlm,
};
