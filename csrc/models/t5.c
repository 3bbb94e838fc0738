/* T5, T5 v1.1, Flan-T5 and mT5. */
#include <math.h>

#include "base/sizes.h"
#include "models/layers.h"
#include "models/models.h"

typedef struct {
    bs_builder *builder;
    const char *prefix;                        /* of the stacks' names */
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
    bs_operand column;
    int32_t *table = bs_constant_column(&column, model->builder, 2 * (int64_t)reach + 1, BS_INT32);
    for (int offset = -reach; table && offset <= reach; offset++)
        table[offset + reach] = bucket(model, offset, causal);
    return column;
}

static bs_operand norm(const t5 *model, bs_operand x, const char *module) {
    return bs_rms_norm(model->builder, x, module, model->epsilon);
}

#define PROJECT(model, x, module, ...)                                                             \
    bs_project((model)->builder, x, module, BS_PARTS(__VA_ARGS__), false)

/* Attends, projects back, and adds to the residual stream `x`. T5 does not scale its scores. */
static bs_operand attend(const t5 *model, bs_operand x, const char *module,
                         bs_attention_inputs inputs) {
    inputs.heads = model->heads;
    inputs.scale = 1;
    inputs.dropout = model->dropout;
    const bs_operand mixed = bs_attention(model->builder, inputs);
    const bs_operand update = PROJECT(model, mixed, module, {"o", model->width});
    return bs_dropout_add(model->builder, update, x, model->dropout);
}

static bs_operand self_attention(const t5 *model, bs_operand x, bs_attention_inputs inputs) {
    const char *module = "layer.0.SelfAttention.";
    const bs_operand normed = norm(model, x, "layer.0.layer_norm");
    const int64_t inner = model->inner;
    const bs_operand qkv = PROJECT(model, normed, module, {"q", inner}, {"k", inner}, {"v", inner});
    bs_split_qkv(&inputs, qkv, inner);
    return attend(model, x, module, inputs);
}

static bs_operand cross_attention(const t5 *model, bs_operand x, bs_operand encoded) {
    const char *module = "layer.1.EncDecAttention.";
    const bs_operand normed = norm(model, x, "layer.1.layer_norm");
    bs_attention_inputs inputs = {.q = PROJECT(model, normed, module, {"q", model->inner})};
    bs_split_kv(&inputs, PROJECT(model, encoded, module, {"k", model->inner}, {"v", model->inner}));
    return attend(model, x, module, inputs);
}

static bs_operand feed_forward(const t5 *model, bs_operand x, bool decoder) {
    const char *module = decoder ? "layer.2.DenseReluDense." : "layer.1.DenseReluDense.";
    bs_begin_half(model->builder, decoder ? "layer.2" : "layer.1");
    const bs_operand normed = norm(model, x, decoder ? "layer.2.layer_norm" : "layer.1.layer_norm");
    const int64_t size = model->feed_forward;
    bs_operand inner, gate = BS_ABSENT;
    if (model->gated) {
        const bs_operand both = PROJECT(model, normed, module, {"wi_0", size}, {"wi_1", size});
        inner = bs_columns(both, 0, size);
        gate = bs_columns(both, size, size);
    } else {
        inner = PROJECT(model, normed, module, {"wi", size});
    }
    inner = bs_activate(model->builder, inner, gate, model->activation, model->dropout);
    /* These models were trained in bfloat16, and their feed-forward layers use its range. */
    inner = bs_may_overflow(model->builder, inner);
    const bs_operand update = PROJECT(model, inner, module, {"wo", model->width});
    return bs_dropout_add(model->builder, update, x, model->dropout);
}

