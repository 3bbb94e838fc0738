/* Qwen3-MoE: Qwen3 with a mixture of experts in place of some or all of its MLPs. */
#include "models/mixtral.h"

/* Returns whether any block has experts. */
static bool mark_sparse_blocks(bs_stack *stack, bs_config *config) {
    const int64_t period = bs_config_size(config, "decoder_sparse_step", 1, BS_MAX_LAYERS);
    const bs_field dense = bs_config_get(config, "mlp_only_layers");
    if (bs_field_is_given(dense) && !bs_check_layers(config, dense, 0)) return false;
    bool any = false;
    for (int64_t i = 0; i < stack->block_count; i++) {
        bool is_sparse = (i + 1) % period == 0;
        for (int64_t j = 0; j < dense.count; j++)
            is_sparse &= bs_check_number(config, bs_field_item(dense, j)) != (double)i;
        any |= stack->traits[i].has_experts = is_sparse;
    }
    return any;
}

static void read_qwen3_moe(bs_model *model, bs_config *config) {
    bs_config_alias(config, "num_local_experts", "num_experts");
    bs_config_fill(
        config, BS_FIELDS(BS_INTEGER("vocab_size", 151936), BS_INTEGER("hidden_size", 2048),
                          BS_INTEGER("intermediate_size", 6144),
                          BS_INTEGER("num_hidden_layers", 24), BS_INTEGER("num_key_value_heads", 4),
                          BS_INTEGER("max_position_embeddings", 32768),
                          BS_INTEGER("num_experts", 128), BS_INTEGER("num_experts_per_tok", 8)));
    bs_config_fill_absent(config, BS_FIELDS(BS_INTEGER("sliding_window", 4096)));
    bs_read_llama_base(model, config, (bs_rotary_form){0});
    bs_read_attention_bias(model);
    if (bs_config_option(config, "use_sliding_window")) bs_window_blocks_from(model, 0);
    bs_read_sliding_window(model);

    bs_stack *stack = &model->decoder;
    stack->attention.qk_norm = BS_NORM_EACH_HEAD;
    if (!mark_sparse_blocks(stack, config)) return;
    bs_read_experts(model, "num_experts",
                    bs_config_size(config, "moe_intermediate_size", 768, BS_MAX_WIDTH));
    stack->experts.normalizes = bs_config_flag(config, "norm_topk_prob", false);
    model->checkpoint.expert_parts = (bs_expert_parts){"gate_proj", "up_proj", "down_proj"};
}

const bs_family bs_qwen3_moe_family = {
    .model_type = "qwen3_moe",
    .class_stem = "Qwen3Moe",
    .class_endings = BS_DECODER_CLASSES,
    .read = read_qwen3_moe,
};
