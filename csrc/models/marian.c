/* Marian (OPUS-MT): BART with sinusoids for positions. The target may have its own vocabulary. */
#include "models/bart.h"

static void read_marian(bs_model *model, bs_config *config) {
    bs_config_fill(config, BS_FIELDS(BS_INTEGER("vocab_size", 58101)));
    bs_config_fill_absent(config, BS_FIELDS(BS_INTEGER("pad_token_id", 58100),
                                            BS_INTEGER("eos_token_id", 0),
                                            BS_INTEGER("decoder_start_token_id", 58100),
                                            BS_INTEGER("forced_eos_token_id", 0)));
    bs_read_bart_base(model, config, (bs_bart_form){.has_sinusoids = true});
    bs_batch_rules *rules = &model->rules;
    if (bs_config_flag(config, "share_encoder_decoder_embeddings", true)) {
        bs_config_save_copy(config, "decoder_vocab_size", "vocab_size");
        return;
    }
    rules->source_vocabulary = rules->vocabulary;
    rules->vocabulary =
        bs_config_size(config, "decoder_vocab_size", rules->vocabulary, BS_MAX_VOCABULARY);
    bs_read_padding_id(model);
    bs_check_token_id(config, bs_config_get(config, "decoder_start_token_id"), rules->vocabulary);
    model->head.classes = rules->vocabulary;
    model->checkpoint.shared_embedding = NULL;
}

const bs_family bs_marian_family = {
    .model_type = "marian",
    .class_stem = "Marian",
    .class_endings = {[BS_SEQ2SEQ] = "MTModel"},
    .read = read_marian,
};
