/* Activations, with the gate and the dropout that follow them. */
#ifndef BS_BACKENDS_CPU_KERNELS_ACTIVATE_H
#define BS_BACKENDS_CPU_KERNELS_ACTIVATE_H

#include "backends/cpu/kernels/dropout.h"

typedef struct {
    vec value, slope;
} activated;

/* x Φ(x). The normal tail is Abramowitz and Stegun's 26.2.17, good to 7.5e-8. */
INLINE activated gelu_erf(vec x) {
    const vec density = 0.398942280F * vec_exp(-0.5F * x * x);
    const vec t = 1.0F / vec_fma(vec_select(x < 0, -x, x), vec_all(0.2316419F), vec_all(1));
    vec series = vec_fma(t, vec_all(1.330274429F), vec_all(-1.821255978F));
    series = vec_fma(series, t, vec_all(1.781477937F));
    series = vec_fma(series, t, vec_all(-0.356563782F));
    series = vec_fma(series, t, vec_all(0.319381530F));
    const vec tail = density * series * t;
    const vec below = vec_select(x < 0, tail, 1.0F - tail);
    return (activated){x * below, vec_fma(x, density, below)};
}

/* x sigmoid(u), given u and du/dx. */
INLINE activated sigmoid_weighted(vec x, vec u, vec u_slope) {
    const vec s = vec_sigmoid(u);
    return (activated){x * s, vec_fma(x * s * (1.0F - s), u_slope, s)};
}

/* cap * tanh(x / cap) */
INLINE activated soft_cap(vec x, float cap) {
    const vec t = vec_tanh(x * (1 / cap));
    return (activated){cap * t, vec_fma(-t, t, vec_all(1))};
}

/* The compiler drops whichever of value and slope the caller does not use. */
INLINE activated activation(bs_activation kind, vec x, float cap) {
    const float linear = 1.595769122F, cubic = 0.044715F * linear; /* (1 + tanh u)/2 = sigmoid 2u */
    switch (kind) {
    case BS_RELU: return (activated){vec_keep(~(x < 0), x), vec_keep(x > 0, vec_all(1))};
    case BS_GELU_ERF: return gelu_erf(x);
    case BS_GELU_TANH:
        return sigmoid_weighted(x, x * vec_fma(x * x, vec_all(cubic), vec_all(linear)),
                                vec_fma(x * x, vec_all(3 * cubic), vec_all(linear)));
    case BS_TANH: return soft_cap(x, cap);
    default: return sigmoid_weighted(x, x, vec_all(1));
    }
}

static void activate(const bs_share *share) {
    const bs_launch *launch = share->launch;
    const bs_activation kind = launch->settings.activation;
    const float cap = (float)launch->settings.cap;
    const bs_dropout dropout = launch_dropout(launch);
    const int64_t width = launch->out[0].width;
    const bs_range rows = bs_share_range(share, launch->out[0].rows, 1);
    for (int64_t row = rows.first; row < rows.end; row++) {
        float *y = bs_row(&launch->out[0], row);
        const float *x = bs_row(&launch->in[0], row), *gate = bs_row(&launch->in[1], row);
        const mask_row kept = token_mask(dropout, launch, row, 0);
        for (int64_t i = 0; i < width; i += LANES) {
            vec value = activation(kind, vec_load(x + i, width - i), cap).value;
            if (gate) value *= vec_load(gate + i, width - i);
            vec_store(y + i, value * dropout_factors(kept, i), width - i);
        }
    }
}

static void activate_backward(const bs_share *share) {
    const bs_launch *launch = share->launch;
    const bs_activation kind = launch->settings.activation;
    const float cap = (float)launch->settings.cap;
    const bs_dropout dropout = launch_dropout(launch);
    const int64_t width = launch->out[0].width;
    const bs_range rows = bs_share_range(share, launch->out[0].rows, 1);
    for (int64_t row = rows.first; row < rows.end; row++) {
        float *dx = bs_row(&launch->out[0], row), *d_gate = bs_row(&launch->out[1], row);
        const float *dy = bs_row(&launch->in[0], row), *x = bs_row(&launch->in[1], row);
        const float *gate = bs_row(&launch->in[2], row);
        const mask_row kept = token_mask(dropout, launch, row, 0);
        for (int64_t i = 0; i < width; i += LANES) {
            const activated at = activation(kind, vec_load(x + i, width - i), cap);
            vec incoming = vec_load(dy + i, width - i) * dropout_factors(kept, i);
            if (gate) {
                vec_store(d_gate + i, incoming * at.value, width - i);
                incoming *= vec_load(gate + i, width - i);
            }
            vec_store(dx + i, incoming * at.slope, width - i);
        }
    }
}

#endif
