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
    bool in_pairs;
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

/* The group just before this one, if that is a block on the same device; or else -1. */
static int block_before(const recompute_pass *pass, int group) {
    const int *devices = pass->unit_device;
    if (group == 0 || !bs_is_in_block(pass->graph->units.items[group - 1].kind)) return -1;
    if (devices && devices[group - 1] != devices[group]) return -1;
    return bs_joined_unit(pass->graph, devices, group - 1);
}

/* The group whose kept inputs a group is recomputed from: itself, or the first of its pair. */
static int first_recomputed(const recompute_pass *pass, int group) {
    bool is_second = false;
    for (int at = group; pass->in_pairs && (at = block_before(pass, at)) >= 0;)
        is_second = !is_second;
    return is_second ? block_before(pass, group) : group;
}

static bool is_repeated(const recompute_pass *pass, const bs_op *op, int first, int last) {
    const int group = group_of(pass, op);
    return (group == first || group == last) && bs_op_sets_any(op, pass->needed);
}

/* Appends a copy of the forward ops that a unit's backward ops depend on. */
static void repeat_forward(const recompute_pass *pass, op_range forward, op_range backward) {
    const int unit = group_of(pass, backward.first), first = first_recomputed(pass, unit);
    for (const bs_op *op = backward.first; op < backward.end; op++) note_inputs(pass, op);
    for (const bs_op *op = forward.end; op-- > forward.first;)
        if (is_repeated(pass, op, first, unit)) note_inputs(pass, op);
    for (const bs_op *op = forward.first; op < forward.end; op++) {
        if (!is_repeated(pass, op, first, unit)) continue;
        for (int i = 0; i < BS_MAX_OUTPUTS && op->out[i].value && bs_op_creates(op, i); i++)
            pass->recomputed[op->out[i].value] =
                bs_op_list_add_value(pass->list, bs_op_list_value(pass->list, op->out[i])).value;
        bs_op copy = *op;
        if (group_of(pass, op) != unit) copy.unit = unit; /* so that the unit's ops stay one run */
        append_with_recomputed(pass, copy);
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

bs_status bs_recompute_blocks(bs_op_list *list, const bs_graph *graph, const int *unit_device,
                              bool in_pairs) {
    recompute_pass pass = {
        .list = list, .graph = graph, .unit_device = unit_device, .in_pairs = in_pairs};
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
