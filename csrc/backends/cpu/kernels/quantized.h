/* Decodes quantized rows (base/quantized_rows.h) into vectors, a block of 64 weights at a time.
 *
 * The including file may name its instructions for looking up 4-bit codes: NATIVE_LOOK_UP and
 * NATIVE_REPEAT_EIGHT where a vector holds all 16 levels, or else NATIVE_LOOK_UP_BYTES and the two
 * NATIVE_ZIP macros. NATIVE_EXTEND_BYTES loads signed bytes into 32-bit lanes. */
#ifndef BS_BACKENDS_CPU_KERNELS_QUANTIZED_H
#define BS_BACKENDS_CPU_KERNELS_QUANTIZED_H

#include "backends/cpu/kernels/half.h"
#include "backends/cpu/share.h"
#include "base/quantize.h"
#include "base/quantized_rows.h"

enum { BLOCK_VECTORS = BS_BLOCK_WEIGHTS / LANES };

#if defined(NATIVE_LOOK_UP)

typedef vec level_table;

INLINE level_table table_for(bs_dtype dtype) {
    return vec_load(bs_levels(dtype), LANES);
}

/* The lookup reads only the lowest four bits of each lane. */
INLINE void decode_block(vec weights[BLOCK_VECTORS], const char *codes, float scale,
                         const level_table *levels) {
    const bits words = (bits)NATIVE_REPEAT_EIGHT(codes);
    const bits shifts = (bits)lane_numbers() / BS_BLOCK_WORDS * 4;
    const vec scaled = *levels * scale;
#pragma GCC unroll 4
    for (unsigned i = 0; i < BLOCK_VECTORS; i++)
        weights[i] = NATIVE_LOOK_UP(scaled, words >> (shifts + 8 * i));
}

#elif defined(NATIVE_LOOK_UP_BYTES)

/* A byte shuffle has a table of 16 bytes, so each of a level's four bytes is looked up apart, and
 * the results are interleaved. Shuffles work within each 16 bytes of a vector. */
typedef uint8_t byte_vec __attribute__((vector_size(4 * LANES)));

typedef struct {
    byte_vec planes[4], by_byte;
} level_table;

INLINE level_table table_for(bs_dtype dtype) {
    const uint8_t *levels = (const uint8_t *)bs_levels(dtype);
    level_table table;
    for (int i = 0; i < 4 * LANES; i++) {
        for (int plane = 0; plane < 4; plane++) table.planes[plane][i] = levels[i % 16 * 4 + plane];
        table.by_byte[i] =
            (uint8_t)(i % 4 * 4 + i % 16 / 4); /* the words' first bytes, and so on */
    }
    return table;
}

INLINE void decode_block(vec weights[BLOCK_VECTORS], const char *codes, float scale,
                         const level_table *table) {
    enum { PARTS = BS_BLOCK_WORDS / LANES };
#pragma GCC unroll 4
    for (int step = 0; step < 2 * PARTS; step++) {
        const int part = step / 2, is_high = step % 2;
        byte_vec words, planes[4];
        memcpy(&words, codes + part * sizeof words, sizeof words);
        words = NATIVE_LOOK_UP_BYTES(words, table->by_byte);
        const byte_vec nibbles = (byte_vec)((bits)words >> 4 * is_high) & 15;
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) planes[i] = NATIVE_LOOK_UP_BYTES(table->planes[i], nibbles);
#pragma GCC unroll 4
        for (int byte = 0; byte < 4; byte++) {
            const byte_vec low = NATIVE_ZIP_BYTES(planes[0], planes[1], byte / 2);
            const byte_vec high = NATIVE_ZIP_BYTES(planes[2], planes[3], byte / 2);
            weights[(2 * byte + is_high) * PARTS + part] =
                (vec)NATIVE_ZIP_HALVES(low, high, byte % 2) * scale;
        }
    }
}

#else

typedef const float *level_table;

