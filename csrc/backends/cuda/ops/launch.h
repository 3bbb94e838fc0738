/* Launches one kernel in the compute stream, and builds its grid and its arguments. The caller is
 * the device's worker thread, with the GPU's context current. */
#ifndef BS_BACKENDS_CUDA_OPS_LAUNCH_H
#define BS_BACKENDS_CUDA_OPS_LAUNCH_H

#include "backends/cuda/runtime/context.h"
#include "base/sizes.h"

typedef struct {
    int64_t blocks;
    int threads;
} bs_grid;

/* For kernels that loop until their items are done, whatever the grid. The limit is far more than
 * any GPU runs at once, and the same on all GPUs, so that no sum's order depends on the GPU. */
static inline bs_grid bs_grid_for(int64_t items, int items_per_block) {
    return (bs_grid){bs_min(bs_divide_up(items, items_per_block), 1 << 16), BS_BLOCK};
}

/* For kernels in which a block takes a row at a time: a thread for each of a row's `items`, as far
 * as a block has threads. */
static inline bs_grid bs_grid_for_rows(int64_t rows, int64_t items) {
    return (bs_grid){bs_grid_for(rows, 1).blocks,
                     (int)bs_min(bs_round_up(items, BS_WARP), BS_LARGEST_BLOCK)};
}

/* Whether every row starts on a multiple of 16 bytes, in each of the matrices that is present. */
static inline bool bs_all_aligned(const bs_matrix *matrices, int count) {
    for (const bs_matrix *matrix = matrices; matrix < matrices + count; matrix++) {
        if (!matrix->data) continue;
        const int64_t step = matrix->rows > 1 ? bs_row_bytes(matrix->dtype, matrix->stride) : 0;
        if ((uintptr_t)matrix->data % 16 != 0 || step % 16 != 0) return false;
    }
    return true;
}

#define BS_MATRICES(...) (bs_matrix[]){__VA_ARGS__}, BS_COUNT_OF(((bs_matrix[]){__VA_ARGS__}))
#define BS_ALL_ALIGNED(...) bs_all_aligned(BS_MATRICES(__VA_ARGS__))

/* The shape of the first matrix. Long spans amortise the cost of finding a row and its dropout
 * mask, and short spans spread a small matrix over the GPU. */
static inline bs_extent bs_extent_of(const bs_matrix *matrices, int count) {
    const int64_t rows = matrices->rows, width = matrices->width;
    const int span = BS_WARP * BS_WIDE_GROUP * (bs_size_multiply(rows, width) > 1 << 22 ? 4 : 1);
    return (bs_extent){rows, width, bs_divide_up(width, span), span,
                       bs_all_aligned(matrices, count)};
}

#define BS_EXTENT(...) bs_extent_of(BS_MATRICES(__VA_ARGS__))

/* For a matrix with no gaps. */
static inline bs_matrix bs_as_one_row(bs_matrix matrix) {
    return bs_matrix_make(matrix.data, 1, bs_size_multiply(matrix.rows, matrix.width),
                          matrix.dtype);
}

static inline bs_grid bs_grid_for_spans(bs_extent extent) {
    return bs_grid_for(extent.rows * extent.spans, BS_BLOCK_WARPS);
}

static inline bs_grid bs_grid_for_elements(int64_t rows, int64_t width) {
    return bs_grid_for(rows * bs_divide_up(width, BS_WARP), BS_BLOCK_WARPS);
}

_Static_assert(BS_KERNEL_FLOAT32 == (int)BS_FLOAT32 && BS_KERNEL_FLOAT16 == (int)BS_FLOAT16 &&
                   BS_KERNEL_BFLOAT16 == (int)BS_BFLOAT16,
               "the kernels know the types by their numbers");

static inline bs_rows bs_typed(bs_matrix matrix) {
    return (bs_rows){matrix.data, matrix.stride, (int)matrix.dtype};
}

/* It means nothing for a float matrix. */
static inline bs_row_layout bs_layout_of(bs_matrix matrix) {
    return bs_quantized_layout(matrix.dtype, matrix.stride);
}

static inline bs_float_rows bs_floats(bs_matrix matrix) {
    return (bs_float_rows){matrix.data, matrix.stride};
}

static inline bs_int_column bs_ints(bs_matrix matrix) {
    return (bs_int_column){matrix.data, matrix.stride};
}

static inline bs_int_rows bs_int_matrix(bs_matrix matrix) {
    return (bs_int_rows){matrix.data, matrix.stride};
}

/* Whether the GPU's tensor cores multiply this type. */
static inline bool bs_has_tensor_cores(const bs_cuda_context *context, bs_dtype dtype) {
    return dtype != BS_FLOAT32 && context->gpu->architecture >= (dtype == BS_BFLOAT16 ? 80 : 75);
}

/* Whether a fast module is loaded, and has passed its self-test. */
static inline bool bs_has_passed(const bs_cuda_context *context, bs_module module) {
    const bs_loaded_module *loaded = bs_cuda_find_module(&context->modules, module);
    return loaded && loaded->passed;
}

/* `arguments` points to the struct that BS_ALL_KERNELS lists for the kernel. */
bs_status bs_cuda_launch(const bs_cuda_context *context, bs_kernel kernel, bs_variant variant,
                         bs_grid grid, void *arguments);

/* bs_launch_<kernel>(context, grid, arguments) takes only that kernel's own struct. A kernel that
 * has variants takes the variant before the grid. */
#define BS_DEFINE_LAUNCH(name, type, source)                                                       \
    static inline bs_status bs_launch_##name(const bs_cuda_context *context, bs_grid grid,         \
                                             type arguments) {                                     \
        return bs_cuda_launch(context, BS_KERNEL_##name, (bs_variant){0}, grid, &arguments);       \
    }
#define BS_DEFINE_VARIANT_LAUNCH(name, type, source)                                               \
    static inline bs_status bs_launch_##name(const bs_cuda_context *context, bs_variant variant,   \
                                             bs_grid grid, type arguments) {                       \
        return bs_cuda_launch(context, BS_KERNEL_##name, variant, grid, &arguments);               \
    }
BS_KERNELS(BS_DEFINE_LAUNCH)
BS_VARIANT_KERNELS(BS_DEFINE_VARIANT_LAUNCH)

#endif
