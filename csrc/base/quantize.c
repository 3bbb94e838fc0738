/* Finds codes and scales, and moves them between the flat and the packed layout. The inner loops
 * have fixed lengths and no branches, so that the compiler vectorizes them for any processor. */
#include "base/quantize.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/quantized_rows.h"
#include "base/sizes.h"
#include "base/thread.h"

enum { LEVELS = 16, WEIGHTS_WORTH_A_THREAD = 1 << 17 };

const float *bs_levels(bs_dtype dtype) {
    static const float nf4[LEVELS] = BS_NF4_LEVELS, fp4[LEVELS] = BS_FP4_LEVELS;
    return dtype == BS_NF4 ? nf4 : fp4;
}

int64_t bs_flat_code_bytes(const bs_flat_matrix *flat) {
    return bs_divide_up(flat->rows * flat->width, flat->dtype == BS_SCALED_INT8 ? 1 : 2);
}

int64_t bs_flat_scale_count(const bs_flat_matrix *flat) {
    if (flat->dtype == BS_SCALED_INT8) return flat->rows;
    return bs_divide_up(flat->rows * flat->width, BS_BLOCK_WEIGHTS);
}

static int64_t least_share(int64_t weights_each) {
    return bs_divide_up(WEIGHTS_WORTH_A_THREAD, weights_each);
}

/* Quantizing */

typedef struct {
    bs_flat_matrix flat;
    const char *values;
    bs_dtype stored, model;
    /* The code of each level in rising order, and the midpoint after each. */
    uint8_t codes[LEVELS];
    float bounds[LEVELS - 1];
} quantizer;

static void round_to(float *block, bs_dtype dtype) {
    uint16_t rounded[BS_BLOCK_WEIGHTS];
    bs_convert_to_16_bits(rounded, block, dtype, BS_BLOCK_WEIGHTS);
    bs_convert_to_float32(block, rounded, dtype, BS_BLOCK_WEIGHTS);
}

/* Reads up to a block of the values in [first, end), and pads it with zeros. */
static void read_block(float *block, const quantizer *q, int64_t first, int64_t end) {
    const int64_t count = bs_min(BS_BLOCK_WEIGHTS, end - first);
    bs_convert_to_float32(block, q->values + first * bs_dtype_bytes(q->stored), q->stored, count);
    for (int64_t i = count; i < BS_BLOCK_WEIGHTS; i++) block[i] = 0;
    if (q->model != BS_FLOAT32 && q->model != q->stored) round_to(block, q->model);
    if (q->flat.dtype == BS_SCALED_INT8) round_to(block, BS_FLOAT16); /* as LLM.int8 does */
}

/* The largest of `size` and the block's magnitudes. Compared as integers, a NaN is the largest. */
static float largest_size(const float *block, float size) {
    int32_t bits[BS_BLOCK_WEIGHTS], largest;
    memcpy(bits, block, sizeof bits);
    memcpy(&largest, &size, sizeof largest);
    for (int i = 0; i < BS_BLOCK_WEIGHTS; i++)
        largest = (bits[i] & INT32_MAX) > largest ? bits[i] & INT32_MAX : largest;
    memcpy(&size, &largest, sizeof size);
    return size;
}

static float inverse_of(float scale) {
    return 1 / fmaxf(scale, 1e-38F);
}

static void quantize_blocks(void *context, int64_t first, int64_t end) {
    const quantizer *q = context;
    const int64_t count = q->flat.rows * q->flat.width, bytes = bs_flat_code_bytes(&q->flat);
    for (int64_t index = first; index < end; index++) {
        float block[BS_BLOCK_WEIGHTS];
        read_block(block, q, index * BS_BLOCK_WEIGHTS, count);
        q->flat.scales[index] = largest_size(block, 0);
        const float inverse = inverse_of(q->flat.scales[index]);
        int32_t ranks[BS_BLOCK_WEIGHTS];
        for (int i = 0; i < BS_BLOCK_WEIGHTS; i++) {
            ranks[i] = 0;
#pragma GCC unroll 15
            for (int j = 0; j < LEVELS - 1; j++) ranks[i] += block[i] * inverse > q->bounds[j];
        }
        uint8_t *codes = q->flat.codes + index * BS_BLOCK_BYTES;
        for (int64_t i = 0; i < bs_min(BS_BLOCK_BYTES, bytes - index * BS_BLOCK_BYTES); i++)
            codes[i] = (uint8_t)(q->codes[ranks[2 * i]] << 4 | q->codes[ranks[2 * i + 1]]);
    }
}

