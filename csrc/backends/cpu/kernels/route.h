/* The router of a mixture of experts. The backward op saves nothing from the forward op: it chooses
 * each token's experts again, which costs little next to the experts' GEMMs. */
#ifndef BS_BACKENDS_CPU_KERNELS_ROUTE_H
#define BS_BACKENDS_CPU_KERNELS_ROUTE_H

#include "backends/cpu/kernels/loss.h"

/* One token's routing. */
typedef struct {
    float probabilities[BS_MAX_EXPERTS];
    int32_t experts[BS_MAX_ACTIVE_EXPERTS]; /* the best first */
    float gates[BS_MAX_ACTIVE_EXPERTS];
} routing;

/* NaN ranks above every number, as in torch.topk. */
INLINE bool ranks_above(float logit, float other) {
    return !(logit <= other) && !isnan(other);
}

/* An insertion sort that keeps only the best `active` experts. */
static void choose_experts(int32_t *chosen, const float *logits, int experts, int active) {
    for (int expert = 0; expert < experts; expert++) {
        int place = (int)bs_min(expert, active);
        for (; place > 0 && ranks_above(logits[expert], logits[chosen[place - 1]]); place--)
            if (place < active) chosen[place] = chosen[place - 1];
        if (place < active) chosen[place] = expert;
    }
}

static void route_token(routing *r, const float *logits, int experts, int active, bool normalizes) {
    const double sum = sum_of_exps(r->probabilities, logits, row_largest(logits, experts), experts);
    scale_into(r->probabilities, r->probabilities, (float)(1 / sum), experts);
    choose_experts(r->experts, logits, experts, active);
    float chosen_sum = 0;
    for (int j = 0; j < active; j++) chosen_sum += r->probabilities[r->experts[j]];
    for (int j = 0; j < active; j++)
        r->gates[j] = r->probabilities[r->experts[j]] / (normalizes ? chosen_sum : 1);
}

/* Sets the gates, and leaves each pair's expert in `rows` for route_finish. */
static void route(const bs_share *share) {
    const bs_launch *launch = share->launch;
    const int experts = (int)launch->in[0].width, active = (int)launch->out[0].width;
    const bs_range tokens = bs_share_range(share, launch->in[0].rows, 1);
    routing r = {0};
    for (int64_t token = tokens.first; token < tokens.end; token++) {
        route_token(&r, bs_row(&launch->in[0], token), experts, active,
                    launch->settings.normalizes);
        memcpy(bs_row(&launch->out[0], token), r.gates, (size_t)active * sizeof *r.gates);
        memcpy(bs_integer_row(&launch->out[1], token), r.experts,
               (size_t)active * sizeof *r.experts);
    }
}

/* A counting sort of the pairs by expert, which keeps their tokens in order. */
static void route_finish(const bs_share *share) {
    const bs_matrix *rows = &share->launch->out[1], *tokens = &share->launch->out[2];
    const bs_matrix *offsets = &share->launch->out[3];
    int32_t next_row[BS_MAX_EXPERTS + 1] = {0};
    for (int64_t token = 0; token < rows->rows; token++)
        for (int64_t j = 0; j < rows->width; j++) next_row[bs_integer_row(rows, token)[j] + 1]++;
    for (int64_t expert = 0; expert < offsets->rows; expert++) {
        if (expert > 0) next_row[expert] += next_row[expert - 1];
        *bs_integer_row(offsets, expert) = next_row[expert];
    }
    for (int64_t token = 0; token < rows->rows; token++) {
        int32_t *pairs = bs_integer_row(rows, token);
        for (int64_t j = 0; j < rows->width; j++) {
            pairs[j] = next_row[pairs[j]]++;
            *bs_integer_row(tokens, pairs[j]) = (int32_t)token;
        }
    }
}

/* The gradient of Σ c * p for p = softmax(logits) is p * (c - Σ c * p). Normalized gates are a
 * softmax over the chosen experts alone. */
static void route_backward(const bs_share *share) {
    const bs_launch *launch = share->launch;
    const bs_matrix *balance = &launch->in[2];
    const bool normalizes = launch->settings.normalizes;
    const int experts = (int)launch->in[1].width, active = (int)launch->in[0].width;
    const bs_range tokens = bs_share_range(share, launch->in[1].rows, 1);
    routing r = {0};
    for (int64_t token = tokens.first; token < tokens.end; token++) {
        float *d_logits = bs_row(&launch->out[0], token);
        const float *d_gates = bs_row(&launch->in[0], token);
        route_token(&r, bs_row(&launch->in[1], token), experts, active, normalizes);
        const float mean = dot(r.gates, d_gates, active);
        scale_into(d_logits, r.probabilities, normalizes ? 0 : -mean, experts);
        for (int j = 0; j < active; j++) d_logits[r.experts[j]] = r.gates[j] * (d_gates[j] - mean);
        if (!balance->data || !launch->queries.visible[token]) continue;

        float mean_balance = 0;
        for (int e = 0; e < experts; e++) mean_balance += r.probabilities[e] * *bs_row(balance, e);
        for (int e = 0; e < experts; e++)
            d_logits[e] += r.probabilities[e] * (*bs_row(balance, e) - mean_balance);
    }
}

static void expert_load(const bs_share *share) {
    const bs_launch *launch = share->launch;
    const bs_matrix *logits = &launch->in[0];
    const int experts = (int)logits->width, active = launch->settings.active_experts;
    const int64_t run = bs_divide_up(logits->rows, launch->out[0].rows);
    const bs_range rows = bs_share_range(share, launch->out[0].rows, 1);
    routing r = {0};
    for (int64_t row = rows.first; row < rows.end; row++) {
        float *choices = bs_row(&launch->out[0], row), *sums = bs_row(&launch->out[1], row);
        for (int e = 0; e < experts; e++) choices[e] = sums[e] = 0;
        for (int64_t token = row * run; token < bs_min((row + 1) * run, logits->rows); token++) {
            if (!*bs_integer_row(&launch->in[1], token)) continue;
            route_token(&r, bs_row(logits, token), experts, active, false);
            for (int j = 0; j < active; j++) choices[r.experts[j]]++;
            for (int e = 0; e < experts; e++) sums[e] += r.probabilities[e];
        }
    }
}

#endif
