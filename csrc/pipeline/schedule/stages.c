/* Groups units into stages, sorts ops into passes, and finds each value's storage, rings and
 * links. */
#include "pipeline/schedule/stages.h"

#include "graph/recompute.h"

/* An embedding that is not beside its first block joins an earlier stage on its device, if there is
 * one. The decoder's lookup then runs with the encoder's and costs no extra hop. */
static void find_stages(bs_staged *staged, int *unit_stage, const bs_graph *graph,
                        const int *unit_device) {
    for (int unit = 0; unit < graph->units.count; unit++) {
        const int device = unit_device[unit];
        int stage = staged->stage_count - 1;
        int reader = unit;
        while (graph->units.items[reader].kind == BS_UNIT_EMBEDDING) reader++;
        if (unit_device[reader] != device)
            while (stage >= 0 && staged->stage_device[stage] != device) stage--;
        if (stage < 0 || staged->stage_device[stage] != device) {
            stage = staged->stage_count++;
            staged->stage_device[stage] = device;
        }
        unit_stage[unit] = stage;
    }
}

/* Whether the op is cheap, and reads no activation but those that are flagged. */
static bool is_cheap_from(const bs_op_list *program, const bs_op *op, const bool *flags) {
    for (const bs_operand *in = op->in; in < op->in + BS_MAX_INPUTS; in++)
        if (bs_op_list_value(program, *in).role == BS_ROLE_ACTIVATION && !flags[in->value])
            return false;
    return bs_is_cheap_to_recompute(op);
}

/* A deferred GEMM keeps its dy. That is too dear if x is far narrower, as a LoRA adapter's is,
 * because such a GEMM is too short to fill any bubble. */
static bool is_worth_deferring(const bs_op *op) {
    enum { MOST_TIMES_WIDER = 24 };
    return bs_op_is_weight_gemm(op) && op->in[0].width <= MOST_TIMES_WIDER * op->in[1].width;
}

/* Nothing waits for the first stage's backward pass, so deferring its weight gradients gains
 * nothing. A cheap value that only deferred ops read is recomputed with them, or it would be kept
 * after all. */
static bs_status defer_weight_gradients(bs_op_list *program, const int *unit_stage) {
    /* [values] whether the forward pass sets each value, or cheap ops make it from such values */
    bool *is_from_slot;
    BS_TRY(BS_NEW(is_from_slot, 2 * (int64_t)program->values.count));
    bool *is_read_sooner = is_from_slot + program->values.count;
    bs_op *const first = program->ops.items, *const end = first + program->ops.count;
    for (const bs_op *op = first; op < end; op++)
        for (int i = 0; i < BS_MAX_OUTPUTS; i++)
            is_from_slot[op->out[i].value] =
                op->phase == BS_FORWARD || is_cheap_from(program, op, is_from_slot);
    for (bs_op *op = end; op-- > first;) {
        if (op->phase == BS_FORWARD) break;
        const int out = op->out[0].value;
        const bool can_wait =
            is_worth_deferring(op) || (out && is_from_slot[out] && !is_read_sooner[out]);
        if (can_wait && unit_stage[op->unit] > 0) op->phase = BS_WEIGHTS;
        for (int i = 0; i < BS_MAX_INPUTS && op->phase != BS_WEIGHTS; i++)
            is_read_sooner[op->in[i].value] = true;
    }
    free(is_from_slot);
    return BS_OK;
}

static void sort_ops(bs_staged *staged, const int *unit_stage) {
    int placed = 0;
    for (int number = 0; number < bs_pass_count(staged); number++) {
        for (int i = 0; i < staged->program.ops.count; i++) {
            const bs_op *op = &staged->program.ops.items[i];
            if (bs_pass_number(staged, (bs_pass){unit_stage[op->unit], op->phase}) == number)
                staged->order[placed++] = i;
        }
        staged->pass_starts[number + 1] = placed;
    }
}

