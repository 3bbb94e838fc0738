#include "graph/builder.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static bool failed(const bs_builder *builder) {
    return builder->graph->list.status != BS_OK;
}

void bs_begin_unit(bs_builder *builder, bs_unit_kind kind, const char *name_format, ...) {
    if (failed(builder)) return;
    bs_unit unit = {.kind = kind};
    va_list arguments;
    va_start(arguments, name_format);
    (void)vsnprintf(unit.name, sizeof unit.name, name_format, arguments);
    va_end(arguments);
    builder->graph->list.status = BS_APPEND(builder->graph->units, unit);
}

/* Writes the name under which a weight of the current unit is kept. Returns whether it is tied. */
static bool name_weight(char *name, bs_builder *builder, const char *module, const char *part) {
    bs_graph *graph = builder->graph;
    const char *unit = graph->units.items[graph->units.count - 1].name;
    if (snprintf(name, BS_NAME_BYTES, "%s%s%s%s.weight", unit, *module ? "." : "", module, part) >=
        BS_NAME_BYTES)
        graph->list.status = bs_fail(BS_INTERNAL, "the name %s... is too long", name);
    for (const bs_tie *tie = builder->ties; tie < builder->ties + builder->tie_count; tie++) {
        if (strcmp(name, tie->alias) != 0 && strcmp(name, tie->target) != 0) continue;
        (void)snprintf(name, BS_NAME_BYTES, "%s", tie->target);
        return true;
    }
    return false;
}

static bs_operand use_parameter(bs_graph *graph, int index) {
    if (graph->list.status != BS_OK) return BS_ABSENT;
    const bs_parameter *parameter = &graph->parameters.items[index];
    return bs_op_list_add_value(&graph->list,
                                (bs_value){.role = BS_ROLE_PARAMETER,
                                           .index = index,
                                           .rows = parameter->rows,
                                           .width = parameter->width,
                                           .dtype = parameter->constant ? BS_INT32 : BS_FLOAT32});
}

static bs_operand declare(bs_builder *builder, const char *module, const char *const *parts,
                          bs_weight weight, int64_t width) {
    bs_graph *graph = builder->graph;
    weight.parameter = graph->parameters.count;
    for (; *parts && !failed(builder); parts++, weight.first_row += weight.rows) {
        const bool tied = name_weight(weight.name, builder, module, *parts);
        for (int i = 0; tied && i < graph->weights.count; i++)
            if (strcmp(graph->weights.items[i].name, weight.name) == 0)
                return use_parameter(graph, graph->weights.items[i].parameter);
        if (!failed(builder)) graph->list.status = BS_APPEND(graph->weights, weight);
    }
    if (!failed(builder))
        graph->list.status =
            BS_APPEND(graph->parameters, (bs_parameter){.rows = weight.first_row, .width = width});
    return use_parameter(graph, weight.parameter);
}

static const char *const one_part[] = {"", NULL};

bs_operand bs_stacked_weights(bs_builder *builder, const char *module, const char *const *parts,
                              int64_t rows, int64_t width) {
    return declare(builder, module, parts, (bs_weight){.rows = rows}, width);
}

bs_operand bs_matrix_weight(bs_builder *builder, const char *module, int64_t rows, int64_t width) {
    return bs_stacked_weights(builder, module, one_part, rows, width);
}

bs_operand bs_vector_weight(bs_builder *builder, const char *module, int64_t width) {
    return declare(builder, module, one_part, (bs_weight){.rows = 1, .is_vector = true}, width);
}

bs_operand bs_constant_column(bs_builder *builder, int32_t **values, int64_t rows) {
    bs_graph *graph = builder->graph;
    *values = NULL;
    if (!failed(builder))
        graph->list.status = BS_APPEND(graph->parameters, (bs_parameter){.rows = rows, .width = 1});
    if (failed(builder)) return BS_ABSENT;
    bs_parameter *parameter = &graph->parameters.items[graph->parameters.count - 1];
    graph->list.status = BS_NEW(parameter->constant, rows);
    *values = parameter->constant;
    return use_parameter(graph, graph->parameters.count - 1);
}

