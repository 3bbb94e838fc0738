/* The few-row kernel's case has a row more than a tile, and the weight's rows end inside a step
 * after each warp has taken one. */
#include "backends/cuda/selftest/selftest.h"

static void add_linear(bs_selftest *selftest, bs_dtype weight_type, int64_t rows, int64_t inner) {
    enum { OUTER = BS_FEW_ROW_COLUMNS + 3 };
    const bs_dtype dtype = (bs_dtype)selftest->module.variant.type;
    const bs_matrix x = bs_selftest_random(selftest, rows, inner, dtype, -1);
    const bs_matrix weight = bs_selftest_quantized(selftest, OUTER, inner, weight_type);
    const bs_matrix bias = bs_selftest_random(selftest, 1, OUTER, BS_FLOAT32, -1);
    const bs_matrix y = bs_selftest_blank(selftest, rows, OUTER, dtype);
    bs_selftest_add(selftest, (bs_launch){.kind = BS_OP_LINEAR,
                                          .settings = {.scale = 0.5},
                                          .out = {y},
                                          .in = {x, weight, bias}});
}

void bs_quantized_selftest(bs_selftest *selftest) {
    enum { ROUND_BYTES = BS_BLOCK_WARPS * BS_QUANTIZED_STEP_BYTES };
    selftest->tolerance = 2e-3; /* the plain path may round the weights, or use TF32 */
    add_linear(selftest, BS_NF4, BS_FEW_TENSOR_ROWS + 1, 2 * ROUND_BYTES + BS_BLOCK_WEIGHTS);
    add_linear(selftest, BS_FP4, 1, BS_BLOCK_WEIGHTS);
    add_linear(selftest, BS_SCALED_INT8, BS_FEW_TENSOR_ROWS + 1, ROUND_BYTES + BS_BLOCK_WEIGHTS);
}
