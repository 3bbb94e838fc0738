/* Cross-entropy and its gradient, reading each row of logits twice. */
#include "backends/cuda/kernels/loss.cuh"

struct RowSums {
    float largest;
    float exponentials; /* Σ exp(logit - largest) */
    float logits;
};

BS_DEVICE_FUNCTION float exponential(float x) {
    return quick_exp2(x * log2_e);
}

BS_DEVICE_FUNCTION RowSums sum_row(const bs_rows &logits, const Stretch &row, float *by_warp) {
    RowSums own = {minus_infinity(), 0, 0};
    row.by_block<BS_WIDE_GROUP>([&](auto place) {
        const auto group = load(logits, place);
        float largest = own.largest;
        place.each([&](int i) { largest = fmaxf(largest, group.at[i]); });
        /* -inf minus -inf would be NaN. */
        const float origin = largest == minus_infinity() ? 0.0F : largest;
        own.exponentials *= exponential(own.largest - origin);
        own.largest = largest;
        place.each([&](int i) {
            own.exponentials += exponential(group.at[i] - origin);
            own.logits += group.at[i];
        });
    });
    RowSums all;
    all.largest = reduce_block(own.largest, Larger(), by_warp);
    const float rescaled = own.exponentials * expf(own.largest - all.largest);
    all.exponentials = reduce_block(rescaled, Add(), by_warp);
    all.logits = reduce_block(own.logits, Add(), by_warp);
    return all;
}

BS_KERNEL(BS_LARGEST_BLOCK) bs_cross_entropy(const bs_loss_arguments a) {
    __shared__ float by_warp[BS_LARGEST_BLOCK / BS_WARP];
    const float on_label = 1.0F - a.label_smoothing;
    const float on_each = a.label_smoothing / static_cast<float>(a.extent.width);
    const float gradient_scale = a.step ? a.step->gradient_scale : a.gradient_scale;

    for (long long row = blockIdx.x; row < a.extent.rows; row += gridDim.x) {
        const int label = item_of(a.labels, row);
        const Stretch whole = whole_row(a.extent, row);
        if (label < 0) {
            ignore_row(a, whole);
            continue;
        }

        /* This is read before the barriers in sum_row, after which the gradient may overwrite
         * it. */
        const float chosen = row_of(a.logits, row)[label];
        const bs_rows logits = repeated(row_of(a.logits, row));
        const RowSums sums = sum_row(logits, whole, by_warp);
        const float log_rest = logf(sums.exponentials), log_sum = sums.largest + log_rest;
        const float weight = a.weights.data ? *row_of(a.weights, row) : 1.0F;

        if (thread_in_block() == 0) {
            /* Large logits cancel before the small logarithm is added. */
            float loss = log_rest + on_label * (sums.largest - chosen);
            if (a.label_smoothing != 0) {
                const float mean = sums.logits / static_cast<float>(a.extent.width);
                loss += a.label_smoothing * (sums.largest - mean);
            }
            *row_of(a.losses, row) = weight * (loss + a.z_loss * log_sum * log_sum);
        }

        const float on_softmax = (1.0F + 2.0F * a.z_loss * log_sum) / sums.exponentials;
        if (!a.d_logits.data) continue;
        whole.by_block<BS_WIDE_GROUP>([&](auto place) {
            const auto group = load(logits, place);
            const int label_at = label - static_cast<int>(place.column);
            store(a.d_logits, place, place.make([&](int i) {
                const float target = i == label_at ? on_label + on_each : on_each;
                const float gradient =
                    on_softmax * exponential(group.at[i] - sums.largest) - target;
                return through_cap(a, group.at[i], gradient_scale * weight * gradient);
            }));
        });
    }
}
