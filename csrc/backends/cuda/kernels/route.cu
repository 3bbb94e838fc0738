/* The router of a mixture of experts. A warp takes a token, and its lane j the token's j-th expert.
 *
 * The sort is a counting sort over chunks of 32 tokens. For each expert, a chunk has a mask of the
 * tokens that chose it. A pair's row is then the sum of three counts, none of which depends on the
 * order in which threads run:
 *
 *   the pairs of lower experts + the expert's pairs in earlier chunks + the lower bits of the mask
 *
 * For one chunk, as in decoding, bs_route does all of that. For more, it only leaves the masks;
 * bs_route_counts sums them, and bs_route_rows sets the rows. */
#include "backends/cuda/kernels/common.cuh"

using Rank = unsigned long long;

/* Ranks order the experts by logit, and then by falling index, so no two are equal. NaN ranks above
 * every number, and -0 with 0. */
BS_DEVICE_FUNCTION Rank rank_of(float logit, int expert) {
    constexpr unsigned sign = 0x80000000U, quiet_nan = 0x7fc00000U;
    const unsigned bits = logit != logit ? quiet_nan : logit == 0 ? 0 : __float_as_uint(logit);
    const unsigned ordered = bits & sign ? ~bits : bits | sign;
    return static_cast<Rank>(ordered) << 32 | ~static_cast<unsigned>(expert);
}

/* One token's routing. The whole warp constructs it. */
struct Routing {
    const float *logits;
    int experts;
    float largest = minus_infinity(), exponentials = 0; /* Σ exp(logit - largest) */
    Rank lowest_chosen = ~Rank{0};
    int expert = -1; /* this lane's choice, if it has one */
    float gate = 0;

    BS_DEVICE_FUNCTION Routing(const float *row, int count, int active, bool normalizes)
        : logits(row), experts(count) {
        each_expert([&](int e) { largest = fmaxf(largest, logits[e]); });
        largest = reduce_lanes(largest, Larger());
        each_expert([&](int e) { exponentials += expf(logits[e] - largest); });
        exponentials = reduce_lanes(exponentials, Add());
        for (int j = 0; j < active; j++) {
            choose_next();
            if (lane_in_warp() == j)
                expert = static_cast<int>(~static_cast<unsigned>(lowest_chosen));
        }
        if (expert >= 0) gate = probability(expert);
        if (!normalizes) return;
        const float chosen_sum = reduce_lanes(gate, Add());
        if (expert >= 0) gate /= chosen_sum;
    }

    /* Calls visit(expert) for this lane's part of all the experts. */
    template <class Visit> BS_DEVICE_FUNCTION void each_expert(Visit visit) const {
#pragma unroll 4
        for (int e = lane_in_warp(); e < experts; e += BS_WARP) visit(e);
    }

    BS_DEVICE_FUNCTION bool has_chosen(int e) const {
        return rank_of(logits[e], e) >= lowest_chosen;
    }

    BS_DEVICE_FUNCTION float probability(int e) const {
        return expf(logits[e] - largest) / exponentials;
    }

    BS_DEVICE_FUNCTION void choose_next() {
        const auto higher = [](Rank a, Rank b) { return a > b ? a : b; };
        Rank best = 0;
        each_expert([&](int e) {
            if (!has_chosen(e)) best = higher(best, rank_of(logits[e], e));
        });
        lowest_chosen = reduce_lanes(best, higher);
    }
};

BS_DEVICE_FUNCTION long long own_token() {
    return static_cast<long long>(blockIdx.x) * BS_ROUTED_CHUNK + warp_in_block();
}

/* Sets `starts`, in shared memory, to each expert's first row, given total(expert). The first block
 * also sets the offsets. It ends with a barrier. */
template <class Total>
BS_DEVICE_FUNCTION void find_starts(int *starts, const bs_route_arguments &a, Total total) {
    for (int first = 0, done = 0; warp_in_block() == 0 && first < a.experts; first += BS_WARP) {
        const int expert = first + lane_in_warp(), own = expert < a.experts ? total(expert) : 0;
        const int end = done + running_sum(own);
        if (expert < a.experts) {
            starts[expert] = end - own;
            if (blockIdx.x == 0) *row_of(a.offsets, expert + 1) = end;
        }
        done = __shfl_sync(all_lanes, end, BS_WARP - 1);
    }
    if (thread_in_grid() == 0) *row_of(a.offsets, 0) = 0;
    __syncthreads();
}

/* `first` is the first row of this chunk's pairs with the lane's expert, and `members` their mask.
 */
BS_DEVICE_FUNCTION void set_row(const bs_route_arguments &a, int first, unsigned members) {
    const int row = first + __popc(members & ((1U << warp_in_block()) - 1));
    row_of(a.rows, own_token())[lane_in_warp()] = row;
    *row_of(a.tokens, row) = static_cast<int>(own_token());
}

