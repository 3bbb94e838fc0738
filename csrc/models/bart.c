/* BART. Its norms come after each residual add, and it has none at the end of a stack. */
#include <math.h>

#include "models/layers.h"
#include "models/models.h"

static const double EPSILON = 1e-5;

/* The position tables start with two rows that are never used. */
enum { POSITION_OFFSET = 2 };

typedef struct {
    bs_builder *builder;
    int64_t width;
    bs_activation activation;
    double dropout, attention_dropout, activation_dropout, embedding_scale;
    int padding_id;
    /* Of the stack that is being built: */
    int blocks, heads;
    int64_t feed_forward;
} bart;

#define PROJECT(model, x, module, ...)                                                             \
    bs_project((model)->builder, x, module, BS_PARTS(__VA_ARGS__), true)

static bs_operand add_and_norm(const bart *model, bs_operand update, bs_operand x,
                               const char *module) {
    return bs_layer_norm(model->builder, bs_dropout_add(model->builder, update, x, model->dropout),
                         module, EPSILON);
}

static bs_operand attend(const bart *model, const char *module, bs_attention_inputs inputs) {
    inputs.heads = model->heads;
    inputs.scale = sqrt(model->heads / (double)model->width);
    inputs.dropout = model->attention_dropout;
    return PROJECT(model, bs_attention(model->builder, inputs), module, {"out_proj", model->width});
}

static bs_operand block(const bart *model, bs_operand x, bs_operand encoded) {
    const int64_t width = model->width;
    bs_attention_inputs own = {.causal = encoded.value != 0};
    bs_split_qkv(
        &own,
        PROJECT(model, x, "self_attn.", {"q_proj", width}, {"k_proj", width}, {"v_proj", width}),
        width);
    x = add_and_norm(model, attend(model, "self_attn.", own), x, "self_attn_layer_norm");

    if (encoded.value) {
        const char *module = "encoder_attn.";
        bs_attention_inputs cross = {.q = PROJECT(model, x, module, {"q_proj", width})};
        bs_split_kv(&cross, PROJECT(model, encoded, module, {"k_proj", width}, {"v_proj", width}));
        x = add_and_norm(model, attend(model, module, cross), x, "encoder_attn_layer_norm");
    }

    bs_begin_half(model->builder, "fc1");
    bs_operand inner = PROJECT(model, x, "fc1", {"", model->feed_forward});
    inner =
        bs_activate(model->builder, inner, BS_ABSENT, model->activation, model->activation_dropout);
    return add_and_norm(model, PROJECT(model, inner, "fc2", {"", width}), x, "final_layer_norm");
}

static bs_operand stack(const bart *model, bs_side side, bs_operand encoded) {
    bs_builder *builder = model->builder;
    const bs_batch_rules *rules = &builder->graph->rules;
    const char *name = side == BS_TARGET ? "model.decoder" : "model.encoder";

    bs_begin_unit(builder, BS_UNIT_EMBEDDING, "%s.embed_tokens", name);
    bs_operand table = bs_matrix_weight(builder, "", rules->vocabulary, model->width);
    bs_operand x =
        bs_embed(builder, side, BS_INPUT_IDS, table, model->embedding_scale, model->padding_id);
    bs_begin_unit(builder, BS_UNIT_EMBEDDING, "%s.embed_positions", name);
    table = bs_matrix_weight(builder, "", rules->positions + POSITION_OFFSET, model->width);
    const bs_operand places = bs_embed(builder, side, BS_INPUT_POSITIONS, table, 1, -1);
    bs_begin_unit(builder, BS_UNIT_LEAD, "%s.layernorm_embedding", name);
    x = bs_layer_norm(builder, bs_dropout_add(builder, x, places, 0), "", EPSILON);
    x = bs_dropout_add(builder, x, BS_ABSENT, model->dropout);

    for (int index = 0; index < model->blocks; index++) {
        bs_begin_unit(builder, BS_UNIT_BLOCK, "%s.layers.%d", name, index);
        x = block(model, bs_offer_state(builder, side, x), encoded);
    }
    return bs_offer_last_state(builder, side, x);
}

void bs_build_bart(bs_builder *builder, const bs_model_description *description) {
    bart model = {
        .builder = builder,
        .width = (int64_t)BS_SETTING("d_model"),
        .activation = (bs_activation)BS_SETTING("activation"),
        .dropout = BS_SETTING("dropout"),
        .attention_dropout = BS_SETTING("attention_dropout"),
        .activation_dropout = BS_SETTING("activation_dropout"),
        .embedding_scale = BS_SETTING("scale_embedding") != 0 ? sqrt(BS_SETTING("d_model")) : 1,
        .padding_id = (int)BS_SETTING("padding_id"),
        .blocks = (int)BS_SETTING("encoder_layers"),
        .heads = (int)BS_SETTING("encoder_attention_heads"),
        .feed_forward = (int64_t)BS_SETTING("encoder_ffn_dim"),
    };
    const int64_t words = (int64_t)BS_SETTING("vocab_size");
    builder->graph->rules =
        (bs_batch_rules){.vocabulary = words,
                         .positions = (int64_t)BS_SETTING("max_position_embeddings"),
                         .position_offset = POSITION_OFFSET,
                         .has_source = true,
                         .causal = true};
    const bs_operand encoded = stack(&model, BS_SOURCE, BS_ABSENT);
    model.blocks = (int)BS_SETTING("decoder_layers");
    model.heads = (int)BS_SETTING("decoder_attention_heads");
    model.feed_forward = (int64_t)BS_SETTING("decoder_ffn_dim");
    const bs_operand decoded = stack(&model, BS_TARGET, encoded);

    bs_begin_unit(builder, BS_UNIT_HEAD, "lm_head");
    const bs_operand head = bs_matrix_weight(builder, "", words, model.width);
    const bs_operand bias = bs_buffer_row(builder, "final_logits_bias", words);
    bs_finish_with_loss(builder, bs_linear(builder, decoded, head, bias, 1));
}
