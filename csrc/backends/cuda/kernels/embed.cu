/* Table lookup and its gradient. */
#include "backends/cuda/kernels/common.cuh"

BS_KERNEL(BS_BLOCK) bs_embed(const bs_embed_arguments a) {
    for_each_span<BS_SPAN>(a.rows, a.width, [&](long long row, long long first, long long end) {
        const float *entry = row_of(a.table, item_of(a.ids, row));
        float *y = row_of(a.tokens, row);
        for (long long column = first; column < end; column += BS_WARP) {
            y[column] = a.scale * entry[column];
        }
    });
}

/* In `order`, the tokens of one id form a run. The warps at the start of a run add all of it, so no
 * two threads touch the same element. A frequent id makes a long run: narrow spans share it among
 * many warps, and knowing its end lets the loads overlap. */
BS_KERNEL(BS_BLOCK) bs_embed_backward(const bs_embed_arguments a) {
    const auto id_at = [&](long long place) { return item_of(a.ids, item_of(a.order, place)); };
    for_each_span<BS_WARP>(a.rows, a.width, [&](long long start, long long column, long long end) {
        const int id = id_at(start);
        if (column >= end || id == a.skipped_id || (start > 0 && id_at(start - 1) == id)) return;

        long long last = start, beyond = a.rows;
        if (start + 1 < beyond && id_at(start + 1) != id) beyond = start + 1;
        while (beyond - last > 1) {
            const long long middle = (last + beyond) / 2;
            (id_at(middle) == id ? last : beyond) = middle;
        }

        float *element = row_of(a.table, id) + column;
        float sum = *element;
#pragma unroll 4
        for (long long place = start; place < beyond; place++) {
            sum += a.scale * row_of(a.tokens, item_of(a.order, place))[column];
        }
        *element = sum;
    });
}
