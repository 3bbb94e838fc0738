/* T5, T5 v1.1, Flan-T5 and mT5. */
#include <math.h>

#include "base/sizes.h"
#include "models/models.h"

typedef struct {
    bs_builder *builder;
    int64_t words, width, inner, feed_forward; /* `inner` is heads × head size */
    int heads, buckets, max_distance;
    bs_activation activation;
    bool gated;
    double epsilon, dropout;
} t5;

/* The bucket of a key `offset` places after its query: exact nearby, logarithmic further off. Some
 * distances fall exactly on a boundary, so this keeps PyTorch's float32 and its order of steps.
 * (Its logarithm can be one ulp off, which moves a bucket for a few settings, none with 32
 * buckets.) */
static int32_t bucket(const t5 *model, int offset, bool causal) {
    const int count = causal ? model->buckets : model->buckets / 2, exact = count / 2;
    const int base = !causal && offset > 0 ? count : 0;
    const int distance = causal ? (int)bs_max(-offset, 0) : abs(offset);
    if (distance < exact) return base + distance;
    const float share = (float)log((double)((float)distance / (float)exact)) /
                        (float)log((double)model->max_distance / exact);
    return base + (int32_t)bs_min(count - 1, exact + (int64_t)(share * (float)(count - exact)));
}

static bs_operand bucket_table(const t5 *model, bool causal) {
    const int reach = model->max_distance;
    int32_t *table;
    const bs_operand column = bs_constant_column(model->builder, &table, 2 * (int64_t)reach + 1);
    for (int offset = -reach; table && offset <= reach; offset++)
        table[offset + reach] = bucket(model, offset, causal);
    return column;
}

static bs_operand norm(const t5 *model, bs_operand x, const char *module) {
    const bs_operand gain = bs_vector_weight(model->builder, module, model->width);
    return bs_norm(model->builder, x, gain, model->epsilon);
}

/* One product for all the parts, each `rows` wide. */
#define PROJECT(model, x, module, rows, ...)                                                       \
    project(model, x, module, rows, (const char *const[]){__VA_ARGS__, NULL})

static bs_operand project(const t5 *model, bs_operand x, const char *module, int64_t rows,
                          const char *const *parts) {
    const bs_operand weight = bs_stacked_weights(model->builder, module, parts, rows, x.width);
    return bs_linear(model->builder, x, weight, 1);
}

/* Attends, projects back, and adds to the residual stream `x`. T5 does not scale its scores. */
static bs_operand attend(const t5 *model, bs_operand x, const char *module,
                         bs_attention_inputs inputs) {
    inputs.heads = model->heads;
    inputs.scale = 1;
    inputs.dropout = model->dropout;
    const bs_operand mixed = bs_attention(model->builder, inputs);
    const bs_operand update = PROJECT(model, mixed, module, model->width, "o");
    return bs_dropout_add(model->builder, update, x, model->dropout);
}

static bs_operand self_attention(const t5 *model, bs_operand x, bs_attention_inputs inputs) {
    const char *module = "layer.0.SelfAttention.";
    const bs_operand normed = norm(model, x, "layer.0.layer_norm");
    const bs_operand qkv = PROJECT(model, normed, module, model->inner, "q", "k", "v");
    inputs.q = bs_columns(qkv, 0, 3);
    inputs.k = bs_columns(qkv, 1, 3);
    inputs.v = bs_columns(qkv, 2, 3);
    return attend(model, x, module, inputs);
}

static bs_operand cross_attention(const t5 *model, bs_operand x, bs_operand encoded) {
    const char *module = "layer.1.EncDecAttention.";
    const bs_operand normed = norm(model, x, "layer.1.layer_norm");
    const bs_operand q = PROJECT(model, normed, module, model->inner, "q");
    const bs_operand kv = PROJECT(model, encoded, module, model->inner, "k", "v");
    return attend(
        model, x, module,
        (bs_attention_inputs){.q = q, .k = bs_columns(kv, 0, 2), .v = bs_columns(kv, 1, 2)});
}

