/* RoBERTa and XLM-R: BERT with other heads, and with positions that skip the pad ids. The two
 * differ only in their tokenizers. */
#include "models/bert.h"

static void read_positions(bs_model *model, bs_config *config) {
    bs_batch_rules *rules = &model->rules;
    bs_count_positions_after_padding(model);
    rules->is_given_rows = true;
    rules->positions -= rules->position_offset; /* the config counts the embedding's rows */
    model->positions = (double)rules->positions;
    if (rules->positions < 1)
        bs_config_fail(config, "max_position_embeddings must be above pad_token_id + 1");
}

static void read_roberta(bs_model *model, bs_config *config) {
    bs_config_fill(config, BS_FIELDS(BS_INTEGER("vocab_size", 50265)));
    bs_config_fill_absent(config,
                          BS_FIELDS(BS_INTEGER("pad_token_id", 1), BS_INTEGER("bos_token_id", 0),
                                    BS_INTEGER("eos_token_id", 2)));
    bs_read_bert_base(model, config);
    bs_name_encoder(model, "roberta", "roberta.");
    read_positions(model, config);
    if (model->task == BS_MASKED_LM)
        bs_read_masked_lm_head(model, "lm_head.decoder", "lm_head.bias",
                               (bs_head_transform){.dense = "lm_head.dense",
                                                   .activation = BS_GELU_ERF,
                                                   .norm = "lm_head.layer_norm"});
    if (model->task == BS_SEQUENCE_CLASSIFICATION) {
        const double dropout = bs_read_classifier_dropout(model);
        bs_read_classifier(model, "classifier.out_proj", dropout);
        model->head.transform = (bs_head_transform){
            .dense = "classifier.dense", .dropout = {true, dropout}, .activation = BS_TANH};
    }
}

static void read_xlm_roberta(bs_model *model, bs_config *config) {
    bs_config_fill(config, BS_FIELDS(BS_INTEGER("vocab_size", 30522)));
    read_roberta(model, config);
}

const bs_family bs_roberta_family = {
    .model_type = "roberta",
    .class_stem = "Roberta",
    .class_endings = BS_BERT_CLASSES,
    .read = read_roberta,
};

const bs_family bs_xlm_roberta_family = {
    .model_type = "xlm-roberta",
    .class_stem = "XLMRoberta",
    .class_endings = BS_BERT_CLASSES,
    .read = read_xlm_roberta,
};