INLINE level_table table_for(bs_dtype dtype) {
    return bs_levels(dtype);
}

INLINE void decode_block(vec weights[BLOCK_VECTORS], const char *codes, float scale,
                         const level_table *levels) {
    float decoded[BS_BLOCK_WEIGHTS];
    for (int i = 0; i < BS_BLOCK_WEIGHTS; i++) {
        const uint32_t word = ((const uint32_t *)codes)[bs_code_word(i)];
        decoded[i] = (*levels)[word >> bs_code_shift(i) & 15U] * scale;
    }
    memcpy(weights, decoded, sizeof decoded);
}

#endif

/* LANES int8 codes as floats. A row's scale and padding let this read past its last code. */
INLINE vec load_int8(const char *codes) {
#ifdef NATIVE_EXTEND_BYTES
    const mask whole = (mask)NATIVE_EXTEND_BYTES(codes);
#else
    mask whole;
    for (int lane = 0; lane < LANES; lane++) whole[lane] = (int)((const int8_t *)codes)[lane];
#endif
    return __builtin_convertvector(whole, vec);
}

INLINE void decode_int8_rows(bs_matrix to, bs_matrix from, const bs_dtype to_dtype) {
    const bs_row_layout layout = bs_int8_layout(from.stride);
    for (int64_t index = 0; index < to.rows; index++) {
        const char *row = (const char *)from.data + index * layout.bytes;
        const float scale = *(const float *)(row + layout.scales);
        for (int64_t i = 0; i < to.width; i += LANES)
            vec_store_as(to.data, index * to.stride + i,
                         load_int8(row + from.first_column + i) * scale * BS_INT8_STEP,
                         to.width - i, to_dtype);
    }
}

/* Stores `count` of a block's weights, from weight `first` on. */
static void store_part_of_block(bs_matrix to, int64_t index, const vec weights[BLOCK_VECTORS],
                                int64_t first, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        vec_store_as(to.data, index + i, vec_load((const float *)weights + first + i, count - i),
                     count - i, to.dtype);
}

static void decode_4_bit_rows(bs_matrix to, bs_matrix from) {
    const bs_row_layout layout = bs_4_bit_layout(from.stride);
    const level_table table = table_for(from.dtype);
    for (int64_t index = 0; index < to.rows; index++) {
        const char *row = (const char *)from.data + index * layout.bytes;
        const float *scales = (const float *)(row + layout.scales);
        uint64_t place =
            from.first_column + (layout.phase ? *(const uint8_t *)(row + layout.phase) : 0);
        for (int64_t done = 0, count; done < to.width; done += count, place += count) {
            const int64_t block = (int64_t)(place / BS_BLOCK_WEIGHTS),
                          first = (int64_t)(place % BS_BLOCK_WEIGHTS);
            count = bs_min(BS_BLOCK_WEIGHTS - first, to.width - done);
            if (count < BS_BLOCK_WEIGHTS || to.dtype != BS_FLOAT32) {
                vec spilled[BLOCK_VECTORS];
                decode_block(spilled, row + block * BS_BLOCK_BYTES, scales[block], &table);
                store_part_of_block(to, index * to.stride + done, spilled, first, count);
                continue;
            }
            vec weights[BLOCK_VECTORS];
            decode_block(weights, row + block * BS_BLOCK_BYTES, scales[block], &table);
#pragma GCC unroll 16
            for (int64_t i = 0; i < BLOCK_VECTORS; i++)
                vec_store((float *)to.data + index * to.stride + done + i * LANES, weights[i],
                          LANES);
        }
    }
}

/* Decodes a quantized matrix, or any tile of one. */
static void decode_matrix(bs_matrix to, bs_matrix from) {
    if (from.dtype == BS_SCALED_INT8)
        WITH_CONSTANT_DTYPE(to.dtype, decode_int8_rows, to, from);
    else
        decode_4_bit_rows(to, from);
}

#endif
