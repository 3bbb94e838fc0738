/* What the tensor-core attention kernels share: how the other side sweeps past a block's own
 * tokens, and how products become scores. */
#ifndef BS_BACKENDS_CUDA_KERNELS_SWEEP_CUH
#define BS_BACKENDS_CUDA_KERNELS_SWEEP_CUH

#include "backends/cuda/kernels/fragments.cuh"
#include "backends/cuda/kernels/scores.cuh"

/* What the queries' backward kernel leaves for the keys' about each query and head. */
struct alignas(16) QueryTerms {
    float log2_sum, y_dot_dy;
    unsigned long long mask_key;
};
static_assert(sizeof(QueryTerms) == BS_QUERY_TERMS * sizeof(float), "the host makes room for it");

/* One step of the sweep, in shared memory. */
template <int size> struct Stage {
    Streamed<size> scored, weighted; /* k and v; or q and dy */
    float bias[2 * BS_TILE];         /* by diagonal: column - row + BS_TILE - 1 */
    union {
        int visible[BS_TILE];
        QueryTerms queries[BS_TILE];
    };

    /* `sign` turns other - own into key - query. */
    BS_DEVICE_FUNCTION void request_bias(const Head &head, int start, int sign) {
        const bs_attention_arguments &a = head.a;
        if (!a.bias.data) return;
        const int distance =
            sign * (start - head.tile * BS_TILE + thread_in_block() - (BS_TILE - 1));
        start_copy<4>(&bias[threadIdx.x], row_of(a.bias, head.bucket(distance)) + head.index, true);
    }
};

/* Calls visit(stage, first, token) for every `columns` tokens of [begin, end): `first` is the row
 * of the stage that holds `token`. Meanwhile request(stage, token) has the next step on its way. */
template <int columns, int size, class Request, class Visit>
BS_DEVICE_FUNCTION void sweep(Stage<size> (&stages)[2], int begin, int end, Request request,
                              Visit visit) {
    constexpr int step = Streamed<size>::rows;
#pragma unroll 1
    for (int start = begin - step, turn = 0; start < end; start += step, turn ^= 1) {
        finish_copies();
        __syncthreads();
        if (start + step < end) request(stages[turn ^ 1], start + step);
        const int count = start < begin ? 0 : lesser(step, end - start);
#pragma unroll 1
        for (int first = 0; first < count; first += columns) {
            visit(stages[turn], first, start + first);
        }
    }
}

/* The lowest `count` bits; it may be out of range either way. */
BS_DEVICE_FUNCTION unsigned low_bits(int count) {
    if (count <= 0) return 0;
    return count < 32 ? (1U << count) - 1 : ~0U;
}

/* Scales the products, and adds the bias. */
template <int columns, int size>
BS_DEVICE_FUNCTION void make_scores(Sums<columns> &scores, const bs_attention_arguments &a,
                                    const Stage<size> &stage, int first) {
    if (!a.bias.data) {
        scores.each([&](int half, int column) { scores(half, column) *= a.scale; });
        return;
    }
    const int diagonal = first + column_in_square() - own_row(0) + BS_TILE - 1;
    scores.each([&](int half, int column) {
        float &score = scores(half, column);
        score = score * a.scale + stage.bias[diagonal + (column - 8 * half)];
    });
}

/* For one row, a bit for each column. */
struct Pairs {
    unsigned scored; /* these keep their scores, */
    unsigned blind;  /* these score 0, and the rest -inf */
};

template <int columns, class Rule>
BS_DEVICE_FUNCTION void hide_scores(Sums<columns> &scores, Rule pairs_of_half) {
    const Pairs pairs[] = {pairs_of_half(0), pairs_of_half(1)};
    scores.each([&](int half, int column) {
        float &score = scores(half, column);
        if (!(pairs[half].scored >> column_in_square() & 1U << column)) score = minus_infinity();
        if (pairs[half].blind >> column_in_square() & 1U << column) score = 0;
    });
}

constexpr int keys_at_once = BS_WARP;

/* For a block that owns queries: calls visit(scores, stage, first, key) for each run of keys that
 * this warp's queries weigh. */
template <int size, class Visit>
BS_DEVICE_FUNCTION void sweep_keys(const Head &head, Stage<size> (&stages)[2], Visit visit) {
    const bs_attention_arguments &a = head.a;
    const int tile_start = head.tile * BS_TILE, warp_start = tile_start + first_warp_row();
    const Factor<size> q = load_factor<size>(head.queries(a.q, tile_start));
    const auto keys_met = [&](int start, int queries) {
        if (!a.causal || start < head.blind_queries) return head.key_count;
        return lesser(start + queries, head.key_count);
    };
    const int warp_end = warp_start < head.query_count ? keys_met(warp_start, warp_rows) : 0;

    const auto request = [&](Stage<size> &stage, int key) {
        stage.scored.request(head.keys(a.k, key));
        stage.weighted.request(head.keys(a.v, key));
        stage.request_bias(head, key, 1);
        const int own = key + thread_in_block();
        if (threadIdx.x >= Streamed<size>::rows) return;
        start_copy<4>(&stage.visible[threadIdx.x], a.visible + head.first_key + own,
                      own < head.key_count);
    };
    const auto score = [&](const Stage<size> &stage, int first, int key) {
        if (key >= warp_end) return;
        const unsigned visible = __ballot_sync(all_lanes, stage.visible[first + lane_in_warp()]);
        Sums<keys_at_once> scores = dot_rows<keys_at_once>(q, stage.scored, first, a.q.type);
        make_scores(scores, a, stage, first);
        if (visible != all_lanes || warp_start < head.blind_queries ||
            (a.causal && key + keys_at_once - 1 > warp_start)) {
            hide_scores(scores, [&](int half) {
                const int query = tile_start + own_row(half);
                return Pairs{a.causal ? visible & low_bits(query + 1 - key) : visible,
                             query < head.blind_queries ? low_bits(head.key_count - key) : 0};
            });
        }
        visit(scores, stage, first, key);
    };
    sweep<keys_at_once>(stages, 0, keys_met(tile_start, BS_TILE), request, score);
}

/* Causal work grows with the tile of queries. Starting the longest first shortens the tail. */
BS_DEVICE_FUNCTION Head head_with_last_tile_first(const bs_attention_arguments &a) {
    Head head(a);
    head.tile = a.tiles - 1 - head.tile;
    return head;
}

/* Defines bs_<name>_<size>, for heads of up to `size` elements. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `name` is a template */
#define BS_TENSOR_KERNEL(name, size, blocks)                                                       \
    BS_KERNEL(BS_TENSOR_BLOCK, blocks)                                                             \
    bs_##name##_##size(const bs_attention_arguments a) {                                           \
        __shared__ Stage<size> stages[2];                                                          \
        name(a, stages);                                                                           \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

#endif
