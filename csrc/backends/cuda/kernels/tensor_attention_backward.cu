/* Attention in 16 bits, backward: attention_backward.cu's two kernels, on tensor cores. */
#include "backends/cuda/kernels/distances.cuh"

BS_DEVICE_FUNCTION QueryTerms *terms_of(const Head &head, int query) {
    return reinterpret_cast<QueryTerms *>(head.a.query_terms) + head.query_number(query);
}

/* Finds the terms of the lane's two queries, and stores them. One beyond the end has no weights. */
template <int size>
BS_DEVICE_FUNCTION void find_terms(QueryTerms (&terms)[2], const Head &head,
                                   const Factor<size> &dy) {
    const bs_attention_arguments &a = head.a;
    const Factor<size> y = load_factor<size>(head.queries(a.y, head.tile * BS_TILE));
    for_each_half([&](int half) {
        Fetched<size / 4> own_y = {{}, a.y.type}, own_dy = own_y;
        Place<size / 8>{}.each([&](int i) {
            own_y.words.at[i] = y.at[i / 2][i % 2 * 2 + half];
            own_dy.words.at[i] = dy.at[i / 2][i % 2 * 2 + half];
        });
        const Group<size / 4> left = widen(own_y), right = widen(own_dy);
        float sum = 0;
        Place<size / 4>{}.each([&](int i) { sum += left.at[i] * right.at[i]; });

        const int query = head.tile * BS_TILE + own_row(half);
        const bool exists = query < head.query_count;
        terms[half] = {exists ? head.log_sum(query) * log2_e : -minus_infinity(),
                       reduce_lanes<row_lanes>(sum, Add()), head.mask(query).key};
        if (exists && column_in_square() == 0) *terms_of(head, query) = terms[half];
    });
}

/* Turns scores into p where dropout keeps it, and dy·v into d_score. terms(half, column) gives an
 * element's QueryTerms, and key(half, column) its key. */
template <int columns, class Terms, class Key>
BS_DEVICE_FUNCTION void differentiate(Sums<columns> &scores, Sums<columns> &gradients,
                                      const bs_dropout &dropout, Terms terms, Key key) {
    const auto apply = [&](auto drops) {
        scores.each([&](int half, int column) {
            const QueryTerms query = terms(half, column);
            const float p = quick_exp2(scores(half, column) * log2_e - query.log2_sum);
            const bool kept =
                !decltype(drops)::is || RowMask{dropout, query.mask_key}.keeps(key(half, column));
            float &gradient = gradients(half, column);
            gradient = p * (kept ? gradient * dropout.scale - query.y_dot_dy : -query.y_dot_dy);
            scores(half, column) = kept ? p : 0;
        });
    };
    if (dropout.threshold) {
        apply(Constant<true>());
    } else {
        apply(Constant<false>());
    }
}

/* dq, the terms, and the block's share of d_bias, for a tile of queries. */
template <int size>
BS_DEVICE_FUNCTION void tensor_attention_backward_queries(const bs_attention_arguments &a,
                                                          Stage<size> (&stages)[2]) {
    __shared__ DistanceTable table;
    const Head head = head_with_last_tile_first(a);
    const int query_start = head.tile * BS_TILE;
    if (query_start >= head.query_count) {
        for (int i = thread_in_block(); a.bucket_partial && i < a.bucket_count;
             i += BS_TENSOR_BLOCK) {
            head.bucket_share(i) = 0;
        }
        return;
    }
    DistanceSums distances = {head, table};
    if (a.bucket_partial) distances.clear();
    const Factor<size> dy = load_factor<size>(head.queries(a.dy, query_start));
    QueryTerms terms[2];
    find_terms(terms, head, dy);

    Sums<size> dq = {};
    sweep_keys(head, stages,
               [&](Sums<keys_at_once> &scores, const Stage<size> &stage, int first, int key) {
                   Sums<keys_at_once> d_scores =
                       dot_rows<keys_at_once>(dy, stage.weighted, first, a.q.type);
                   differentiate(
                       scores, d_scores, a.dropout, [&](int half, int) { return terms[half]; },
                       [&](int, int column) { return key + column_in_square() + column; });
                   add_weighted_rows(dq, d_scores, stage.scored, first, a.q.type);
                   if (a.bucket_partial) distances.add(d_scores, key);
               });
    store_sums(head.queries(a.dq, query_start), dq, {{a.scale, a.scale}});
    if (a.bucket_partial) distances.store();
}

