/* Kernels in which each element depends only on the same element of the inputs. */
#include "backends/cuda/kernels/common.cuh"

struct Activated {
    float value, slope;
};

/* x * sigmoid(u), where u is a function of x. */
BS_DEVICE_FUNCTION Activated sigmoid_gated(float x, float u, float u_slope) {
    const float gate = 1.0F / (1.0F + expf(-u));
    return {x * gate, gate + x * gate * (1.0F - gate) * u_slope};
}

/* The GELUs avoid 1 + erf and 1 + tanh, which lose every digit at very negative x. */
BS_DEVICE_FUNCTION Activated activate(float x, int activation) {
    switch (activation) {
    case BS_KERNEL_RELU: return {x < 0 ? 0.0F : x, x > 0 ? 1.0F : 0.0F};
    case BS_KERNEL_GELU_ERF: {
        constexpr float inverse_root_two = 0.70710678F, inverse_root_two_pi = 0.39894228F;
        const float below = 0.5F * erfcf(-x * inverse_root_two);
        return {x * below, below + x * inverse_root_two_pi * expf(-0.5F * x * x)};
    }
    case BS_KERNEL_GELU_TANH: {
        constexpr float linear = 2 * 0.79788456F, cubic = linear * 0.044715F;
        return sigmoid_gated(x, x * (linear + cubic * x * x), linear + 3 * cubic * x * x);
    }
    default: return sigmoid_gated(x, x, 1.0F);
    }
}

BS_KERNEL(BS_BLOCK) bs_activate(const bs_activate_arguments a) {
    for_each_span<BS_SPAN>(a.rows, a.width, [&](long long row, long long first, long long end) {
        const RowMask mask = token_mask(a.mask, row);
        const float *x = row_of(a.x, row), *gate = row_or_null(a.gate, row);
        float *y = row_of(a.out, row);
        for (long long column = first; column < end; column += BS_WARP) {
            const float value = activate(x[column], a.activation).value;
            y[column] = (gate ? value * gate[column] : value) * mask.factor(column);
        }
    });
}

BS_KERNEL(BS_BLOCK) bs_activate_backward(const bs_activate_arguments a) {
    for_each_span<BS_SPAN>(a.rows, a.width, [&](long long row, long long first, long long end) {
        const RowMask mask = token_mask(a.mask, row);
        const float *x = row_of(a.x, row), *gate = row_or_null(a.gate, row);
        const float *dy = row_of(a.dy, row);
        float *dx = row_of(a.out, row), *d_gate = row_or_null(a.d_gate, row);
        for (long long column = first; column < end; column += BS_WARP) {
            const Activated activated = activate(x[column], a.activation);
            const float gradient = dy[column] * mask.factor(column);
            dx[column] = (gate ? gradient * gate[column] : gradient) * activated.slope;
            if (d_gate) d_gate[column] = gradient * activated.value;
        }
    });
}

BS_KERNEL(BS_BLOCK) bs_dropout_add(const bs_dropout_add_arguments a) {
    for_each_span<BS_SPAN>(a.rows, a.width, [&](long long row, long long first, long long end) {
        const RowMask mask = token_mask(a.mask, row);
        const float *x = row_of(a.x, row), *addend = row_or_null(a.addend, row);
        float *y = row_of(a.y, row);
        for (long long column = first; column < end; column += BS_WARP) {
            const float kept = x[column] * mask.factor(column);
            y[column] = addend ? kept + addend[column] : kept;
        }
    });
}

BS_KERNEL(BS_BLOCK) bs_adamw(const bs_adamw_arguments a) {
    for (long long i = thread_in_grid(); i < a.count; i += threads_in_grid()) {
        const float gradient = a.gradient_scale * a.gradient[i], weight = a.weight[i];
        const float mean = a.mean[i] + a.one_minus_beta1 * (gradient - a.mean[i]);
        const float square = a.beta2 * a.square[i] + a.one_minus_beta2 * gradient * gradient;
        const float denominator = sqrtf(square) * a.square_correction + a.epsilon;
        a.mean[i] = mean;
        a.square[i] = square;
        a.weight[i] = a.decay * weight - a.step_size * (mean / denominator);
    }
}