/* The decoder if it is given an encoder's output, and otherwise the encoder. */
static bs_operand stack(const t5 *model, bs_side side, int blocks, bs_operand encoded) {
    bs_builder *builder = model->builder;
    const bool decoder = encoded.value != 0;
    const char *prefix = model->prefix, *name = decoder ? "decoder" : "encoder";

    bs_begin_unit(builder, BS_UNIT_EMBEDDING, "%s%s.embed_tokens", prefix, name);
    const bs_operand table = bs_matrix_weight(builder, "", model->words, model->width);
    bs_operand x = bs_embed(builder, side, BS_INPUT_IDS, table, 1, -1);
    x = bs_dropout_add(builder, x, BS_ABSENT, model->dropout);

    bs_attention_inputs positions = {.causal = decoder};
    for (int block = 0; block < blocks; block++) {
        bs_begin_unit(builder, BS_UNIT_BLOCK, "%s%s.block.%d", prefix, name, block);
        if (block == 0) { /* the first block owns the position bias that they all use */
            positions.bias =
                bs_matrix_weight(builder, "layer.0.SelfAttention.relative_attention_bias",
                                 model->buckets, model->heads);
            positions.buckets = bucket_table(model, decoder);
        }
        x = self_attention(model, bs_offer_state(builder, side, x), positions);
        if (decoder) x = cross_attention(model, x, encoded);
        x = feed_forward(model, x, decoder);
    }

    bs_begin_unit(builder, BS_UNIT_TAIL, "%s%s.final_layer_norm", prefix, name);
    return bs_offer_last_state(
        builder, side, bs_dropout_add(builder, norm(model, x, ""), BS_ABSENT, model->dropout));
}

static t5 read_settings(bs_builder *builder, const bs_model_description *description) {
    const int64_t words = (int64_t)BS_SETTING("vocab_size");
    builder->graph->rules = (bs_batch_rules){.vocabulary = words, .blind_sees_all = true};
    return (t5){
        .builder = builder,
        .prefix = "",
        .words = words,
        .width = (int64_t)BS_SETTING("d_model"),
        .inner = (int64_t)(BS_SETTING("num_heads") * BS_SETTING("d_kv")),
        .feed_forward = (int64_t)BS_SETTING("d_ff"),
        .heads = (int)BS_SETTING("num_heads"),
        .buckets = (int)BS_SETTING("relative_attention_num_buckets"),
        .max_distance = (int)BS_SETTING("relative_attention_max_distance"),
        .activation = (bs_activation)BS_SETTING("activation"),
        .gated = BS_SETTING("is_gated_act") != 0,
        .epsilon = BS_SETTING("layer_norm_epsilon"),
        .dropout = BS_SETTING("dropout_rate"),
    };
}

void bs_build_t5(bs_builder *builder, const bs_model_description *description) {
    const t5 model = read_settings(builder, description);
    builder->graph->rules.has_source = builder->graph->rules.causal = true;
    const bs_operand encoded = stack(&model, BS_SOURCE, (int)BS_SETTING("num_layers"), BS_ABSENT);
    const bs_operand decoded =
        stack(&model, BS_TARGET, (int)BS_SETTING("num_decoder_layers"), encoded);

    bs_begin_unit(builder, BS_UNIT_HEAD, "lm_head");
    const double scale =
        BS_SETTING("scale_decoder_outputs") != 0 ? pow((double)model.width, -0.5) : 1;
    const bs_operand head = bs_matrix_weight(builder, "", model.words, model.width);
    bs_finish_with_loss(builder, bs_linear(builder, decoded, head, BS_ABSENT, scale));
}

/* The encoder alone; with `num_labels`, under a head that classifies each token. */
void bs_build_t5_encoder(bs_builder *builder, const bs_model_description *description) {
    t5 model = read_settings(builder, description);
    const int64_t classes = (int64_t)BS_SETTING("num_labels");
    if (classes) model.prefix = "transformer.";
    bs_operand x = stack(&model, BS_TARGET, (int)BS_SETTING("num_layers"), BS_ABSENT);
    if (!classes) return;

    bs_begin_unit(builder, BS_UNIT_HEAD, "classifier");
    x = bs_dropout_add(builder, x, BS_ABSENT, BS_SETTING("classifier_dropout"));
    bs_finish_with_loss(builder, bs_project(builder, x, "", BS_PARTS({"", classes}), true));
}
