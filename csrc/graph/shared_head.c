/* Replaces the fused head with one op for each device's rows, and joins their outputs. */
#include "graph/shared_head.h"

/* An adapter's term for the logits would have to cross between the devices as well. */
int bs_first_head_part(const bs_graph *graph) {
    const int head = graph->units.count - 1, first = head - BS_HEAD_PARTS;
    if (first < 1 || graph->units.items[first].kind != BS_UNIT_HEAD_PART ||
        graph->options.tensor_parallel > 1)
        return -1;
    const bs_op *ops = graph->list.ops.items;
    for (int i = graph->list.ops.count - 1; i >= 0 && ops[i].unit == head; i--)
        if (ops[i].is_adapter) return -1;
    return first;
}

int bs_shared_eighths(const bs_graph *graph, const int *unit_device) {
    const int first = bs_first_head_part(graph);
    if (first < 0 || unit_device[first - 1] == unit_device[first + BS_HEAD_PARTS]) return 0;
    int count = 0;
    while (count < BS_HEAD_PARTS && unit_device[first + count] == unit_device[first - 1]) count++;
    return count;
}

int bs_sharing_unit(const bs_graph *graph, const int *unit_device, const bs_op *op) {
    const bool is_shared =
        op->unit == graph->units.count - 1 && bs_shared_eighths(graph, unit_device);
    return is_shared ? bs_first_head_part(graph) : -1;
}

static void append_shared(bs_op_list *program, bs_op whole, int part, int eighths) {
    enum { TOKEN_OUTPUTS = 2 }; /* the losses and dx */
    bs_op later = whole, earlier = whole;
    later.rows = (bs_eighths){eighths, BS_EIGHTHS - eighths};
    earlier.rows = (bs_eighths){0, eighths};
    earlier.unit = part;
    for (int i = 0; i < TOKEN_OUTPUTS; i++)
        if (whole.out[i].value)
            later.out[i] = bs_op_list_add_value(program, bs_op_list_value(program, whole.out[i]));
    bs_op_list_add_op(program, &later);
    bs_op_list_add_op(program, &earlier);
    for (int i = 0; i < TOKEN_OUTPUTS; i++)
        if (whole.out[i].value)
            bs_op_list_add_op(program, &(bs_op){.kind = BS_OP_CONVERT,
                                                .out = {whole.out[i]},
                                                .in = {later.out[i]},
                                                .unit = part,
                                                .phase = whole.phase,
                                                .side = whole.side,
                                                .rows = later.rows,
                                                .fills = true});
}

bs_status bs_share_head(bs_op_list *program, const bs_graph *graph, const int *unit_device,
                        const bool *half_precision_units) {
    const int eighths = bs_shared_eighths(graph, unit_device);
    const int head = graph->units.count - 1, part = head - BS_HEAD_PARTS;
    if (eighths == 0) return BS_OK;
    /* The two ops read the same input, so both devices must compute in its type. */
    if (half_precision_units && graph->options.dtype != BS_FLOAT32 &&
        half_precision_units[part] != half_precision_units[head])
        return BS_OK;
    int count;
    bs_op *old = bs_op_list_take_ops(program, &count);
    for (bs_op *op = old; op < old + count; op++) {
        if (op->kind == BS_OP_HEAD_LOSS) {
            append_shared(program, *op, part, eighths);
            continue;
        }
        if (op->unit == head) op->unit = part; /* it makes the head's input, or takes dx */
        bs_op_list_add_op(program, op);
    }
    free(old);
    return program->status;
}
