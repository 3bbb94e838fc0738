/* Launches the GEMMs of a mixture of experts. cuBLAS would need each expert's rows on the host, so
 * these are our own kernels. The choice of kernel and its grid depend only on shapes, types and
 * addresses, and never on the offsets. */
#include "backends/cuda/ops/ops.h"

/* A float32 weight that is at most this thin is taken for a LoRA adapter. It is small enough to be
 * converted into scratch in each call, for the tensor cores. */
enum { MOST_ADAPTER_RANK = 128 };

/* The same op, in the words of bs_grouped_arguments. */
typedef struct {
    bs_op_kind kind;
    bs_matrix out, left, right;
    int64_t experts, inner, outer;
} grouped_gemm;

static grouped_gemm gemm_of(const bs_launch *launch) {
    const bs_matrix out = launch->out[0], left = launch->in[0], right = launch->in[1];
    const bs_matrix outputs = launch->kind == BS_OP_GROUPED_LINEAR ? out : left;
    return (grouped_gemm){launch->kind,
                          out,
                          left,
                          right,
                          .experts = launch->in[2].rows - 1,
                          .inner = right.width,
                          .outer = outputs.width};
}

static bool rounds_weight(const grouped_gemm *gemm) {
    return gemm->left.dtype != BS_FLOAT32 && gemm->right.dtype == BS_FLOAT32;
}

static bool is_quantized(const grouped_gemm *gemm) {
    return bs_dtype_is_quantized(gemm->right.dtype);
}

/* Whether the fast kernels can load the weight's rows. */
static bool has_whole_groups(const grouped_gemm *gemm) {
    return is_quantized(gemm) ? bs_has_whole_blocks(gemm->right) : gemm->inner % BS_WIDE_GROUP == 0;
}

static bool suits_few_row_kernel(const grouped_gemm *gemm) {
    return gemm->kind == BS_OP_GROUPED_LINEAR && has_whole_groups(gemm);
}

/* However the rows fall, the few-row kernel then makes at most two passes for each expert. */
static bool has_few_rows(const grouped_gemm *gemm) {
    return suits_few_row_kernel(gemm) && gemm->left.rows <= BS_FEW_ROWS * gemm->experts;
}

static bool suits_tensor_cores(const grouped_gemm *gemm) {
    if (gemm->left.dtype == BS_FLOAT32) return false;
    if (!has_whole_groups(gemm) || gemm->outer % BS_WIDE_GROUP != 0) return false;
    return !rounds_weight(gemm) || bs_min(gemm->inner, gemm->outer) <= MOST_ADAPTER_RANK;
}

static bool converts_weight(const grouped_gemm *gemm) {
    return rounds_weight(gemm) && suits_tensor_cores(gemm) && !has_few_rows(gemm);
}

static bs_matrix converted_weight(const grouped_gemm *gemm, void *scratch) {
    return bs_matrix_make(scratch, gemm->right.rows, gemm->right.width, gemm->left.dtype);
}

int64_t bs_cuda_grouped_gemm_scratch(const bs_launch *launch) {
    const grouped_gemm gemm = gemm_of(launch);
    return converts_weight(&gemm) ? bs_aligned(bs_matrix_bytes(converted_weight(&gemm, NULL))) : 0;
}

bs_module bs_plain_grouped_module(const bs_launch *launch) {
    return (bs_module){BS_SOURCE_grouped_gemm,
                       {.quantized = bs_dtype_is_quantized(launch->in[1].dtype)}};
}

static bs_module few_row_module(const bs_launch *launch) {
    const bs_dtype dtype = launch->in[1].dtype;
    if (bs_dtype_is_quantized(dtype)) return bs_few_row_quantized_module(launch);
    return (bs_module){BS_SOURCE_few_row_gemm, {.type = (int)dtype}};
}

/* fragments.cuh takes a warp's columns from `head_size`, and the rows of all warps from `tile`. */
static bs_module tensor_module(const grouped_gemm *gemm) {
    return (bs_module){BS_SOURCE_tensor_grouped_gemm,
                       {.head_size = BS_TENSOR_WARP_TILE,
                        .tile = BS_TENSOR_BLOCK / BS_WARP * BS_TENSOR_WARP_TILE,
                        .type = (int)gemm->left.dtype,
                        .quantized = is_quantized(gemm)}};
}

int bs_fast_grouped_modules(bs_module *modules, const bs_cuda_context *context,
                            const bs_launch *launch) {
    if (!context->allows[BS_FAST_GROUPED_GEMMS]) return 0;
    const grouped_gemm gemm = gemm_of(launch);
    int count = 0;
    if (suits_few_row_kernel(&gemm)) modules[count++] = few_row_module(launch);
    if (suits_tensor_cores(&gemm) && bs_has_tensor_cores(context, gemm.left.dtype))
        modules[count++] = tensor_module(&gemm);
    return count;
}

/* A kernel, and the tile that each of its blocks computes. */
typedef struct {
    bs_kernel kernel;
    bs_variant variant;
    int threads, rows, columns;
} tiling;

