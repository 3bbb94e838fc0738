/* The Adafactor update: two launches, after two more if the statistics are factored, or after three
 * for a stack of matrices. */
#include "backends/cuda/kernels/updates.cuh"

/* Adafactor needs sums over the whole matrix. Each block of one launch stores its partial sum, and
 * every block of a later launch adds them all up. The whole block calls the next two functions. */

BS_DEVICE_FUNCTION void leave_share(const bs_shares &shares, double own) {
    __shared__ double by_warp[BS_BLOCK_WARPS];
    if (!shares.sums) return;
    own = reduce_block(own, Add(), by_warp);
    if (thread_in_block() == 0) shares.sums[blockIdx.x] = own;
}

BS_DEVICE_FUNCTION float root_mean(const bs_shares &shares, long long terms) {
    __shared__ double by_warp[BS_BLOCK_WARPS];
    double sum = 0;
    for (int i = thread_in_block(); i < shares.count; i += BS_BLOCK) sum += shares.sums[i];
    return static_cast<float>(sqrt(reduce_block(sum, Add(), by_warp) / static_cast<double>(terms)));
}

template <int n> BS_DEVICE_FUNCTION float sum_of_squares(const Group<n> &group) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < n; i++) sum += group.at[i] * group.at[i];
    return sum;
}

/* Loads the weight if the step size depends on it, and otherwise returns zeros. */
template <int n>
BS_DEVICE_FUNCTION Group<n> load_measured_weight(const bs_adafactor_arguments &a, Place<n> place) {
    return load(floats(a.weight_squares.sums ? a.update.weight : nullptr, a.update), place);
}

BS_DEVICE_FUNCTION float average(float before, float now, const bs_update &a) {
    return a.beta2 * before + a.one_minus_beta2 * now;
}

struct alignas(16) StripSums {
    float by_warp[BS_BLOCK_WARPS][BS_BLOCK];
};

/* Factored, first: a block sums g² along the rows and the columns of one strip of one slab. */
BS_KERNEL(BS_BLOCK) bs_adafactor_sums(const bs_adafactor_arguments a) {
    __shared__ StripSums strip_sums;
    float (&by_warp)[BS_BLOCK_WARPS][BS_BLOCK] = strip_sums.by_warp;
    const bs_extent &extent = a.update.extent;
    const long long slab = blockIdx.x / a.strips, strip = blockIdx.x % a.strips;
    const long long first = strip * BS_BLOCK, end = lesser(first + BS_BLOCK, extent.width);
    const long long matrix = slab / a.slabs;
    const long long first_row = matrix * a.matrix_rows + slab % a.slabs * a.slab_rows;
    const long long last_row = lesser(first_row + a.slab_rows, (matrix + 1) * a.matrix_rows);

    /* Each column belongs to one lane, so its sum needs no barrier until the end. */
    float (&columns)[BS_BLOCK] = by_warp[warp_in_block()];
    for (auto &of_warp : by_warp) of_warp[thread_in_block()] = 0;
    __syncthreads();
    double weight_squares = 0;
    for (long long row = first_row + warp_in_block(); row < last_row; row += BS_BLOCK_WARPS) {
        float sum = 0;
        Stretch{row, first, end, extent.aligned != 0}.by_warp<BS_WIDE_GROUP>([&](auto place) {
            const auto weight = load_measured_weight(a, place);
            const auto g = load_gradient(a.update, place);
            weight_squares += sum_of_squares(weight);
            sum += sum_of_squares(g);
            const bs_rows sums = repeated(columns);
            const decltype(place) own = {0, place.column - first};
            const auto before = load(sums, own);
            store(sums, own, place.make([&](int i) { return before.at[i] + g.at[i] * g.at[i]; }));
        });
        sum = reduce_lanes(sum, Add());
        if (lane_in_warp() == 0) a.row_partial[strip * extent.rows + row] = sum;
    }
    __syncthreads();

    float sum = 0;
    for (const auto &of_warp : by_warp) sum += of_warp[thread_in_block()];
    const long long column = first + thread_in_block();
    if (column < end) a.column_partial[slab * extent.width + column] = sum;
    leave_share(a.weight_squares, weight_squares);
}

