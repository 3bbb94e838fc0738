/* Appends values and ops to an op list, and prints ops. */
#include "graph/list.h"

bs_operand bs_op_list_add_value(bs_op_list *list, bs_value value) {
    if (list->status == BS_OK && list->values.count == 0)
        list->status = BS_APPEND(list->values, (bs_value){.role = BS_ROLE_INPUT});
    if (list->status == BS_OK) list->status = BS_APPEND(list->values, value);
    if (list->status != BS_OK) return (bs_operand){0};
    return (bs_operand){.value = list->values.count - 1, .width = value.width};
}

bs_operand bs_op_list_add_activation(bs_op_list *list, bs_side side, int64_t width) {
    return bs_op_list_add_value(
        list,
        (bs_value){.role = BS_ROLE_ACTIVATION, .side = side, .width = width, .dtype = BS_FLOAT32});
}

bs_operand bs_op_list_add_input(bs_op_list *list, bs_side side, bs_input column) {
    return bs_op_list_add_value(
        list, (bs_value){.role = BS_ROLE_INPUT,
                         .index = (int)column,
                         .side = side,
                         .width = 1,
                         .dtype = column == BS_INPUT_LABEL_WEIGHTS ? BS_FLOAT32 : BS_INT32});
}

void bs_op_list_add_op(bs_op_list *list, const bs_op *op) {
    if (list->status == BS_OK) list->status = BS_APPEND(list->ops, *op);
}

bs_op *bs_op_list_take_ops(bs_op_list *list, int *count) {
    bs_op *ops = list->ops.items;
    *count = list->ops.count;
    list->ops.items = NULL;
    list->ops.count = list->ops.capacity = 0;
    return ops;
}

bs_operand bs_op_list_convert(bs_op_list *list, bs_operand x, bs_dtype dtype, const bs_op *reader) {
    bs_value value = bs_op_list_value(list, x);
    value.dtype = dtype;
    const bs_op op = {.kind = BS_OP_CONVERT,
                      .out = {bs_op_list_add_value(list, value)},
                      .in = {x},
                      .unit = reader->unit,
                      .phase = reader->phase,
                      .side = value.side};
    bs_op_list_add_op(list, &op);
    return op.out[0];
}

static void format_operands(bs_text *text, const bs_op_list *list, const bs_operand *operands,
                            int count) {
    static const char *const inputs[BS_INPUT_COUNT] = {
        "ids",         "id_order",         "positions", "position_order",
        "token_types", "token_type_order", "languages", "language_order",
        "labels",      "label_weights",    "targets",   "cache_rows",
        "window_rows", "pooled_rows",      "balance"};
    const char *separator = "";
    for (const bs_operand *operand = operands; operand < operands + count; operand++) {
        if (!operand->value) continue;
        const bs_value value = bs_op_list_value(list, *operand);
        bs_text_add(text, "%s", separator);
        switch (value.role) {
        case BS_ROLE_ACTIVATION: bs_text_add(text, "v%d", operand->value); break;
        case BS_ROLE_INPUT: bs_text_add(text, "%s", inputs[value.index]); break;
        case BS_ROLE_PARAMETER: bs_text_add(text, "w%d", value.index); break;
        case BS_ROLE_CACHE: bs_text_add(text, "cache%d", value.index); break;
        case BS_ROLE_GRADIENT: bs_text_add(text, "+dw%d", value.index); break;
        }
        if (operand->width != value.width)
            bs_text_add(text, "[%lld:%lld]", (long long)operand->column,
                        (long long)operand->column + operand->width);
        if (bs_dtype_bytes(value.dtype) < 4) bs_text_add(text, ":%s", bs_dtype_name(value.dtype));
        separator = ", ";
    }
}

void bs_op_format(bs_text *text, const bs_op_list *list, const bs_op *op) {
    format_operands(text, list, op->out, BS_MAX_OUTPUTS);
    bs_text_add(text, " %s %s(", op->settings.adds ? "+=" : "=", bs_op_name(op->kind));
    format_operands(text, list, op->in, BS_MAX_INPUTS);
    bs_text_add(text, ")");
    if (op->rows.count)
        bs_text_add(text, " on tokens %d/8 to %d/8", op->rows.first,
                    op->rows.first + op->rows.count);
    bs_text_add(text, "\n");
}

void bs_op_list_free(bs_op_list *list) {
    free(list->values.items);
    free(list->ops.items);
    *list = (bs_op_list){0};
}
