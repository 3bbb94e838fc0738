/* M2M100 and NLLB: BART with its norms first, and computed sinusoids whose positions skip pad ids.
 */
#include "models/bart.h"

static void read_m2m_100(bs_model *model, bs_config *config) {
    bs_config_fill(
        config, BS_FIELDS(BS_INTEGER("vocab_size", 128112), BS_TEXT("activation_function", "relu"),
                          BS_REAL("attention_dropout", 0.1), BS_FLAG("scale_embedding", true)));
    bs_config_fill_absent(
        config, BS_FIELDS(BS_INTEGER("bos_token_id", 0), BS_INTEGER("pad_token_id", 1),
                          BS_INTEGER("eos_token_id", 2), BS_INTEGER("decoder_start_token_id", 2)));
    bs_read_bart_base(
        model, config,
        (bs_bart_form){.norms_first = true, .has_sinusoids = true, .layerdrop = 0.05});
    if (model->decoder.hidden_size < 4) bs_config_fail(config, "d_model must be at least 4");
    model->encoder.embedding.position_table = model->decoder.embedding.position_table =
        BS_COMPUTED_POSITIONS;
    bs_count_positions_after_padding(model);
    model->head.bias_buffer = NULL;
    bs_add_name(model->checkpoint.junk, "*.embed_positions.weights");
}

const bs_family bs_m2m_100_family = {
    .model_type = "m2m_100",
    .class_stem = "M2M100",
    .class_endings = {[BS_SEQ2SEQ] = "ForConditionalGeneration"},
    .read = read_m2m_100,
};
