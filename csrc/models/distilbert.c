/* DistilBERT: BERT with other names, no token types, and no dropout on attention's output. */
#include "models/bert.h"

static bs_stack read_encoder(bs_model *model, bs_config *config) {
    const int64_t hidden_size = bs_config_size(config, "dim", 768, BS_MAX_WIDTH);
    const double dropout = bs_config_rate(config, "dropout", 0.1);
    bs_attention_layer attention = bs_read_plain_attention(config, "dim", "n_heads", 12);
    attention.module = "attention.";
    attention.query = "q_lin";
    attention.key = "k_lin";
    attention.value = "v_lin";
    attention.output = "out_lin";
    attention.dropout = bs_config_rate(config, "attention_dropout", 0.1);
    return (bs_stack){
        .hidden_size = hidden_size,
        .embedding = {.tokens = "embeddings.word_embeddings",
                      .scale = 1,
                      .padding_id = bs_read_padding_id(model),
                      .positions = "embeddings.position_embeddings",
                      .sum = "embeddings.LayerNorm",
                      .normed = true,
                      .dropout = {true, dropout}},
        .blocks = "transformer.layer",
        .block_count = bs_config_size(config, "n_layers", 6, BS_MAX_LAYERS),
        .norm = {.kind = BS_LAYER_NORM, .epsilon = 1e-12},
        .attention = attention,
        .mlp = {.module = "ffn.",
                .up = "lin1",
                .down = "lin2",
                .size = bs_config_size(config, "hidden_dim", 3072, BS_MAX_WIDTH),
                .activation = bs_config_activation(config, "activation", "gelu"),
                .biased = true},
        .around_attention = {.after_sum = "sa_layer_norm", .skips_dropout = true},
        .around_mlp.after_sum = "output_layer_norm",
        .mlp_unit = "ffn",
        .residual_dropout = dropout,
    };
}

static void read_head(bs_model *model, bs_config *config) {
    if (model->task == BS_MASKED_LM)
        bs_read_masked_lm_head(model, "vocab_projector", NULL,
                               (bs_head_transform){.dense = "vocab_transform",
                                                   .activation = model->encoder.mlp.activation,
                                                   .norm = "vocab_layer_norm"});
    if (model->task == BS_TOKEN_CLASSIFICATION)
        bs_read_classifier(model, "classifier", model->encoder.residual_dropout);
    if (model->task == BS_SEQUENCE_CLASSIFICATION) {
        bs_read_classifier(model, "classifier", bs_config_rate(config, "seq_classif_dropout", 0.2));
        model->head.transform =
            (bs_head_transform){.dense = "pre_classifier", .activation = BS_RELU};
    }
}

static void read_distilbert(bs_model *model, bs_config *config) {
    bs_config_alias(config, "hidden_size", "dim");
    bs_config_alias(config, "num_attention_heads", "n_heads");
    bs_config_alias(config, "num_hidden_layers", "n_layers");
    bs_config_fill_absent(config, BS_FIELDS(BS_INTEGER("pad_token_id", 0)));
    model->rules.vocabulary = bs_config_size(config, "vocab_size", 30522, BS_MAX_VOCABULARY);
    model->rules.positions =
        bs_config_size(config, "max_position_embeddings", 512, BS_MAX_VOCABULARY);
    model->positions = (double)model->rules.positions;
    model->encoder = read_encoder(model, config);

    model->checkpoint = (bs_checkpoint_layout){.junk = {"*embeddings.position_ids", "*vocab_*"},
                                               .lora_targets = {"q_lin", "v_lin"}};
    bs_name_encoder(model, "distilbert", "distilbert.");
    read_head(model, config);
    bs_add_usual_init_rules(model, bs_config_number(config, "initializer_range", 0.02));
    if (bs_config_option(config, "sinusoidal_pos_embds"))
        bs_add_sinusoid_rule(model, "*position_embeddings.weight", BS_SINUSOIDS_INTERLEAVED);
}

const bs_family bs_distilbert_family = {
    .model_type = "distilbert",
    .class_stem = "DistilBert",
    .class_endings = BS_BERT_CLASSES,
    .read = read_distilbert,
};