/* The most tiles that any offsets can need: each expert that has rows may end in a tile with one.
 */
static int64_t count_row_tiles(const grouped_gemm *gemm, int tile_rows) {
    if (gemm->kind == BS_OP_GROUPED_LINEAR_BACKWARD_WEIGHT)
        return gemm->experts * bs_divide_up(gemm->outer, tile_rows);
    const int64_t rows = gemm->left.rows, active = bs_min(gemm->experts, rows);
    return active + (rows - active) / tile_rows;
}

static tiling few_row_tiling(const bs_cuda_context *context, const grouped_gemm *gemm,
                             bs_variant variant) {
    if (!is_quantized(gemm))
        return (tiling){BS_KERNEL_few_row_linear, variant, BS_FEW_ROW_BLOCK, BS_FEW_ROWS,
                        BS_FEW_ROW_COLUMNS};
    const int rows = bs_few_quantized_rows(context, gemm->left.dtype);
    const int64_t tiles =
        count_row_tiles(gemm, rows) * bs_divide_up(gemm->outer, BS_FEW_ROW_COLUMNS);
    return (tiling){BS_KERNEL_few_row_quantized_linear, variant,
                    bs_few_row_quantized_threads(gemm->right, tiles), rows, BS_FEW_ROW_COLUMNS};
}

static bs_status launch_tiles(const bs_cuda_context *context, const bs_launch *launch,
                              const grouped_gemm *gemm, tiling tiles) {
    const bool is_weight_gradient = gemm->kind == BS_OP_GROUPED_LINEAR_BACKWARD_WEIGHT;
    const int64_t row_tiles = count_row_tiles(gemm, tiles.rows);
    bs_grouped_arguments arguments = {
        .out = bs_typed(gemm->out),
        .left = bs_typed(gemm->left),
        .right = bs_typed(gemm->right),
        .layout = bs_layout_of(gemm->right),
        .offsets = bs_ints(launch->in[2]),
        .experts = (int)gemm->experts,
        .inner = (int)gemm->inner,
        .outer = (int)gemm->outer,
        .row_tiles = (int)row_tiles,
        .adds = is_weight_gradient ? !launch->settings.overwrites
                                   : gemm->kind == BS_OP_GROUPED_LINEAR && launch->settings.adds,
        .rounds = gemm->left.dtype != BS_FLOAT32 && gemm->right.dtype != gemm->left.dtype,
        .aligned = BS_ALL_ALIGNED(gemm->out, gemm->left, gemm->right),
        .scale = (float)launch->settings.scale,
    };
    const bs_grid grid = {row_tiles * bs_divide_up(gemm->out.width, tiles.columns), tiles.threads};
    return bs_cuda_launch(context, tiles.kernel, tiles.variant, grid, &arguments);
}

bs_status bs_cuda_grouped_gemm(const bs_cuda_context *context, const bs_launch *launch) {
    static const struct {
        bs_kernel plain, tensor;
    } kernels[BS_OP_COUNT] = {
        [BS_OP_GROUPED_LINEAR] = {BS_KERNEL_grouped_linear, BS_KERNEL_tensor_grouped_linear},
        [BS_OP_GROUPED_LINEAR_BACKWARD_INPUT] = {BS_KERNEL_grouped_linear_backward_input,
                                                 BS_KERNEL_tensor_grouped_linear_backward_input},
        [BS_OP_GROUPED_LINEAR_BACKWARD_WEIGHT] = {BS_KERNEL_grouped_linear_backward_weight,
                                                  BS_KERNEL_tensor_grouped_linear_backward_weight},
    };
    grouped_gemm gemm = gemm_of(launch);
    const bs_module few_row = few_row_module(launch), tensor = tensor_module(&gemm);
    if (has_few_rows(&gemm) && BS_ALL_ALIGNED(gemm.left, gemm.right) &&
        bs_has_passed(context, few_row)) {
        return launch_tiles(context, launch, &gemm,
                            few_row_tiling(context, &gemm, few_row.variant));
    }

    tiling tiles = {kernels[gemm.kind].plain, bs_plain_grouped_module(launch).variant, BS_BLOCK,
                    BS_GROUPED_TILE, BS_GROUPED_TILE};
    if (suits_tensor_cores(&gemm) && BS_ALL_ALIGNED(gemm.out, gemm.left) &&
        bs_has_passed(context, tensor)) {
        if (converts_weight(&gemm)) {
            gemm.right = converted_weight(&gemm, launch->scratch);
            BS_TRY(bs_cuda_convert_rows(context, gemm.right, launch->in[1]));
        }
        if (!rounds_weight(&gemm) && BS_ALL_ALIGNED(gemm.right)) {
            tiles.kernel = kernels[gemm.kind].tensor;
            tiles.variant = tensor.variant;
            tiles.threads = BS_TENSOR_BLOCK;
        }
    }
    return launch_tiles(context, launch, &gemm, tiles);
}
