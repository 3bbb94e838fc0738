/* Counts each op's FLOPs and memory traffic, and turns them into seconds. */
#include "graph/cost.h"

#include <math.h>

/* Rough figures: the speed-up of a 16-bit GEMM on tensor cores over float32, the share of a GEMM's
 * rate that attention reaches, and the time to launch an op. */
static const double TENSOR_CORE_SPEEDUP = 10, ATTENTION_EFFICIENCY = 0.7, OP_SECONDS = 3e-6;

/* The share of an op's arithmetic or its traffic, whichever is shorter, that the other hides. */
static const double OVERLAP = 0.5;

static double rows_of(const bs_op_list *list, bs_operand operand, const bs_work_size *size) {
    const bs_value value = bs_op_list_value(list, operand);
    const double tokens = value.rows ? 1 : size->sequences * size->length[value.side];
    return tokens * (double)bs_value_rows(&value, 1);
}

static double elements(const bs_op_list *list, bs_operand operand, const bs_work_size *size) {
    return rows_of(list, operand, size) * (double)operand.width;
}

static double row_bytes(const bs_op_list *list, bs_operand operand) {
    return (double)bs_row_bytes(bs_op_list_value(list, operand).dtype, operand.width);
}

/* An output that is added to is read as well as written. */
static double operand_bytes(const bs_op_list *list, const bs_op *op, int index,
                            const bs_work_size *size) {
    const bs_operand operand = bs_op_operand(op, index);
    if (!operand.value) return 0;
    const bool adds =
        index < BS_MAX_OUTPUTS &&
        (op->settings.adds || list->values.items[operand.value].role == BS_ROLE_GRADIENT);
    return (1 + adds) * rows_of(list, operand, size) * row_bytes(list, operand);
}

/* The pairs of a query and a key that it sees, in one sequence. Causal queries stand at the last of
 * the keys. */
static double attended_pairs(const bs_op *op, const bs_work_size *size) {
    const double queries = size->length[op->side], keys = size->length[op->key_side];
    if (!op->settings.causal) return queries * keys;
    const double before = fmax(0, keys - queries);
    const double most = op->settings.window ? op->settings.window : before + queries;
    const double growing = fmin(fmax(most - before, 0), queries); /* queries that see all before */
    return growing * (before + (growing + 1) / 2) + (queries - growing) * most;
}

/* The logits are float32, and are written and read. So is their gradient, which each of the
 * backward GEMMs reads. */
static bs_cost head_cost(bs_cost cost, const bs_op_list *list, const bs_op *op,
                         const bs_work_size *size) {
    const double has_dx = op->out[1].value != 0, backward = has_dx + (op->out[2].value != 0);
    const double logits = rows_of(list, op->in[0], size) * rows_of(list, op->in[1], size);
    const double gradient_bytes = (double)bs_dtype_bytes(bs_op_list_value(list, op->in[0]).dtype);
    cost.flops = (1 + backward) * 2 * logits * (double)op->in[1].width;
    cost.bytes += logits * (2 * sizeof(float) + (backward > 0) * (1 + backward) * gradient_bytes);
    cost.bytes += has_dx * operand_bytes(list, op, BS_MAX_OUTPUTS + 1, size);
    return cost;
}

/* Only the active experts count. */
static bs_cost grouped_cost(bs_cost cost, const bs_op_list *list, const bs_op *op,
                            const bs_work_size *size) {
    const int stacked = bs_op_is_weight_gemm(op) ? 0 : BS_MAX_OUTPUTS + 1;
    const double rows_each = rows_of(list, op->in[0], size) / (rows_of(list, op->in[2], size) - 1);
    cost.flops = 2 * rows_each * elements(list, bs_op_operand(op, stacked), size);
    cost.bytes -= fmax(0, 1 - rows_each) * operand_bytes(list, op, stacked, size);
    return cost;
}

static bs_cost cost_of(const bs_op_list *list, const bs_op *op, const bs_work_size *size) {
    const double tokens = size->sequences * size->length[op->side];
    bs_cost cost = {0};
    for (int i = 0; i < BS_MAX_OPERANDS; i++) cost.bytes += operand_bytes(list, op, i, size);

    switch (op->kind) {
    case BS_OP_EMBED:
        cost.bytes = operand_bytes(list, op, 0, size) + tokens * row_bytes(list, op->in[0]);
        break;
    case BS_OP_EMBED_BACKWARD:
        cost.bytes = tokens * (row_bytes(list, op->in[0]) + 2 * row_bytes(list, op->out[0]));
        break;
    case BS_OP_CACHE_WRITE: cost.bytes = 2 * operand_bytes(list, op, BS_MAX_OUTPUTS, size); break;
    case BS_OP_LINEAR:
    case BS_OP_LINEAR_BACKWARD_INPUT:
        cost.flops = 2 * tokens * elements(list, op->in[1], size);
        break;
    case BS_OP_LINEAR_BACKWARD_WEIGHT:
        cost.flops = 2 * tokens * elements(list, op->out[0], size);
        break;
    case BS_OP_GROUPED_LINEAR:
    case BS_OP_GROUPED_LINEAR_BACKWARD_INPUT:
    case BS_OP_GROUPED_LINEAR_BACKWARD_WEIGHT: return grouped_cost(cost, list, op, size);
    case BS_OP_HEAD_LOSS: return head_cost(cost, list, op, size);
    case BS_OP_CACHED_ATTENTION:
    case BS_OP_CHUNK_ATTENTION: {
        const bs_operand cache = op->in[op->kind == BS_OP_CACHED_ATTENTION ? 1 : 5];
        cost.bytes += size->sequences * size->length[op->key_side] * row_bytes(list, cache);
    }
        __attribute__((fallthrough));
    case BS_OP_ATTENTION:
    case BS_OP_ATTENTION_BACKWARD: {
        const double gemms = op->kind == BS_OP_ATTENTION_BACKWARD ? 5 : 2;
        cost.flops =
            gemms * 2 * size->sequences * attended_pairs(op, size) * (double)op->in[0].width;
        break;
    }
    default: break;
    }
    return cost;
}

void bs_cost_add_op(bs_cost *total, const bs_op_list *list, const bs_op *op,
                    const bs_work_size *size) {
    bs_work_size own = *size;
    if (op->rows.count) own.sequences *= (double)op->rows.count / BS_EIGHTHS;
    const bs_cost cost = cost_of(list, op, &own);
    total->flops += cost.flops;
    total->bytes += cost.bytes;
}

double bs_cost_seconds(bs_cost cost, bs_op_kind kind, bs_side side, const bs_speed *speed) {
    const bool attends = kind == BS_OP_ATTENTION || kind == BS_OP_ATTENTION_BACKWARD ||
                         kind == BS_OP_CACHED_ATTENTION || kind == BS_OP_CHUNK_ATTENTION;
    const double flops = speed->flops * (speed->uses_tensor_cores ? TENSOR_CORE_SPEEDUP : 1) *
                         (attends ? ATTENTION_EFFICIENCY : 1);
    const double slowdown = speed->slowdowns->of_class[bs_op_class(kind, side)];
    const double launch = speed->launches_are_free ? 0 : OP_SECONDS;
    const double computing = cost.flops / flops, moving = cost.bytes / speed->bytes_per_second;
    const double working = fmax(computing, moving) + (1 - OVERLAP) * fmin(computing, moving);
    return (launch + working) * (slowdown > 0 ? slowdown : 1);
}
