/* The norms' gradients. With n = x * scale and g = norm_weight * dy,
 *
 *   dx = scale * (g - n * mean(g * n))        d_norm_weight = Σ n dy        d_bias = Σ dy
 *
 * and centering x also takes mean(g) off g. A block takes a row for each of its warps, and then
 * sums down the columns of those rows while they are still in the cache. */
#include "backends/cuda/kernels/norm.cuh"

struct RowTerms {
    Center center;
    float scale;
};

/* The whole warp calls it, to set a row of dx. */
BS_DEVICE_FUNCTION RowTerms differentiate_row(const bs_norm_backward_arguments &a,
                                              long long index) {
    const SharedRow<false> row = {whole_row(a.extent, index), nullptr};
    const Center center = find_center(row, a.x);
    float squares = 0, along_x = 0, sum_g = 0;
    row.each([&](auto place) {
        const auto stored_x = fetch(a.x, place);
        const auto stored_dy = fetch(a.dy, place);
        const auto norm_weight = load_norm_weight(a.norm_weight, a.weight_offset, place);
        const auto dy = to_float32(stored_dy);
        const auto x = center.deviations(to_float32(stored_x));
        place.each([&](int i) {
            const float g = norm_weight.at[i] * dy.at[i];
            squares += x.at[i] * x.at[i];
            along_x += g * x.at[i];
            sum_g += g;
        });
    });
    const float scale = inverse_root(row.mean(squares), a.epsilon);
    const float pull = row.mean(along_x) * scale, mean_g = variant.centered ? row.mean(sum_g) : 0;
    row.each([&](auto place) {
        const auto stored_addend = fetch(a.addend, place), stored_x = fetch(a.x, place);
        const auto stored_dy = fetch(a.dy, place);
        const auto norm_weight = load_norm_weight(a.norm_weight, a.weight_offset, place);
        const auto dy = to_float32(stored_dy);
        const auto x = center.deviations(to_float32(stored_x)), addend = to_float32(stored_addend);
        store(a.dx, place, place.make([&](int i) {
            const float g = norm_weight.at[i] * dy.at[i] - mean_g;
            return scale * (g - x.at[i] * scale * pull) + addend.at[i];
        }));
    });
    return {center, scale};
}

/* Adds the rows from `first` on to the block's partial sums. Each column belongs to one thread. */
BS_DEVICE_FUNCTION void add_to_shares(const bs_norm_backward_arguments &a, long long first,
                                      const RowTerms (&terms)[BS_BLOCK_WARPS]) {
    const bool starts = first / BS_BLOCK_WARPS == blockIdx.x;
    const int rows = static_cast<int>(lesser<long long>(BS_BLOCK_WARPS, a.extent.rows - first));
    const bs_rows weight_shares = as_float32(a.shares[0]), bias_shares = as_float32(a.shares[1]);
    whole_row(a.extent, blockIdx.x).by_block<BS_GROUP>([&](auto place) {
        Group<decltype(place)::size> d_norm_weight = {}, d_bias = {};
        if (!starts) d_norm_weight = load(weight_shares, place), d_bias = load(bias_shares, place);
#pragma unroll 2
        for (int row = 0; row < rows; row++) {
            const auto stored_dy = fetch(a.dy, place.in_row(first + row));
            const auto x = terms[row].center.deviations(load(a.x, place.in_row(first + row)));
            const auto dy = to_float32(stored_dy);
            place.each([&](int i) {
                d_norm_weight.at[i] += x.at[i] * terms[row].scale * dy.at[i];
                d_bias.at[i] += dy.at[i];
            });
        }
        store(weight_shares, place, d_norm_weight);
        store(bias_shares, place, d_bias);
    });
}

BS_KERNEL(BS_BLOCK, 3) bs_norm_backward(const bs_norm_backward_arguments a) {
    __shared__ RowTerms terms[BS_BLOCK_WARPS];
    const long long step = threads_in_grid() / BS_WARP;
    for (long long first = 1LL * blockIdx.x * BS_BLOCK_WARPS; first < a.extent.rows;
         first += step) {
        if (first + warp_in_block() < a.extent.rows) {
            const RowTerms own = differentiate_row(a, first + warp_in_block());
            if (lane_in_warp() == 0) terms[warp_in_block()] = own;
        }
        if (!a.sums[0] && !a.sums[1]) continue;
        __syncthreads();
        add_to_shares(a, first, terms);
        __syncthreads();
    }
}

/* Adds up the blocks' partial sums. A block takes BS_WARP columns, and its warps split the partial
 * sums. */
BS_KERNEL(BS_LARGEST_BLOCK) bs_norm_backward_sums(const bs_norm_backward_arguments a) {
    __shared__ float by_warp[2][BS_LARGEST_BLOCK / BS_WARP][BS_WARP];
    const int warps = static_cast<int>(blockDim.x) / BS_WARP;
    const long long column = 1LL * blockIdx.x * BS_WARP + lane_in_warp();
    const int count = column < a.extent.width ? a.share_count : 0;
    float sums[2] = {};
#pragma unroll 8
    for (int share = warp_in_block(); share < count; share += warps) {
        Place<2>{}.each(
            [&](int i) { sums[i] += load_one(as_float32(a.shares[i]), share, column); });
    }
    /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): it does not know threadIdx's range */
    Place<2>{}.each([&](int i) { by_warp[i][warp_in_block()][lane_in_warp()] = sums[i]; });
    __syncthreads();
    if (warp_in_block() > 0 || count == 0) return;
    Place<2>{}.each([&](int i) {
        for (int warp = 1; warp < warps; warp++) sums[i] += by_warp[i][warp][lane_in_warp()];
        if (a.sums[i]) a.sums[i][column] += sums[i];
    });
}
