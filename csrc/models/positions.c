/* Computes sinusoids and relative position buckets. */
#include "models/positions.h"

#include <math.h>

#include "base/sizes.h"

/* This kind is computed in float32, as in transformers. An odd width leaves the last column. */
static void fill_to_the_end(float *row, int64_t position, int64_t width) {
    const int64_t half = width / 2;
    const float step = (float)(-log(10000) / (double)(half - 1));
    for (int64_t i = 0; i < half; i++) {
        const float angle = (float)position * expf((float)i * step);
        row[i] = sinf(angle);
        row[half + i] = cosf(angle);
    }
}

static void fill_pairs(float *row, int64_t position, int64_t width, bool interleaved) {
    for (int64_t column = 0; column < width; column++) {
        const int64_t pair = column / 2, is_cosine = column % 2;
        const double angle = (double)position / pow(10000, 2 * (double)pair / (double)width);
        row[interleaved ? column : pair + is_cosine * ((width + 1) / 2)] =
            (float)(is_cosine ? cos(angle) : sin(angle));
    }
}

void bs_fill_sinusoids(float *table, int64_t first, int64_t end, int64_t width, bs_sinusoids kind) {
    for (int64_t position = first; position < end; position++) {
        float *row = table + position * width;
        if (kind == BS_SINUSOIDS_TO_THE_END)
            fill_to_the_end(row, position, width);
        else
            fill_pairs(row, position, width, kind == BS_SINUSOIDS_INTERLEAVED);
    }
}

/* The bucket of a key `offset` places after its query: exact nearby, logarithmic further off. Some
 * distances fall exactly on a boundary, so this keeps PyTorch's float32 and its order of steps.
 * (Its logarithm can be one ulp off, which moves a bucket for a few settings, none with 32
 * buckets.) */
static int32_t bucket_of(int offset, int buckets, int max_distance, bool causal) {
    const int count = causal ? buckets : buckets / 2, exact = count / 2;
    const int base = !causal && offset > 0 ? count : 0;
    const int distance = causal ? (int)bs_max(-offset, 0) : abs(offset);
    if (distance < exact) return base + distance;
    const float share = (float)log((double)((float)distance / (float)exact)) /
                        (float)log((double)max_distance / exact);
    return base + (int32_t)bs_min(count - 1, exact + (int64_t)(share * (float)(count - exact)));
}

bs_operand bs_relative_buckets(bs_builder *builder, int buckets, int max_distance, bool causal) {
    bs_operand column;
    int32_t *table = bs_constant(&column, builder, 2 * (int64_t)max_distance + 1, 1, BS_INT32);
    for (int offset = -max_distance; table && offset <= max_distance; offset++)
        table[offset + max_distance] = bucket_of(offset, buckets, max_distance, causal);
    return column;
}
