/* Each op's gradient rule, and the reverse walk that applies the rules. */
#include "graph/gradient.h"

typedef struct {
    bs_op_list *list;
    const bs_graph *graph;
    bool *wanted;          /* for each forward value: whether it depends on a trained weight */
    bs_operand *gradients; /* for each forward value: the sum of its contributions so far */
    int *summing_unit;     /* for each sum: 1 + the unit whose GEMMs alone made it, or 0 */
    bs_operand balance;    /* for the routers; absent without a balancing loss */
    bs_op forward;         /* the op being differentiated */
} gradient_pass;

/* Appends an op with the forward op's unit, sides and settings, but for `adds`. */
static void emit(gradient_pass *pass, bs_op op) {
    const bool adds = op.settings.adds;
    op.settings = pass->forward.settings;
    op.settings.adds = adds;
    op.unit = pass->forward.unit;
    op.side = pass->forward.side;
    op.key_side = pass->forward.key_side;
    op.phase = BS_BACKWARD;
    bs_op_list_add_op(pass->list, &op);
}

/* A new activation in the shape and type of the whole value behind `x`. */
static bs_operand new_like(gradient_pass *pass, bs_operand x) {
    return bs_op_list_add_value(pass->list, bs_op_list_value(pass->list, x));
}

/* The whole of `gradient`, in the type of `x`. */
static bs_operand typed_like(gradient_pass *pass, bs_operand gradient, bs_operand x) {
    const bs_dtype dtype = bs_op_list_value(pass->list, x).dtype;
    if (bs_op_list_value(pass->list, gradient).dtype == dtype) return gradient;
    const bs_op reader = {.unit = pass->forward.unit, .phase = BS_BACKWARD};
    return bs_op_list_convert(pass->list, gradient, dtype, &reader);
}

static const bs_parameter *parameter_of(const gradient_pass *pass, bs_operand operand) {
    return &pass->graph->parameters.items[bs_op_list_value(pass->list, operand).index];
}

/* The gradient of all of a parameter's weights; absent if they are frozen. */
static bs_operand parameter_gradient(gradient_pass *pass, bs_operand parameter) {
    if (!pass->wanted[parameter.value]) return (bs_operand){0};
    bs_value value = bs_op_list_value(pass->list, parameter);
    value.role = BS_ROLE_GRADIENT;
    value.dtype = BS_FLOAT32;
    return bs_op_list_add_value(pass->list, value);
}

static bool is_partly_trained(const gradient_pass *pass, bs_operand parameter) {
    const bs_value value = bs_op_list_value(pass->list, parameter);
    return pass->wanted[parameter.value] &&
           bs_trained_elements(pass->graph, value.index) < value.rows * value.width;
}

/* The gradient of one weight in a stacked parameter; absent if it is frozen. */
static bs_operand part_gradient(gradient_pass *pass, bs_operand parameter, int part) {
    if (!parameter.value) return (bs_operand){0};
    const bs_weight *weights =
        pass->graph->weights.items + parameter_of(pass, parameter)->first_weight;
    if (weights[part].frozen) return (bs_operand){0};
    bs_value value = bs_op_list_value(pass->list, parameter);
    value.role = BS_ROLE_GRADIENT;
    value.dtype = BS_FLOAT32;
    *(weights[part].is_vector ? &value.width : &value.rows) = weights[part].rows;
    for (int i = 0; i < part; i++)
        if (!weights[i].frozen) value.first += bs_weight_elements(pass->graph, &weights[i]);
    return bs_op_list_add_value(pass->list, value);
}

/* Adds a term to the gradient of `x`. Terms are added in the list's order, whatever the placement.
 * The partial sum is float32, and crosses stage boundaries like any other value. */
static void contribute(gradient_pass *pass, bs_operand x, bs_operand term) {
    if (!pass->wanted[x.value]) return;
    pass->summing_unit[x.value] = 0;
    bs_operand *sum = &pass->gradients[x.value];
    if (!sum->value) {
        *sum = typed_like(pass, term, x);
        return;
    }
    bs_value shape = bs_op_list_value(pass->list, x);
    shape.dtype = BS_FLOAT32;
    const bs_op add = {.kind = BS_OP_DROPOUT_ADD,
                       .out = {bs_op_list_add_value(pass->list, shape)},
                       .in = {term, *sum},
                       .unit = pass->forward.unit,
                       .phase = BS_BACKWARD,
                       .side = shape.side};
    bs_op_list_add_op(pass->list, &add);
    *sum = add.out[0];
}

/* Emits an op whose outputs 0..count-1 are the gradients of the forward op's inputs 0..count-1.
 * Adjacent inputs may be column ranges of one value, and must then cover all of it. */
