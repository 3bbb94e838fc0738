/* Builds the ops of a router and its experts. */
#include "models/experts.h"

/* The router is small, and rounding it could change the routes, so it stays in float32. */
static bs_routing route(bs_builder *builder, const bs_experts_layer *layer, bs_operand x) {
    const bs_batch_rules *rules = &builder->graph->rules;
    const bs_operand weight = bs_matrix_weight(builder, "mlp.gate", rules->experts, x.width);
    const bs_operand logits = bs_linear(builder, x, weight, BS_ABSENT, 1, BS_USE_OTHER);
    bs_offer(builder, BS_RESULT_ROUTER_LOGITS, logits);
    return bs_route_tokens(builder, logits, rules->active_experts, layer->normalizes);
}

static bs_operand project(bs_builder *builder, bs_operand x, const char *name, int64_t size,
                          const bs_routing *routing) {
    const bs_operand weight =
        bs_expert_matrices(builder, name, builder->graph->rules.experts, size, x.width);
    return bs_grouped_linear(builder, x, weight, routing);
}

bs_operand bs_build_experts(bs_builder *builder, const bs_experts_layer *layer, bs_operand x) {
    const int64_t size = layer->size;
    const bs_routing routing = route(builder, layer, x);
    bs_operand rows = bs_dispatch(builder, x, &routing);
    rows = project(builder, rows, "mlp.experts.gate_up_proj", 2 * size, &routing);
    rows = bs_activate(builder, bs_columns(rows, 0, size), bs_columns(rows, size, size),
                       layer->activation, 0);
    rows = project(builder, rows, "mlp.experts.down_proj", x.width, &routing);
    return bs_combine(builder, rows, &routing);
}
