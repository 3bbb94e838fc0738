/* The interface of the CPU kernels. A *share* describes one thread's part of an op. */
#ifndef BS_BACKENDS_CPU_SHARE_H
#define BS_BACKENDS_CPU_SHARE_H

#include <stdatomic.h>

#include "base/interrupt.h"
#include "base/sizes.h"
#include "graph/ops.h"

typedef struct bs_isa bs_isa;
typedef struct bs_gemm bs_gemm;

/* Computes a GEMM on this thread. `scratch` holds bs_packed_floats(gemm) floats. */
typedef void bs_gemm_function(const bs_gemm *gemm, float *scratch);

typedef struct {
    const bs_launch *launch;
    const bs_isa *isa;
    bs_gemm_function *in_bfloat16; /* or NULL, if large GEMMs stay in float32 */
    int thread, threads;
    int64_t scratch_floats;        /* each thread's part of the launch's scratch */
    const bs_interrupt *interrupt; /* or NULL */
    _Atomic int64_t
        *taken; /* for bs_share_take; all threads have the same, and each phase starts it at 0 */
    int open_threads; /* of all the devices, which may all be calling the BLAS */
} bs_share;

/* An op whose time grows faster than its operands' size calls this between pieces of its work, and
 * leaves the rest undone if the result is true. */
static inline bool bs_share_is_stopped(const bs_share *share) {
    return share->interrupt && share->interrupt->requested(share->interrupt->context);
}

typedef struct {
    int64_t first, end;
} bs_range;

typedef struct {
    bs_range rows, columns;
} bs_tile;

/* This thread's part of [0, count), cut at multiples of `unit`. It may be empty. */
static inline bs_range bs_share_range(const bs_share *share, int64_t count, int64_t unit) {
    const int64_t units = bs_divide_up(count, unit);
    return (bs_range){bs_min(count, units * share->thread / share->threads * unit),
                      bs_min(count, units * (share->thread + 1) / share->threads * unit)};
}

/* Takes the next part of [0, count), which is empty once all are taken. Parts are multiples of
 * `unit` and shrink towards the end, so that cores of unequal speed finish together. Which thread
 * gets an item is a matter of chance, so its result must not depend on that. */
static inline bs_range bs_share_take(const bs_share *share, int64_t count, int64_t unit) {
    bs_range part = {.first = atomic_load(share->taken)};
    do {
        const int64_t size = bs_divide_up(count - part.first, 2 * share->threads - 1);
        part.end = bs_min(count, part.first + bs_round_up(size, unit));
    } while (!atomic_compare_exchange_weak(share->taken, &part.first, part.end));
    return part;
}

/* This thread's part of the elements of a matrix with no gaps. */
static inline bs_range bs_share_elements(const bs_share *share, const bs_matrix *matrix) {
    return bs_share_range(share, matrix->rows * matrix->width, 16);
}

static inline float *bs_share_scratch(const bs_share *share, int thread) {
    return (float *)share->launch->scratch + thread * share->scratch_floats;
}

/* Row `row` of a float32 operand, or NULL if the operand is absent. */
static inline float *bs_row(const bs_matrix *matrix, int64_t row) {
    return matrix->data ? (float *)matrix->data + row * matrix->stride : (float *)0;
}

/* Part of an operand that is present. */
static inline bs_matrix bs_matrix_tile(const bs_matrix *matrix, bs_tile tile) {
    bs_matrix part = *matrix;
    part.rows = tile.rows.end - tile.rows.first;
    part.width = tile.columns.end - tile.columns.first;
    part.data = (char *)part.data + tile.rows.first * bs_row_bytes(part.dtype, part.stride);
    if (bs_dtype_is_quantized(part.dtype))
        part.first_column += (int32_t)tile.columns.first;
    else
        part.data = (char *)part.data + tile.columns.first * bs_dtype_bytes(part.dtype);
    return part;
}

/* Row `row` of an int32 operand that is present. */
static inline int32_t *bs_integer_row(const bs_matrix *matrix, int64_t row) {
    return (int32_t *)matrix->data + row * matrix->stride;
}

/* Element `row` of an int32 column. */
static inline int32_t bs_integer(const bs_matrix *column, int64_t row) {
    return *bs_integer_row(column, row);
}

enum { BS_MOST_PHASES = 3 };

/* How one op runs on a CPU device. */
typedef struct {
    /* Each phase runs on every thread, after all threads have finished the previous phase. Most ops
     * have one phase. */
    void (*phases[BS_MOST_PHASES])(const bs_share *share);
    /* Optional: runs on one thread afterwards, to add up what the threads left in their scratch. */
    void (*finish)(const bs_share *share);
    /* Optional: the scratch that each thread needs. */
    int64_t (*scratch_floats)(const bs_launch *launch);
} bs_cpu_kernel;

#endif
