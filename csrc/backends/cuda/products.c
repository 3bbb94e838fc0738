/* Matrix products, by cuBLAS. */
#include "backends/cuda/libraries.h"
#include "backends/cuda/ops.h"

static bs_status check(const bs_card *card, const char *call, bs_cu_result result) {
    if (result == BS_CUBLAS_STATUS_SUCCESS) return BS_OK;
    return bs_fail(result == BS_CUBLAS_STATUS_ALLOC_FAILED ? BS_OUT_OF_MEMORY : BS_DEVICE,
                   "%s failed on cuda:%d: %s (%u)", call, card->ordinal,
                   bs_libraries.cublas.cublasGetStatusName(result), result);
}

#define CUBLAS(engine, function, ...)                                                              \
    check((engine)->card, #function, bs_libraries.cublas.function(__VA_ARGS__))

/* The sizes that NVIDIA recommends. */
static int64_t workspace_bytes(const bs_card *card) {
    return (card->architecture >= 90 ? INT64_C(32) : INT64_C(4)) << 20;
}

/* With a workspace of its own, cuBLAS allocates nothing during a step, and gives the same bits
 * whatever other streams are doing. */
static bs_status open_products(bs_cuda_engine *engine) {
    const int64_t bytes = workspace_bytes(engine->card);
    BS_TRY(bs_cuda_allocate(&engine->cublas_workspace, engine->card->ordinal, BS_DEVICE_MEMORY,
                            bytes));
    bs_cublas_handle handle;
    BS_TRY(CUBLAS(engine, cublasCreate_v2, &handle));
    engine->cublas = handle;
    /* In this mode float32 products do not round their inputs to TF32. */
    BS_TRY(CUBLAS(engine, cublasSetMathMode, handle, BS_CUBLAS_DEFAULT_MATH));
    /* The stream comes first, because setting it discards the workspace. */
    BS_TRY(CUBLAS(engine, cublasSetStream_v2, handle, engine->streams[BS_QUEUE_COMPUTE]));
    return CUBLAS(engine, cublasSetWorkspace_v2, handle, engine->cublas_workspace, (size_t)bytes);
}

bs_status bs_cuda_open_products(bs_cuda_engine *engine) {
    const bs_status status = open_products(engine);
    if (status != BS_OK) bs_cuda_close_products(engine);
    return status;
}

void bs_cuda_close_products(bs_cuda_engine *engine) {
    if (engine->cublas) bs_libraries.cublas.cublasDestroy_v2(engine->cublas);
    bs_cuda_release(engine->cublas_workspace, engine->card->ordinal, BS_DEVICE_MEMORY,
                    workspace_bytes(engine->card));
    engine->cublas = NULL;
    engine->cublas_workspace = NULL;
}

/* out = scale * left right, or += with `add`. Either factor may be read transposed. */
typedef struct {
    bs_matrix out, left, right;
    bool transpose_left, transpose_right, add;
    double scale;
} product;

static bool fits_cublas(bs_matrix matrix) {
    return matrix.rows <= INT32_MAX && matrix.stride <= INT32_MAX;
}

/* cuBLAS reads by columns, so it sees each matrix transposed: outᵀ = rightᵀ leftᵀ. */
static bs_status multiply(const bs_cuda_engine *engine, product p) {
    if (!fits_cublas(p.out) || !fits_cublas(p.left) || !fits_cublas(p.right)) {
        return bs_fail(BS_INVALID, "a matrix has 2^31 rows or columns, more than cuBLAS takes");
    }
    const float alpha = (float)p.scale, beta = p.add ? 1.0F : 0.0F;
    const int64_t depth = p.transpose_left ? p.left.rows : p.left.width;
    return CUBLAS(engine, cublasSgemm_v2, engine->cublas,
                  p.transpose_right ? BS_CUBLAS_OP_T : BS_CUBLAS_OP_N,
                  p.transpose_left ? BS_CUBLAS_OP_T : BS_CUBLAS_OP_N, (int)p.out.width,
                  (int)p.out.rows, (int)depth, &alpha, p.right.data, (int)p.right.stride,
                  p.left.data, (int)p.left.stride, &beta, p.out.data, (int)p.out.stride);
}

bs_status bs_cuda_linear(const bs_cuda_engine *engine, const bs_launch *launch) {
    const bs_matrix y = launch->out[0], bias = launch->in[2];
    if (bias.data) {
        /* With a stride of 0, every row of y starts as the bias. */
        const bs_dropout_add_arguments fill = {
            .y = bs_floats(y), .x = {bias.data, 0}, .rows = y.rows, .width = y.width};
        BS_TRY(bs_launch_dropout_add(engine, bs_grid_for_spans(y, BS_SPAN), fill));
    }
    return multiply(engine, (product){.out = y,
                                      .left = launch->in[0],
                                      .right = launch->in[1],
                                      .transpose_right = true,
                                      .add = bias.data != NULL,
                                      .scale = launch->settings.scale});
}

bs_status bs_cuda_linear_backward_input(const bs_cuda_engine *engine, const bs_launch *launch) {
    return multiply(engine, (product){.out = launch->out[0],
                                      .left = launch->in[0],
                                      .right = launch->in[1],
                                      .scale = launch->settings.scale});
}

int64_t bs_cuda_linear_backward_weight_scratch(const bs_launch *launch) {
    const bs_matrix dy = launch->in[0];
    return launch->out[1].data ? bs_cuda_sum_columns_scratch(dy.rows, dy.width) : 0;
}

bs_status bs_cuda_linear_backward_weight(const bs_cuda_engine *engine, const bs_launch *launch) {
    const bs_matrix d_bias = launch->out[1], dy = launch->in[0];
    BS_TRY(multiply(engine, (product){.out = launch->out[0],
                                      .left = dy,
                                      .right = launch->in[1],
                                      .transpose_left = true,
                                      .add = true,
                                      .scale = launch->settings.scale}));
    if (!d_bias.data) return BS_OK;
    return bs_cuda_sum_columns(
        engine, (bs_column_sums){.sum = d_bias, .x = dy, .scratch = launch->scratch});
}