/* With several chunks, it leaves each pair's expert in `rows`. */
BS_KERNEL(BS_LARGEST_BLOCK) bs_route(const bs_route_arguments a) {
    __shared__ unsigned members[BS_KERNEL_MAX_EXPERTS];
    __shared__ int starts[BS_KERNEL_MAX_EXPERTS];
    const int threads = static_cast<int>(blockDim.x);
    for (int e = thread_in_block(); e < a.experts; e += threads) members[e] = 0;
    __syncthreads();

    int expert = -1;
    if (own_token() < a.token_count) {
        const Routing routing(row_of(a.logits, own_token()), a.experts, a.active, a.normalizes);
        expert = routing.expert;
        if (expert >= 0) {
            row_of(a.gates, own_token())[lane_in_warp()] = routing.gate;
            atomicAdd(&members[expert], 1U << warp_in_block());
        }
    }
    __syncthreads();

    if (a.chunks == 1) {
        find_starts(starts, a, [&](int e) { return __popc(members[e]); });
        if (expert >= 0) set_row(a, starts[expert], members[expert]);
        return;
    }
    if (expert >= 0) row_of(a.rows, own_token())[lane_in_warp()] = expert;
    for (int e = thread_in_block(); e < a.experts; e += threads)
        a.members[1LL * blockIdx.x * a.experts + e] = members[e];
}

/* A block takes BS_WARP experts, and each of its warps a range of the chunks. */
BS_KERNEL(BS_LARGEST_BLOCK) bs_route_counts(const bs_route_arguments a) {
    __shared__ int by_warp[BS_LARGEST_BLOCK / BS_WARP][BS_WARP];
    const int warps = static_cast<int>(blockDim.x) / BS_WARP,
              share = (a.chunks + warps - 1) / warps;
    const long long expert = 1LL * blockIdx.x * BS_WARP + lane_in_warp();
    const long long first = 1LL * warp_in_block() * share;
    const long long end = expert < a.experts ? lesser<long long>(first + share, a.chunks) : 0;
    const auto count_in = [&](long long chunk) {
        return __popc(a.members[chunk * a.experts + expert]);
    };

    int count = 0;
#pragma unroll 8
    for (long long chunk = first; chunk < end; chunk++) count += count_in(chunk);
    /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): it does not know threadIdx's range */
    by_warp[warp_in_block()][lane_in_warp()] = count;
    __syncthreads();

    count = 0;
    for (int warp = 0; warp < warp_in_block(); warp++) count += by_warp[warp][lane_in_warp()];
    if (first == 0 && expert < a.experts) a.earlier[expert] = 0;
    for (long long chunk = first; chunk < end; chunk++) {
        count += count_in(chunk);
        a.earlier[(chunk + 1) * a.experts + expert] = count;
    }
}

BS_KERNEL(BS_LARGEST_BLOCK) bs_route_rows(const bs_route_arguments a) {
    __shared__ int starts[BS_KERNEL_MAX_EXPERTS];
    find_starts(starts, a, [&](int e) { return a.earlier[1LL * a.chunks * a.experts + e]; });
    if (own_token() >= a.token_count || lane_in_warp() >= a.active) return;
    const int expert = row_of(a.rows, own_token())[lane_in_warp()];
    const long long own = 1LL * blockIdx.x * a.experts + expert;
    set_row(a, starts[expert] + a.earlier[own], a.members[own]);
}

/* For p = softmax(logits), the gradient of Σ c p is p (c - Σ c p). Normalized gates are a softmax
 * over the chosen experts alone. */
BS_KERNEL(BS_BLOCK, 4) bs_route_backward(const bs_route_backward_arguments a) {
    for_each_by_warp(a.token_count, [&](long long token) {
        const Routing routing(row_of(a.logits, token), a.experts, a.active, a.normalizes);
        const float d_gate = routing.expert >= 0 ? row_of(a.d_gates, token)[lane_in_warp()] : 0.0F;
        const float mean_d_gate = reduce_lanes(routing.gate * d_gate, Add());

        const bool balanced = a.balance.data && a.visible[token];
        const auto balance = [&](int e) { return balanced ? *row_of(a.balance, e) : 0.0F; };
        float mean_balance = 0;
        if (balanced) {
            routing.each_expert(
                [&](int e) { mean_balance += routing.probability(e) * balance(e); });
            mean_balance = reduce_lanes(mean_balance, Add());
        }

        float *d_logits = row_of(a.d_logits, token);
        const float on_unchosen = mean_balance + (a.normalizes ? 0.0F : mean_d_gate);
        routing.each_expert([&](int e) {
            if (!routing.has_chosen(e))
                d_logits[e] = routing.probability(e) * (balance(e) - on_unchosen);
        });
        if (const int e = routing.expert; e >= 0) {
            d_logits[e] = routing.gate * (d_gate - mean_d_gate) +
                          routing.probability(e) * (balance(e) - mean_balance);
        }
    });
}

/* A warp takes a row of the outputs, in which each lane alone adds to its own experts. */
BS_KERNEL(BS_BLOCK, 4) bs_expert_load(const bs_expert_load_arguments a) {
    const long long run = (1LL * a.token_count + a.rows - 1) / a.rows;
    for_each_by_warp(a.rows, [&](long long row) {
        float *choices = row_of(a.choices, row), *sums = row_of(a.probabilities, row);
        for (int e = lane_in_warp(); e < a.experts; e += BS_WARP) choices[e] = sums[e] = 0;
        const long long end = lesser<long long>((row + 1) * run, a.token_count);
        for (long long token = row * run; token < end; token++) {
            if (!*row_of(a.counted, token)) continue;
            const Routing routing(row_of(a.logits, token), a.experts, a.active, false);
            routing.each_expert([&](int e) {
                choices[e] += routing.has_chosen(e) ? 1.0F : 0.0F;
                sums[e] += routing.probability(e);
            });
        }
    });
}
