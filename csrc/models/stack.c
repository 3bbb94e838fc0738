/* Builds a stack, and the block that most families share. */
#include "models/stack.h"

bs_operand bs_add_residual(bs_builder *builder, const bs_stack *stack, bs_operand x,
                           bs_operand output) {
    if (stack->scales_residual) output = bs_scale(builder, output, stack->residual_scale, false);
    return bs_dropout_add(builder, output, x, stack->residual_dropout);
}

static bs_operand norm_if_named(bs_builder *builder, const bs_stack *stack, const char *name,
                                bs_operand x) {
    return name ? bs_build_norm(builder, &stack->norm, name, x) : x;
}

static bs_operand end_sublayer(bs_builder *builder, const bs_stack *stack,
                               const bs_sublayer *around, bs_operand x, bs_operand output) {
    output = norm_if_named(builder, stack, around->after, output);
    x = around->skips_dropout ? bs_dropout_add(builder, output, x, 0)
                              : bs_add_residual(builder, stack, x, output);
    return norm_if_named(builder, stack, around->after_sum, x);
}

bs_operand bs_build_block(bs_builder *builder, bs_stack *stack, int index, bs_operand x) {
    bs_operand y = norm_if_named(builder, stack, stack->around_attention.before, x);
    y = bs_build_self_attention(builder, &stack->attention, y);
    x = end_sublayer(builder, stack, &stack->around_attention, x, y);

    if (stack->encoded.value) {
        y = norm_if_named(builder, stack, stack->around_cross_attention.before, x);
        y = bs_build_cross_attention(builder, &stack->cross_attention, y, stack->encoded);
        x = end_sublayer(builder, stack, &stack->around_cross_attention, x, y);
    }

    bs_begin_mlp_unit(builder, stack->mlp_unit);
    y = norm_if_named(builder, stack, stack->around_mlp.before, x);
    y = stack->traits[index].has_experts ? bs_build_experts(builder, &stack->experts, y)
                                         : bs_build_mlp(builder, &stack->mlp, y);
    return end_sublayer(builder, stack, &stack->around_mlp, x, y);
}

static bs_operand build_ending(bs_builder *builder, const bs_stack *stack, bs_operand x) {
    if (stack->final_norm) {
        bs_begin_unit(builder, BS_UNIT_POST_BLOCK, "%s.%s", stack->name, stack->final_norm);
        x = bs_build_norm(builder, &stack->norm, "", x);
    }
    if (stack->final_projection) {
        bs_begin_unit(builder, BS_UNIT_POST_BLOCK, "%s.%s", stack->name, stack->final_projection);
        x = bs_project(builder, x, "", BS_PARTS({"", stack->embedding.size}), false);
    }
    return bs_build_dropout(builder, stack->final_dropout, x);
}

bs_operand bs_build_stack(bs_builder *builder, bs_stack stack, bs_side side) {
    const bs_batch_rules *rules = &builder->graph->rules;
    const bool is_source = side == BS_SOURCE;
    bs_block_builder *build_block = stack.build_block ? stack.build_block : bs_build_block;
    stack.attention.causal = !is_source && rules->causal;
    stack.attention.norm = stack.norm;
    const bs_rotation usual = bs_make_rotation(builder, &stack.rotary);
    const bs_rotation in_window =
        stack.window_rotary.size ? bs_make_rotation(builder, &stack.window_rotary) : usual;

    const bs_embedding_place place = {stack.name, stack.hidden_size, &stack.norm, side};
    bs_operand x = bs_build_embedding(builder, &stack.embedding, place);
    for (int index = 0; index < stack.block_count; index++) {
        const bs_block_traits traits = stack.traits[index];
        stack.attention.window = traits.windowed ? (int)rules->window : 0;
        stack.attention.rotation = traits.unrotated  ? (bs_rotation){0}
                                   : traits.windowed ? in_window
                                                     : usual;
        bs_begin_unit(builder, BS_UNIT_BLOCK, "%s.%s.%d", stack.name, stack.blocks, index);
        bs_offer(builder, is_source ? BS_RESULT_ENCODER_STATES : BS_RESULT_STATES, x);
        x = build_block(builder, &stack, index, x);
    }
    return bs_offer(builder, is_source ? BS_RESULT_ENCODER_HIDDEN : BS_RESULT_HIDDEN,
                    build_ending(builder, &stack, x));
}
