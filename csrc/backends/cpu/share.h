/* What one thread of a CPU device is given to do its part of an op. */
#ifndef BS_BACKENDS_CPU_SHARE_H
#define BS_BACKENDS_CPU_SHARE_H

#include "base/sizes.h"
#include "graph/ops.h"

typedef struct {
    const bs_launch *launch;
    int thread, threads;
    int64_t scratch_floats; /* each thread's part of the launch's scratch */
} bs_share;

typedef struct {
    int64_t first, end;
} bs_range;

/* This thread's part of [0, count), cut at multiples of `unit`. It may be empty. */
static inline bs_range bs_share_range(const bs_share *share, int64_t count, int64_t unit) {
    const int64_t units = bs_divide_up(count, unit);
    return (bs_range){bs_min(count, units * share->thread / share->threads * unit),
                      bs_min(count, units * (share->thread + 1) / share->threads * unit)};
}

static inline float *bs_share_scratch(const bs_share *share, int thread) {
    return (float *)share->launch->scratch + thread * share->scratch_floats;
}

/* Row `row` of a float32 operand, or NULL if the operand is absent. */
static inline float *bs_row(const bs_matrix *matrix, int64_t row) {
    return matrix->data ? (float *)matrix->data + row * matrix->stride : (float *)0;
}

/* Element `row` of an int32 column. */
static inline int32_t bs_integer(const bs_matrix *column, int64_t row) {
    return ((const int32_t *)column->data)[row * column->stride];
}

/* How one op runs on a CPU device. */
typedef struct {
    void (*run)(const bs_share *share); /* on every thread */
    /* Optional: on one thread afterwards, to add up what the threads left in their scratch. */
    void (*finish)(const bs_share *share);
    /* Optional: the scratch that each thread needs. */
    int64_t (*scratch_floats)(const bs_launch *launch);
} bs_cpu_kernel;

#endif
