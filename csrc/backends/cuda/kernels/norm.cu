/* RMS norm, or layer norm if the variant is centered. A block takes a row, so that even the single
 * row of a decoding step has all its loads in flight at once. */
#include "backends/cuda/kernels/norm.cuh"

BS_KERNEL(BS_LARGEST_BLOCK) bs_norm(const bs_norm_arguments a) {
    __shared__ float by_warp[BS_LARGEST_BLOCK / BS_WARP];
    for (long long index = blockIdx.x; index < a.extent.rows; index += gridDim.x) {
        const SharedRow<true> row = {whole_row(a.extent, index), by_warp};
        if (a.update.data) {
            /* A thread reads back only what it stored itself, so no barrier has to follow. */
            const RowMask mask = token_mask(a.mask, index);
            row.each([&](auto place) {
                store(a.x, place, dropout_add(a.update, a.addend, mask, place));
            });
        }
        const Center center = find_center(row, a.x);
        float squares = 0;
        row.each([&](auto place) {
            const auto x = center.deviations(load(a.x, place));
            place.each([&](int i) { squares += x.at[i] * x.at[i]; });
        });
        const float scale = inverse_root(row.mean(squares), a.epsilon);
        row.each([&](auto place) {
            const auto bias = load(repeated(a.bias), place);
            const auto norm_weight = load_norm_weight(a.norm_weight, a.weight_offset, place);
            const auto x = center.deviations(load(a.x, place));
            store(a.out, place, place.make([&](int i) {
                return norm_weight.at[i] * (x.at[i] * scale) + bias.at[i];
            }));
        });
    }
}