/* dk and dv for a tile of keys. Its scores are transposed: a row is a key. */
template <int size>
BS_DEVICE_FUNCTION void tensor_attention_backward_keys(const bs_attention_arguments &a,
                                                       Stage<size> (&stages)[2]) {
    constexpr int columns = 16; /* with 32, the registers would spill */
    Head head(a);
    const int key_start = head.tile * BS_TILE, warp_start = key_start + first_warp_row();
    if (key_start >= head.key_count) return;
    const Factor<size> k = load_factor<size>(head.keys(a.k, key_start));
    const Factor<size> v = load_factor<size>(head.keys(a.v, key_start));
    /* Rows beyond the end are never stored, so they may as well be visible. */
    const int lane_key = warp_start + lane_in_warp() % warp_rows;
    const unsigned visible = __ballot_sync(all_lanes, lane_key >= head.key_count ||
                                                          a.visible[head.first_key + lane_key]);
    Sums<size> dk = {}, dv = {};

    const auto request = [&](Stage<size> &stage, int query) {
        stage.scored.request(head.queries(a.q, query));
        stage.weighted.request(head.queries(a.dy, query));
        stage.request_bias(head, query, -1);
        const int own = query + thread_in_block();
        if (threadIdx.x >= Streamed<size>::rows) return;
        start_copy<16>(&stage.queries[threadIdx.x], terms_of(head, own), own < head.query_count);
    };
    const auto add = [&](const Stage<size> &stage, int first, int query) {
        const bool any_blind = query < head.blind_queries;
        if (warp_start >= head.key_count) return;
        if (a.causal && !any_blind && query + columns <= warp_start) return;
        Sums<columns> weights = dot_rows<columns>(k, stage.scored, first, a.q.type);
        make_scores(weights, a, stage, first);
        if (visible != all_lanes || any_blind || query + columns > head.query_count ||
            (a.causal && query < warp_start + warp_rows - 1)) {
            hide_scores(weights, [&](int half) {
                const unsigned present = low_bits(head.query_count - query);
                const unsigned earlier = a.causal ? low_bits(key_start + own_row(half) - query) : 0;
                return Pairs{visible >> own_row(half) % warp_rows & 1 ? present & ~earlier : 0,
                             present & low_bits(head.blind_queries - query)};
            });
        }
        Sums<columns> d_scores = dot_rows<columns>(v, stage.weighted, first, a.q.type);
        differentiate(
            weights, d_scores, a.dropout,
            [&](int, int column) { return stage.queries[first + column_in_square() + column]; },
            [&](int half, int) { return key_start + own_row(half); });
        add_weighted_rows(dv, weights, stage.weighted, first, a.q.type);
        add_weighted_rows(dk, d_scores, stage.scored, first, a.q.type);
    };
    const int begin = a.causal && head.blind_queries == 0 ? key_start : 0;
#pragma unroll 1
    for (const int end = head.index + a.group_heads; head.index < end; head.index++) {
        sweep<columns>(stages, begin, head.query_count, request, add);
    }
    store_sums(head.keys(a.dk, key_start), dk, {{a.scale, a.scale}});
    store_sums(head.keys(a.dv, key_start), dv, {{a.dropout.scale, a.dropout.scale}});
}

BS_TENSOR_KERNEL(tensor_attention_backward_queries, 64, 3)
BS_TENSOR_KERNEL(tensor_attention_backward_queries, 128, 2)
BS_TENSOR_KERNEL(tensor_attention_backward_keys, 64, 3)
BS_TENSOR_KERNEL(tensor_attention_backward_keys, 128, 2)
