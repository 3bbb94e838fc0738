/* A self-test runs a few small ops twice on a GPU, with a fast path and without, and compares all
 * their outputs. It catches what a simulator cannot: a miscompiled kernel, or a misread
 * instruction. */
#ifndef BS_BACKENDS_CUDA_SELFTEST_SELFTEST_H
#define BS_BACKENDS_CUDA_SELFTEST_SELFTEST_H

#include "backends/cuda/ops/ops.h"

typedef struct {
    bs_module module;     /* the module under test, if the path has several */
    char *on_gpu, *image; /* the operands' memory, and what it holds before each run */
    int64_t bytes;        /* handed out so far */
    bs_launch launches[12];
    int count;
    bs_step_values values; /* if the launches are a list, as they are for graphs */
    bool overflowed;       /* an operand or a launch did not fit */
    /* A fraction of an output's largest element. A half-precision output is also allowed its
     * rounding error. */
    double tolerance;
} bs_selftest;

/* Adds the launches, and sets the tolerance. */
typedef void bs_selftest_case(bs_selftest *selftest);
bs_selftest_case bs_attention_selftest, bs_decoding_selftest, bs_gemm_selftest, bs_updates_selftest,
    bs_graphs_selftest, bs_quantized_selftest;

/* These create aligned, contiguous operands that hold NaN, random numbers in [least, 1), and a
 * column of `values`, respectively. */
bs_matrix bs_selftest_blank(bs_selftest *selftest, int64_t rows, int64_t width, bs_dtype dtype);
bs_matrix bs_selftest_random(bs_selftest *selftest, int64_t rows, int64_t width, bs_dtype dtype,
                             float least);
bs_matrix bs_selftest_column(bs_selftest *selftest, const int32_t *values, int count);
/* Random codes, with scales in [0.5, 1). The width is a multiple of 64. */
bs_matrix bs_selftest_quantized(bs_selftest *selftest, int64_t rows, int64_t width, bs_dtype dtype);

/* Adds a launch, and gives it scratch. Consecutive launches of one kind run together if they
 * can. */
void bs_selftest_add(bs_selftest *selftest, bs_launch launch);

/* `taken` is the flag that makes the device context take the path. It is left false if the fast
 * path cannot be launched or gives other results, and bs_message() then says why. Any other failure
 * is returned, and leaves it false too. It allocates, and waits for the GPU. */
bs_status bs_selftest_run(bool *taken, bs_cuda_context *context, bs_fast_path path,
                          bs_module module, bs_selftest_case *build_case);

#endif
