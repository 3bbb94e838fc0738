/* The activation that the variant names, with its gate and dropout. */
#include "backends/cuda/kernels/groups.cuh"

struct Activated {
    float value, slope;
};

/* x * sigmoid(u), where u is a function of x. */
BS_DEVICE_FUNCTION Activated sigmoid_gated(float x, float u, float u_slope) {
    const float gate = quick_reciprocal(1.0F + quick_exp2(-log2_e * u));
    return {x * gate, gate + x * gate * (1.0F - gate) * u_slope};
}

/* The GELUs avoid 1 + erf and 1 + tanh, which lose every digit at very negative x. */
BS_DEVICE_FUNCTION Activated activate(float x, [[maybe_unused]] float cap) {
    constexpr int activation = variant.activation;
    if constexpr (activation == BS_KERNEL_RELU) {
        return {x < 0 ? 0.0F : x, x > 0 ? 1.0F : 0.0F};
    } else if constexpr (activation == BS_KERNEL_GELU_ERF) {
        constexpr float inverse_root_two = 0.70710678F, inverse_root_two_pi = 0.39894228F;
        const float below = 0.5F * erfcf(-x * inverse_root_two);
        return {x * below, below + x * inverse_root_two_pi * expf(-0.5F * x * x)};
    } else if constexpr (activation == BS_KERNEL_GELU_TANH) {
        constexpr float linear = 2 * 0.79788456F, cubic = linear * 0.044715F;
        return sigmoid_gated(x, x * (linear + cubic * x * x), linear + 3 * cubic * x * x);
    } else if constexpr (activation == BS_KERNEL_TANH) {
        const float squashed = tanhf(x * (1.0F / cap));
        return {cap * squashed, 1.0F - squashed * squashed};
    } else {
        return sigmoid_gated(x, x, 1.0F);
    }
}

template <int n> struct ActivatedGroup {
    Activated at[n];
};

template <int n> BS_DEVICE_FUNCTION ActivatedGroup<n> activate_group(const Group<n> &x, float cap) {
    ActivatedGroup<n> result;
    Place<n>{}.each([&](int i) { result.at[i] = activate(x.at[i], cap); });
    return result;
}

BS_KERNEL(BS_BLOCK) bs_activate(const bs_activate_arguments a) {
    for_each_span(a.extent, [&](const Stretch &span) {
        const RowMask mask = token_mask(a.mask, span.row);
        span.by_warp<BS_WIDE_GROUP>([&](auto place) {
            const auto x = fetch(a.x, place), stored_gate = fetch(a.gate, place);
            const auto activated = activate_group(to_float32(x), a.cap);
            auto y = place.make([&](int i) { return activated.at[i].value; });
            if (a.gate.data) {
                const auto gate = to_float32(stored_gate);
                place.each([&](int i) { y.at[i] *= gate.at[i]; });
            }
            store(a.out, place, dropped(y, mask, place));
        });
    });
}

BS_KERNEL(BS_BLOCK, 3) bs_activate_backward(const bs_activate_arguments a) {
    for_each_span(a.extent, [&](const Stretch &span) {
        const RowMask mask = token_mask(a.mask, span.row);
        span.by_warp<BS_WIDE_GROUP>([&](auto place) {
            const auto x = fetch(a.x, place), stored_gate = fetch(a.gate, place);
            auto dy = dropped(load(a.dy, place), mask, place);
            const auto activated = activate_group(to_float32(x), a.cap);
            if (a.gate.data) {
                const auto gate = to_float32(stored_gate);
                store(a.d_gate, place,
                      place.make([&](int i) { return dy.at[i] * activated.at[i].value; }));
                place.each([&](int i) { dy.at[i] *= gate.at[i]; });
            }
            store(a.out, place,
                  place.make([&](int i) { return dy.at[i] * activated.at[i].slope; }));
        });
    });
}
