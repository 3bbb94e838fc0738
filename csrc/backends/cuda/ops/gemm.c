/* Launches the GEMMs: with cuBLASLt where it has an algorithm, and otherwise with cuBLAS. */
#include "backends/cuda/loader/capture_lock.h"
#include "backends/cuda/loader/libraries.h"
#include "backends/cuda/ops/gemm_plans.h"
#include "backends/cuda/ops/ops.h"
#include "backends/cuda/runtime/memory.h"
#include "base/heap.h"

enum { FIRST_WITH_NEW_TYPES = 80 }; /* the architecture that brought TF32 and bfloat16 */

/* With a workspace of its own, cuBLAS allocates nothing during a step, and gives the same bits
 * whatever other streams are doing. */
static bs_status create_handles(bs_cuda_context *context) {
    BS_TRY(bs_cuda_allocate(&context->workspace, context->gpu->ordinal, BS_DEVICE_MEMORY,
                            BS_CUDA_WORKSPACE_BYTES));
    BS_TRY(bs_cuda_open_plans(context));
    bs_cublas_handle handle;
    BS_TRY(BS_CUBLAS(context->gpu, cublasCreate_v2, &handle));
    context->cublas = handle;
    /* In this mode float32 GEMMs round their inputs to TF32 only if they ask to, and partial sums
     * stay in float32 whatever the output's type. */
    return BS_CUBLAS(context->gpu, cublasSetMathMode, handle,
                     BS_CUBLAS_DEFAULT_MATH | BS_CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
}

/* This runs before each GEMM, because a capture uses another stream. The stream is set first,
 * because setting it discards the workspace. */
static bs_status bind_cublas(const bs_cuda_context *context) {
    const bs_gpu *gpu = context->gpu;
    BS_TRY(BS_CUBLAS(gpu, cublasSetStream_v2, context->cublas, context->streams[BS_QUEUE_COMPUTE]));
    return BS_CUBLAS(gpu, cublasSetWorkspace_v2, context->cublas, context->workspace,
                     BS_CUDA_WORKSPACE_BYTES);
}

bs_status bs_cuda_open_cublas(bs_cuda_context *context) {
    const bs_status status = create_handles(context);
    if (status != BS_OK) bs_cuda_close_cublas(context);
    return status;
}

void bs_cuda_close_cublas(bs_cuda_context *context) {
    bs_cuda_suspend_captures(); /* destroying either handle waits for the whole GPU */
    bs_cuda_close_plans(context);
    if (context->cublas) bs_libraries.cublas.cublasDestroy_v2(context->cublas);
    bs_cuda_resume_captures();
    bs_cuda_release(context->workspace, context->gpu->ordinal, BS_DEVICE_MEMORY,
                    BS_CUDA_WORKSPACE_BYTES);
    free(context->warm_shapes);
    context->warm_shapes = NULL;
    context->cublas = NULL;
    context->workspace = NULL;
}

static bool fits_cublas(bs_matrix matrix) {
    return matrix.rows <= INT32_MAX && matrix.stride <= INT32_MAX;
}

/* cublasGemmEx takes no bias, so every output row is first set to the bias. cuBLAS is column-major,
 * so it sees each matrix transposed: outᵀ = rightᵀ leftᵀ. */
static bs_status multiply_plainly(const bs_cuda_context *context, bs_gemm p) {
    p.bias.stride = 0;
    if (p.bias.data) BS_TRY(bs_cuda_convert_rows(context, p.out, p.bias));
    BS_TRY(bind_cublas(context));
    const float beta = p.add || p.bias.data ? 1.0F : 0.0F;
    const int64_t depth = p.transpose_left ? p.left.rows : p.left.width;
    return BS_CUBLAS(
        context->gpu, cublasGemmEx, context->cublas, bs_cublas_operation(p.transpose_right),
        bs_cublas_operation(p.transpose_left), (int)p.out.width, (int)p.out.rows, (int)depth,
        &p.scale, p.right.data, bs_cublas_type(p.right), (int)p.right.stride, p.left.data,
        bs_cublas_type(p.left), (int)p.left.stride, &beta, p.out.data, bs_cublas_type(p.out),
        (int)p.out.stride, bs_cublas_arithmetic(&p), BS_CUBLAS_GEMM_DEFAULT);
}

static bs_status call_cublas(const bs_cuda_context *context, bs_gemm p) {
    if (!fits_cublas(p.out) || !fits_cublas(p.left) || !fits_cublas(p.right)) {
        return bs_fail(BS_INVALID, "a matrix has 2^31 rows or columns, more than cuBLAS takes");
    }
    bool queued = false;
    if (context->takes[BS_PLANNED_GEMMS]) BS_TRY(bs_cuda_multiply_by_plan(&queued, context, &p));
    const bs_status status = queued ? BS_OK : multiply_plainly(context, p);
    const int architecture = context->gpu->architecture;
    if (status != BS_DEVICE || p.left.dtype != BS_BFLOAT16 || architecture >= FIRST_WITH_NEW_TYPES)
        return status;
    /* bfloat16 is not refused beforehand, because cuBLAS emulates it on some of these GPUs. */
    return bs_fail(status,
                   "%s. This GPU (sm_%d) is too old for bfloat16; use dtype=\"float16\" or "
                   "\"float32\"",
                   bs_message(), architecture);
}

/* Columns [first, first + count) of the matrix, or of its transpose. */
static bs_matrix columns_of(bs_matrix matrix, bool transposed, int64_t first, int64_t count) {
    return (transposed ? bs_matrix_rows : bs_matrix_columns)(matrix, first, count);
}

/* The dimensions of a GEMM: out is [ROWS, COLUMNS], and each element sums DEPTH terms. */
typedef enum { ROWS, COLUMNS, DEPTH } dimension;

static bs_gemm part_of(bs_gemm p, dimension cut, int64_t first, int64_t count) {
    if (cut != DEPTH) p.out = columns_of(p.out, cut == ROWS, first, count);
    if (cut == COLUMNS && p.bias.data) p.bias = columns_of(p.bias, false, first, count);
    if (cut != COLUMNS)
        p.left = columns_of(p.left, (cut == ROWS) != p.transpose_left, first, count);
    if (cut != ROWS)
        p.right = columns_of(p.right, (cut == DEPTH) != p.transpose_right, first, count);
    return p;
}

/* cuBLAS keeps its fastest kernels for rows that are whole multiples of 16 bytes. Logits often are
 * not (GPT-2 has 50257), so their last few columns get a GEMM of their own. `cut` is the dimension
 * that counts the weight's rows. */
static bs_status multiply(const bs_cuda_context *context, const bs_op_settings *settings, bs_gemm p,
                          dimension cut) {
    enum { FEWEST_TO_CUT = 4096, FEWEST_TOKENS = 64 };
    p.scale = (float)settings->scale;
    p.tf32 = (settings->reduced_precision || context->tf32) && p.left.dtype == BS_FLOAT32 &&
             context->gpu->architecture >= FIRST_WITH_NEW_TYPES;
    const bs_matrix cut_matrix = cut == COLUMNS ? p.out : p.left;
    const int64_t rest = cut_matrix.width % BS_WIDE_GROUP, whole = cut_matrix.width - rest;
    if (rest == 0 || whole < FEWEST_TO_CUT || cut_matrix.rows < FEWEST_TOKENS ||
        p.left.dtype == BS_FLOAT32 || !BS_ALL_ALIGNED(p.out, p.left, p.right)) {
        return call_cublas(context, p);
    }
    /* The smaller part of a sum comes first, since it is rounded twice. */
    BS_TRY(call_cublas(context, part_of(p, cut, whole, rest)));
    p.add |= cut == DEPTH;
    return call_cublas(context, part_of(p, cut, 0, whole));
}

/* The weight's copy in scratch, converted to the first input's type. Its rows are padded, because
 * tensor cores are fastest on aligned rows. */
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

static bs_status find_weight(bs_matrix *weight, const bs_cuda_context *context,
                             const bs_launch *launch) {
    *weight = launch->in[1];
    if (weight->dtype == launch->in[0].dtype) return BS_OK;
    *weight = converted_weight(launch);
    return bs_cuda_convert_rows(context, *weight, launch->in[1]);
}

/* The bias follows the weight in scratch, because cuBLASLt needs it in the output's type. */
int64_t bs_cuda_linear_scratch(const bs_launch *launch) {
    const bs_matrix y = launch->out[0], bias = launch->in[2];
    const bool converts = bias.data && bias.dtype != y.dtype;
    return bs_size_add(bs_cuda_converted_weight_scratch(launch),
                       converts ? bs_aligned(bias.width * bs_dtype_bytes(y.dtype)) : 0);
}

static bs_status find_bias(bs_matrix *bias, const bs_cuda_context *context,
                           const bs_launch *launch) {
    const bs_dtype dtype = launch->out[0].dtype;
    *bias = launch->in[2];
    if (!bias->data || bias->dtype == dtype || !context->takes[BS_PLANNED_GEMMS]) return BS_OK;
    *bias = bs_matrix_make((char *)launch->scratch + bs_cuda_converted_weight_scratch(launch), 1,
                           bias->width, dtype);
    return bs_cuda_convert_rows(context, *bias, launch->in[2]);
}

bs_status bs_cuda_linear(const bs_cuda_context *context, const bs_launch *launch) {
    bs_gemm p = {.out = launch->out[0],
                 .left = launch->in[0],
                 .transpose_right = true,
                 .add = launch->settings.adds};
    BS_TRY(find_weight(&p.right, context, launch));
    BS_TRY(find_bias(&p.bias, context, launch));
    return multiply(context, &launch->settings, p, COLUMNS);
}

bs_status bs_cuda_linear_backward_input(const bs_cuda_context *context, const bs_launch *launch) {
    bs_gemm p = {.out = launch->out[0], .left = launch->in[0], .add = launch->settings.adds};
    BS_TRY(find_weight(&p.right, context, launch));
    return multiply(context, &launch->settings, p, DEPTH);
}

int64_t bs_cuda_linear_backward_weight_scratch(const bs_launch *launch) {
    const bs_matrix dy = launch->in[0];
    return launch->out[1].data ? bs_cuda_sum_columns_scratch(dy.rows, dy.width) : 0;
}

bs_status bs_cuda_linear_backward_weight(const bs_cuda_context *context, const bs_launch *launch) {
    const bs_matrix d_bias = launch->out[1], dy = launch->in[0];
    const bs_gemm p = {.out = launch->out[0],
                       .left = dy,
                       .right = launch->in[1],
                       .transpose_left = true,
                       .add = !launch->settings.overwrites};
    if (p.out.data) BS_TRY(multiply(context, &launch->settings, p, ROWS));
    if (!d_bias.data) return BS_OK;
    return bs_cuda_sum_columns(context, d_bias, dy, launch->scratch);
}
