/* RMS norm and layer norm. A warp takes a row, and finds it in the cache on its later passes. */
#include "backends/cuda/kernels/groups.cuh"

BS_DEVICE_FUNCTION float row_mean(float lane_sum, const bs_norm_arguments &a) {
    return reduce_lanes(lane_sum, Add()) / static_cast<float>(a.extent.width);
}

template <int n> BS_DEVICE_FUNCTION Group<n> deviations(const Group<n> &x, bs_row_center center) {
    return Place<n>{}.make([&](int i) { return deviation(x.at[i], center); });
}

BS_DEVICE_FUNCTION float mean_deviation(const Stretch &row, bs_row_center center,
                                        const bs_norm_arguments &a) {
    float sum = 0;
    row.by_warp<BS_WIDE_GROUP>([&](auto place) {
        const auto x = deviations(load(a.x, place), center);
        place.each([&](int i) { sum += x.at[i]; });
    });
    return row_mean(sum, a);
}

/* For RMS norm it is a constant zero, whose subtraction the compiler drops. */
template <bool centered>
BS_DEVICE_FUNCTION bs_row_center find_center(const Stretch &row, const bs_norm_arguments &a) {
    bs_row_center center = {};
    if constexpr (centered) {
        center.mean = mean_deviation(row, center, a);
        center.rest = mean_deviation(row, center, a);
    }
    return center;
}

BS_DEVICE_FUNCTION float inverse_root_mean(float lane_squares, const bs_norm_arguments &a) {
    return 1.0F / sqrtf(row_mean(lane_squares, a) + a.epsilon);
}

/* A lane reads back only what it stored itself, so the lanes need not wait for each other. */
BS_DEVICE_FUNCTION void add_residual(const Stretch &row, const bs_norm_arguments &a) {
    const RowMask mask = token_mask(a.mask, row.row);
    row.by_warp<BS_WIDE_GROUP>(
        [&](auto place) { store(a.x, place, dropout_add(a.update, a.addend, mask, place)); });
}

template <bool centered> BS_DEVICE_FUNCTION void norm_rows(const bs_norm_arguments &a) {
    for_each_by_warp(a.extent.rows, [&](long long index) {
        const Stretch row = whole_row(a.extent, index);
        if (a.update.data) add_residual(row, a);
        const bs_row_center center = find_center<centered>(row, a);
        float squares = 0;
        row.by_warp<BS_WIDE_GROUP>([&](auto place) {
            const auto x = deviations(load(a.x, place), center);
            place.each([&](int i) { squares += x.at[i] * x.at[i]; });
        });
        const float scale = inverse_root_mean(squares, a);
        row.by_warp<BS_WIDE_GROUP>([&](auto place) {
            const auto gain = load(repeated(a.gain), place), bias = load(repeated(a.bias), place);
            const auto x = deviations(load(a.x, place), center);
            store(a.out, place,
                  place.make([&](int i) { return gain.at[i] * (x.at[i] * scale) + bias.at[i]; }));
        });
    });
}

/* With n = x * scale and g = gain * dy: dx = scale * (g - n * mean(g * n)). Centring x also takes
 * mean(g) off g. The gain's gradient is a sum over rows, which bs_sum_columns makes from
 * `row_centers` and `row_scales`. */
template <bool centered> BS_DEVICE_FUNCTION void norm_backward_rows(const bs_norm_arguments &a) {
    for_each_by_warp(a.extent.rows, [&](long long index) {
        const Stretch row = whole_row(a.extent, index);
        const bs_row_center center = find_center<centered>(row, a);
        float squares = 0, along_x = 0, sum_g = 0;
        row.by_warp<BS_WIDE_GROUP>([&](auto place) {
            const auto stored_x = fetch(a.x, place);
            const auto gain = load(repeated(a.gain), place), dy = load(a.dy, place);
            const auto x = deviations(widen(stored_x), center);
            place.each([&](int i) {
                const float g = gain.at[i] * dy.at[i];
                squares += x.at[i] * x.at[i];
                along_x += g * x.at[i];
                sum_g += g;
            });
        });
        const float scale = inverse_root_mean(squares, a);
        const float pull = row_mean(along_x, a) * scale, mean_g = centered ? row_mean(sum_g, a) : 0;
        if (a.row_scales && lane_in_warp() == 0) a.row_scales[index] = scale;
        if (a.row_centers && lane_in_warp() == 0) a.row_centers[index] = center;

        row.by_warp<BS_WIDE_GROUP>([&](auto place) {
            const auto stored_addend = fetch(a.addend, place), stored_x = fetch(a.x, place);
            const auto gain = load(repeated(a.gain), place), dy = load(a.dy, place);
            const auto x = deviations(widen(stored_x), center), addend = widen(stored_addend);
            store(a.out, place, place.make([&](int i) {
                const float g = gain.at[i] * dy.at[i] - mean_g;
                return scale * (g - x.at[i] * scale * pull) + addend.at[i];
            }));
        });
    });
}

BS_KERNEL(BS_BLOCK) bs_rms_norm(const bs_norm_arguments a) {
    norm_rows<false>(a);
}

BS_KERNEL(BS_BLOCK) bs_layer_norm(const bs_norm_arguments a) {
    norm_rows<true>(a);
}

BS_KERNEL(BS_BLOCK) bs_rms_norm_backward(const bs_norm_arguments a) {
    norm_backward_rows<false>(a);
}

BS_KERNEL(BS_BLOCK) bs_layer_norm_backward(const bs_norm_arguments a) {
    norm_backward_rows<true>(a);
}
