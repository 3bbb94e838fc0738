/* Builds the ops of projections, norms, attention and MLPs. */
#include "models/layers.h"

#include <stdio.h>

void bs_build_adapter(bs_builder *builder, bs_operand y, bs_operand x, const char *module,
                      const char *part, bs_tuning tuning) {
    char layer[BS_NAME_BYTES];
    (void)snprintf(layer, sizeof layer, "%s%s.", module, part);
    if (*layer == '.') *layer = 0; /* the unit is itself the linear layer */
    const bs_operand a =
        bs_stacked_matrices(builder, layer, BS_PARTS({"lora_A", tuning.rank}), x.width);
    const bs_operand b =
        bs_stacked_matrices(builder, layer, BS_PARTS({"lora_B", y.width}), tuning.rank);
    if (tuning.dropout > 0) x = bs_dropout_add(builder, x, BS_ABSENT, tuning.dropout);
    bs_add_low_rank(builder, y, x, (bs_low_rank){.a = a, .b = b, .scale = tuning.scale});
}

/* Weights can be stacked in one parameter only if they have one type. */
static bool have_one_type(bs_builder *builder, const char *module, const bs_part *parts) {
    const bs_dtype first = bs_tuning_of_part(builder, module, parts->name).quantization;
    for (; parts->name; parts++)
        if (bs_tuning_of_part(builder, module, parts->name).quantization != first) return false;
    return true;
}

static void project_into(bs_builder *builder, bs_operand y, bs_operand x, const char *module,
                         const bs_part *parts, bool biased) {
    const bs_operand weight = bs_stacked_matrices(builder, module, parts, x.width);
    const bs_operand bias = biased ? bs_joined_vectors(builder, module, parts, "bias") : BS_ABSENT;
    bs_linear_into(builder, y, x, weight, bias);
}

bs_operand bs_project(bs_builder *builder, bs_operand x, const char *module, const bs_part *parts,
                      bool biased) {
    int64_t width = 0;
    for (const bs_part *part = parts; part->name; part++) width += part->rows;
    const bs_operand y = bs_new_columns(builder, x, width);
    const bool is_stacked = have_one_type(builder, module, parts);
    if (is_stacked) project_into(builder, y, x, module, parts, biased);

    for (int64_t column = 0; parts->name; column += parts->rows, parts++) {
        const bs_operand own = bs_columns(y, column, parts->rows);
        if (!is_stacked) project_into(builder, own, x, module, BS_PARTS(*parts), biased);
        const bs_tuning tuning = bs_tuning_of_part(builder, module, parts->name);
        if (tuning.rank > 0) bs_build_adapter(builder, own, x, module, parts->name, tuning);
    }
    return y;
}

bs_operand bs_build_norm(bs_builder *builder, const bs_norm_layer *layer, const char *module,
                         bs_operand x) {
    const bs_part *whole = BS_PARTS({"", x.width});
    const bs_operand weight = bs_joined_vectors(builder, module, whole, "weight");
    const bs_operand bias = layer->kind == BS_LAYER_NORM
                                ? bs_joined_vectors(builder, module, whole, "bias")
                                : BS_ABSENT;
    return bs_norm(builder, x, weight, bias, layer->epsilon, layer->weight_offset);
}

bs_operand bs_build_dropout(bs_builder *builder, bs_dropout_layer layer, bs_operand x) {
    return layer.present ? bs_dropout_add(builder, x, BS_ABSENT, layer.rate) : x;
}

static bs_operand norm_queries_and_keys(bs_builder *builder, const bs_attention_layer *layer,
                                        bs_operand qkv) {
    const bool by_head = layer->qk_norm == BS_NORM_EACH_HEAD;
    const int64_t q_size = layer->head_size * (by_head ? 1 : layer->heads);
    const int64_t k_size = layer->head_size * (by_head ? 1 : layer->key_heads);
    const bs_operand q_weight =
        bs_joined_vectors(builder, layer->module, BS_PARTS({"q_norm", q_size}), "weight");
    const bs_operand k_weight =
        bs_joined_vectors(builder, layer->module, BS_PARTS({"k_norm", k_size}), "weight");
    return bs_qk_norm(builder, qkv, q_weight, k_weight,
                      (bs_op_settings){.heads = by_head ? (int)layer->heads : 1,
                                       .key_heads = by_head ? (int)layer->key_heads : 1,
                                       .epsilon = layer->norm.epsilon,
                                       .weight_offset = layer->norm.weight_offset});
}

