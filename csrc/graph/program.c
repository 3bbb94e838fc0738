/* Applies the graph passes in order, and fuses the head and the residual adds. */
#include "graph/program.h"

#include "graph/gradient.h"
#include "graph/precision.h"
#include "graph/recompute.h"
#include "graph/shared_head.h"

static bool looks_up_absent_input(const bs_op_list *program, const bs_op *op,
                                  const bs_request *request) {
    const int column = bs_op_list_value(program, op->in[1]).index;
    return (column == BS_INPUT_TOKEN_TYPES && request->lacks_token_types) ||
           (column == BS_INPUT_LANGUAGES && request->lacks_languages);
}

static void score_against_targets(bs_op *op, bs_op_list *program, bs_loss loss) {
    op->kind = BS_OP_TARGET_LOSS;
    op->settings.binary = loss == BS_BINARY_CROSS_ENTROPY;
    op->in[3] = bs_op_list_add_value(program, (bs_value){.role = BS_ROLE_INPUT,
                                                         .index = BS_INPUT_TARGETS,
                                                         .side = op->side,
                                                         .width = op->in[0].width,
                                                         .dtype = BS_FLOAT32});
}

/* Makes the choices that the graph leaves to each request. */
static void specialize(bs_op *op, bs_op_list *program, const bs_request *request) {
    if (!request->dropout) op->settings.dropout = 0;
    if (op->kind == BS_OP_EMBED && looks_up_absent_input(program, op, request))
        op->settings.scale = 0;
    if (op->kind == BS_OP_ROTARY && op->in[3].value) {
        if (request->is_long) op->in[2] = op->in[3];
        op->in[3] = (bs_operand){0};
    }
    if (op->kind == BS_OP_CROSS_ENTROPY && request->loss != BS_CROSS_ENTROPY)
        score_against_targets(op, program, (bs_loss)request->loss);
}

static bs_status copy_ops(bs_op_list *program, const bs_op_list *all, const bs_request *request) {
    for (int value = 1; value < all->values.count; value++)
        bs_op_list_add_value(program, all->values.items[value]);
    BS_TRY(program->status);
    for (int i = 0, caches = 0; i < all->ops.count; i++) {
        bs_op op = all->ops.items[i];
        /* drop_unneeded then removes the adapter's other ops. */
        if (op.is_adapter && request->without_adapters) continue;
        specialize(&op, program, request);
        if (request->cache != BS_WITHOUT_CACHE && bs_op_has_cache(&op))
            bs_append_cached_attention(program, &op, caches++, (bs_cache_use)request->cache);
        else
            bs_op_list_add_op(program, &op);
    }
    return program->status;
}

/* Keeps only the ops that a wanted result or a cache depends on. */
static bs_status drop_unneeded(bs_op_list *program, const bs_graph *graph,
                               const bs_request *request) {
    bool *needed;
    BS_TRY(BS_NEW(needed, program->values.count));
    for (int i = 0; i < graph->results.count; i++)
        needed[graph->results.items[i].value] = request->results[graph->results.items[i].kind];
    for (int i = program->ops.count; i-- > 0;) {
        const bs_op *op = &program->ops.items[i];
        needed[op->out[0].value] |= op->kind == BS_OP_CACHE_WRITE;
        if (!bs_op_sets_any(op, needed)) continue;
        for (int input = 0; input < BS_MAX_INPUTS; input++) needed[op->in[input].value] = true;
    }
    int kept = 0;
    for (int i = 0; i < program->ops.count; i++)
        if (bs_op_sets_any(&program->ops.items[i], needed))
            program->ops.items[kept++] = program->ops.items[i];
    program->ops.count = kept;
    free(needed);
    return BS_OK;
}

/* Turns the closing linear, any cap and the loss into one op, which never builds all the logits.
 * An adapter that added to some logits now comes first, and makes that op's addend. */
