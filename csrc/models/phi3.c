/* Phi-3: Mistral with fused projections, residual dropout, and partial or long rotary tables. */
#include "models/llama.h"

static void read_phi3(bs_model *model, bs_config *config) {
    bs_config_fill(config,
                   BS_FIELDS(BS_INTEGER("vocab_size", 32064), BS_INTEGER("hidden_size", 3072),
                             BS_INTEGER("intermediate_size", 8192),
                             BS_INTEGER("max_position_embeddings", 4096),
                             BS_INTEGER("original_max_position_embeddings", 4096),
                             BS_REAL("rms_norm_eps", 1e-5)));
    bs_config_fill_absent(config, BS_FIELDS(BS_INTEGER("bos_token_id", 1),
                                            BS_INTEGER("eos_token_id", 32000),
                                            BS_INTEGER("pad_token_id", 32000)));
    bs_read_llama_base(model, config, (bs_rotary_form){.fraction = 1, .yarn_means_longrope = true});

    bs_stack *stack = &model->decoder;
    stack->attention.query = "qkv_proj";
    stack->attention.key = stack->attention.value = NULL;
    stack->mlp.gate = "gate_up_proj";
    stack->mlp.up = NULL;
    stack->residual_dropout = bs_config_rate(config, "resid_pdrop", 0);
    bs_window_blocks_from(model, 0);
    bs_read_sliding_window(model);
    model->checkpoint.lora_targets[0] = "qkv_proj";
    model->checkpoint.lora_targets[1] = NULL;
}

const bs_family bs_phi3_family = {
    .model_type = "phi3",
    .class_stem = "Phi3",
    .class_endings = BS_DECODER_CLASSES,
    .read = read_phi3,
};
