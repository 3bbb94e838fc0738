/* What the norms' forward and backward kernels share: a row's statistics. A kernel goes over a row
 * several times, and finds it in the cache after the first. */
#ifndef BS_BACKENDS_CUDA_KERNELS_NORM_CUH
#define BS_BACKENDS_CUDA_KERNELS_NORM_CUH

#include "backends/cuda/kernels/groups.cuh"

/* A row, and the threads that take it: a warp, or with `by_warp` in shared memory a whole block. */
template <bool whole_block> struct SharedRow {
    Stretch columns;
    float *by_warp;

    /* A thread gets the same places each time. */
    template <class Visit> BS_DEVICE_FUNCTION void each(Visit visit) const {
        if constexpr (whole_block) {
            columns.by_block<BS_WIDE_GROUP>(visit);
        } else {
            columns.by_warp<BS_WIDE_GROUP>(visit);
        }
    }

    /* Every thread of the row calls it, with the sum over its own places. */
    BS_DEVICE_FUNCTION float mean(float sum) const {
        sum = whole_block ? reduce_block(sum, Add(), by_warp) : reduce_lanes(sum, Add());
        return sum / static_cast<float>(columns.end);
    }
};

/* A row's mean, in two parts, because the rounding error of a large mean can be significant next to
 * the row's standard deviation. */
struct Center {
    float mean, rest;

    template <int n> BS_DEVICE_FUNCTION Group<n> deviations(const Group<n> &x) const {
        if constexpr (!variant.centered) return x;
        return Place<n>{}.make([&](int i) { return x.at[i] - mean - rest; });
    }
};

template <class Row> BS_DEVICE_FUNCTION Center find_center(const Row &row, const bs_rows &x) {
    Center center = {};
    const auto mean_deviation = [&] {
        float sum = 0;
        row.each([&](auto place) {
            const auto deviations = center.deviations(load(x, place));
            place.each([&](int i) { sum += deviations.at[i]; });
        });
        return row.mean(sum);
    };
    if constexpr (variant.centered) {
        center.mean = mean_deviation();
        center.rest = mean_deviation();
    }
    return center;
}

template <int n>
BS_DEVICE_FUNCTION Group<n> load_norm_weight(const float *norm_weight, float offset,
                                             Place<n> place) {
    const Group<n> stored = load(repeated(norm_weight), place);
    return place.make([&](int i) { return offset + stored.at[i]; });
}

BS_DEVICE_FUNCTION float inverse_root(float mean_square, float epsilon) {
    return 1.0F / sqrtf(mean_square + epsilon);
}

#endif
