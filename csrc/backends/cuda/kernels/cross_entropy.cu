/* Cross-entropy and its gradient, reading each row of logits twice. */
#include "backends/cuda/kernels/common.cuh"

struct RowSums {
    float largest;
    float exponentials; /* Σ exp(logit - largest) */
    float logits;
};

BS_DEVICE_FUNCTION RowSums sum_row(const float *logits, long long width, float *by_warp) {
    RowSums own = {minus_infinity(), 0, 0};
    for (long long column = threadIdx.x; column < width; column += blockDim.x) {
        const float logit = logits[column];
        own.logits += logit;
        if (logit > own.largest) {
            own.exponentials = own.exponentials * expf(own.largest - logit) + 1.0F;
            own.largest = logit;
        } else if (logit != minus_infinity()) { /* -inf less -inf would be NaN */
            own.exponentials += expf(logit - own.largest);
        }
    }
    RowSums all;
    all.largest = reduce_block(own.largest, Larger(), by_warp);
    const float rescaled = own.exponentials * expf(own.largest - all.largest);
    all.exponentials = reduce_block(rescaled, Add(), by_warp);
    all.logits = reduce_block(own.logits, Add(), by_warp);
    return all;
}

BS_KERNEL(BS_LARGEST_BLOCK) bs_cross_entropy(const bs_cross_entropy_arguments a) {
    __shared__ float by_warp[BS_LARGEST_BLOCK / BS_WARP];
    const float on_label = 1.0F - a.label_smoothing;
    const float on_each = a.label_smoothing / static_cast<float>(a.width);

    for (long long row = blockIdx.x; row < a.rows; row += gridDim.x) {
        const int label = item_of(a.labels, row);
        float *d_logits = row_or_null(a.d_logits, row);
        const long long gradient_width = d_logits ? a.width : 0;
        if (label < 0) {
            if (thread_in_block() == 0) *row_of(a.losses, row) = 0;
            for (long long column = threadIdx.x; column < gradient_width; column += blockDim.x) {
                d_logits[column] = 0;
            }
            continue;
        }

        /* Read before the barriers in sum_row, after which the gradient may overwrite it. */
        const float *logits = row_of(a.logits, row);
        const float chosen = logits[label];
        const RowSums sums = sum_row(logits, a.width, by_warp);
        const float log_rest = logf(sums.exponentials), log_sum = sums.largest + log_rest;
        const float weight = a.weights.data ? *row_of(a.weights, row) : 1.0F;

        if (thread_in_block() == 0) {
            /* Large logits cancel before the small logarithm is added. */
            float loss = log_rest + on_label * (sums.largest - chosen);
            if (a.label_smoothing != 0) {
                const float mean = sums.logits / static_cast<float>(a.width);
                loss += a.label_smoothing * (sums.largest - mean);
            }
            *row_of(a.losses, row) = weight * (loss + a.z_loss * log_sum * log_sum);
        }

        const float on_softmax = (1.0F + 2.0F * a.z_loss * log_sum) / sums.exponentials;
        for (long long column = threadIdx.x; column < gradient_width; column += blockDim.x) {
            const float target = column == label ? on_label + on_each : on_each;
            const float gradient = on_softmax * expf(logits[column] - sums.largest) - target;
            d_logits[column] = a.gradient_scale * weight * gradient;
        }
    }
}
