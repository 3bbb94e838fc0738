/* Rotary position embedding, which is also its own gradient. */
#include "backends/cuda/kernels/common.cuh"

/* A thread takes one pair of every head, so each sine is found once. sincosf reduces any angle
 * exactly; the hardware's own sine is far off at the angles of a long sequence. */
BS_KERNEL(BS_BLOCK) bs_rotary(const bs_rotary_arguments a) {
    const long long rotated = 2 * a.pairs * a.heads;
    for_each_span<BS_WARP>(a.rows, a.pairs, [&](long long row, long long pair, long long end) {
        if (pair >= end) return;
        const float position = static_cast<float>(item_of(a.positions, row));
        float sine, cosine;
        sincosf(position * *row_of(a.frequencies, pair), &sine, &cosine);
        if (a.inverse) sine = -sine;
        const float *x = row_of(a.x, row);
        float *y = row_of(a.y, row);
        for (long long column = pair; column < rotated; column += 2 * a.pairs) {
            const float first = x[column], second = x[column + a.pairs];
            y[column] = first * cosine - second * sine;
            y[column + a.pairs] = second * cosine + first * sine;
        }
    });

    const long long copied = a.width - rotated;
    for_each_span<BS_SPAN>(a.rows, copied, [&](long long row, long long first, long long end) {
        const float *x = row_of(a.x, row) + rotated;
        float *y = row_of(a.y, row) + rotated;
        for (long long column = first; column < end; column += BS_WARP) y[column] = x[column];
    });
}
