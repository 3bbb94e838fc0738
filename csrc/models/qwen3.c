/* Qwen3: Qwen2 with an RMS norm over each head of Q and K, in place of their biases. */
#include "models/qwen2.h"

static void read_qwen3(bs_model *model, bs_config *config) {
    bs_config_fill(config, BS_FIELDS(BS_INTEGER("head_dim", 128)));
    bs_read_qwen_base(model, config);
    bs_read_attention_bias(model);
    model->decoder.attention.qk_norm = BS_NORM_EACH_HEAD;
}

const bs_family bs_qwen3_family = {
    .model_type = "qwen3",
    .class_stem = "Qwen3",
    .class_endings = BS_DECODER_CLASSES,
    .read = read_qwen3,
};
