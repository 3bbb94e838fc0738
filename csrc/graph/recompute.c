/* Inserts a copy of each block's forward ops before its backward ops. */
#include "graph/recompute.h"

#include <string.h>

typedef struct {
    const bs_op *first, *end;
} op_range;

typedef struct {
    bs_op_list *list;
    const bs_graph *graph;
    const int *unit_device;
    bool *needed;    /* [values] whether the current block reads each value */
    int *recomputed; /* [values] each value's recomputed copy in that block, or 0 */
} recompute_pass;

/* The first of the units that are recomputed together with this op's. */
static int group_of(const recompute_pass *pass, const bs_op *op) {
    return bs_joined_unit(pass->graph, pass->unit_device, op->unit);
}

static void note_inputs(const recompute_pass *pass, const bs_op *op) {
    for (int i = 0; i < BS_MAX_INPUTS; i++) pass->needed[op->in[i].value] = true;
}

static void append_with_recomputed(const recompute_pass *pass, bs_op op) {
    for (int i = 0; i < BS_MAX_OPERANDS; i++) {
        bs_operand *operand = i < BS_MAX_OUTPUTS ? &op.out[i] : &op.in[i - BS_MAX_OUTPUTS];
        if (pass->recomputed[operand->value]) operand->value = pass->recomputed[operand->value];
    }
    op.phase = BS_BACKWARD;
    bs_op_list_add_op(pass->list, &op);
}

/* Appends a copy of the unit's forward ops that its backward ops depend on. */
static void repeat_forward(const recompute_pass *pass, op_range forward, op_range backward) {
    const int unit = group_of(pass, backward.first);
    for (const bs_op *op = backward.first; op < backward.end; op++) note_inputs(pass, op);
    for (const bs_op *op = forward.end; op-- > forward.first;)
        if (group_of(pass, op) == unit && bs_op_sets_any(op, pass->needed)) note_inputs(pass, op);
    for (const bs_op *op = forward.first; op < forward.end; op++) {
        if (group_of(pass, op) != unit || !bs_op_sets_any(op, pass->needed)) continue;
        for (int i = 0; i < BS_MAX_OUTPUTS && op->out[i].value && bs_op_creates(op, i); i++)
            pass->recomputed[op->out[i].value] =
                bs_op_list_add_value(pass->list, bs_op_list_value(pass->list, op->out[i])).value;
        append_with_recomputed(pass, *op);
    }
}

static void rewrite(const recompute_pass *pass, op_range all) {
    const size_t values = (size_t)pass->list->values.count;
    op_range forward = {all.first, all.first};
    for (; forward.end < all.end && forward.end->phase == BS_FORWARD; forward.end++)
        bs_op_list_add_op(pass->list, forward.end);
    for (op_range run = {forward.end, forward.end}; run.first < all.end; run.first = run.end) {
        while (run.end < all.end && group_of(pass, run.end) == group_of(pass, run.first)) run.end++;
        memset(pass->needed, 0, values * sizeof *pass->needed);
        memset(pass->recomputed, 0, values * sizeof *pass->recomputed);
        if (bs_is_in_block(pass->graph->units.items[run.first->unit].kind))
            repeat_forward(pass, forward, run);
        for (const bs_op *op = run.first; op < run.end; op++) append_with_recomputed(pass, *op);
    }
}

bs_status bs_recompute_blocks(bs_op_list *list, const bs_graph *graph, const int *unit_device) {
    recompute_pass pass = {.list = list, .graph = graph, .unit_device = unit_device};
    bs_status status = BS_NEW(pass.needed, list->values.count);
    if (status == BS_OK) status = BS_NEW(pass.recomputed, list->values.count);
    if (status == BS_OK) {
        int count;
        bs_op *old = bs_op_list_take_ops(list, &count);
        rewrite(&pass, (op_range){old, old + count});
        free(old);
        status = list->status;
    }
    free(pass.needed);
    free(pass.recomputed);
    return status;
}
