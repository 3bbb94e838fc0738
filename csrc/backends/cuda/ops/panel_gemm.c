/* LINEAR and LINEAR_BACKWARD_INPUT with a quantized weight. The weight is decoded into scratch a
 * *panel* at a time, in the first input's type, and each panel is an ordinary GEMM. The panels'
 * shape depends only on the weight and that type, and never on the number of tokens. */
#include "backends/cuda/ops/ops.h"

enum {
    PANEL_BYTES = 32 << 20,
    PANEL_UNIT = 256, /* a cut falls between cuBLAS's tiles, and between blocks of codes */
    /* Each panel of columns reads all of dy again, which narrower panels would not repay. */
    NARROWEST_PANEL = 512,
    WIDEST_SUMS = 4096,
};

/* The size of the fewest parts of about equal size, none larger than `most`. */
static int64_t part_size(int64_t whole, int64_t most) {
    if (whole <= most) return whole;
    const int64_t unit = most >= PANEL_UNIT ? PANEL_UNIT : 1;
    return bs_round_up(bs_divide_up(whole, bs_divide_up(whole, most / unit * unit)), unit);
}

static bs_matrix with_aligned_rows(void *data, int64_t rows, int64_t width, bs_dtype dtype) {
    bs_matrix matrix = bs_matrix_make(data, rows, width, dtype);
    matrix.stride = bs_round_up(width, BS_WIDE_GROUP);
    return matrix;
}

/* The largest panel. Where it can, it holds all the terms of some of the output's columns: rows of
 * the weight for y, and columns of it for dx. Only a tall weight, such as a head, is cut across the
 * sums of dx. */
static bs_matrix whole_panel(const bs_launch *launch) {
    const bs_matrix weight = launch->in[1];
    const bs_dtype dtype = launch->in[0].dtype;
    const int64_t elements = PANEL_BYTES / bs_dtype_bytes(dtype);
    int64_t width = weight.width;
    if (launch->kind == BS_OP_LINEAR_BACKWARD_INPUT) {
        const int64_t most = elements / weight.rows;
        width = part_size(width, most >= NARROWEST_PANEL ? most : WIDEST_SUMS);
    }
    const int64_t most_rows = bs_max(elements / bs_round_up(width, BS_WIDE_GROUP), 1);
    return with_aligned_rows(launch->scratch, part_size(weight.rows, most_rows), width, dtype);
}

static int64_t panel_bytes(bs_matrix panel) {
    return bs_aligned(panel.rows * panel.stride * bs_dtype_bytes(panel.dtype));
}

/* A half-precision dx would round its sums after each panel. So they are kept in float32, after the
 * panel in scratch. */
static bool keeps_sums_apart(const bs_launch *launch, bs_matrix panel) {
    return launch->kind == BS_OP_LINEAR_BACKWARD_INPUT && panel.rows < launch->in[1].rows &&
           launch->out[0].dtype != BS_FLOAT32;
}

int64_t bs_cuda_panel_gemm_scratch(const bs_launch *launch) {
    const bs_matrix panel = whole_panel(launch);
    if (keeps_sums_apart(launch, panel))
        return bs_size_add(panel_bytes(panel),
                           bs_cuda_float_bytes(launch->out[0].rows, panel.stride));
    bs_launch gemm = *launch;
    gemm.in[1] = panel;
    gemm.in[2].width = panel.rows;
    return panel_bytes(panel) + bs_cuda_linear_scratch(&gemm);
}

/* Decodes the next panel of `weight`, whose rows start at `first`. */
static bs_status decode_panel(bs_matrix *panel, const bs_cuda_context *context, bs_matrix whole,
                              bs_matrix weight, int64_t first) {
    const int64_t rows = bs_min(whole.rows, weight.rows - first);
    *panel = with_aligned_rows(whole.data, rows, weight.width, whole.dtype);
    return bs_cuda_convert_rows(context, *panel, bs_matrix_rows(weight, first, rows));
}

static bs_status linear(const bs_cuda_context *context, const bs_launch *launch) {
    const bs_matrix whole = whole_panel(launch), weight = launch->in[1];
    bs_launch gemm = *launch;
    gemm.scratch = (char *)launch->scratch + panel_bytes(whole);
    for (int64_t first = 0; first < weight.rows; first += whole.rows) {
        BS_TRY(decode_panel(&gemm.in[1], context, whole, weight, first));
        gemm.out[0] = bs_matrix_columns(launch->out[0], first, gemm.in[1].rows);
        gemm.in[2] = bs_matrix_columns(launch->in[2], first, gemm.in[1].rows);
        BS_TRY(bs_cuda_linear(context, &gemm));
    }
    return BS_OK;
}

/* Computes some columns of dx, given the same columns of the weight. */
static bs_status backward_columns(const bs_cuda_context *context, const bs_launch *launch,
                                  bs_matrix dx, bs_matrix weight) {
    const bs_matrix whole = whole_panel(launch);
    const bool apart = keeps_sums_apart(launch, whole);
    bs_launch gemm = *launch;
    gemm.out[0] = apart ? with_aligned_rows((char *)launch->scratch + panel_bytes(whole), dx.rows,
                                            dx.width, BS_FLOAT32)
                        : dx;
    for (int64_t first = 0; first < weight.rows; first += whole.rows) {
        BS_TRY(decode_panel(&gemm.in[1], context, whole, weight, first));
        gemm.in[0] = bs_matrix_columns(launch->in[0], first, gemm.in[1].rows);
        gemm.settings.adds |= first > 0;
        BS_TRY(bs_cuda_linear_backward_input(context, &gemm));
    }
    return apart ? bs_cuda_convert_rows(context, dx, gemm.out[0]) : BS_OK;
}

static bs_status linear_backward_input(const bs_cuda_context *context, const bs_launch *launch) {
    const bs_matrix dx = launch->out[0];
    const int64_t width = whole_panel(launch).width;
    for (int64_t first = 0; first < dx.width; first += width) {
        const int64_t count = bs_min(width, dx.width - first);
        BS_TRY(backward_columns(context, launch, bs_matrix_columns(dx, first, count),
                                bs_matrix_columns(launch->in[1], first, count)));
    }
    return BS_OK;
}

bs_status bs_cuda_panel_gemm(const bs_cuda_context *context, const bs_launch *launch) {
    return launch->kind == BS_OP_LINEAR ? linear(context, launch)
                                        : linear_backward_input(context, launch);
}
