/* In each case, one expert has a row more than a tile, the next has none, and the last has a few.
 * The other sizes cross a tile's edge, and a step's. */
#include "backends/cuda/selftest/experts.h"

enum { EXPERTS = 3, LAST_ROWS = 3 };

typedef struct {
    bs_matrix x, weight, offsets;
} layer;

static layer make_layer(bs_selftest *selftest, int tile_rows, int64_t inner, int64_t outer) {
    const bs_dtype dtype = (bs_dtype)selftest->module.variant.type;
    const int32_t offsets[EXPERTS + 1] = {0, tile_rows + 1, tile_rows + 1,
                                          tile_rows + 1 + LAST_ROWS};
    layer made = {.offsets = bs_selftest_column(selftest, offsets, EXPERTS + 1)};
    made.x = bs_selftest_random(selftest, offsets[EXPERTS], inner, dtype, -1);
    made.weight = bs_selftest_random(selftest, EXPERTS * outer, inner, dtype, -1);
    return made;
}

static void add_gemm(bs_selftest *selftest, bs_op_kind kind, bs_matrix out, bs_matrix left,
                     bs_matrix right, bs_matrix offsets) {
    bs_selftest_add(selftest, (bs_launch){.kind = kind,
                                          .settings = {.scale = 0.5},
                                          .out = {out},
                                          .in = {left, right, offsets}});
}

static void add_few_rows(bs_selftest *selftest) {
    enum { INNER = (BS_WARP + 1) * BS_WIDE_GROUP, OUTER = BS_FEW_ROW_COLUMNS + 3 };
    const layer own = make_layer(selftest, BS_FEW_ROWS, INNER, OUTER);
    const bs_matrix y = bs_selftest_blank(selftest, own.x.rows, OUTER, own.x.dtype);
    add_gemm(selftest, BS_OP_GROUPED_LINEAR, y, own.x, own.weight, own.offsets);
}

static void add_tiles(bs_selftest *selftest) {
    enum { INNER = 40, OUTER = BS_GROUPED_TILE + 8 };
    const layer own = make_layer(selftest, BS_GROUPED_TILE, INNER, OUTER);
    const bs_matrix y = bs_selftest_blank(selftest, own.x.rows, OUTER, own.x.dtype);
    const bs_matrix dy = bs_selftest_random(selftest, y.rows, OUTER, y.dtype, -1);
    const bs_matrix dx = bs_selftest_blank(selftest, y.rows, INNER, BS_FLOAT32);
    const bs_matrix d_weight = bs_selftest_random(selftest, own.weight.rows, INNER, BS_FLOAT32, -1);
    add_gemm(selftest, BS_OP_GROUPED_LINEAR, y, own.x, own.weight, own.offsets);
    add_gemm(selftest, BS_OP_GROUPED_LINEAR_BACKWARD_INPUT, dx, dy, own.weight, own.offsets);
    add_gemm(selftest, BS_OP_GROUPED_LINEAR_BACKWARD_WEIGHT, d_weight, dy, own.x, own.offsets);
}

void bs_experts_selftest(bs_selftest *selftest) {
    selftest->tolerance = 1e-4; /* the products are exact, and only the order of the sums differs */
    if (selftest->module.source == BS_SOURCE_few_row_gemm) {
        add_few_rows(selftest);
    } else {
        add_tiles(selftest);
    }
}
