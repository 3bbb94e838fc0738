/* The layout of a quantized matrix's rows. Host code and CUDA kernels both compile this file.
 *
 * A row holds all that is needed to decode it, so stacks of weights and ranges of rows work as they
 * do for floats. It starts on a 16-byte boundary, and the bytes that it does not use are zeros.
 *
 * NF4 and FP4   | codes: 32 bytes for each block | a float32 scale for each block | phase? |
 *
 *   A block is 64 weights, and weight = levels[code] * scale. Its codes are eight 32-bit words, and
 *   weight 8n + w is nibble n of word w. So one shift of the words puts neighbouring weights into
 *   neighbouring lanes of a vector.
 *
 *   As in bitsandbytes, blocks run through the whole matrix, so they cross rows unless 64 divides
 *   the width. Such a *ragged* row has a copy of each block that it touches, and ends with its
 *   int32 *phase*, which is the place of its first weight in its first block.
 *
 * int8          | a signed byte for each weight, padded to 16 | a float32 scale |
 *
 *   weight = code * scale * BS_INT8_STEP, multiplied in that order. */
#ifndef BS_BASE_QUANTIZED_ROWS_H
#define BS_BASE_QUANTIZED_ROWS_H

#include "base/random.h"

enum { BS_BLOCK_WEIGHTS = 64, BS_BLOCK_WORDS = 8, BS_BLOCK_BYTES = 32, BS_ROW_ALIGNMENT = 16 };

#define BS_INT8_STEP (1.0F / 127)

/* Initializers of each type's 16 levels. NF4's are quantiles of the normal distribution. */
#define BS_NF4_LEVELS                                                                              \
    {-1.0F,         -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F,            \
     -0.091050036F, 0.0F,        0.0795803F,   0.1609302F,  0.2461123F,   0.33791524F,             \
     0.44070983F,   0.562617F,   0.72295684F,  1.0F}
#define BS_FP4_LEVELS                                                                              \
    {0.0F, 1.0F / 192,  2.0F / 3,  1.0F,  1.0F / 3,  0.5F,  1.0F / 6,  0.25F,                      \
     0.0F, -1.0F / 192, -2.0F / 3, -1.0F, -1.0F / 3, -0.5F, -1.0F / 6, -0.25F}

/* Byte offsets from the start of a row, which has the codes. */
typedef struct {
    long long scales;
    long long phase; /* 0 if the row is not ragged */
    long long bytes;
} bs_row_layout;

BS_SHARED_FUNCTION long long bs_row_aligned(long long bytes) {
    return (bytes + BS_ROW_ALIGNMENT - 1) / BS_ROW_ALIGNMENT * BS_ROW_ALIGNMENT;
}

BS_SHARED_FUNCTION bs_row_layout bs_4_bit_layout(long long width) {
    const int is_ragged = width % BS_BLOCK_WEIGHTS != 0;
    const long long blocks =
        (width + (is_ragged ? 2 * (BS_BLOCK_WEIGHTS - 1) : 0)) / BS_BLOCK_WEIGHTS;
    const long long end = blocks * (BS_BLOCK_BYTES + 4);
    const bs_row_layout layout = {blocks * BS_BLOCK_BYTES, is_ragged ? end : 0,
                                  bs_row_aligned(is_ragged ? end + 4 : end)};
    return layout;
}

BS_SHARED_FUNCTION bs_row_layout bs_int8_layout(long long width) {
    const bs_row_layout layout = {bs_row_aligned(width), 0,
                                  bs_row_aligned(width) + BS_ROW_ALIGNMENT};
    return layout;
}

/* The word of a 4-bit row that has the code at `place`, which is a column plus the row's phase; and
 * the code's shift in that word. */
BS_SHARED_FUNCTION long long bs_code_word(long long place) {
    return place / BS_BLOCK_WEIGHTS * BS_BLOCK_WORDS + place % BS_BLOCK_WORDS;
}

BS_SHARED_FUNCTION int bs_code_shift(long long place) {
    return (int)(place % BS_BLOCK_WEIGHTS / BS_BLOCK_WORDS) * 4;
}

#endif
