/* Builds a head's units. */
#include "models/head.h"

static bs_operand pool(bs_builder *builder, bs_operand x) {
    return builder->graph->rules.pooling == BS_NO_POOLING ? x : bs_pool(builder, x);
}

static bs_operand build_transform(bs_builder *builder, const bs_head_transform *layer,
                                  const bs_norm_layer *norm, bs_operand x) {
    bs_begin_unit(builder, BS_UNIT_POST_BLOCK, "%s", layer->dense);
    x = bs_build_dropout(builder, layer->dropout, pool(builder, x));
    x = bs_project(builder, x, "", BS_PARTS({"", x.width}), true);
    x = bs_activate(builder, x, BS_ABSENT, layer->activation, 0);
    if (!layer->norm) return x;
    bs_begin_unit(builder, BS_UNIT_POST_BLOCK, "%s", layer->norm);
    return bs_build_norm(builder, norm, "", x);
}

void bs_build_head(bs_builder *builder, const bs_head_layer *layer, const bs_norm_layer *norm,
                   bs_operand x) {
    if (layer->transform.dense) x = build_transform(builder, &layer->transform, norm, x);
    const bs_batch_rules *rules = &builder->graph->rules;
    const bool is_over_vocabulary =
        layer->classes == rules->vocabulary && rules->pooling == BS_NO_POOLING;
    for (int part = 0; is_over_vocabulary && part < BS_HEAD_PARTS; part++)
        bs_begin_unit(builder, BS_UNIT_HEAD_PART, "%s.part.%d", layer->name, part);
    bs_begin_unit(builder, BS_UNIT_HEAD, "%s", layer->name);
    x = bs_build_dropout(builder, layer->dropout, layer->transform.dense ? x : pool(builder, x));
    bs_operand weight = bs_matrix_weight(builder, "", layer->classes, x.width), bias = BS_ABSENT;
    if (layer->biased)
        bias = bs_joined_vectors(builder, "", BS_PARTS({"", layer->classes}), "bias");
    else if (layer->bias_buffer)
        bias = bs_buffer_matrix(builder, layer->bias_buffer, 1, layer->classes);
    /* A language model's head is split as its embedding is. A classifier is too small to split. */
    if (layer->classes == builder->graph->rules.vocabulary) {
        bs_split split = {.segments = {bs_even_segment(layer->classes, bs_ranks(builder))}};
        weight = bs_split_weights(builder, weight, &split);
        split.by_columns = !layer->biased; /* a buffer is a matrix of one row */
        if (bias.value) bias = bs_split_weights(builder, bias, &split);
    }
    bs_operand logits = bs_linear(builder, x, weight, bias, layer->scale, BS_USE_HEAD);
    if (layer->cap > 0) logits = bs_soft_cap(builder, logits, layer->cap);
    bs_offer(builder, BS_RESULT_LOGITS, logits);
    bs_offer(builder, BS_RESULT_LOSSES, bs_cross_entropy(builder, logits));
}