static bs_status note_reader(bs_staged *staged, int value, bs_pass reader, int place) {
    bs_value_use *use = &staged->uses[value];
    if (use->storage == BS_STORE_UNUSED)
        return bs_fail(BS_INTERNAL, "value %d is read before it is set", value);
    use->last_op = place;
    if (reader.stage != use->setter.stage)
        use->storage = BS_STORE_BORDER;
    else if (reader.phase != use->setter.phase && use->storage == BS_STORE_TEMPORARY)
        use->storage = BS_STORE_KEPT;
    return BS_OK;
}

static bs_status follow_values(bs_staged *staged) {
    for (int number = 0; number < bs_pass_count(staged); number++) {
        const bs_pass pass = bs_numbered_pass(staged, number);
        for (int place = staged->pass_starts[number]; place < staged->pass_starts[number + 1];
             place++) {
            for (int i = 0; i < BS_MAX_OPERANDS; i++) {
                const bs_op *op = bs_staged_op(staged, place);
                const bs_operand operand = bs_op_operand(op, i);
                if (bs_op_list_value(&staged->program, operand).role != BS_ROLE_ACTIVATION)
                    continue;
                if (i < BS_MAX_OUTPUTS && bs_op_creates(op, i))
                    staged->uses[operand.value] = (bs_value_use){.storage = BS_STORE_TEMPORARY,
                                                                 .setter = pass,
                                                                 .first_op = place,
                                                                 .last_op = place};
                else
                    BS_TRY(note_reader(staged, operand.value, pass, place));
            }
        }
    }
    return BS_OK;
}

static int find_ring(const bs_staged *staged, int value, int device) {
    for (int i = staged->rings.count; i-- > 0;)
        if (staged->rings.items[i].value == value && staged->rings.items[i].device == device)
            return i;
    return -1;
}

/* Gives the value a ring on the user's device, and a link to it if another device sets it. */
static bs_status add_ring(bs_staged *staged, int value, bs_pass user) {
    const bs_pass setter = staged->uses[value].setter;
    const int device = staged->stage_device[user.stage], from = staged->stage_device[setter.stage];
    BS_TRY(BS_APPEND(staged->rings, (bs_ring){.value = value, .device = device, .setter = setter}));
    if (device == from) return BS_OK;
    if (user.phase == BS_WEIGHTS) user.phase = BS_BACKWARD;
    return BS_APPEND(staged->links, (bs_link){.from = setter,
                                              .to = user,
                                              .value = value,
                                              .from_ring = find_ring(staged, value, from),
                                              .to_ring = staged->rings.count - 1});
}

static bs_status note_user(bs_staged *staged, int value, bs_pass user) {
    const int device = staged->stage_device[user.stage];
    if (find_ring(staged, value, device) < 0) BS_TRY(add_ring(staged, value, user));
    bs_ring *ring = &staged->rings.items[find_ring(staged, value, device)];
    const int count = ring->users.count;
    if (count && bs_pass_equal(ring->users.items[count - 1], user)) return BS_OK;
    return BS_APPEND(ring->users, user);
}

static bs_status find_rings(bs_staged *staged) {
    for (int number = 0; number < bs_pass_count(staged); number++) {
        for (int place = staged->pass_starts[number]; place < staged->pass_starts[number + 1];
             place++) {
            for (int i = 0; i < BS_MAX_OPERANDS; i++) {
                const int value = bs_op_operand(bs_staged_op(staged, place), i).value;
                if (staged->uses[value].storage == BS_STORE_BORDER)
                    BS_TRY(note_user(staged, value, bs_numbered_pass(staged, number)));
            }
        }
    }
    return BS_OK;
}