static void quantize_rows(void *context, int64_t first, int64_t end) {
    const quantizer *q = context;
    const float rounder = 0x1.8p23F; /* adding it rounds to a whole number, with ties to even */
    for (int64_t row = first; row < end; row++) {
        const int64_t start = row * q->flat.width, stop = start + q->flat.width;
        float block[BS_BLOCK_WEIGHTS], scale = 0;
        for (int64_t at = start; at < stop; at += BS_BLOCK_WEIGHTS) {
            read_block(block, q, at, stop);
            scale = largest_size(block, scale);
        }
        q->flat.scales[row] = scale;
        const float factor = inverse_of(scale > 0 ? scale : 1) * 127;
        for (int64_t at = start; at < stop; at += BS_BLOCK_WEIGHTS) {
            read_block(block, q, at, stop);
            uint32_t bits[BS_BLOCK_WEIGHTS];
            for (int i = 0; i < BS_BLOCK_WEIGHTS; i++) block[i] *= factor;
            for (int i = 0; i < BS_BLOCK_WEIGHTS; i++) block[i] += rounder;
            memcpy(bits, block, sizeof bits);
            uint8_t *restrict codes = q->flat.codes + at;
            for (int64_t i = 0; i < bs_min(BS_BLOCK_WEIGHTS, stop - at); i++)
                codes[i] = (uint8_t)bits[i];
        }
    }
}

static void sort_levels(quantizer *q) {
    const float *levels = bs_levels(q->flat.dtype);
    for (int code = 0; code < LEVELS; code++) {
        int rank = 0;
        for (int other = 0; other < LEVELS; other++)
            rank += other < code ? levels[other] <= levels[code] : levels[other] < levels[code];
        q->codes[rank] = (uint8_t)code;
    }
    for (int i = 0; i < LEVELS - 1; i++)
        q->bounds[i] = (levels[q->codes[i]] + levels[q->codes[i + 1]]) / 2;
}

void bs_quantize(const bs_flat_matrix *flat, const void *values, bs_dtype stored, bs_dtype model) {
    quantizer q = {.flat = *flat, .values = values, .stored = stored, .model = model};
    if (flat->dtype == BS_SCALED_INT8) {
        bs_in_parallel(quantize_rows, &q, flat->rows, least_share(flat->width));
        return;
    }
    sort_levels(&q);
    bs_in_parallel(quantize_blocks, &q, bs_flat_scale_count(flat), least_share(BS_BLOCK_WEIGHTS));
}

/* Double quantization */

/* The nearest level of the 8-bit type for scales. Its levels are 0, 1, and for each e up to 6, the
 * centres of 2^e equal parts of the decade that ends at 10^(e - 6), with either sign. */
static float nearest_scale_level(float x) {
    float best = x > 0.5F ? 1 : 0, top = 1;
    for (int parts = 64; parts > 0; parts /= 2) {
        const float step = 0.9F / (float)parts;
        const float part =
            fminf(fmaxf(floorf((fabsf(x) / top - 0.1F) / step), 0), (float)parts - 1);
        const float level = copysignf(top * (0.1F + step * (part + 0.5F)), x);
        if (fabsf(level - x) < fabsf(best - x)) best = level;
        top /= 10;
    }
    return best;
}

void bs_round_scales(float *scales, int64_t count) {
    enum { GROUP = 256 };
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += scales[i];
    const float mean = (float)(sum / (double)count);
    for (int64_t first = 0; first < count; first += GROUP) {
        const int64_t end = bs_min(first + GROUP, count);
        float reach = 0;
        for (int64_t i = first; i < end; i++) reach = fmaxf(reach, fabsf(scales[i] - mean));
        for (int64_t i = first; i < end; i++)
            scales[i] = nearest_scale_level((scales[i] - mean) * inverse_of(reach)) * reach + mean;
    }
}

/* Packing */

typedef struct {
    bs_flat_matrix flat;
    char *packed;
    bs_row_layout layout;
    float *decoded;
} packer;

static packer packer_for(const bs_flat_matrix *flat, const void *packed) {
    return (packer){*flat, (char *)packed, .layout = bs_quantized_layout(flat->dtype, flat->width)};
}

/* A block's codes are a matrix of 8 x 8 nibbles, which packing transposes. A flat byte has the
 * codes for one nibble of two neighbouring words. */
static void pack_block(uint32_t *words, const uint8_t *codes, int64_t bytes) {
    uint8_t padded[BS_BLOCK_BYTES] = {0};
    memcpy(padded, codes, (size_t)bs_min(bytes, BS_BLOCK_BYTES));
    for (int64_t pair = 0; pair < BS_BLOCK_WORDS / 2; pair++) {
        uint32_t earlier = 0, later = 0;
#pragma GCC unroll 8
        for (int nibble = 0; nibble < 8; nibble++) {
            const uint32_t byte = padded[nibble * BS_BLOCK_WORDS / 2 + pair];
            earlier |= byte >> 4 << 4 * nibble;
            later |= (byte & 15U) << 4 * nibble;
        }
        words[2 * pair] = earlier;
        words[2 * pair + 1] = later;
    }
}

