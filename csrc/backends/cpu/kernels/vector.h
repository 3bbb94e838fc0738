/* The vector type that the kernels are written over.
 *
 * It is a GCC vector type, so +, -, *, / and comparisons work as written. The including file sets
 * LANES, and may define the NATIVE_ macros used below for instructions that C cannot express. */
#ifndef BS_BACKENDS_CPU_KERNELS_VECTOR_H
#define BS_BACKENDS_CPU_KERNELS_VECTOR_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

enum { LINE_FLOATS = 16 }; /* in a cache line */

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t mask __attribute__((vector_size(4 * LANES))); /* a comparison: -1 or 0 a lane */
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));

INLINE vec vec_all(float value) {
    return value - (vec){0}; /* unlike adding 0, this keeps -0 and so compiles to a broadcast */
}

/* 0, 1, 2, ... */
INLINE mask lane_numbers(void) {
    mask numbers;
    for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

/* Loads min(left, LANES) floats from any address. The other lanes hold `filler`. */
INLINE vec vec_load_or(const float *from, int64_t left, float filler) {
    if (__builtin_expect(left >= LANES, 1)) {
        vec whole;
        memcpy(&whole, from, sizeof whole);
        return whole;
    }
#ifdef NATIVE_LOAD_PART
    return NATIVE_LOAD_PART(from, left, vec_all(filler));
#else
    vec part = vec_all(filler);
    for (int lane = 0; lane < left; lane++) part[lane] = from[lane];
    return part;
#endif
}

INLINE vec vec_load(const float *from, int64_t left) {
    return vec_load_or(from, left, 0);
}

/* Stores min(left, LANES) floats. */
INLINE void vec_store(float *to, vec value, int64_t left) {
    if (__builtin_expect(left >= LANES, 1))
        memcpy(to, &value, sizeof value);
    else
#ifdef NATIVE_STORE_PART
        NATIVE_STORE_PART(to, left, value);
#else
        for (int lane = 0; lane < left; lane++) to[lane] = value[lane];
#endif
}

/* a * b + c */
INLINE vec vec_fma(vec a, vec b, vec c) {
#ifdef NATIVE_FMA
    return NATIVE_FMA(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE vec vec_sqrt(vec x) {
#ifdef NATIVE_SQRT
    return NATIVE_SQRT(x);
#else
    for (int lane = 0; lane < LANES; lane++) x[lane] = sqrtf(x[lane]);
    return x;
#endif
}

INLINE void vec_transpose(vec rows[LANES]) {
#ifdef NATIVE_TRANSPOSE
    NATIVE_TRANSPOSE(rows);
#else
    for (int i = 0; i < LANES; i++) {
        for (int j = 0; j < i; j++) {
            const float below = rows[i][j];
            rows[i][j] = rows[j][i];
            rows[j][i] = below;
        }
    }
#endif
}

INLINE vec vec_select(mask condition, vec if_true, vec if_false) {
    return (vec)(((mask)if_true & condition) | ((mask)if_false & ~condition));
}

INLINE vec vec_keep(mask condition, vec value) {
    return (vec)((mask)value & condition);
}

/* A NaN in `a` is ignored. */
INLINE vec vec_max(vec a, vec b) {
#ifdef NATIVE_MAX
    return NATIVE_MAX(a, b);
#else
    return vec_select(a > b, a, b);
#endif
}

typedef float four_floats __attribute__((vector_size(16)));
typedef int32_t four_masks __attribute__((vector_size(16)));

typedef union {
    vec whole;
    four_floats parts[LANES / 4];
} vec_in_fours;

INLINE float vec_sum(vec x) {
    const vec_in_fours view = {x};
    four_floats sum = view.parts[0];
    for (int part = 1; part < LANES / 4; part++) sum += view.parts[part];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE float vec_largest(vec x) {
    const vec_in_fours view = {x};
    four_floats best = view.parts[0];
    for (int part = 1; part < LANES / 4; part++) {
        const four_masks wins = view.parts[part] > best;
        best = (four_floats)(((four_masks)view.parts[part] & wins) | ((four_masks)best & ~wins));
    }
    const float even = best[2] > best[0] ? best[2] : best[0];
    const float odd = best[3] > best[1] ? best[3] : best[1];
    return odd > even ? odd : even;
}

/* e^x = power * e^rest, where `power` is a power of two and |rest| <= ln 2 / 2. */
typedef struct {
    vec power, rest;
} split_exp;

INLINE split_exp split_exponent(vec x) {
    /* x = n ln 2 + r. Adding 1.5 * 2^23 rounds to a whole number, left in the lowest bits. */
    const float rounder = 0x1.8p23F;
    const vec shifted = vec_fma(x, vec_all(1.44269504F), vec_all(rounder));
    const vec n = shifted - rounder;
    vec r = vec_fma(n, vec_all(-0x1.62e4p-1F), x); /* ln 2 in two parts; this product is exact */
    r = vec_fma(n, vec_all(-0x1.7f7d1cp-20F), r);
    return (split_exp){.power = (vec)(((bits)shifted + 127U) << 23), .rest = r};
}

/* (e^r - 1) / r for the rest of a split_exp. */
INLINE vec exp_series(vec r) {
    vec series = vec_fma(r, vec_all(1.0F / 720), vec_all(1.0F / 120));
    series = vec_fma(series, r, vec_all(1.0F / 24));
    series = vec_fma(series, r, vec_all(1.0F / 6));
    series = vec_fma(series, r, vec_all(0.5F));
    return vec_fma(series, r, vec_all(1));
}

/* e^x for x <= 88, to about 2e-7. It is exactly 0 below -87, and NaN for NaN. */
INLINE vec vec_exp(vec x) {
    const split_exp e = split_exponent(x);
    return vec_keep(~(x < -87.0F), vec_fma(exp_series(e.rest), e.rest, vec_all(1)) * e.power);
}

/* tanh x = m / (m + 2), where m = e^2x - 1. No 1 is added to a small m and taken off again, so the
 * error is relative, about 5e-7, and a large cap does not magnify it. */
INLINE vec vec_tanh(vec x) {
    const bits sign = (bits)x & 0x80000000U;
    const vec size = (vec)((bits)x ^ sign);
    const split_exp e = split_exponent(vec_select(size > 10.0F, vec_all(20), size + size));
    const vec m = vec_fma(exp_series(e.rest) * e.rest, e.power, e.power - 1.0F);
    return (vec)((bits)(m / (m + 2.0F)) | sign);
}

INLINE vec vec_sigmoid(vec x) {
    return 1.0F / (1.0F + vec_exp(vec_select(x < -87.0F, vec_all(87), -x)));
}

/* Σ a[i] * b[i] */
INLINE float dot(const float *a, const float *b, int64_t count) {
    vec sum = {0};
    for (int64_t i = 0; i < count; i += LANES)
        sum = vec_fma(vec_load(a + i, count - i), vec_load(b + i, count - i), sum);
    return vec_sum(sum);
}

/* to += terms */
INLINE void add_to(float *to, const float *terms, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        vec_store(to + i, vec_load(to + i, count - i) + vec_load(terms + i, count - i), count - i);
}

/* to += factor * terms */
INLINE void add_scaled_to(float *to, const float *terms, float factor, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        const int64_t left = count - i;
        vec_store(to + i,
                  vec_fma(vec_all(factor), vec_load(terms + i, left), vec_load(to + i, left)),
                  left);
    }
}

/* to = factor * from */
INLINE void scale_into(float *to, const float *from, float factor, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        vec_store(to + i, vec_load(from + i, count - i) * factor, count - i);
}

#endif
