/* mT5: T5 v1.1 with other defaults. It has its own head, and never scales the decoder's output. */
#include "models/t5.h"

static void read_mt5(bs_model *model, bs_config *config) {
    bs_config_fill(config, BS_FIELDS(BS_INTEGER("vocab_size", 250112), BS_INTEGER("d_ff", 1024),
                                     BS_INTEGER("num_layers", 8), BS_INTEGER("num_heads", 6),
                                     BS_TEXT("feed_forward_proj", "gated-gelu")));
    bs_config_fill_absent(config, BS_FIELDS(BS_INTEGER("decoder_start_token_id", 0)));
    bs_check_flag(config, bs_config_get(config, "scale_decoder_outputs"));
    bs_config_set(config, BS_FLAG("scale_decoder_outputs", false));
    /* transformers' config for mT5 has no such field. */
    bs_config_save(config, (bs_field){.key = "scale_decoder_outputs"});

    bs_read_t5(model, config);
    if (model->untied_by) model->untied_by = "model_type is mt5";
}

const bs_family bs_mt5_family = {
    .model_type = "mt5",
    .class_stem = "MT5",
    .class_endings = BS_T5_CLASSES,
    .read = read_mt5,
};
