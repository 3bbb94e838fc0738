/* RMS norm and layer norm. A warp takes a row, and finds it in the cache on its later passes. */
#include "backends/cuda/kernels/common.cuh"

BS_DEVICE_FUNCTION float row_mean(float lane_sum, const bs_norm_arguments &a) {
    return reduce_lanes(lane_sum, Add()) / static_cast<float>(a.width);
}

BS_DEVICE_FUNCTION float mean_deviation(const float *x, bs_row_center center,
                                        const bs_norm_arguments &a) {
    float sum = 0;
    for (long long column = lane_in_warp(); column < a.width; column += BS_WARP) {
        sum += deviation(x[column], center);
    }
    return row_mean(sum, a);
}

/* For RMS norm it is a constant zero, whose subtraction the compiler drops. */
template <bool centered>
BS_DEVICE_FUNCTION bs_row_center find_center(const float *x, const bs_norm_arguments &a) {
    bs_row_center center = {};
    if constexpr (centered) {
        center.mean = mean_deviation(x, center, a);
        center.rest = mean_deviation(x, center, a);
    }
    return center;
}

BS_DEVICE_FUNCTION float inverse_root_mean(float lane_squares, const bs_norm_arguments &a) {
    return 1.0F / sqrtf(row_mean(lane_squares, a) + a.epsilon);
}

template <bool centered> BS_DEVICE_FUNCTION void norm_rows(const bs_norm_arguments &a) {
    for_each_by_warp(a.rows, [&](long long row) {
        const float *x = row_of(a.x, row);
        const bs_row_center center = find_center<centered>(x, a);
        float squares = 0;
        for (long long column = lane_in_warp(); column < a.width; column += BS_WARP) {
            const float value = deviation(x[column], center);
            squares += value * value;
        }
        const float scale = inverse_root_mean(squares, a);
        float *y = row_of(a.out, row);
        for (long long column = lane_in_warp(); column < a.width; column += BS_WARP) {
            const float value = a.gain[column] * (deviation(x[column], center) * scale);
            y[column] = a.bias ? value + a.bias[column] : value;
        }
    });
}

/* With n = x * scale and g = gain * dy: dx = scale * (g - n * mean(g * n)). Centring x also takes
 * mean(g) off g. The gain's gradient is a sum over rows, which bs_sum_columns makes from
 * `row_centers` and `row_scales`. */
template <bool centered> BS_DEVICE_FUNCTION void norm_backward_rows(const bs_norm_arguments &a) {
    for_each_by_warp(a.rows, [&](long long row) {
        const float *x = row_of(a.x, row), *dy = row_of(a.dy, row);
        const bs_row_center center = find_center<centered>(x, a);
        float squares = 0, along_x = 0, sum_g = 0;
        for (long long column = lane_in_warp(); column < a.width; column += BS_WARP) {
            const float value = deviation(x[column], center), g = a.gain[column] * dy[column];
            squares += value * value;
            along_x += g * value;
            sum_g += g;
        }
        const float scale = inverse_root_mean(squares, a);
        const float pull = row_mean(along_x, a) * scale, mean_g = centered ? row_mean(sum_g, a) : 0;
        if (a.row_scales && lane_in_warp() == 0) a.row_scales[row] = scale;
        if (a.row_centers && lane_in_warp() == 0) a.row_centers[row] = center;

        const float *addend = row_or_null(a.addend, row);
        float *dx = row_of(a.out, row);
        for (long long column = lane_in_warp(); column < a.width; column += BS_WARP) {
            const float g = a.gain[column] * dy[column] - mean_g;
            const float gradient = scale * (g - deviation(x[column], center) * scale * pull);
            dx[column] = addend ? gradient + addend[column] : gradient;
        }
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