static bs_operand feed_forward(const t5 *model, bs_operand x, bool decoder) {
    const char *module = decoder ? "layer.2.DenseReluDense." : "layer.1.DenseReluDense.";
    const bs_operand normed = norm(model, x, decoder ? "layer.2.layer_norm" : "layer.1.layer_norm");
    bs_operand inner, gate = BS_ABSENT;
    if (model->gated) {
        const bs_operand both = PROJECT(model, normed, module, model->feed_forward, "wi_0", "wi_1");
        inner = bs_columns(both, 0, 2);
        gate = bs_columns(both, 1, 2);
    } else {
        inner = PROJECT(model, normed, module, model->feed_forward, "wi");
    }
    inner = bs_activate(model->builder, inner, gate, model->activation, model->dropout);
    const bs_operand update = PROJECT(model, inner, module, model->width, "wo");
    return bs_dropout_add(model->builder, update, x, model->dropout);
}

/* The encoder, or the decoder if it is given the encoder's output. */
static bs_operand stack(const t5 *model, bs_side side, int blocks, bs_operand encoded) {
    bs_builder *builder = model->builder;
    const bool decoder = side == BS_TARGET;
    const char *name = decoder ? "decoder" : "encoder";

    bs_begin_unit(builder, BS_UNIT_EMBEDDING, "%s.embed_tokens", name);
    bs_operand x =
        bs_embed(builder, side, bs_matrix_weight(builder, "", model->words, model->width));
    x = bs_dropout_add(builder, x, BS_ABSENT, model->dropout);

    bs_attention_inputs positions = {.causal = decoder};
    for (int block = 0; block < blocks; block++) {
        bs_begin_unit(builder, BS_UNIT_BLOCK, "%s.block.%d", name, block);
        if (block == 0) { /* the first block owns the position bias that they all use */
            positions.bias =
                bs_matrix_weight(builder, "layer.0.SelfAttention.relative_attention_bias",
                                 model->buckets, model->heads);
            positions.buckets = bucket_table(model, decoder);
        }
        x = self_attention(model, x, positions);
        if (decoder) x = cross_attention(model, x, encoded);
        x = feed_forward(model, x, decoder);
    }

    bs_begin_unit(builder, BS_UNIT_TAIL, "%s.final_layer_norm", name);
    return bs_dropout_add(builder, norm(model, x, ""), BS_ABSENT, model->dropout);
}

void bs_build_t5(bs_builder *builder, const bs_model_description *description) {
#define SETTING(name) bs_setting_value(builder, description, name)
    const t5 model = {
        .builder = builder,
        .words = (int64_t)SETTING("vocab_size"),
        .width = (int64_t)SETTING("d_model"),
        .inner = (int64_t)(SETTING("num_heads") * SETTING("d_kv")),
        .feed_forward = (int64_t)SETTING("d_ff"),
        .heads = (int)SETTING("num_heads"),
        .buckets = (int)SETTING("relative_attention_num_buckets"),
        .max_distance = (int)SETTING("relative_attention_max_distance"),
        .activation = (bs_activation)SETTING("activation"),
        .gated = SETTING("is_gated_act") != 0,
        .epsilon = SETTING("layer_norm_epsilon"),
        .dropout = SETTING("dropout_rate"),
    };
    const int encoder_blocks = (int)SETTING("num_layers");
    const int decoder_blocks = (int)SETTING("num_decoder_layers");
    const double head_scale =
        SETTING("scale_decoder_outputs") != 0 ? pow((double)model.width, -0.5) : 1;
#undef SETTING

    bs_operand *results = builder->graph->results;
    builder->graph->vocabulary = model.words;
    results[BS_RESULT_ENCODER_HIDDEN] = stack(&model, BS_SOURCE, encoder_blocks, BS_ABSENT);
    results[BS_RESULT_HIDDEN] =
        stack(&model, BS_TARGET, decoder_blocks, results[BS_RESULT_ENCODER_HIDDEN]);

    bs_begin_unit(builder, BS_UNIT_HEAD, "lm_head");
    const bs_operand head = bs_matrix_weight(builder, "", model.words, model.width);
    results[BS_RESULT_LOGITS] = bs_linear(builder, results[BS_RESULT_HIDDEN], head, head_scale);
    results[BS_RESULT_LOSSES] = bs_cross_entropy(builder, results[BS_RESULT_LOGITS]);
}
