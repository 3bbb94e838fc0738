/* In each case, one expert has a row more than a tile, the next has none, and the last has a few.
 * The other sizes cross a tile's edge, and a step's. */
#include "backends/cuda/selftest/experts.h"

enum { EXPERTS = 3, LAST_ROWS = 3 };

typedef struct {
    bs_matrix x, weight, offsets;
} layer;

static layer make_layer(bs_selftest *selftest, bs_dtype weight_type, int tile_rows, int64_t inner,
                        int64_t outer) {
    const bs_dtype dtype = (bs_dtype)selftest->module.variant.type;
    const int32_t offsets[EXPERTS + 1] = {0, tile_rows + 1, tile_rows + 1,
                                          tile_rows + 1 + LAST_ROWS};
    layer made = {.offsets = bs_selftest_column(selftest, offsets, EXPERTS + 1)};
    made.x = bs_selftest_random(selftest, offsets[EXPERTS], inner, dtype, -1);
    made.weight = bs_dtype_is_quantized(weight_type)
                      ? bs_selftest_quantized(selftest, EXPERTS * outer, inner, weight_type)
                      : bs_selftest_random(selftest, EXPERTS * outer, inner, weight_type, -1);
    return made;
}

static void add_gemm(bs_selftest *selftest, bs_op_kind kind, bs_matrix out, bs_matrix left,
                     bs_matrix right, bs_matrix offsets) {
    bs_selftest_add(selftest, (bs_launch){.kind = kind,
                                          .settings = {.scale = 0.5},
                                          .out = {out},
                                          .in = {left, right, offsets}});
}

static void add_few_rows(bs_selftest *selftest, bs_dtype weight_type, int tile_rows,
                         int64_t inner) {
    enum { OUTER = BS_FEW_ROW_COLUMNS + 3 };
    const layer own = make_layer(selftest, weight_type, tile_rows, inner, OUTER);
    const bs_matrix y = bs_selftest_blank(selftest, own.x.rows, OUTER, own.x.dtype);
    add_gemm(selftest, BS_OP_GROUPED_LINEAR, y, own.x, own.weight, own.offsets);
}

static void add_tiles(bs_selftest *selftest, bs_dtype weight_type, int64_t inner, int64_t outer) {
    const layer own = make_layer(selftest, weight_type, BS_GROUPED_TILE, inner, outer);
    const bs_matrix y = bs_selftest_blank(selftest, own.x.rows, outer, own.x.dtype);
    const bs_matrix dy = bs_selftest_random(selftest, y.rows, outer, y.dtype, -1);
    const bs_matrix dx = bs_selftest_blank(selftest, y.rows, inner, BS_FLOAT32);
    add_gemm(selftest, BS_OP_GROUPED_LINEAR, y, own.x, own.weight, own.offsets);
    add_gemm(selftest, BS_OP_GROUPED_LINEAR_BACKWARD_INPUT, dx, dy, own.weight, own.offsets);
    if (bs_dtype_is_quantized(weight_type)) return;
    const bs_matrix d_weight = bs_selftest_random(selftest, own.weight.rows, inner, BS_FLOAT32, -1);
    add_gemm(selftest, BS_OP_GROUPED_LINEAR_BACKWARD_WEIGHT, d_weight, dy, own.x, own.offsets);
}

void bs_experts_selftest(bs_selftest *selftest) {
    const bs_module module = selftest->module;
    const bs_dtype dtype = (bs_dtype)module.variant.type;
    selftest->tolerance = 1e-4; /* the products are exact, and only the order of the sums differs */
    if (module.source == BS_SOURCE_few_row_gemm) {
        add_few_rows(selftest, dtype, BS_FEW_ROWS, (int64_t)(BS_WARP + 1) * BS_WIDE_GROUP);
    } else if (module.source == BS_SOURCE_few_row_quantized) {
        if (dtype != BS_FLOAT32) selftest->tolerance = 2e-3; /* it may not round the weights */
        add_few_rows(selftest, BS_NF4, BS_FEW_TENSOR_ROWS,
                     2 * BS_QUANTIZED_STEP_BYTES + BS_BLOCK_WEIGHTS);
        add_few_rows(selftest, BS_SCALED_INT8, BS_FEW_TENSOR_ROWS,
                     BS_QUANTIZED_STEP_BYTES + BS_BLOCK_WEIGHTS);
    } else if (module.variant.quantized) {
        add_tiles(selftest, BS_NF4, BS_GROUPED_TILE + BS_BLOCK_WEIGHTS, 40);
        add_tiles(selftest, BS_SCALED_INT8, BS_BLOCK_WEIGHTS, BS_GROUPED_TILE + 8);
    } else {
        add_tiles(selftest, dtype, 40, BS_GROUPED_TILE + 8);
    }
}
