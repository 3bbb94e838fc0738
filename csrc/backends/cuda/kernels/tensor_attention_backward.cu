/* Half-precision attention, backward: attention_backward.cu's two kernels, on tensor cores.
 *
 * The registers cannot hold both the operands and the gradients of the largest heads. For those
 * heads, a kernel sweeps several times, each time for some of the gradients' columns. */
#include "backends/cuda/kernels/distances.cuh"

BS_DEVICE_FUNCTION QueryTerms *terms_of(const Head &head, int query) {
    return reinterpret_cast<QueryTerms *>(head.a.query_terms) + head.query_number(query);
}

/* Finds the terms of the lane's queries, and stores them. A query beyond the end gets zero
 * weights. */
BS_DEVICE_FUNCTION void find_terms(QueryTerms (&terms)[lane_rows], const Head &head, Operand &dy) {
    Operand y = load_operand(head.queries(head.a.y, head.tile * BS_TILE));
    for_each_row([&](int row) {
        float sum = 0;
        Place<head_columns / 8>{}.each([&](int square) {
            const Group<2> left = to_float32(Fetched<2>{{{y(row, square)}}, variant.type});
            const Group<2> right = to_float32(Fetched<2>{{{dy(row, square)}}, variant.type});
            Place<2>{}.each([&](int i) { sum += left.at[i] * right.at[i]; });
        });

        const int query = head.tile * BS_TILE + own_row(row);
        const bool exists = query < head.query_count;
        terms[row] = {exists ? head.log_sum(query) : -minus_infinity(),
                      reduce_lanes<row_lanes>(sum, Add()),
                      variant.dropout ? head.mask(query).key : 0};
        if (exists && column_in_square() == 0) *terms_of(head, query) = terms[row];
    });
}

/* Turns scores into p where dropout keeps it, and dy·v into d_score. terms(row, column) gives an
 * element's QueryTerms, and key(row, column) its key. */
template <int columns, class Terms, class Key>
BS_DEVICE_FUNCTION void differentiate(Accumulator<columns> &scores, Accumulator<columns> &gradients,
                                      const bs_attention_arguments &a, Terms terms, Key key) {
    const float dropout_scale = variant.dropout ? a.dropout.scale : 1.0F;
    scores.each([&](int row, int column) {
        const QueryTerms query = terms(row, column);
        const float p = quick_exp2((true_score(scores(row, column), a) - query.log_sum) * log2_e);
        const bool kept =
            !variant.dropout || RowMask{a.dropout, query.mask_key}.keeps(key(row, column));
        float &gradient = gradients(row, column);
        gradient = p * (kept ? gradient * dropout_scale - query.y_dot_dy : -query.y_dot_dy);
        /* The slope of tanh is 1 - tanh². A masked score is -inf, and must not give NaN. */
        if (variant.capped) gradient *= fmaxf(1 - scores(row, column) * scores(row, column), 0);
        scores(row, column) = kept ? p : 0;
    });
}

/* Calls visit(first) for each run of `columns` of the head's columns. */
template <int columns, class Visit>
BS_DEVICE_FUNCTION void for_each_run(const bs_attention_arguments &a, Visit visit) {
    if constexpr (columns == head_columns) {
        visit(0);
    } else {
#pragma unroll 1
        for (int first = 0; first < a.head_size; first += columns) visit(first);
    }
}

/* For sm_120, a bias and dropout together do not fit in the registers that three blocks leave. */
[[maybe_unused]] constexpr int query_blocks =
    architecture >= 120 && variant.biased && variant.dropout ? 2 : tensor_blocks;

/* dq, the terms, and the block's partial sum of d_bias, for a tile of queries. */
BS_KERNEL(BS_TENSOR_BLOCK, query_blocks)
bs_tensor_attention_backward_queries(const bs_attention_arguments a) {
    constexpr int columns = head_columns < 256 ? head_columns : 128;
    __shared__ Stages stages;
    __shared__ DistanceTable table;
    const Head head = head_with_last_tile_first(a);
    const int query_start = head.tile * BS_TILE;
    const bool sums_distances = variant.biased && a.bucket_partial;
    if (query_start >= head.query_count) {
        for (int i = thread_in_block(); sums_distances && i < a.bucket_count; i += BS_TENSOR_BLOCK)
            head.bucket_share(i) = 0;
        return;
    }
    DistanceSums distances = {head, table};
    if (sums_distances) distances.clear();
    Operand dy = load_operand(head.queries(a.dy, query_start));
    QueryTerms terms[lane_rows];
    find_terms(terms, head, dy);

    for_each_run<columns>(a, [&](int first_column) {
        Accumulator<columns> dq = {};
        const auto add = [&](Accumulator<keys_at_once> &scores, const Stage &stage, int first,
                             int key) {
            Accumulator<keys_at_once> d_scores =
                dot_rows<keys_at_once>(dy, stage.weighted, first, a.head_size);
            differentiate(
                scores, d_scores, a, [&](int row, int) { return terms[row]; },
                [&](int, int column) { return key + column_in_square() + column; });
            add_weighted_rows(dq, d_scores, stage.scored, first, first_column, a.head_size);
            if (sums_distances && first_column == 0) distances.add(d_scores, key);
        };
        sweep_keys(head, stages, add);
        /* The head is found again, so that no register holds dq's address during the sweeps. */
        const Head found = columns < head_columns ? Head(a) : head;
        store_accumulator(found.queries(a.dq, query_start), false, first_column, dq,
                          [&](int) { return a.scale; });
    });
    if (sums_distances) distances.store();
}