bs_status bs_staged_make(bs_staged **staged, const bs_graph *graph, const int *unit_device,
                         const bool *half_precision_units, const bs_request *request) {
    bs_status status = BS_OK;
    int *unit_stage = NULL;
    bs_staged *made;
    BS_TRY(BS_NEW(made, 1));
    made->request = *request;
    BS_TRY_OR_CLEAN(
        bs_program_make(&made->program, graph, request, half_precision_units, unit_device));
    BS_TRY_OR_CLEAN(BS_NEW(unit_stage, graph->units.count));
    BS_TRY_OR_CLEAN(BS_NEW(made->stage_device, graph->units.count));
    BS_TRY_OR_CLEAN(BS_NEW(made->pass_starts, BS_PHASE_COUNT * (int64_t)graph->units.count + 1));
    BS_TRY_OR_CLEAN(BS_NEW(made->order, made->program.ops.count));
    BS_TRY_OR_CLEAN(BS_NEW(made->uses, made->program.values.count));

    find_stages(made, unit_stage, graph, unit_device);
    if (request->defers) BS_TRY_OR_CLEAN(defer_weight_gradients(&made->program, unit_stage));
    sort_ops(made, unit_stage);
    BS_TRY_OR_CLEAN(follow_values(made));
    for (int i = 0; i < graph->results.count; i++) {
        const bs_result *result = &graph->results.items[i];
        if (!request->results[result->kind]) continue;
        made->uses[result->value].storage = BS_STORE_BORDER;
        made->uses[result->value].is_result = true;
        made->uses[result->value].has_own_buffer = result->kind != BS_RESULT_LOSSES;
    }
    BS_TRY_OR_CLEAN(find_rings(made));
    *staged = made;
    made = NULL;
cleanup:
    free(unit_stage);
    bs_staged_free(made);
    return status;
}

bool bs_next_run(bs_run *run, const bs_staged *staged, bs_pass pass) {
    const int *starts = &staged->pass_starts[bs_pass_number(staged, pass)];
    run->first = run->end = run->end > starts[0] ? run->end : starts[0];
    if (run->first == starts[1]) return false;
    run->unit = bs_staged_op(staged, run->first)->unit;
    while (run->end < starts[1] && bs_staged_op(staged, run->end)->unit == run->unit) run->end++;
    return true;
}

bool bs_run_uses(const bs_staged *staged, bs_run run, int parameter, bs_role role) {
    for (int place = run.first; place < run.end; place++) {
        for (int i = 0; i < BS_MAX_OPERANDS; i++) {
            const int value = bs_op_operand(bs_staged_op(staged, place), i).value;
            const bs_value *operand = &staged->program.values.items[value];
            if (value && operand->role == role && operand->index == parameter) return true;
        }
    }
    return false;
}

void bs_staged_format(bs_text *text, const bs_staged *staged, const bs_graph *graph) {
    static const char phases[] = "FBW";
    for (int number = 0; number < bs_pass_count(staged); number++) {
        const bs_pass pass = bs_numbered_pass(staged, number);
        for (int place = staged->pass_starts[number], unit = -1;
             place < staged->pass_starts[number + 1]; place++) {
            const bs_op *op = bs_staged_op(staged, place);
            if (op->unit != unit)
                bs_text_add(text, "%c%d on device %d: %s\n", phases[pass.phase], pass.stage,
                            staged->stage_device[pass.stage], graph->units.items[op->unit].name);
            unit = op->unit;
            bs_text_add(text, "    ");
            bs_op_format(text, &staged->program, op);
        }
    }
    for (int i = 0; i < staged->links.count; i++) {
        const bs_link *link = &staged->links.items[i];
        bs_text_add(text, "link %d: v%d from %c%d to %c%d\n", i, link->value,
                    phases[link->from.phase], link->from.stage, phases[link->to.phase],
                    link->to.stage);
    }
}

void bs_staged_free(bs_staged *staged) {
    if (!staged) return;
    bs_op_list_free(&staged->program);
    free(staged->stage_device);
    free(staged->order);
    free(staged->pass_starts);
    free(staged->uses);
    free(staged->links.items);
    for (int i = 0; i < staged->rings.count; i++) free(staged->rings.items[i].users.items);
    free(staged->rings.items);
    free(staged);
}