/* Attends over `kv`, which has the keys and values side by side, and projects the result. */
static bs_operand attend(bs_builder *builder, const bs_attention_layer *layer,
                         bs_attention_inputs inputs, bs_operand kv, int64_t hidden_size) {
    inputs.k = bs_columns(kv, 0, kv.width / 2);
    inputs.v = bs_columns(kv, kv.width / 2, kv.width / 2);
    inputs.heads = (int)layer->heads;
    inputs.scale = layer->scale;
    inputs.cap = layer->cap;
    inputs.dropout = layer->dropout;
    return bs_project(builder, bs_attention(builder, inputs), layer->module,
                      BS_PARTS({layer->output, hidden_size}), layer->output_bias);
}

bs_operand bs_build_self_attention(bs_builder *builder, const bs_attention_layer *layer,
                                   bs_operand x) {
    const int64_t queries = layer->heads * layer->head_size;
    const int64_t keys = layer->key_heads * layer->head_size;
    const bs_part *parts =
        layer->key ? BS_PARTS({layer->query, queries}, {layer->key, keys}, {layer->value, keys})
                   : BS_PARTS({layer->query, queries + 2 * keys});
    bs_operand qkv = bs_project(builder, x, layer->module, parts, layer->qkv_bias);
    if (layer->grouped_by_head)
        qkv = bs_regroup(builder, qkv, (int)layer->heads, (int)layer->head_size);
    if (layer->qk_norm != BS_NO_QK_NORM) qkv = norm_queries_and_keys(builder, layer, qkv);
    if (layer->rotation.frequencies.value)
        qkv = bs_rotary(builder, qkv, layer->rotation, (int)(layer->heads + layer->key_heads),
                        (int)layer->head_size);
    const bs_attention_inputs inputs = {.q = bs_columns(qkv, 0, queries),
                                        .bias = layer->position_bias,
                                        .buckets = layer->buckets,
                                        .causal = layer->causal,
                                        .window = layer->window};
    return attend(builder, layer, inputs, bs_columns(qkv, queries, 2 * keys), x.width);
}

bs_operand bs_build_cross_attention(bs_builder *builder, const bs_attention_layer *layer,
                                    bs_operand x, bs_operand encoded) {
    const int64_t queries = layer->heads * layer->head_size;
    const int64_t keys = layer->key_heads * layer->head_size;
    const bs_operand q =
        bs_project(builder, x, layer->module, BS_PARTS({layer->query, queries}), layer->qkv_bias);
    const bs_operand kv =
        bs_project(builder, encoded, layer->module,
                   BS_PARTS({layer->key, keys}, {layer->value, keys}), layer->qkv_bias);
    return attend(builder, layer, (bs_attention_inputs){.q = q}, kv, x.width);
}

bs_operand bs_build_mlp(bs_builder *builder, const bs_mlp_layer *layer, bs_operand x) {
    const int64_t size = layer->size;
    const bs_part *parts = !layer->gate ? BS_PARTS({layer->up, size})
                           : layer->up  ? BS_PARTS({layer->gate, size}, {layer->up, size})
                                        : BS_PARTS({layer->gate, 2 * size});
    bs_operand inner = bs_project(builder, x, layer->module, parts, layer->biased);
    const bs_operand factor = layer->gate ? bs_columns(inner, size, size) : BS_ABSENT;
    inner =
        bs_activate(builder, bs_columns(inner, 0, size), factor, layer->activation, layer->dropout);
    if (layer->may_overflow) inner = bs_may_overflow(builder, inner);
    return bs_project(builder, inner, layer->module, BS_PARTS({layer->down, x.width}),
                      layer->biased);
}