static void unpack_block(uint8_t *codes, const uint32_t *words, int64_t bytes) {
    for (int64_t i = 0; i < bs_min(bytes, BS_BLOCK_BYTES); i++) {
        const uint32_t *pair = words + bs_code_word(2 * i);
        const int shift = bs_code_shift(2 * i);
        codes[i] = (uint8_t)((pair[0] >> shift & 15U) << 4 | (pair[1] >> shift & 15U));
    }
}

static void pack_rows(void *context, int64_t first, int64_t end) {
    const packer *p = context;
    const int64_t width = p->flat.width, bytes = bs_flat_code_bytes(&p->flat);
    for (int64_t index = first; index < end; index++) {
        char *row = memset(p->packed + index * p->layout.bytes, 0, (size_t)p->layout.bytes);
        float *scales = (float *)(row + p->layout.scales);
        if (p->flat.dtype == BS_SCALED_INT8) {
            memcpy(row, p->flat.codes + index * width, (size_t)width);
            *scales = p->flat.scales[index];
            continue;
        }
        const int64_t start = index * width / BS_BLOCK_WEIGHTS;
        for (int64_t block = start; block * BS_BLOCK_WEIGHTS < (index + 1) * width; block++) {
            pack_block((uint32_t *)row + (block - start) * BS_BLOCK_WORDS,
                       p->flat.codes + block * BS_BLOCK_BYTES, bytes - block * BS_BLOCK_BYTES);
            scales[block - start] = p->flat.scales[block];
        }
        if (p->layout.phase)
            *(int32_t *)(row + p->layout.phase) = (int32_t)(index * width % BS_BLOCK_WEIGHTS);
    }
}

/* Each block is taken from the row in which it starts. */
static void unpack_rows(void *context, int64_t first, int64_t end) {
    const packer *p = context;
    const int64_t width = p->flat.width, bytes = bs_flat_code_bytes(&p->flat);
    for (int64_t index = first; index < end; index++) {
        const char *row = p->packed + index * p->layout.bytes;
        const float *scales = (const float *)(row + p->layout.scales);
        if (p->flat.dtype == BS_SCALED_INT8) {
            memcpy(p->flat.codes + index * width, row, (size_t)width);
            p->flat.scales[index] = *scales;
            continue;
        }
        const int64_t start = index * width / BS_BLOCK_WEIGHTS;
        for (int64_t block = bs_divide_up(index * width, BS_BLOCK_WEIGHTS);
             block * BS_BLOCK_WEIGHTS < (index + 1) * width; block++) {
            unpack_block(p->flat.codes + block * BS_BLOCK_BYTES,
                         (const uint32_t *)row + (block - start) * BS_BLOCK_WORDS,
                         bytes - block * BS_BLOCK_BYTES);
            p->flat.scales[block] = scales[block - start];
        }
    }
}

static void decode_rows(void *context, int64_t first, int64_t end) {
    const packer *p = context;
    const int64_t width = p->flat.width;
    for (int64_t index = first; index < end; index++) {
        const char *row = p->packed + index * p->layout.bytes;
        const float *scales = (const float *)(row + p->layout.scales);
        float *out = p->decoded + index * width;
        if (p->flat.dtype == BS_SCALED_INT8) {
            for (int64_t i = 0; i < width; i++)
                out[i] = (float)((const int8_t *)row)[i] * *scales * BS_INT8_STEP;
            continue;
        }
        const float *levels = bs_levels(p->flat.dtype);
        const int phase = p->layout.phase ? *(const uint8_t *)(row + p->layout.phase) : 0;
        for (int64_t place = phase; place < phase + width; place++) {
            const uint32_t word = ((const uint32_t *)row)[bs_code_word(place)];
            *out++ = levels[word >> bs_code_shift(place) & 15U] * scales[place / BS_BLOCK_WEIGHTS];
        }
    }
}

void bs_pack(void *packed, const bs_flat_matrix *flat) {
    packer p = packer_for(flat, packed);
    bs_in_parallel(pack_rows, &p, flat->rows, least_share(flat->width));
}

void bs_unpack(const bs_flat_matrix *flat, const void *packed) {
    packer p = packer_for(flat, packed);
    bs_in_parallel(unpack_rows, &p, flat->rows, least_share(flat->width));
}

void bs_dequantize(float *out, const void *packed, bs_dtype dtype, int64_t rows, int64_t width) {
    packer p = packer_for(&(bs_flat_matrix){.dtype = dtype, .rows = rows, .width = width}, packed);
    p.decoded = out;
    bs_in_parallel(decode_rows, &p, rows, least_share(width));
}
