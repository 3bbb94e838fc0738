/* Mean squared error or binary cross-entropy, and its gradient, in one pass over each row. */
#include "backends/cuda/kernels/loss.cuh"

struct Cost {
    float value, slope;
};

/* The exponent is never positive, so no logit overflows it. */
BS_DEVICE_FUNCTION Cost binary_cost(float logit, float target) {
    const float small = expf(-fabsf(logit));
    const float sigmoid = (logit < 0 ? small : 1.0F) / (1.0F + small);
    return {((logit < 0 ? 0.0F : 1.0F) - target) * logit + log1pf(small), sigmoid - target};
}

BS_DEVICE_FUNCTION Cost squared_cost(float logit, float target) {
    const float error = logit - target;
    return {error * error, 2.0F * error};
}

BS_KERNEL(BS_LARGEST_BLOCK) bs_target_loss(const bs_loss_arguments a) {
    __shared__ float by_warp[BS_LARGEST_BLOCK / BS_WARP];
    const float gradient_scale = a.step ? a.step->gradient_scale : a.gradient_scale;

    for (long long row = blockIdx.x; row < a.extent.rows; row += gridDim.x) {
        const Stretch whole = whole_row(a.extent, row);
        if (item_of(a.labels, row) < 0) {
            ignore_row(a, whole);
            continue;
        }
        const float weight = a.weights.data ? *row_of(a.weights, row) : 1.0F;
        const float on_each = weight / static_cast<float>(a.extent.width);
        float sum = 0;
        whole.by_block<BS_GROUP>([&](auto place) {
            const auto logits = load(repeated(row_of(a.logits, row)), place);
            const auto targets = load(repeated(row_of(a.targets, row)), place);
            store(a.d_logits, place, place.make([&](int i) {
                const Cost cost = a.binary ? binary_cost(logits.at[i], targets.at[i])
                                           : squared_cost(logits.at[i], targets.at[i]);
                sum += cost.value;
                return through_cap(a, logits.at[i], gradient_scale * on_each * cost.slope);
            }));
        });
        sum = reduce_block(sum, Add(), by_warp);
        if (thread_in_block() == 0) *row_of(a.losses, row) = on_each * sum;
    }
}
