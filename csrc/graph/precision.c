#include "graph/precision.h"

typedef struct {
    bool wide;
    bool too_large;       /* not even a product may read it in 16 bits */
    bs_operand converted; /* its latest narrow copy, */
    int converted_in;     /* and the unit that has it */
} value_notes;

static bool is_product(const bs_op *op) {
    return op->kind == BS_OP_LINEAR || op->kind == BS_OP_HEAD_LOSS;
}

/* Size passes on through dropout and through products; a norm ends it. */
static void find_too_large(value_notes *notes, const bs_op_list *list) {
    for (const bs_op *op = list->ops.items; op < list->ops.items + list->ops.count; op++) {
        const bool passes = is_product(op) || (op->kind == BS_OP_DROPOUT_ADD && !op->in[1].value);
        value_notes *out = &notes[op->out[0].value];
        out->too_large |= bs_op_list_value(list, op->out[0]).may_overflow ||
                          (passes && notes[op->in[0].value].too_large);
        out->wide |= out->too_large;
    }
}

static void find_residual_stream(value_notes *notes, const bs_op_list *list, bool updates_too) {
    for (int i = list->ops.count; i-- > 0;) {
        const bs_op *op = &list->ops.items[i];
        value_notes *out = &notes[op->out[0].value], *x = &notes[op->in[0].value];
        out->wide |= op->kind == BS_OP_EMBED;
        if (op->kind != BS_OP_DROPOUT_ADD) continue;
        if (op->in[1].value) {
            out->wide = notes[op->in[1].value].wide = true;
            x->wide |= updates_too;
        } else {
            x->wide |= out->wide;
        }
    }
}

static void choose_types(value_notes *notes, bs_op_list *list, const bool *narrow_units,
                         bs_dtype narrow) {
    for (const bs_op *op = list->ops.items; op < list->ops.items + list->ops.count; op++) {
        const bool is_loss = op->kind == BS_OP_CROSS_ENTROPY || op->kind == BS_OP_HEAD_LOSS;
        for (int i = 0; i < BS_MAX_OPERANDS; i++) {
            const bool is_statistic = i < BS_MAX_OUTPUTS && (i > 0 || is_loss);
            notes[bs_op_operand(op, i).value].wide |= is_statistic || !narrow_units[op->unit];
        }
    }
    for (int i = 1; i < list->values.count; i++) {
        bs_value *value = &list->values.items[i];
        if ((value->role == BS_ROLE_ACTIVATION || value->role == BS_ROLE_CACHE) && !notes[i].wide)
            value->dtype = narrow;
    }
}

static void add_conversions(value_notes *notes, bs_op_list *list, const bool *narrow_units,
                            bs_dtype narrow) {
    int count;
    bs_op *old = bs_op_list_take_ops(list, &count);
    for (int i = 0; i < count; i++) {
        bs_op op = old[i];
        value_notes *x = &notes[op.in[0].value];
        op.settings.reduced_precision = is_product(&op) && narrow_units[op.unit];
        if (op.settings.reduced_precision && x->wide && !x->too_large) {
            if (!x->converted.value || x->converted_in != op.unit)
                x->converted = bs_op_list_convert(list, op.in[0], narrow, &op);
            x->converted_in = op.unit;
            op.in[0] = x->converted;
        }
        bs_op_list_add_op(list, &op);
    }
    free(old);
}

bs_status bs_narrow_activations(bs_op_list *list, const bs_graph *graph, const bool *narrow_units,
                                const bool results[BS_RESULT_KIND_COUNT]) {
    const bs_dtype narrow = graph->options.dtype;
    value_notes *notes;
    BS_TRY(BS_NEW(notes, list->values.count));
    for (int i = 0; i < graph->results.count; i++)
        notes[graph->results.items[i].value].wide = results[graph->results.items[i].kind];
    if (!graph->options.narrows_residual) {
        if (narrow == BS_FLOAT16) find_too_large(notes, list);
        find_residual_stream(notes, list, narrow == BS_FLOAT16);
    }
    choose_types(notes, list, narrow_units, narrow);
    add_conversions(notes, list, narrow_units, narrow);
    free(notes);
    return list->status;
}