static void emit_for_columns(gradient_pass *pass, bs_op op, int count) {
    const bs_operand *in = pass->forward.in;
    bs_operand wholes[BS_MAX_OUTPUTS] = {0};
    for (int i = 0; i < count && in[i].value; i++) {
        const bool joined = i > 0 && in[i].value == in[i - 1].value;
        if (!joined) wholes[i] = new_like(pass, in[i]);
        op.out[i] = in[i];
        op.out[i].value = joined ? op.out[i - 1].value : wholes[i].value;
    }
    emit(pass, op);
    for (int i = 0; i < count; i++)
        if (wholes[i].value) contribute(pass, in[i], wholes[i]);
}

static void embed_rule(gradient_pass *pass, bs_operand dy) {
    const bs_operand *in = pass->forward.in;
    if (!pass->wanted[in[0].value]) return; /* only an adapter that adds to y is trained */
    bs_value order = bs_op_list_value(pass->list, in[1]);
    order.index++; /* a bs_input of ids is followed by its sort order */
    bs_op op = {
        .kind = BS_OP_EMBED_BACKWARD, .out = {parameter_gradient(pass, in[0])}, .in = {dy, in[1]}};
    op.in[2] = bs_op_list_add_value(pass->list, order);
    emit(pass, op);
}

static void emit_weight_gradient(gradient_pass *pass, bs_operand d_weight, bs_operand d_bias,
                                 bs_operand dy) {
    if (!d_weight.value && !d_bias.value) return;
    emit(pass, (bs_op){.kind = BS_OP_LINEAR_BACKWARD_WEIGHT,
                       .out = {d_weight, d_bias},
                       .in = {dy, d_weight.value ? pass->forward.in[0] : (bs_operand){0}}});
}

static void emit_weight_gradients(gradient_pass *pass, bs_operand dy) {
    const bs_operand weight = pass->forward.in[1], bias = pass->forward.in[2];
    if (!is_partly_trained(pass, weight) && !is_partly_trained(pass, bias)) {
        const bs_operand d_weight = parameter_gradient(pass, weight);
        emit_weight_gradient(pass, d_weight, parameter_gradient(pass, bias), dy);
        return;
    }
    const bs_parameter *stack = parameter_of(pass, weight);
    for (int part = 0; part < stack->weight_count; part++) {
        const bs_weight *rows = &pass->graph->weights.items[stack->first_weight + part];
        const bs_operand d_weight = part_gradient(pass, weight, part);
        emit_weight_gradient(pass, d_weight, part_gradient(pass, bias, part),
                             (bs_operand){dy.value, rows->first_row, rows->rows});
    }
}

/* The gradient of a GEMM's output, in the type of its input. An op that adds to some columns of y
 * takes those columns of y's gradient. */
static bs_operand gemm_gradient(gradient_pass *pass, bs_operand dy) {
    const bs_operand y = pass->forward.out[0];
    pass->gradients[y.value] = typed_like(pass, dy, pass->forward.in[0]);
    return (bs_operand){pass->gradients[y.value].value, y.column, y.width};
}

/* Emits an op whose first output is the gradient of the forward op's first input, if it is wanted.
 */
static void emit_for_input(gradient_pass *pass, bs_op op) {
    const bs_operand x = pass->forward.in[0];
    if (!pass->wanted[x.value]) return;
    op.out[0] = new_like(pass, x);
    emit(pass, op);
    contribute(pass, x, op.out[0]);
}

/* Where several GEMMs of a unit read one value, as a layer and its adapters do, the later ones add
 * to the first one's gradient in place. Nothing else has read it, so it may still become float32.
 * A GPU would have to widen a float16 weight to add float32 rows' products (see scaled_gemm.c). */
static bool can_add_in_place(const gradient_pass *pass, bs_operand dy) {
    const bs_operand *in = pass->forward.in;
    return pass->summing_unit[in[0].value] == pass->forward.unit + 1 &&
           !(bs_op_list_value(pass->list, dy).dtype == BS_FLOAT32 &&
             bs_op_list_value(pass->list, in[1]).dtype == BS_FLOAT16);
}

static void linear_rule(gradient_pass *pass, bs_operand dy) {
    const bs_operand x = pass->forward.in[0], sum = pass->gradients[x.value];
    dy = gemm_gradient(pass, dy);
    emit_weight_gradients(pass, dy);
    bs_op op = {.kind = BS_OP_LINEAR_BACKWARD_INPUT, .in = {dy, pass->forward.in[1]}};
    if (sum.value && can_add_in_place(pass, dy)) {
        pass->list->values.items[sum.value].dtype = BS_FLOAT32;
        op.out[0] = sum;
        op.settings.adds = true;
        emit(pass, op);
        return;
    }
    emit_for_input(pass, op);
    if (!sum.value) pass->summing_unit[x.value] = pass->forward.unit + 1;
}

