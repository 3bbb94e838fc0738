/* BART: learnt positions, a layer norm after each residual add, and none at the end of a stack. */
#include "models/bart.h"

#include <math.h>

/* The names that differ between the encoder and the decoder. */
typedef struct {
    const char *module, *layers, *heads, *mlp_size, *layerdrop;
} stack_names;

static const stack_names ENCODER = {"model.encoder", "encoder_layers", "encoder_attention_heads",
                                    "encoder_ffn_dim", "encoder_layerdrop"};
static const stack_names DECODER = {"model.decoder", "decoder_layers", "decoder_attention_heads",
                                    "decoder_ffn_dim", "decoder_layerdrop"};

static bs_sublayer with_norm(const char *name, bs_bart_form form) {
    return form.norms_first ? (bs_sublayer){.before = name} : (bs_sublayer){.after_sum = name};
}

static bs_stack read_stack(bs_model *model, bs_config *config, const stack_names *names,
                           bs_bart_form form) {
    const int64_t hidden_size = bs_config_size(config, "d_model", 1024, BS_MAX_WIDTH);
    bs_read_untrainable_rate(model, names->layerdrop, form.layerdrop);
    const double dropout = bs_config_rate(config, "dropout", 0.1);
    const bool scaled = bs_config_flag(config, "scale_embedding", false);

    bs_stack stack = {
        .name = names->module,
        .hidden_size = hidden_size,
        .embedding = {.tokens = "embed_tokens",
                      .scale = scaled ? sqrt((double)hidden_size) : 1,
                      .padding_id = bs_read_padding_id(model),
                      .positions = "embed_positions",
                      .position_table =
                          form.has_sinusoids ? BS_STORED_POSITIONS : BS_LEARNT_POSITIONS,
                      .sum = form.has_sinusoids ? NULL : "layernorm_embedding",
                      .normed = !form.has_sinusoids,
                      .dropout = {true, dropout}},
        .blocks = "layers",
        .block_count = bs_config_size(config, names->layers, 12, BS_MAX_LAYERS),
        .norm = {.kind = BS_LAYER_NORM, .epsilon = 1e-5},
        .attention = bs_read_plain_attention(config, "d_model", names->heads, 16),
        .mlp = {.module = "",
                .up = "fc1",
                .down = "fc2",
                .size = bs_config_size(config, names->mlp_size, 4096, BS_MAX_WIDTH),
                .activation = bs_config_activation(config, "activation_function", "gelu"),
                .biased = true,
                .dropout = bs_config_rate(config, "activation_dropout", 0)},
        .around_attention = with_norm("self_attn_layer_norm", form),
        .around_cross_attention = with_norm("encoder_attn_layer_norm", form),
        .around_mlp = with_norm("final_layer_norm", form),
        .mlp_unit = "fc1",
        .residual_dropout = dropout,
        .final_norm = form.norms_first ? "layer_norm" : NULL,
    };
    stack.attention.dropout = bs_config_rate(config, "attention_dropout", 0);
    stack.cross_attention = stack.attention;
    stack.cross_attention.module = "encoder_attn.";
    return stack;
}

void bs_read_bart_base(bs_model *model, bs_config *config, bs_bart_form form) {
    bs_config_alias(config, "hidden_size", "d_model");
    bs_config_alias(config, "num_attention_heads", "encoder_attention_heads");
    bs_config_alias(config, "num_hidden_layers", "encoder_layers");

    bs_batch_rules *rules = &model->rules;
    rules->vocabulary = bs_config_size(config, "vocab_size", 50265, BS_MAX_VOCABULARY);
    rules->positions = bs_config_size(config, "max_position_embeddings", 1024, BS_MAX_VOCABULARY);
    /* The first two rows of a learnt position embedding are never used. */
    rules->position_offset = form.has_sinusoids ? 0 : 2;
    model->positions = (double)rules->positions;
    model->decodes_source = !form.has_sinusoids;
    bs_check_token_id(config, bs_config_get(config, "decoder_start_token_id"), rules->vocabulary);
    model->encoder = read_stack(model, config, &ENCODER, form);
    model->decoder = read_stack(model, config, &DECODER, form);

    model->checkpoint = (bs_checkpoint_layout){
        .prefix = "model.",
        .shared_embedding = "model.shared",
        .junk = {"*coder.version"},
        .lora_targets = {"q_proj", "v_proj"},
    };
    if (model->task == BS_SEQ2SEQ) {
        bs_read_lm_head(model, true);
        model->head.bias_buffer = "final_logits_bias";
    } else {
        bs_read_seq2seq_classifier(model);
    }
    bs_add_usual_init_rules(model, bs_config_number(config, "init_std", 0.02));
    if (form.has_sinusoids)
        bs_add_sinusoid_rule(model, "*.embed_positions.weight", BS_SINUSOIDS_IN_HALVES);
}

static void read_bart(bs_model *model, bs_config *config) {
    bs_config_fill_absent(
        config, BS_FIELDS(BS_INTEGER("bos_token_id", 0), BS_INTEGER("pad_token_id", 1),
                          BS_INTEGER("eos_token_id", 2), BS_INTEGER("decoder_start_token_id", 2)));
    bs_read_bart_base(model, config, (bs_bart_form){0});
}

const bs_family bs_bart_family = {
    .model_type = "bart",
    .class_stem = "Bart",
    .class_endings = {[BS_SEQ2SEQ] = "ForConditionalGeneration",
                      [BS_SEQUENCE_CLASSIFICATION] = "ForSequenceClassification"},
    .read = read_bart,
};
