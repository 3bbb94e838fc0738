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
    /* In this mode float32 products round their inputs to TF32 only if they ask to, and partial
     * sums stay in float32 whatever the output's type. */
    BS_TRY(CUBLAS(engine, cublasSetMathMode, handle,
                  BS_CUBLAS_DEFAULT_MATH | BS_CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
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
} product;

static bool fits_cublas(bs_matrix matrix) {
    return matrix.rows <= INT32_MAX && matrix.stride <= INT32_MAX;
}

static unsigned cublas_type(bs_matrix matrix) {
    if (matrix.dtype == BS_FLOAT32) return BS_CUDA_R_32F;
    return matrix.dtype == BS_FLOAT16 ? BS_CUDA_R_16F : BS_CUDA_R_16BF;
}

/* cuBLAS reads by columns, so it sees each matrix transposed: outᵀ = rightᵀ leftᵀ. */
static bs_status call_cublas(const bs_cuda_engine *engine, const bs_op_settings *settings,
                             product p) {
    if (!fits_cublas(p.out) || !fits_cublas(p.left) || !fits_cublas(p.right)) {
        return bs_fail(BS_INVALID, "a matrix has 2^31 rows or columns, more than cuBLAS takes");
    }
    const float alpha = (float)settings->scale, beta = p.add ? 1.0F : 0.0F;
    const int64_t depth = p.transpose_left ? p.left.rows : p.left.width;
    const bool tf32 = settings->reduced_precision && p.left.dtype == BS_FLOAT32;
    return CUBLAS(
        engine, cublasGemmEx, engine->cublas, p.transpose_right ? BS_CUBLAS_OP_T : BS_CUBLAS_OP_N,
        p.transpose_left ? BS_CUBLAS_OP_T : BS_CUBLAS_OP_N, (int)p.out.width, (int)p.out.rows,
        (int)depth, &alpha, p.right.data, cublas_type(p.right), (int)p.right.stride, p.left.data,
        cublas_type(p.left), (int)p.left.stride, &beta, p.out.data, cublas_type(p.out),
        (int)p.out.stride, tf32 ? BS_CUBLAS_COMPUTE_32F_FAST_TF32 : BS_CUBLAS_COMPUTE_32F,
        BS_CUBLAS_GEMM_DEFAULT);
}

/* Columns [first, first + count) of the matrix, or of its transpose. */
static bs_matrix columns_of(bs_matrix matrix, bool transposed, int64_t first, int64_t count) {
    if (transposed) return bs_matrix_rows(matrix, first, count);
    matrix.data = (char *)matrix.data + first * bs_dtype_bytes(matrix.dtype);
    matrix.width = count;
    return matrix;
}

/* The dimensions of a product: out is [ROWS, COLUMNS], and each element sums DEPTH terms. */
typedef enum { ROWS, COLUMNS, DEPTH } dimension;

static product part_of(product p, dimension cut, int64_t first, int64_t count) {
    if (cut != DEPTH) p.out = columns_of(p.out, cut == ROWS, first, count);
    if (cut != COLUMNS)
        p.left = columns_of(p.left, (cut == ROWS) != p.transpose_left, first, count);
    if (cut != ROWS)
        p.right = columns_of(p.right, (cut == DEPTH) != p.transpose_right, first, count);
    return p;
}

/* cuBLAS keeps its fastest kernels for rows that are whole multiples of 16 bytes. Logits often are
 * not (GPT-2 has 50257), so their last few columns get a product of their own. `cut` is the
 * dimension that counts the weight's rows. */
static bs_status multiply(const bs_cuda_engine *engine, const bs_op_settings *settings, product p,
                          dimension cut) {
    enum { FEWEST_TO_CUT = 4096, FEWEST_TOKENS = 64 };
    const bs_matrix cut_matrix = cut == COLUMNS ? p.out : p.left;
    const int64_t rest = cut_matrix.width % BS_WIDE_GROUP, whole = cut_matrix.width - rest;
    if (rest == 0 || whole < FEWEST_TO_CUT || cut_matrix.rows < FEWEST_TOKENS ||
        p.left.dtype == BS_FLOAT32 || !BS_ALL_ALIGNED(p.out, p.left, p.right)) {
        return call_cublas(engine, settings, p);
    }
    /* The smaller part of a sum comes first, since it is rounded twice. */
    BS_TRY(call_cublas(engine, settings, part_of(p, cut, whole, rest)));
    p.add |= cut == DEPTH;
    return call_cublas(engine, settings, part_of(p, cut, 0, whole));
}

/* The weight as it is in scratch, once it has the first input's type. Tensor cores are fastest on
 * aligned rows. */
static bs_matrix converted_weight(const bs_launch *launch) {
    const bs_matrix weight = launch->in[1];
    bs_matrix converted =
        bs_matrix_make(launch->scratch, weight.rows, weight.width, launch->in[0].dtype);
    converted.stride = bs_round_up(weight.width, BS_WIDE_GROUP);
    return converted;
}

int64_t bs_cuda_converted_weight_scratch(const bs_launch *launch) {
    const bs_matrix converted = converted_weight(launch);
    if (converted.dtype == launch->in[1].dtype) return 0;
    return bs_aligned(bs_size_multiply(bs_size_multiply(converted.rows, converted.stride),
                                       bs_dtype_bytes(converted.dtype)));
}

static bs_status find_weight(bs_matrix *weight, const bs_cuda_engine *engine,
                             const bs_launch *launch) {
    *weight = launch->in[1];
    if (weight->dtype == launch->in[0].dtype) return BS_OK;
    *weight = converted_weight(launch);
    return bs_cuda_convert_rows(engine, *weight, launch->in[1]);
}

bs_status bs_cuda_linear(const bs_cuda_engine *engine, const bs_launch *launch) {
    bs_matrix bias = launch->in[2];
    product p = {.out = launch->out[0],
                 .left = launch->in[0],
                 .transpose_right = true,
                 .add = bias.data || launch->settings.adds};
    BS_TRY(find_weight(&p.right, engine, launch));
    bias.stride = 0;
    if (bias.data) BS_TRY(bs_cuda_convert_rows(engine, p.out, bias));
    return multiply(engine, &launch->settings, p, COLUMNS);
}

bs_status bs_cuda_linear_backward_input(const bs_cuda_engine *engine, const bs_launch *launch) {
    product p = {.out = launch->out[0], .left = launch->in[0]};
    BS_TRY(find_weight(&p.right, engine, launch));
    return multiply(engine, &launch->settings, p, DEPTH);
}

int64_t bs_cuda_linear_backward_weight_scratch(const bs_launch *launch) {
    const bs_matrix dy = launch->in[0];
    return launch->out[1].data ? bs_cuda_sum_columns_scratch(dy.rows, dy.width) : 0;
}

bs_status bs_cuda_linear_backward_weight(const bs_cuda_engine *engine, const bs_launch *launch) {
    const bs_matrix d_bias = launch->out[1], dy = launch->in[0];
    const product p = {.out = launch->out[0],
                       .left = dy,
                       .right = launch->in[1],
                       .transpose_left = true,
                       .add = true};
    if (p.out.data) BS_TRY(multiply(engine, &launch->settings, p, ROWS));
    if (!d_bias.data) return BS_OK;
    return bs_cuda_sum_columns(
        engine, (bs_column_sums){.sum = d_bias, .x = dy, .scratch = launch->scratch});
}