static void grouped_linear_rule(gradient_pass *pass, bs_operand dy) {
    const bs_operand *in = pass->forward.in;
    dy = gemm_gradient(pass, dy);
    if (pass->wanted[in[1].value])
        emit(pass, (bs_op){.kind = BS_OP_GROUPED_LINEAR_BACKWARD_WEIGHT,
                           .out = {parameter_gradient(pass, in[1])},
                           .in = {dy, in[0], in[2]}});
    emit_for_input(pass,
                   (bs_op){.kind = BS_OP_GROUPED_LINEAR_BACKWARD_INPUT, .in = {dy, in[1], in[2]}});
}

static void route_rule(gradient_pass *pass, bs_operand d_gates) {
    emit_for_input(pass, (bs_op){.kind = BS_OP_ROUTE_BACKWARD,
                                 .in = {d_gates, pass->forward.in[0], pass->balance}});
}

static void gather_rule(gradient_pass *pass, bs_operand dy) {
    const bs_operand x = pass->forward.in[0], rows = pass->forward.in[1];
    const bs_operand gates = pass->forward.in[2], inverse = pass->forward.in[3];
    if (!gates.value) {
        emit_for_input(pass, (bs_op){.kind = BS_OP_GATHER, .in = {dy, inverse}});
        return;
    }
    const bs_operand dx = new_like(pass, x);
    const bs_operand d_gates = new_like(pass, gates);
    emit(pass,
         (bs_op){.kind = BS_OP_GATHER_BACKWARD, .out = {dx, d_gates}, .in = {dy, x, rows, gates}});
    contribute(pass, x, dx);
    contribute(pass, gates, d_gates);
}

static void convert_rule(gradient_pass *pass, bs_operand dy) {
    contribute(pass, pass->forward.in[0], dy);
}

/* The same op adds the gradient that arrives through the residual connection. */
static void norm_rule(gradient_pass *pass, bs_operand dy) {
    const bs_operand *in = pass->forward.in;
    const bs_operand dx = new_like(pass, in[0]);
    const bs_operand d_norm_weight = parameter_gradient(pass, in[1]);
    emit(pass, (bs_op){.kind = BS_OP_NORM_BACKWARD,
                       .out = {dx, d_norm_weight, parameter_gradient(pass, in[2])},
                       .in = {dy, in[0], in[1], pass->gradients[in[0].value]}});
    if (pass->wanted[in[0].value]) pass->gradients[in[0].value] = dx;
    pass->summing_unit[in[0].value] = 0;
}

static void qk_norm_rule(gradient_pass *pass, bs_operand dy) {
    const bs_operand *in = pass->forward.in;
    bs_op op = {.kind = BS_OP_QK_NORM_BACKWARD,
                .out = {new_like(pass, in[0])},
                .in = {dy, in[0], in[1], in[2]}};
    for (int i = 1; i <= 2; i++) op.out[i] = parameter_gradient(pass, in[i]);
    emit(pass, op);
    contribute(pass, in[0], op.out[0]);
}

static void activate_rule(gradient_pass *pass, bs_operand dy) {
    const bs_operand *in = pass->forward.in;
    emit_for_columns(pass, (bs_op){.kind = BS_OP_ACTIVATE_BACKWARD, .in = {dy, in[0], in[1]}}, 2);
}

static void dropout_add_rule(gradient_pass *pass, bs_operand dy) {
    const bs_operand *in = pass->forward.in;
    bs_operand dx = dy;
    if (pass->forward.settings.dropout > 0 && pass->wanted[in[0].value]) {
        dx = new_like(pass, in[0]);
        emit(pass, (bs_op){.kind = BS_OP_DROPOUT_ADD, .out = {dx}, .in = {dy}});
    }
    contribute(pass, in[0], dx);
    contribute(pass, in[1], dy);
}

static void scale_rule(gradient_pass *pass, bs_operand dy) {
    emit_for_input(pass, (bs_op){.kind = BS_OP_SCALE, .in = {dy}});
}

static void regroup_rule(gradient_pass *pass, bs_operand dy) {
    bs_op_settings *settings = &pass->forward.settings;
    settings->heads = (int)(dy.width / settings->heads / settings->head_size);
    emit_for_input(pass, (bs_op){.kind = BS_OP_REGROUP, .in = {dy}});
}

