/* Matrices and scratch buffers between guard bytes, which read as NaN and must not change. */
#ifndef BS_TESTS_GUARDED_H
#define BS_TESTS_GUARDED_H

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/quantize.h"
#include "check.h"
#include "graph/ops.h"

/* A matrix starts one element past the guard, so that it has only its element's alignment. */
enum { GUARD_BYTES = 256, MOST_GUARDED = 32, MOST_QUANTIZED_WIDTH = 576 };

typedef enum { BLANK, RANDOM, POSITIVE } contents;

typedef struct {
    char *start, *before; /* `before` is a copy of the initial bytes */
    int64_t bytes;
    bs_matrix matrix;
} guarded_block;

/* Owns a test's buffers. Initialize it to zero, except for `seed` and the `gap` between rows. */
typedef struct {
    uint64_t seed, drawn;
    int64_t gap;
    guarded_block blocks[MOST_GUARDED];
    int count;
    bs_matrix scratch;
} guarded_pool;

static inline uint64_t guarded_bits(guarded_pool *pool) {
    return bs_random_fold(pool->seed, pool->drawn++);
}

static inline char *place_of(bs_matrix matrix, int64_t row, int64_t column) {
    return (char *)matrix.data + (row * matrix.stride + column) * bs_dtype_bytes(matrix.dtype);
}

static inline double element_of(bs_matrix matrix, int64_t row, int64_t column) {
    if (matrix.dtype == BS_INT32) return *(const int32_t *)place_of(matrix, row, column);
    float value;
    if (bs_dtype_is_quantized(matrix.dtype)) {
        float decoded[MOST_QUANTIZED_WIDTH];
        bs_dequantize(decoded, bs_matrix_rows(matrix, row, 1).data, matrix.dtype, 1, matrix.width);
        return decoded[column];
    }
    bs_convert_to_float32(&value, place_of(matrix, row, column), matrix.dtype, 1);
    return value;
}

/* Allocates a block for `shape`, whose data pointer is ignored. Aborts if out of memory. */
static inline guarded_block *guarded_block_for(guarded_pool *pool, bs_matrix shape, int64_t skip) {
    const int64_t inner = shape.rows * bs_row_bytes(shape.dtype, shape.stride);
    const int64_t bytes = bs_round_up(inner + skip, GUARD_BYTES) + INT64_C(2) * GUARD_BYTES;
    char *start = aligned_alloc(GUARD_BYTES, 2 * (size_t)bytes);
    if (!start || pool->count == MOST_GUARDED) abort();
    memset(start, 0xff, 2 * (size_t)bytes);
    shape.data = start + GUARD_BYTES + skip;
    pool->blocks[pool->count] = (guarded_block){start, start + bytes, bytes, shape};
    return &pool->blocks[pool->count++];
}

static inline bs_matrix guarded_matrix(guarded_pool *pool, int64_t rows, int64_t width,
                                       bs_dtype dtype, contents kind) {
    const bs_matrix shape = {NULL, rows, width, width + pool->gap, .dtype = dtype};
    const guarded_block *block = guarded_block_for(pool, shape, bs_dtype_bytes(dtype));
    for (int64_t i = 0; kind != BLANK && i < rows * width; i++) {
        const int steps = (int)(guarded_bits(pool) >> 52) - (kind == POSITIVE ? 0 : 2048);
        const float value = (float)steps * 0.001F;
        char *place = place_of(block->matrix, i / width, i % width);
        if (dtype == BS_FLOAT32)
            memcpy(place, &value, sizeof value);
        else
            bs_convert_to_16_bits((uint16_t *)place, &value, dtype, 1);
    }
    memcpy(block->before, block->start, (size_t)block->bytes);
    return block->matrix;
}

/* A random weight of any type. */
static inline bs_matrix guarded_weight(guarded_pool *pool, int64_t rows, int64_t width,
                                       bs_dtype dtype) {
    if (!bs_dtype_is_quantized(dtype)) return guarded_matrix(pool, rows, width, dtype, RANDOM);
    const bs_matrix values = guarded_matrix(pool, 1, rows * width, BS_FLOAT32, RANDOM);
    bs_flat_matrix flat = {.dtype = dtype, .rows = rows, .width = width};
    flat.codes = malloc((size_t)bs_flat_code_bytes(&flat));
    flat.scales = malloc((size_t)bs_flat_scale_count(&flat) * sizeof(float));
    if (!flat.codes || !flat.scales || width > MOST_QUANTIZED_WIDTH) abort();
    const guarded_block *block =
        guarded_block_for(pool, bs_matrix_make(NULL, rows, width, dtype), 16);
    bs_quantize(&flat, values.data, BS_FLOAT32, BS_FLOAT32);
    bs_pack(block->matrix.data, &flat);
    memcpy(block->before, block->start, (size_t)block->bytes);
    free(flat.codes);
    free(flat.scales);
    return block->matrix;
}

/* A float32 column with no gaps. */
static inline bs_matrix guarded_vector(guarded_pool *pool, int64_t count, contents kind) {
    return bs_matrix_make(guarded_matrix(pool, 1, count, BS_FLOAT32, kind).data, count, 1,
                          BS_FLOAT32);
}

static inline bs_matrix guarded_column(guarded_pool *pool, const int32_t *values, int64_t count) {
    const guarded_block *block =
        guarded_block_for(pool, bs_matrix_make(NULL, count, 1, BS_INT32), sizeof *values);
    memcpy(block->matrix.data, values, (size_t)count * sizeof *values);
    memcpy(block->before, block->start, (size_t)block->bytes);
    return block->matrix;
}

/* The pool's scratch buffer, aligned and filled with NaN. */
static inline void *guarded_scratch(guarded_pool *pool, int64_t bytes) {
    pool->scratch = guarded_block_for(pool, bs_matrix_make(NULL, 1, bytes, BS_UINT8), 0)->matrix;
    return pool->scratch.data;
}

/* Returns whether only the scratch buffer and the elements of `outputs` have changed. */
static inline bool guards_are_intact(const guarded_pool *pool, const bs_matrix *outputs,
                                     int count) {
    bool intact = true;
    for (const guarded_block *block = pool->blocks; block < pool->blocks + pool->count; block++) {
        const bs_matrix matrix = block->matrix;
        bool is_written = matrix.data == pool->scratch.data;
        for (int i = 0; i < count; i++) is_written |= matrix.data == outputs[i].data;
        for (int64_t row = 0; is_written && row < matrix.rows; row++) {
            const char *now = place_of(matrix, row, 0);
            memcpy(block->before + (now - block->start), now,
                   (size_t)(matrix.width * bs_dtype_bytes(matrix.dtype)));
        }
        intact &= memcmp(block->start, block->before, (size_t)block->bytes) == 0;
    }
    return intact;
}

static inline void guarded_release(guarded_pool *pool) {
    while (pool->count > 0) free(pool->blocks[--pool->count].start);
}

#endif
