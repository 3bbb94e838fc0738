/* BERT: an encoder with learnt positions and token types, and a layer norm after each sum. */
#include "models/bert.h"

void bs_name_encoder(bs_model *model, const char *name, const char *prefix) {
    const bool is_bare = model->task == BS_ENCODER;
    model->encoder.name = is_bare ? "" : name;
    model->checkpoint.prefix = is_bare ? "" : prefix;
    model->checkpoint.foreign_prefix = is_bare ? prefix : NULL;
}

double bs_read_classifier_dropout(bs_model *model) {
    const bool is_given = bs_field_is_given(bs_config_get(&model->config, "classifier_dropout"));
    return is_given ? bs_config_rate(&model->config, "classifier_dropout", 0)
                    : model->encoder.residual_dropout;
}

void bs_read_masked_lm_head(bs_model *model, const char *name, const char *bias_alias,
                            bs_head_transform transform) {
    bs_read_lm_head(model, true);
    model->head.name = name;
    model->head.biased = true;
    model->head.bias_alias = bias_alias;
    model->head.transform = transform;
}

static bs_stack read_encoder(bs_model *model, bs_config *config) {
    const int64_t hidden_size = bs_config_size(config, "hidden_size", 768, BS_MAX_WIDTH);
    const double dropout = bs_config_rate(config, "hidden_dropout_prob", 0.1);
    bs_attention_layer attention =
        bs_read_plain_attention(config, "hidden_size", "num_attention_heads", 12);
    attention.module = "attention.";
    attention.query = "self.query";
    attention.key = "self.key";
    attention.value = "self.value";
    attention.output = "output.dense";
    attention.dropout = bs_config_rate(config, "attention_probs_dropout_prob", 0.1);
    return (bs_stack){
        .hidden_size = hidden_size,
        .embedding = {.tokens = "embeddings.word_embeddings",
                      .scale = 1,
                      .padding_id = bs_read_padding_id(model),
                      .positions = "embeddings.position_embeddings",
                      .token_types = "embeddings.token_type_embeddings",
                      .sum = "embeddings.LayerNorm",
                      .normed = true,
                      .dropout = {true, dropout}},
        .blocks = "encoder.layer",
        .block_count = bs_config_size(config, "num_hidden_layers", 12, BS_MAX_LAYERS),
        .norm = {.kind = BS_LAYER_NORM,
                 .epsilon = bs_config_number(config, "layer_norm_eps", 1e-12)},
        .attention = attention,
        .mlp = {.module = "",
                .up = "intermediate.dense",
                .down = "output.dense",
                .size = bs_config_size(config, "intermediate_size", 3072, BS_MAX_WIDTH),
                .activation = bs_config_activation(config, "hidden_act", "gelu"),
                .biased = true},
        .around_attention.after_sum = "attention.output.LayerNorm",
        .around_mlp.after_sum = "output.LayerNorm",
        .mlp_unit = "intermediate",
        .residual_dropout = dropout,
    };
}

void bs_read_bert_base(bs_model *model, bs_config *config) {
    static const char *const position_types[] = {"absolute", NULL};
    const bs_field position_type = bs_config_get(config, "position_embedding_type");
    if (bs_field_is_given(position_type)) bs_check_choice(config, position_type, position_types);
    bs_config_refuse(config, "is_decoder");
    bs_config_refuse(config, "add_cross_attention");

    bs_batch_rules *rules = &model->rules;
    rules->vocabulary = bs_config_size(config, "vocab_size", 30522, BS_MAX_VOCABULARY);
    rules->positions = bs_config_size(config, "max_position_embeddings", 512, BS_MAX_VOCABULARY);
    rules->token_types = bs_config_size(config, "type_vocab_size", 2, BS_MAX_VOCABULARY);
    model->positions = (double)rules->positions;
    model->encoder = read_encoder(model, config);

    model->checkpoint = (bs_checkpoint_layout){
        .junk = {"*embeddings.position_ids", "*pooler.*", "*cls.*", "*lm_head.*"},
        .renames = {{"LayerNorm.gamma", "LayerNorm.weight", .is_obsolete = true},
                    {"LayerNorm.beta", "LayerNorm.bias", .is_obsolete = true}},
        .lora_targets = {"query", "value"},
    };
    if (model->task == BS_ENCODER) bs_add_name(model->checkpoint.carried, "pooler.*");
    if (model->task == BS_TOKEN_CLASSIFICATION)
        bs_read_classifier(model, "classifier", bs_read_classifier_dropout(model));
    bs_add_usual_init_rules(model, bs_config_number(config, "initializer_range", 0.02));
}

static void read_bert(bs_model *model, bs_config *config) {
    bs_config_fill_absent(config, BS_FIELDS(BS_INTEGER("pad_token_id", 0)));
    bs_read_bert_base(model, config);
    bs_name_encoder(model, "bert", "bert.");
    if (model->task == BS_MASKED_LM)
        bs_read_masked_lm_head(model, "cls.predictions.decoder", "cls.predictions.bias",
                               (bs_head_transform){.dense = "cls.predictions.transform.dense",
                                                   .activation = model->encoder.mlp.activation,
                                                   .norm = "cls.predictions.transform.LayerNorm"});
    if (model->task == BS_SEQUENCE_CLASSIFICATION) {
        bs_read_classifier(model, "classifier", bs_read_classifier_dropout(model));
        model->head.transform =
            (bs_head_transform){.dense = "bert.pooler.dense", .activation = BS_TANH};
    }
}

const bs_family bs_bert_family = {
    .model_type = "bert",
    .class_stem = "Bert",
    .class_endings = BS_BERT_CLASSES,
    .read = read_bert,
};
