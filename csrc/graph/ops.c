/* The ops' names, and row slices of a matrix. */
#include "graph/ops.h"

static const char *const names[BS_OP_COUNT] = {
    [BS_OP_EMBED] = "embed",
    [BS_OP_EMBED_BACKWARD] = "embed_backward",
    [BS_OP_LINEAR] = "linear",
    [BS_OP_LINEAR_BACKWARD_INPUT] = "linear_backward_input",
    [BS_OP_LINEAR_BACKWARD_WEIGHT] = "linear_backward_weight",
    [BS_OP_GROUPED_LINEAR] = "grouped_linear",
    [BS_OP_GROUPED_LINEAR_BACKWARD_INPUT] = "grouped_linear_backward_input",
    [BS_OP_GROUPED_LINEAR_BACKWARD_WEIGHT] = "grouped_linear_backward_weight",
    [BS_OP_ROUTE] = "route",
    [BS_OP_ROUTE_BACKWARD] = "route_backward",
    [BS_OP_EXPERT_LOAD] = "expert_load",
    [BS_OP_GATHER] = "gather",
    [BS_OP_GATHER_BACKWARD] = "gather_backward",
    [BS_OP_NORM] = "norm",
    [BS_OP_NORM_BACKWARD] = "norm_backward",
    [BS_OP_QK_NORM] = "qk_norm",
    [BS_OP_QK_NORM_BACKWARD] = "qk_norm_backward",
    [BS_OP_ACTIVATE] = "activate",
    [BS_OP_ACTIVATE_BACKWARD] = "activate_backward",
    [BS_OP_DROPOUT_ADD] = "dropout_add",
    [BS_OP_CONVERT] = "convert",
    [BS_OP_SCALE] = "scale",
    [BS_OP_REGROUP] = "regroup",
    [BS_OP_ROTARY] = "rotary",
    [BS_OP_ATTENTION] = "attention",
    [BS_OP_ATTENTION_BACKWARD] = "attention_backward",
    [BS_OP_CACHE_WRITE] = "cache_write",
    [BS_OP_CACHED_ATTENTION] = "cached_attention",
    [BS_OP_CHUNK_ATTENTION] = "chunk_attention",
    [BS_OP_CROSS_ENTROPY] = "cross_entropy",
    [BS_OP_TARGET_LOSS] = "target_loss",
    [BS_OP_HEAD_LOSS] = "head_loss",
    [BS_OP_SUM_SQUARES] = "sum_squares",
    [BS_OP_ADAMW] = "adamw",
    [BS_OP_SGD] = "sgd",
    [BS_OP_ADAFACTOR] = "adafactor",
    [BS_OP_ALL_REDUCE] = "all_reduce",
    [BS_OP_ALL_GATHER] = "all_gather",
    [BS_OP_COPY] = "copy",
    [BS_OP_BARRIER] = "barrier",
};

const char *bs_op_name(bs_op_kind kind) {
    return names[kind];
}

bs_matrix bs_matrix_rows(bs_matrix matrix, int64_t first, int64_t count) {
    if (!matrix.data) return matrix;
    matrix.data = (char *)matrix.data + first * bs_row_bytes(matrix.dtype, matrix.stride);
    matrix.rows = count;
    return matrix;
}

bs_matrix bs_matrix_columns(bs_matrix matrix, int64_t first, int64_t count) {
    if (!matrix.data) return matrix;
    if (bs_dtype_is_quantized(matrix.dtype))
        matrix.first_column += (int32_t)first;
    else
        matrix.data = (char *)matrix.data + first * bs_dtype_bytes(matrix.dtype);
    matrix.width = count;
    return matrix;
}
