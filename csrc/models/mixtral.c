/* Mixtral: Mistral with a mixture of experts in place of each MLP. */
#include "models/mixtral.h"

void bs_read_experts(bs_model *model, const char *count_key, int64_t size) {
    bs_config *config = &model->config;
    bs_batch_rules *rules = &model->rules;
    rules->experts = (int)bs_config_required_size(config, count_key, BS_MAX_EXPERTS);
    const int most =
        rules->experts < BS_MAX_ACTIVE_EXPERTS ? rules->experts : BS_MAX_ACTIVE_EXPERTS;
    rules->active_experts = (int)bs_config_required_size(config, "num_experts_per_tok", most);
    rules->balance_weight = bs_config_number(config, "router_aux_loss_coef", 0.001);
    rules->balances =
        bs_config_flag(config, "output_router_logits", false) && model->task == BS_CAUSAL_LM;
    model->decoder.experts = (bs_experts_layer){
        .size = size, .activation = model->decoder.mlp.activation, .normalizes = true};
}

static void read_mixtral(bs_model *model, bs_config *config) {
    bs_config_alias(config, "num_experts", "num_local_experts");
    bs_config_fill(config,
                   BS_FIELDS(BS_INTEGER("intermediate_size", 14336),
                             BS_INTEGER("max_position_embeddings", 131072),
                             BS_REAL("rms_norm_eps", 1e-5), BS_INTEGER("num_local_experts", 8),
                             BS_INTEGER("num_experts_per_tok", 2)));
    bs_config_fill_absent(config,
                          BS_FIELDS(BS_INTEGER("num_key_value_heads", 8),
                                    BS_INTEGER("bos_token_id", 1), BS_INTEGER("eos_token_id", 2)));
    bs_read_llama_base(model, config, (bs_rotary_form){.theta = 1e6});
    bs_window_blocks_from(model, 0);
    bs_read_sliding_window(model);

    bs_stack *stack = &model->decoder;
    for (int64_t i = 0; i < stack->block_count; i++) stack->traits[i].has_experts = true;
    bs_read_experts(model, "num_local_experts", stack->mlp.size);
    bs_read_untrainable_rate(model, "router_jitter_noise", 0);
    model->checkpoint.renames[0] = (bs_rename){.stored = ".block_sparse_moe.", .own = ".mlp."};
    model->checkpoint.expert_parts = (bs_expert_parts){"w1", "w3", "w2"};
}

const bs_family bs_mixtral_family = {
    .model_type = "mixtral",
    .class_stem = "Mixtral",
    .class_endings = BS_DECODER_CLASSES,
    .read = read_mixtral,
};
