/* UMT5: T5 v1.1 with mT5's defaults, and a position bias in every block. */
#include "models/t5.h"

static void read_umt5(bs_model *model, bs_config *config) {
    bs_config_fill(config, BS_FIELDS(BS_INTEGER("vocab_size", 250112), BS_INTEGER("d_ff", 1024),
                                     BS_INTEGER("num_layers", 8), BS_INTEGER("num_heads", 6),
                                     BS_TEXT("feed_forward_proj", "gated-gelu")));
    bs_config_fill_absent(config, BS_FIELDS(BS_INTEGER("decoder_start_token_id", 0)));
    bs_read_t5(model, config);
    model->encoder.build_block = model->decoder.build_block = bs_build_block_with_bias;
}

const bs_family bs_umt5_family = {
    .model_type = "umt5",
    .class_stem = "UMT5",
    .class_endings = BS_T5_CLASSES,
    .read = read_umt5,
};
