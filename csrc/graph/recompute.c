/* Inserts copies of forward ops among the backward ops that read their outputs. */
#include "graph/recompute.h"

#include <string.h>

typedef struct {
    const bs_op *first, *end;
} op_range;

typedef struct {
    bs_op_list *list;
    const bs_graph *graph; /* NULL if only cheap values are recomputed; each unit is then a group */
    const int *unit_device;
    bool in_pairs;
    const bs_op **setters; /* [values] the cheap op that can make each value again, or NULL */
    bool *needed;          /* [values] whether the current block reads each value */
    int *recomputed;       /* [values] each value's recomputed copy in that block, or 0 */
} recompute_pass;

/* The first of the units that are recomputed together with this op's. */
static int group_of(const recompute_pass *pass, const bs_op *op) {
    return pass->graph ? bs_joined_unit(pass->graph, pass->unit_device, op->unit) : op->unit;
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

static void append_block(const recompute_pass *pass, op_range forward, op_range backward) {
    if (bs_is_in_block(pass->graph->units.items[backward.first->unit].kind))
        repeat_forward(pass, forward, backward);
    for (const bs_op *op = backward.first; op < backward.end; op++)
        append_with_recomputed(pass, *op);
}

bool bs_is_cheap_to_recompute(const bs_op *op) {
    switch (op->kind) {
    case BS_OP_NORM:
    case BS_OP_QK_NORM:
    case BS_OP_ROTARY:
    case BS_OP_ACTIVATE:
    case BS_OP_SCALE: return !op->out[1].value;
    case BS_OP_DROPOUT_ADD: return !op->in[1].value;
    case BS_OP_GATHER: return !op->in[2].value;
    default: return false;
    }
}

/* Lists of rows are small enough to keep for this. */
static bool has_inputs(const recompute_pass *pass, const bs_op *op) {
    for (const bs_operand *in = op->in; in < op->in + BS_MAX_INPUTS; in++) {
        const bs_value value = bs_op_list_value(pass->list, *in);
        if (value.role == BS_ROLE_ACTIVATION && value.dtype != BS_INT32 &&
            !pass->needed[in->value] && !pass->setters[in->value])
            return false;
    }
    return true;
}

/* Notes which of a unit's values its cheap ops can make from what its backward ops read. */
static void find_cheap_setters(const recompute_pass *pass, op_range forward, int unit) {
    for (const bs_op *op = forward.first; op < forward.end; op++) {
        const bs_operand out = op->out[0];
        const bool is_cheap = op->unit == unit && bs_is_cheap_to_recompute(op) &&
                              out.width == bs_op_list_value(pass->list, out).width &&
                              !op->settings.adds && has_inputs(pass, op);
        pass->setters[out.value] = is_cheap ? op : NULL;
    }
}

/* Appends an op, after the cheap ops that its inputs come from unless those are there already. */
/* NOLINTNEXTLINE(misc-no-recursion): it goes only as deep as a chain of cheap ops is long */
static void append_after_setters(const recompute_pass *pass, const bs_op *op) {
    for (const bs_operand *in = op->in; in < op->in + BS_MAX_INPUTS; in++) {
        if (!pass->setters[in->value] || pass->recomputed[in->value]) continue;
        pass->recomputed[in->value] =
            bs_op_list_add_value(pass->list, bs_op_list_value(pass->list, *in)).value;
        append_after_setters(pass, pass->setters[in->value]);
    }
    append_with_recomputed(pass, *op);
}

static void append_with_cheap_ops(const recompute_pass *pass, op_range forward, op_range backward) {
    for (const bs_op *op = backward.first; op < backward.end; op++) note_inputs(pass, op);
    find_cheap_setters(pass, forward, backward.first->unit);
    for (const bs_op *op = backward.first; op < backward.end; op++) append_after_setters(pass, op);
}

/* Appends one group's backward ops, and any forward ops that it repeats. */
typedef void group_writer(const recompute_pass *pass, op_range forward, op_range backward);

static void rewrite(const recompute_pass *pass, op_range all, group_writer *append) {
    const size_t values = (size_t)pass->list->values.count;
    op_range forward = {all.first, all.first};
    for (; forward.end < all.end && forward.end->phase == BS_FORWARD; forward.end++)
        bs_op_list_add_op(pass->list, forward.end);
    for (op_range run = {forward.end, forward.end}; run.first < all.end; run.first = run.end) {
        while (run.end < all.end && group_of(pass, run.end) == group_of(pass, run.first)) run.end++;
        memset(pass->needed, 0, values * sizeof *pass->needed);
        memset(pass->recomputed, 0, values * sizeof *pass->recomputed);
        append(pass, forward, run);
    }
}

static bs_status recompute(recompute_pass pass, group_writer *append) {
    bs_status status = BS_OK;
    int count;
    BS_TRY_OR_CLEAN(BS_NEW(pass.needed, pass.list->values.count));
    BS_TRY_OR_CLEAN(BS_NEW(pass.recomputed, pass.list->values.count));
    BS_TRY_OR_CLEAN(BS_NEW(pass.setters, pass.list->values.count));
    bs_op *old = bs_op_list_take_ops(pass.list, &count);
    rewrite(&pass, (op_range){old, old + count}, append);
    free(old);
    status = pass.list->status;
cleanup:
    free(pass.needed);
    free(pass.recomputed);
    free((void *)pass.setters);
    return status;
}

bs_status bs_recompute_cheap_values(bs_op_list *list) {
    return recompute((recompute_pass){.list = list}, append_with_cheap_ops);
}

bs_status bs_recompute_blocks(bs_op_list *list, const bs_graph *graph, const int *unit_device,
                              bool in_pairs) {
    return recompute(
        (recompute_pass){
            .list = list, .graph = graph, .unit_device = unit_device, .in_pairs = in_pairs},
        append_block);
}