static bs_status fuse_head(bs_op_list *program) {
    bs_op *ops = program->ops.items;
    const int last = program->ops.count - 1;
    const bool is_capped = last > 1 && ops[last - 1].kind == BS_OP_ACTIVATE;
    const bool is_adapted = last > 1 + is_capped && ops[last - 1 - is_capped].is_adapter;
    int place = last - 1 - is_capped - is_adapted;
    if (place < 0 || ops[place].kind != BS_OP_LINEAR || !bs_op_is_loss(&ops[last]))
        return bs_fail(BS_INTERNAL, "the model does not end with a head and its loss");
    bs_op head = ops[place];
    head.kind = BS_OP_HEAD_LOSS;
    head.settings.cap = is_capped ? ops[last - 1].settings.cap : 0;
    head.settings.binary = ops[last].settings.binary;
    head.out[0] = ops[last].out[0];
    for (int i = 1; i <= 3; i++) head.in[2 + i] = ops[last].in[i];
    if (is_adapted) {
        bs_op adapter = ops[place + 1];
        head.settings.first_id = (int)adapter.out[0].column;
        head.in[6] = bs_op_list_add_activation(program, adapter.side, adapter.out[0].width);
        adapter.out[0] = head.in[6];
        adapter.settings.adds = false;
        ops[place++] = adapter;
    }
    ops[place] = head;
    program->ops.count = place + 1;
    return program->status;
}

static bool is_norm_of(const bs_op *norm, const bs_op *add, const int *unit_device) {
    return norm->kind == BS_OP_NORM && add->kind == BS_OP_DROPOUT_ADD &&
           norm->in[0].value == add->out[0].value && norm->in[0].width == add->out[0].width &&
           norm->phase == add->phase && unit_device[norm->unit] == unit_device[add->unit];
}

/* Fuses a residual add into the norm that reads it, which saves a launch and a trip through memory.
 * The other passes know only unfused ops, so this pass comes last. */
static void fuse_residuals(bs_op_list *program, const int *unit_device) {
    bs_op *ops = program->ops.items;
    int kept = 0;
    for (int i = 0; i < program->ops.count; i++) {
        bs_op op = ops[i];
        if (kept > 0 && is_norm_of(&op, &ops[kept - 1], unit_device)) {
            const bs_op *add = &ops[--kept];
            op.out[1] = add->out[0];
            op.in[0] = add->in[0];
            op.in[3] = add->in[1];
            op.settings.dropout = add->settings.dropout;
            op.settings.site = add->settings.site;
        }
        ops[kept++] = op;
    }
    program->ops.count = kept;
}

bs_status bs_program_make(bs_op_list *program, const bs_graph *graph, const bs_request *request,
                          const bool *half_precision_units, const int *unit_device) {
    BS_TRY(copy_ops(program, &graph->list, request));
    for (int i = 0; unit_device && i < program->ops.count; i++)
        program->ops.items[i].unit = bs_joined_unit(graph, unit_device, program->ops.items[i].unit);
    BS_TRY(drop_unneeded(program, graph, request));
    if (request->results[BS_RESULT_LOSSES] && !request->results[BS_RESULT_LOGITS] &&
        graph->options.tensor_parallel == 1)
        BS_TRY(fuse_head(program));
    if (half_precision_units && graph->options.dtype != BS_FLOAT32)
        BS_TRY(bs_use_half_activations(program, graph, half_precision_units, request->results));
    if (request->backward) BS_TRY(bs_append_gradient_ops(program, graph, request->balances));
    if (request->backward && graph->options.recomputes)
        BS_TRY(bs_recompute_blocks(program, graph, unit_device, request->in_pairs));
    else if (request->backward && request->recomputes_cheap)
        BS_TRY(bs_recompute_cheap_values(program));
    if (request->backward && unit_device)
        BS_TRY(bs_share_head(program, graph, unit_device, half_precision_units));
    if (unit_device) fuse_residuals(program, unit_device);
    return BS_OK;
}