/* Factored, second: R and C, and their inverse roots. */
BS_KERNEL(BS_BLOCK) bs_adafactor_factors(const bs_adafactor_arguments a) {
    const long long rows = a.update.extent.rows, width = a.update.extent.width;
    double row_factors = 0;
    for (long long item = thread_in_grid(); item < rows + a.matrices * width;
         item += threads_in_grid()) {
        const bool is_row = item < rows;
        const long long matrix = (item - rows) / width, column = (item - rows) % width;
        const float *partial =
            is_row ? a.row_partial + item : a.column_partial + matrix * a.slabs * width + column;
        const long long parts = is_row ? a.strips : a.slabs, step = is_row ? rows : width;
        double sum = 0;
#pragma unroll 8
        for (long long part = 0; part < parts; part++) sum += partial[part * step];
        const float mean =
            static_cast<float>(sum) / static_cast<float>(is_row ? width : a.matrix_rows) +
            a.update.epsilon;
        const float factor = average(a.update.squares[item], mean, a.update);
        a.update.squares[item] = factor;
        (is_row ? a.row_scales[item] : a.column_scales[item - rows]) = 1.0F / sqrtf(factor);
        if (is_row) row_factors += factor;
    }
    leave_share(a.row_factors, row_factors);
}

/* For a stack, third: a block multiplies one matrix's row scales by the root of its mean(R). */
BS_KERNEL(BS_BLOCK) bs_adafactor_means(const bs_adafactor_arguments a) {
    __shared__ double by_warp[BS_BLOCK_WARPS];
    const long long first = blockIdx.x * a.matrix_rows, end = first + a.matrix_rows;
    double sum = 0;
    for (long long row = first + thread_in_block(); row < end; row += BS_BLOCK)
        sum += a.update.squares[row];
    const double mean = reduce_block(sum, Add(), by_warp) / static_cast<double>(a.matrix_rows);
    const float root = static_cast<float>(sqrt(mean));
    for (long long row = first + thread_in_block(); row < end; row += BS_BLOCK)
        a.row_scales[row] *= root;
}

/* u, before it is clipped. The whole block constructs it. */
struct Direction {
    const bs_adafactor_arguments &a;
    float root_mean_factor;

    BS_DEVICE_FUNCTION explicit Direction(const bs_adafactor_arguments &arguments)
        : a(arguments),
          root_mean_factor(a.row_factors.sums ? root_mean(a.row_factors, a.matrix_rows) : 1) {}

    template <int n> BS_DEVICE_FUNCTION Group<n> at(Place<n> place, const Group<n> &g) const {
        if (!a.row_scales) {
            const Group<n> squares = load(floats(a.update.squares, a.update), place);
            return place.make([&](int i) { return g.at[i] / sqrtf(squares.at[i]); });
        }
        const float row_scale = a.row_scales[place.row] * root_mean_factor;
        const long long matrix = a.matrices > 1 ? place.row / a.matrix_rows : 0;
        const Group<n> column_scales =
            load(repeated(a.column_scales + matrix * a.update.extent.width), place);
        return place.make([&](int i) { return g.at[i] * row_scale * column_scales.at[i]; });
    }
};

/* Σ u². Without factors this comes first, and also updates the squares and measures the weight. */
BS_KERNEL(BS_BLOCK) bs_adafactor_measure(const bs_adafactor_arguments a) {
    const bs_update &update = a.update;
    const Direction direction(a);
    double u_squares = 0, weight_squares = 0;
    for_each_place<BS_WIDE_GROUP>(update.extent, [&](auto place) {
        const auto g = load_gradient(update, place);
        if (!a.row_scales) {
            auto squares = load(floats(update.squares, update), place);
            weight_squares += sum_of_squares(load_measured_weight(a, place));
            place.each([&](int i) {
                squares.at[i] = average(squares.at[i], g.at[i] * g.at[i] + update.epsilon, update);
            });
            store(floats(update.squares, update), place, squares);
        }
        u_squares += sum_of_squares(direction.at(place, g));
    });
    leave_share(a.u_squares, u_squares);
    if (!a.row_scales) leave_share(a.weight_squares, weight_squares);
}

/* The larger, or NaN if `value` is. */
BS_DEVICE_FUNCTION float at_least(float least, float value) {
    return value < least ? least : value;
}

BS_KERNEL(BS_BLOCK) bs_adafactor_apply(const bs_adafactor_arguments a) {
    const bs_update &update = a.update;
    const Direction direction(a);
    const long long count = update.extent.rows * update.extent.width;
    float rate = update.step_size;
    if (a.weight_squares.sums) rate *= at_least(a.least_scale, root_mean(a.weight_squares, count));
    const float step = rate / at_least(1.0F, root_mean(a.u_squares, count) / a.clip_threshold);

    for_each_place<BS_GROUP>(update.extent, [&](auto place) {
        auto weight = load(floats(update.weight, update), place);
        auto mean = load(floats(update.mean, update), place);
        const auto unclipped = direction.at(place, load_gradient(update, place));
        place.each([&](int i) {
            float u = unclipped.at[i] * step;
            if (update.mean)
                u = mean.at[i] = update.beta1 * mean.at[i] + update.one_minus_beta1 * u;
            weight.at[i] = weight.at[i] - update.weight_decay * rate * weight.at[i] - u;
        });
        store(floats(update.mean, update), place, mean);
        store_weight(update, place, weight);
    });
}
