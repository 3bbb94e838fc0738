#include "models/layers.h"

#include <stdio.h>

/* The adapter's weights are "<unit>.<module><part>.lora_A.weight", and the same with B. */
static void adapt(bs_builder *builder, bs_operand y, bs_operand x, const char *module,
                  const char *part, bs_tuning tuning) {
    char layer[BS_NAME_BYTES];
    (void)snprintf(layer, sizeof layer, "%s%s.", module, part);
    const bs_operand a =
        bs_stacked_matrices(builder, layer, BS_PARTS({"lora_A", tuning.rank}), x.width);
    const bs_operand b =
        bs_stacked_matrices(builder, layer, BS_PARTS({"lora_B", y.width}), tuning.rank);
    if (tuning.dropout > 0) x = bs_dropout_add(builder, x, BS_ABSENT, tuning.dropout);
    bs_add_low_rank(builder, y, x, a, b, tuning.scale);
}

bs_operand bs_project(bs_builder *builder, bs_operand x, const char *module, const bs_part *parts,
                      bool biased) {
    const bs_graph *graph = builder->graph;
    const bs_operand weight = bs_stacked_matrices(builder, module, parts, x.width);
    const bs_operand bias = biased ? bs_joined_vectors(builder, module, parts, "bias") : BS_ABSENT;
    const bs_operand y = bs_linear(builder, x, weight, bias, 1);
    if (graph->list.status != BS_OK) return y;

    const bs_parameter stack =
        graph->parameters.items[bs_op_list_value(&graph->list, weight).index];
    for (int i = 0; stack.use == BS_USE_PROJECTION && i < stack.weight_count; i++) {
        const bs_weight part = graph->weights.items[stack.first_weight + i];
        const bs_tuning tuning = bs_tuning_of(builder, part.name);
        if (tuning.rank > 0)
            adapt(builder, bs_columns(y, part.first_row, part.rows), x, module, parts[i].name,
                  tuning);
    }
    return y;
}

bs_operand bs_rms_norm(bs_builder *builder, bs_operand x, const char *module, double epsilon) {
    const bs_operand gain = bs_joined_vectors(builder, module, BS_PARTS({"", x.width}), "weight");
    return bs_norm(builder, x, gain, BS_ABSENT, epsilon);
}

bs_operand bs_layer_norm(bs_builder *builder, bs_operand x, const char *module, double epsilon) {
    const bs_part *whole = BS_PARTS({"", x.width});
    const bs_operand gain = bs_joined_vectors(builder, module, whole, "weight");
    return bs_norm(builder, x, gain, bs_joined_vectors(builder, module, whole, "bias"), epsilon);
}

void bs_split_kv(bs_attention_inputs *inputs, bs_operand kv) {
    inputs->k = bs_columns(kv, 0, kv.width / 2);
    inputs->v = bs_columns(kv, kv.width / 2, kv.width / 2);
}

void bs_split_qkv(bs_attention_inputs *inputs, bs_operand qkv, int64_t query_width) {
    inputs->q = bs_columns(qkv, 0, query_width);
    bs_split_kv(inputs, bs_columns(qkv, query_width, qkv.width - query_width));
}

bs_operand bs_offer_state(bs_builder *builder, bs_side side, bs_operand x) {
    return bs_offer(builder, side == BS_SOURCE ? BS_RESULT_ENCODER_STATES : BS_RESULT_STATES, x);
}

bs_operand bs_offer_last_state(bs_builder *builder, bs_side side, bs_operand x) {
    return bs_offer(builder, side == BS_SOURCE ? BS_RESULT_ENCODER_HIDDEN : BS_RESULT_HIDDEN, x);
}

void bs_finish_with_loss(bs_builder *builder, bs_operand logits) {
    builder->graph->rules.classes = logits.width;
    bs_offer(builder, BS_RESULT_LOGITS, logits);
    bs_offer(builder, BS_RESULT_LOSSES, bs_cross_entropy(builder, logits));
}