static void rotary_rule(gradient_pass *pass, bs_operand dy) {
    const bs_operand *in = pass->forward.in;
    pass->forward.settings.inverse = true;
    emit_for_input(pass, (bs_op){.kind = BS_OP_ROTARY, .in = {dy, in[1], in[2]}});
}

static void attention_rule(gradient_pass *pass, bs_operand dy) {
    const bs_operand *in = pass->forward.in, *out = pass->forward.out;
    dy = typed_like(pass, dy, out[0]);
    const bs_op op = {.kind = BS_OP_ATTENTION_BACKWARD,
                      .out = {[3] = parameter_gradient(pass, in[3])},
                      .in = {in[0], in[1], in[2], in[3], in[4], out[0], out[1], dy}};
    emit_for_columns(pass, op, 3);
}

static void start_at_head(gradient_pass *pass) {
    bs_op head = pass->forward;
    if (pass->wanted[head.in[0].value]) head.out[1] = new_like(pass, head.in[0]);
    head.out[2] = parameter_gradient(pass, head.in[1]);
    head.out[3] = parameter_gradient(pass, head.in[2]);
    if (pass->wanted[head.in[6].value]) head.out[4] = new_like(pass, head.in[6]);
    emit(pass, head);
    contribute(pass, head.in[0], head.out[1]);
    contribute(pass, head.in[6], head.out[4]);
}

static void (*const rules[BS_OP_COUNT])(gradient_pass *pass, bs_operand dy) = {
    [BS_OP_EMBED] = embed_rule,
    [BS_OP_LINEAR] = linear_rule,
    [BS_OP_GROUPED_LINEAR] = grouped_linear_rule,
    [BS_OP_ROUTE] = route_rule,
    [BS_OP_GATHER] = gather_rule,
    [BS_OP_NORM] = norm_rule,
    [BS_OP_QK_NORM] = qk_norm_rule,
    [BS_OP_ACTIVATE] = activate_rule,
    [BS_OP_DROPOUT_ADD] = dropout_add_rule,
    [BS_OP_CONVERT] = convert_rule,
    [BS_OP_SCALE] = scale_rule,
    [BS_OP_REGROUP] = regroup_rule,
    [BS_OP_ROTARY] = rotary_rule,
    [BS_OP_ATTENTION] = attention_rule,
};

static void find_wanted(const gradient_pass *pass) {
    const bs_op_list *list = pass->list;
    for (int i = 1; i < list->values.count; i++) {
        const bs_value *value = &list->values.items[i];
        pass->wanted[i] =
            value->role == BS_ROLE_PARAMETER && bs_trained_elements(pass->graph, value->index) > 0;
    }
    for (const bs_op *op = list->ops.items; op < list->ops.items + list->ops.count; op++)
        for (int i = 0; i < BS_MAX_INPUTS; i++)
            pass->wanted[op->out[0].value] |= pass->wanted[op->in[i].value];
}

static void walk_back(gradient_pass *pass) {
    bs_op_list *list = pass->list;
    find_wanted(pass);
    const int forward_count = --list->ops.count;
    pass->forward = list->ops.items[forward_count];
    start_at_head(pass);
    for (int i = forward_count; i-- > 0 && list->status == BS_OK;) {
        pass->forward = list->ops.items[i];
        const bs_op_kind kind = pass->forward.kind;
        const bs_operand dy = pass->gradients[pass->forward.out[0].value];
        if (!rules[kind])
            list->status = bs_fail(BS_INTERNAL, "%s has no gradient rule", bs_op_name(kind));
        else if (dy.value)
            rules[kind](pass, dy);
    }
}

bs_status bs_append_gradient_ops(bs_op_list *list, const bs_graph *graph, bool balances) {
    gradient_pass pass = {.list = list, .graph = graph};
    if (balances)
        pass.balance = bs_op_list_add_value(list, (bs_value){.role = BS_ROLE_INPUT,
                                                             .index = BS_INPUT_BALANCE,
                                                             .side = BS_TARGET,
                                                             .rows = graph->rules.experts,
                                                             .width = 1,
                                                             .dtype = BS_FLOAT32});
    if (list->status == BS_OK) list->status = BS_NEW(pass.gradients, list->values.count);
    if (list->status == BS_OK) list->status = BS_NEW(pass.wanted, list->values.count);
    if (list->status == BS_OK) list->status = BS_NEW(pass.summing_unit, list->values.count);
    if (list->status == BS_OK) walk_back(&pass);
    free(pass.gradients);
    free(pass.wanted);
    free(pass.summing_unit);
    return list->status;
}
