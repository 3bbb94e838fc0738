/* RMS norm. A warp takes a row, and finds it in the cache on its second pass. */
#include "backends/cuda/kernels/common.cuh"

BS_DEVICE_FUNCTION float inverse_root_mean(float lane_squares, const bs_norm_arguments &a) {
    const float mean = reduce_lanes(lane_squares, Add()) / static_cast<float>(a.width);
    return 1.0F / sqrtf(mean + a.epsilon);
}

BS_KERNEL(BS_BLOCK) bs_norm(const bs_norm_arguments a) {
    for_each_by_warp(a.rows, [&](long long row) {
        const float *x = row_of(a.x, row);
        float squares = 0;
        for (long long column = lane_in_warp(); column < a.width; column += BS_WARP) {
            squares += x[column] * x[column];
        }
        const float scale = inverse_root_mean(squares, a);
        float *y = row_of(a.out, row);
        for (long long column = lane_in_warp(); column < a.width; column += BS_WARP) {
            y[column] = a.gain[column] * (x[column] * scale);
        }
    });
}

/* With n = x * scale and g = gain * dy: dx = scale * (g - n * mean(g * n)). The gain's gradient is
 * a sum over rows, which bs_sum_columns makes from `row_scales`. */
BS_KERNEL(BS_BLOCK) bs_norm_backward(const bs_norm_arguments a) {
    for_each_by_warp(a.rows, [&](long long row) {
        const float *x = row_of(a.x, row), *dy = row_of(a.dy, row);
        float squares = 0, along_x = 0;
        for (long long column = lane_in_warp(); column < a.width; column += BS_WARP) {
            squares += x[column] * x[column];
            along_x += a.gain[column] * dy[column] * x[column];
        }
        const float scale = inverse_root_mean(squares, a);
        const float mean = reduce_lanes(along_x, Add()) * scale / static_cast<float>(a.width);
        if (a.row_scales && lane_in_warp() == 0) a.row_scales[row] = scale;

        const float *addend = row_or_null(a.addend, row);
        float *dx = row_of(a.out, row);
        for (long long column = lane_in_warp(); column < a.width; column += BS_WARP) {
            const float gradient = scale * (a.gain[column] * dy[column] - x[column] * scale * mean);
            dx[column] = addend ? gradient + addend[column] : gradient;
        }
    });
}