constexpr int queries_at_once = 16; /* with 32, the registers would spill */

/* For a block that owns keys: calls visit(scores, stage, first) for each run of queries that weigh
 * this warp's keys. The scores are transposed: a row is a key. `visible` has a bit for each row. */
template <class Visit>
BS_DEVICE_FUNCTION void sweep_queries(const Head &head, Stages &stages, const ParkedOperand &k,
                                      unsigned visible, Visit visit) {
    const bs_attention_arguments &a = head.a;
    const int tile_start = head.tile * BS_TILE, warp_start = tile_start + first_warp_row();
    const auto request = [&](Stage &stage, int query) {
        stage.scored.request(head.queries(a.q, query));
        stage.weighted.request(head.queries(a.dy, query));
        stage.request_bias(head, query, -1);
        const int own = query + thread_in_block();
        if (threadIdx.x >= StreamedTile::rows) return;
        copy_to_shared<16>(&stage.queries[threadIdx.x], terms_of(head, own),
                           own < head.query_count);
    };
    const auto score = [&](const Stage &stage, int first, int query) {
        const bool any_masked_row = query < head.masked_rows;
        if (warp_start >= head.key_count) return;
        if (a.causal && !any_masked_row && query + queries_at_once <= warp_start) return;
        if (variant.windowed && query - (warp_start + warp_rows - 1) >= a.window) return;
        Accumulator<queries_at_once> scores =
            dot_rows<queries_at_once>(k, stage.scored, first, a.head_size);
        add_bias(scores, a, stage, first);
        apply_cap(scores, a);
        if (visible != all_lanes || any_masked_row || query + queries_at_once > head.query_count ||
            (a.causal && query < warp_start + warp_rows - 1) ||
            (variant.windowed && query + queries_at_once - 1 - warp_start >= a.window)) {
            mask_scores(scores, [&](int row) {
                const int end = variant.windowed ? head.window_end(tile_start + own_row(row) + 1)
                                                 : head.query_count;
                const unsigned present = low_bits(end - query);
                const unsigned earlier = a.causal ? low_bits(tile_start + own_row(row) - query) : 0;
                return Pairs{visible >> own_row(row) % warp_rows & 1 ? present & ~earlier : 0,
                             present & low_bits(head.masked_rows - query)};
            });
        }
        visit(scores, stage, first);
    };
    const int end = variant.windowed ? head.window_end(tile_start + BS_TILE) : head.query_count;
    sweep<queries_at_once>(stages, head.first_meeting(tile_start), end, request, score);
}

/* dk and dv for a tile of keys, from the block's query heads. */
BS_KERNEL(BS_TENSOR_BLOCK, tensor_blocks)
bs_tensor_attention_backward_keys(const bs_attention_arguments a) {
    constexpr int columns = head_columns < 256 ? head_columns : 64;
    __shared__ Stages stages;
    const Head first_head(a);
    const int key_start = first_head.tile * BS_TILE;
    if (key_start >= first_head.key_count) return;
    const ParkedOperand k(load_operand(first_head.keys(a.k, key_start)));
    const Operand v = load_operand(first_head.keys(a.v, key_start));
    /* Rows beyond the end are never stored, so they may as well be visible. */
    const int lane_key = key_start + first_warp_row() + lane_in_warp() % warp_rows;
    const unsigned visible = __ballot_sync(
        all_lanes, lane_key >= first_head.key_count || a.visible[first_head.first_key + lane_key]);

    for_each_run<columns>(a, [&](int first_column) {
        Accumulator<columns> dk = {}, dv = {};
        const auto add = [&](Accumulator<queries_at_once> &weights, const Stage &stage, int first) {
            Accumulator<queries_at_once> d_scores =
                dot_rows<queries_at_once>(v, stage.weighted, first, a.head_size);
            differentiate(
                weights, d_scores, a,
                [&](int, int column) { return stage.queries[first + column_in_square() + column]; },
                [&](int row, int) { return key_start + own_row(row); });
            add_weighted_rows(dv, weights, stage.weighted, first, first_column, a.head_size);
            add_weighted_rows(dk, d_scores, stage.scored, first, first_column, a.head_size);
        };
#pragma unroll 1
        for (Head head = first_head; head.index < first_head.index + a.block_heads; head.index++)
            sweep_queries(head, stages, k, visible, add);
        /* The head is found again, so that no register holds these addresses during the sweeps. */
        const Head head(a);
        const bool full_precision = a.dk.type == BS_KERNEL_FLOAT32;
        store_accumulator(head.key_gradients(a.dk), full_precision, first_column, dk,
                          [&](int) { return a.scale; });
        store_accumulator(head.key_gradients(a.dv), full_precision, first_column, dv,
                          [&](int) { return a.dropout.scale; });
    });
}
