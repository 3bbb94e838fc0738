/* Rotary position embedding, which is also its own gradient. */
#include "backends/cuda/kernels/groups.cuh"

/* A thread takes one pair of every head, so each sine is found once. sincosf reduces any angle
 * exactly; the hardware's own sine is far off at the angles of a long sequence. */
BS_KERNEL(BS_BLOCK) bs_rotary(const bs_rotary_arguments a) {
    const long long rotated = 2 * a.pairs * a.heads;
    for_each_element(a.rows, a.pairs, [&](long long row, long long pair) {
        const float position = static_cast<float>(item_of(a.positions, row));
        float sine, cosine;
        sincosf(position * *row_of(a.frequencies, pair), &sine, &cosine);
        if (a.inverse) sine = -sine;
        for (long long column = pair; column < rotated; column += 2 * a.pairs) {
            const Fetched<1> stored = fetch(a.x, Place<1>{row, column});
            const float second = load_one(a.x, row, column + a.pairs), first = widen(stored).at[0];
            store_one(a.y, row, column, first * cosine - second * sine);
            store_one(a.y, row, column + a.pairs, second * cosine + first * sine);
        }
    });

    for_each_element(a.rows, a.width - rotated, [&](long long row, long long column) {
        store_one(a.y, row, rotated + column, load_one(a.x, row, rotated + column));
    });
}
