#include "graph/gradient.h"

typedef struct {
    bs_op_list *list;
    bs_operand *gradients; /* for each forward value: the sum of its contributions so far */
    bs_op forward;         /* the op being turned round */
} gradient_pass;

/* Appends an op with the forward op's settings and place. */
static void emit(gradient_pass *pass, bs_op op) {
    op.settings = pass->forward.settings;
    op.unit = pass->forward.unit;
    op.side = pass->forward.side;
    op.key_side = pass->forward.key_side;
    op.phase = BS_BACKWARD;
    bs_op_list_add_op(pass->list, &op);
}

/* A new activation in the shape of the whole value behind `x`. */
static bs_operand new_like(gradient_pass *pass, bs_operand x) {
    const bs_value value = bs_op_list_value(pass->list, x);
    return bs_op_list_add_activation(pass->list, value.side, value.width);
}

static bs_operand parameter_gradient(gradient_pass *pass, bs_operand parameter) {
    bs_value value = bs_op_list_value(pass->list, parameter);
    if (!parameter.value || value.frozen) return (bs_operand){0};
    value.role = BS_ROLE_GRADIENT;
    return bs_op_list_add_value(pass->list, value);
}

/* Adds a term to the gradient of `x`. The order of the terms is the list's, whatever the placement,
 * and the sum so far crosses stage borders like any other value. */
static void contribute(gradient_pass *pass, bs_operand x, bs_operand term) {
    if (!x.value) return;
    bs_operand *sum = &pass->gradients[x.value];
    if (!sum->value) {
        *sum = term;
        return;
    }
    const bs_op add = {.kind = BS_OP_DROPOUT_ADD,
                       .out = {new_like(pass, x)},
                       .in = {term, *sum},
                       .unit = pass->forward.unit,
                       .phase = BS_BACKWARD,
                       .side = bs_op_list_value(pass->list, x).side};
    bs_op_list_add_op(pass->list, &add);
    *sum = add.out[0];
}

/* Emits an op whose outputs 0..count-1 are the gradients of the forward op's inputs 0..count-1.
 * Those may be columns of joined values, which they cover between them. */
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
    bs_value order = bs_op_list_value(pass->list, in[1]);
    order.index++; /* each column that is looked up is followed by its order */
    bs_op op = {
        .kind = BS_OP_EMBED_BACKWARD, .out = {parameter_gradient(pass, in[0])}, .in = {dy, in[1]}};
    op.in[2] = bs_op_list_add_value(pass->list, order);
    emit(pass, op);
}

static void linear_rule(gradient_pass *pass, bs_operand dy) {
    const bs_operand *in = pass->forward.in;
    const bs_operand dx = new_like(pass, in[0]);
    const bs_operand d_weight = parameter_gradient(pass, in[1]);
    emit(pass, (bs_op){.kind = BS_OP_LINEAR_BACKWARD_WEIGHT,
                       .out = {d_weight, parameter_gradient(pass, in[2])},
                       .in = {dy, in[0]}});
    emit(pass, (bs_op){.kind = BS_OP_LINEAR_BACKWARD_INPUT, .out = {dx}, .in = {dy, in[1]}});
    contribute(pass, in[0], dx);
}

/* The gradient that came round through the residual connection is added by the same op. */
static void norm_rule(gradient_pass *pass, bs_operand dy) {
    const bs_operand *in = pass->forward.in;
    const bs_operand dx = new_like(pass, in[0]);
    const bs_operand d_gain = parameter_gradient(pass, in[1]);
    emit(pass, (bs_op){.kind = BS_OP_NORM_BACKWARD,
                       .out = {dx, d_gain, parameter_gradient(pass, in[2])},
                       .in = {dy, in[0], in[1], pass->gradients[in[0].value]}});
    pass->gradients[in[0].value] = dx;
}

static void activate_rule(gradient_pass *pass, bs_operand dy) {
    const bs_operand *in = pass->forward.in;
    emit_for_columns(pass, (bs_op){.kind = BS_OP_ACTIVATE_BACKWARD, .in = {dy, in[0], in[1]}}, 2);
}

static void dropout_add_rule(gradient_pass *pass, bs_operand dy) {
    const bs_operand *in = pass->forward.in;
    bs_operand dx = dy;
    if (pass->forward.settings.dropout > 0) {
        dx = new_like(pass, in[0]);
        emit(pass, (bs_op){.kind = BS_OP_DROPOUT_ADD, .out = {dx}, .in = {dy}});
    }
    contribute(pass, in[0], dx);
    contribute(pass, in[1], dy);
}

static void rotary_rule(gradient_pass *pass, bs_operand dy) {
    const bs_operand *in = pass->forward.in;
    const bs_operand dx = new_like(pass, in[0]);
    pass->forward.settings.inverse = true;
    emit(pass, (bs_op){.kind = BS_OP_ROTARY, .out = {dx}, .in = {dy, in[1], in[2]}});
    contribute(pass, in[0], dx);
}

static void attention_rule(gradient_pass *pass, bs_operand dy) {
    const bs_operand *in = pass->forward.in, *out = pass->forward.out;
    const bs_op op = {.kind = BS_OP_ATTENTION_BACKWARD,
                      .out = {[3] = parameter_gradient(pass, in[3])},
                      .in = {in[0], in[1], in[2], in[3], in[4], out[0], out[1], dy}};
    emit_for_columns(pass, op, 3);
}

static void start_at_head(gradient_pass *pass) {
    bs_op head = pass->forward;
    head.out[1] = new_like(pass, head.in[0]);
    head.out[2] = parameter_gradient(pass, head.in[1]);
    head.out[3] = parameter_gradient(pass, head.in[2]);
    emit(pass, head);
    contribute(pass, head.in[0], head.out[1]);
}

static void (*const rules[BS_OP_COUNT])(gradient_pass *pass, bs_operand dy) = {
    [BS_OP_EMBED] = embed_rule,
    [BS_OP_LINEAR] = linear_rule,
    [BS_OP_NORM] = norm_rule,
    [BS_OP_ACTIVATE] = activate_rule,
    [BS_OP_DROPOUT_ADD] = dropout_add_rule,
    [BS_OP_ROTARY] = rotary_rule,
    [BS_OP_ATTENTION] = attention_rule,
};

bs_status bs_append_gradient_ops(bs_op_list *list) {
    gradient_pass pass = {.list = list};
    BS_TRY(BS_NEW(pass.gradients, list->values.count));
    const int forward_count = --list->ops.count;
    pass.forward = list->ops.items[forward_count];
    start_at_head(&pass);
    for (int i = forward_count; i-- > 0 && list->status == BS_OK;) {
        pass.forward = list->ops.items[i];
        const bs_op_kind kind = pass.forward.kind;
        if (rules[kind])
            rules[kind](&pass, pass.gradients[pass.forward.out[0].value]);
        else
            list->status = bs_fail(BS_INTERNAL, "%s has no gradient rule", bs_op_name(kind));
    }
    free(pass.gradients);
    return list->status;
}