bs_operand bs_columns(bs_operand whole, int index, int count) {
    const int64_t width = whole.width / count;
    return (bs_operand){
        .value = whole.value, .column = whole.column + index * width, .width = width};
}

static bs_value value_of(const bs_builder *builder, bs_operand operand) {
    return bs_op_list_value(&builder->graph->list, operand);
}

static bs_operand input(bs_builder *builder, bs_side side, bs_input column) {
    const bs_dtype dtype = column == BS_INPUT_LABEL_WEIGHTS ? BS_FLOAT32 : BS_INT32;
    return bs_op_list_add_value(
        &builder->graph->list,
        (bs_value){
            .role = BS_ROLE_INPUT, .index = (int)column, .side = side, .width = 1, .dtype = dtype});
}

/* Gives the op a new first output, on the side of `tokens`, and appends it. */
static bs_operand emit(bs_builder *builder, bs_op op, bs_operand tokens, int64_t width) {
    bs_graph *graph = builder->graph;
    op.unit = graph->units.count - 1;
    op.side = value_of(builder, tokens).side;
    op.out[0] = bs_op_list_add_activation(&graph->list, op.side, width);
    if (op.settings.dropout > 0) op.settings.site = builder->sites++;
    bs_op_list_add_op(&graph->list, &op);
    return op.out[0];
}

bs_operand bs_embed(bs_builder *builder, bs_side side, bs_operand table) {
    const bs_operand ids = input(builder, side, BS_INPUT_IDS);
    return emit(builder, (bs_op){.kind = BS_OP_EMBED, .in = {table, ids}, .settings.scale = 1}, ids,
                table.width);
}

bs_operand bs_linear(bs_builder *builder, bs_operand x, bs_operand weight, double scale) {
    const bs_op op = {.kind = BS_OP_LINEAR, .in = {x, weight}, .settings.scale = scale};
    return emit(builder, op, x, value_of(builder, weight).rows);
}

bs_operand bs_norm(bs_builder *builder, bs_operand x, bs_operand gain, double epsilon) {
    const bs_op op = {.kind = BS_OP_NORM, .in = {x, gain}, .settings.epsilon = epsilon};
    return emit(builder, op, x, x.width);
}

bs_operand bs_activate(bs_builder *builder, bs_operand x, bs_operand gate, bs_activation activation,
                       double dropout) {
    const bs_op op = {.kind = BS_OP_ACTIVATE,
                      .in = {x, gate},
                      .settings = {.activation = activation, .dropout = dropout}};
    return emit(builder, op, x, x.width);
}

bs_operand bs_dropout_add(bs_builder *builder, bs_operand x, bs_operand addend, double dropout) {
    const bs_op op = {.kind = BS_OP_DROPOUT_ADD, .in = {x, addend}, .settings.dropout = dropout};
    return emit(builder, op, x, x.width);
}

bs_operand bs_attention(bs_builder *builder, bs_attention_inputs inputs) {
    const bs_operand log_sum = bs_op_list_add_activation(
        &builder->graph->list, value_of(builder, inputs.q).side, inputs.heads);
    const bs_op op = {.kind = BS_OP_ATTENTION,
                      .out = {[1] = log_sum},
                      .in = {inputs.q, inputs.k, inputs.v, inputs.bias, inputs.buckets},
                      .key_side = value_of(builder, inputs.k).side,
                      .settings = {.heads = inputs.heads,
                                   .causal = inputs.causal,
                                   .blind_sees_all = true,
                                   .scale = inputs.scale,
                                   .dropout = inputs.dropout}};
    return emit(builder, op, inputs.q, inputs.v.width);
}

bs_operand bs_cross_entropy(bs_builder *builder, bs_operand logits) {
    const bs_side side = value_of(builder, logits).side;
    const bs_operand labels = input(builder, side, BS_INPUT_LABELS);
    const bs_operand weights = input(builder, side, BS_INPUT_LABEL_WEIGHTS);
    return emit(builder, (bs_op){.kind = BS_OP_CROSS_ENTROPY, .in = {logits, labels, weights}},
                logits, 1);
}
