/* Llama, and its variants Mistral and Qwen2, which differ only in which layers have a bias. */
#include <math.h>

#include "models/layers.h"
#include "models/models.h"

typedef struct {
    bs_builder *builder;
    int64_t width, head_size, feed_forward;
    int heads, key_heads;
    bool qkv_bias, output_bias, mlp_bias;
    bs_activation activation;
    double epsilon, dropout;
    bs_operand frequencies;
} llama;

/* In float32, as transformers has them: at large positions the rounding shows in the angle.
 *
 * Scaling slows every frequency by `rope_factor`; or, given llama3's original length, only those
 * that turn few times in that length. */
static bs_operand rotary_frequencies(bs_builder *builder, const bs_model_description *description,
                                     int64_t head_size) {
    const double theta = BS_SETTING("rope_theta"), length = BS_SETTING("rope_original_length");
    const double low = BS_SETTING("rope_low_turns"), high = BS_SETTING("rope_high_turns");
    const float factor = (float)BS_SETTING("rope_factor");
    bs_operand column;
    float *table = bs_constant_column(&column, builder, head_size / 2, BS_FLOAT32);
    for (int64_t i = 0; table && i < head_size / 2; i++) {
        const float plain = 1 / (float)pow(theta, (double)((float)(2 * i) / (float)head_size));
        const double turns = length * plain / (2 * M_PI);
        const float kept = length > 0 ? (float)fmin(1, fmax(0, (turns - low) / (high - low))) : 0;
        table[i] = (1 - kept) * plain / factor + kept * plain;
    }
    return column;
}

static bs_operand self_attention(const llama *model, bs_operand x) {
    bs_builder *builder = model->builder;
    const int64_t queries = model->heads * model->head_size,
                  keys = model->key_heads * model->head_size;
    bs_operand inner = bs_rms_norm(builder, x, "input_layernorm", model->epsilon);
    inner = bs_project(builder, inner, "self_attn.",
                       BS_PARTS({"q_proj", queries}, {"k_proj", keys}, {"v_proj", keys}),
                       model->qkv_bias);
    inner = bs_rotary(builder, inner, model->frequencies, model->heads + model->key_heads);
    bs_attention_inputs inputs = {.heads = model->heads,
                                  .causal = true,
                                  .scale = 1 / sqrt((double)model->head_size),
                                  .dropout = model->dropout};
    bs_split_qkv(&inputs, inner, queries);
    inner = bs_project(builder, bs_attention(builder, inputs), "self_attn.",
                       BS_PARTS({"o_proj", model->width}), model->output_bias);
    return bs_dropout_add(builder, inner, x, 0);
}

static bs_operand feed_forward(const llama *model, bs_operand x) {
    bs_builder *builder = model->builder;
    const int64_t size = model->feed_forward;
    bs_begin_half(builder, "mlp");
    bs_operand inner = bs_rms_norm(builder, x, "post_attention_layernorm", model->epsilon);
    inner = bs_project(builder, inner, "mlp.", BS_PARTS({"gate_proj", size}, {"up_proj", size}),
                       model->mlp_bias);
    inner = bs_activate(builder, bs_columns(inner, 0, size), bs_columns(inner, size, size),
                        model->activation, 0);
    inner =
        bs_project(builder, inner, "mlp.", BS_PARTS({"down_proj", model->width}), model->mlp_bias);
    return bs_dropout_add(builder, inner, x, 0);
}

void bs_build_llama(bs_builder *builder, const bs_model_description *description) {
    llama model = {
        .builder = builder,
        .width = (int64_t)BS_SETTING("hidden_size"),
        .head_size = (int64_t)BS_SETTING("head_dim"),
        .feed_forward = (int64_t)BS_SETTING("intermediate_size"),
        .heads = (int)BS_SETTING("num_attention_heads"),
        .key_heads = (int)BS_SETTING("num_key_value_heads"),
        .qkv_bias = BS_SETTING("qkv_bias") != 0,
        .output_bias = BS_SETTING("output_bias") != 0,
        .mlp_bias = BS_SETTING("mlp_bias") != 0,
        .activation = (bs_activation)BS_SETTING("activation"),
        .epsilon = BS_SETTING("rms_norm_eps"),
        .dropout = BS_SETTING("attention_dropout"),
    };
    const int64_t words = (int64_t)BS_SETTING("vocab_size");
    builder->graph->rules =
        (bs_batch_rules){.vocabulary = words, .causal = true, .shifts_labels = true};
    model.frequencies = rotary_frequencies(builder, description, model.head_size);

    bs_begin_unit(builder, BS_UNIT_EMBEDDING, "model.embed_tokens");
    const bs_operand table = bs_matrix_weight(builder, "", words, model.width);
    bs_operand x =
        bs_embed(builder, BS_TARGET, BS_INPUT_IDS, table, 1, (int)BS_SETTING("padding_id"));
    for (int index = 0; index < (int)BS_SETTING("num_hidden_layers"); index++) {
        bs_begin_unit(builder, BS_UNIT_BLOCK, "model.layers.%d", index);
        x = feed_forward(&model, self_attention(&model, bs_offer_state(builder, BS_TARGET, x)));
    }

    bs_begin_unit(builder, BS_UNIT_TAIL, "model.norm");
    x = bs_offer_last_state(builder, BS_TARGET, bs_rms_norm(builder, x, "", model.epsilon));
    bs_begin_unit(builder, BS_UNIT_HEAD, "lm_head");
    bs_finish_with_loss(builder, bs_project(builder, x, "", BS_PARTS({"", words}), false));
}
