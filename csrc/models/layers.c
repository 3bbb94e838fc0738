#include "models/layers.h"

bs_operand bs_project(bs_builder *builder, bs_operand x, const char *module, const bs_part *parts,
                      bool biased) {
    const bs_operand weight = bs_stacked_matrices(builder, module, parts, x.width);
    const bs_operand bias = biased ? bs_joined_vectors(builder, module, parts, "bias") : BS_ABSENT;
    return bs_linear(builder, x, weight, bias, 1);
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
