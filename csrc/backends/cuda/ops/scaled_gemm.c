/* GEMMs of a float16 weight with float32 rows that may exceed float16's range, as in T5's
 * feed-forward layers. In decoding, converting the weight to float32 would cost more than the GEMM
 * itself, and sm_75 has no tensor cores for float32. So each row is scaled by a power of two into
 * float16, which keeps the 11 bits that `reduced_precision` asks for, and its result is scaled
 * back. */
#include "backends/cuda/ops/ops.h"

bool bs_cuda_scales_rows(const bs_launch *launch) {
    return (launch->kind == BS_OP_LINEAR || launch->kind == BS_OP_LINEAR_BACKWARD_INPUT) &&
           launch->settings.reduced_precision && launch->in[0].dtype == BS_FLOAT32 &&
           launch->in[1].dtype == BS_FLOAT16 && !launch->in[2].data && !launch->settings.adds;
}

/* The scratch has the scales, and then these rows, which are aligned. */
static bs_matrix half_precision_rows(bs_matrix full_precision, void *data) {
    bs_matrix rows = bs_matrix_make(data, full_precision.rows, full_precision.width, BS_FLOAT16);
    rows.stride = bs_round_up(rows.width, BS_WIDE_GROUP);
    return rows;
}

int64_t bs_cuda_scaled_gemm_scratch(const bs_launch *launch) {
    const bs_matrix half_precision = half_precision_rows(launch->in[0], NULL);
    return bs_size_add(bs_cuda_float_bytes(half_precision.rows, 1),
                       bs_cuda_float_bytes(half_precision.rows, half_precision.stride / 2));
}

bs_status bs_cuda_scaled_gemm(const bs_cuda_context *context, const bs_launch *launch) {
    const bs_matrix full_precision = launch->in[0], out = launch->out[0];
    const bs_matrix half_precision = half_precision_rows(
        full_precision, (char *)launch->scratch + bs_cuda_float_bytes(full_precision.rows, 1));
    const bs_row_scaling_arguments down = {.full_precision = bs_typed(full_precision),
                                           .half_precision = bs_typed(half_precision),
                                           .scales = launch->scratch,
                                           .extent = BS_EXTENT(full_precision, half_precision)};
    const bs_grid grid =
        bs_grid_for_rows(full_precision.rows, bs_divide_up(full_precision.width, BS_WIDE_GROUP));
    BS_TRY(bs_launch_scale_down(context, grid, down));

    bs_launch gemm = *launch; /* the inner GEMM needs no scratch of its own */
    gemm.in[0] = half_precision;
    BS_TRY(launch->kind == BS_OP_LINEAR ? bs_cuda_linear(context, &gemm)
                                        : bs_cuda_linear_backward_input(context, &gemm));

    const bs_row_scaling_arguments up = {
        .full_precision = bs_typed(out), .scales = launch->scratch, .extent = BS_EXTENT(out)};
    return bs_launch_scale_up(context, bs_grid_for_spans(up.extent), up);
}
