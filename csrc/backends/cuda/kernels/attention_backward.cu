/* Attention, backward. With p the softmax and m the dropout factor of a pair,
 *
 *   d_score = p * (m * dy·v - y·dy)
 *   dq = scale * Σ d_score k        dk = scale * Σ d_score q        dv = Σ p m dy
 *
 * A cap c also multiplies d_score by 1 - (score / c)².
 *
 * dq sums over keys, dk and dv over the queries of every head in their group. Two kernels each
 * rebuild the scores, so that every sum stays in one thread's registers. That costs two more
 * matmuls than atomics would, and gives the same bits every time. */
#include "backends/cuda/kernels/scores.cuh"

/* y·dy of a row of the tile, or 0 beyond its end. The whole warp calls it. */
BS_DEVICE_FUNCTION float row_dot(const Slice &y, const Slice &dy, int row) {
    float sum = 0;
    for (int column = score_column(0); row < y.rows && column < y.width; column += row_threads) {
        sum += load_one(y.matrix, row, column) * load_one(dy.matrix, row, column);
    }
    return reduce_lanes<row_threads>(sum, Add());
}

/* Calls visit(bucket, share) for this thread's part of the block's partial sum of d_bias. */
template <class Visit> BS_DEVICE_FUNCTION void for_each_bucket(const Head &head, Visit visit) {
    for (int bucket = thread_in_block(); bucket < head.a.bucket_count; bucket += BS_BLOCK) {
        visit(bucket, head.bucket_share(bucket));
    }
}

/* Sums a tile of d_score along its diagonals, and then by bucket. It overwrites terms.bias. */
BS_DEVICE_FUNCTION void add_to_buckets(const Head &head, const Tile &d_scores, TileTerms &terms,
                                       int query_start, int key_start) {
    const int rows = lesser<int>(BS_TILE, head.query_count - query_start);
    const int columns = lesser<int>(BS_TILE, head.key_count - key_start);
    const int diagonal = thread_in_block();
    if (diagonal < diagonals) {
        const int first_seeing = head.masked_rows - query_start;
        float sum = 0;
        for (int row = first_seeing > 0 ? first_seeing : 0; row < rows; row++) {
            const int column = row + diagonal - (BS_TILE - 1);
            if (column >= 0 && column < columns) sum += d_scores[row][column];
        }
        terms.bias[diagonal] = sum;
    }
    __syncthreads();
    for_each_bucket(head, [&](int bucket, float &share) {
        float sum = 0;
        for (int i = BS_TILE - rows; i < BS_TILE - 1 + columns; i++) {
            if (terms.bucket[i] == bucket) sum += terms.bias[i];
        }
        share += sum;
    });
    __syncthreads();
}

/* dq, y·dy, and the block's partial sum of d_bias, for a tile of queries. */
BS_DEVICE_FUNCTION void attention_backward_queries(const Head &head, Tiles &tiles,
                                                   TileTerms &terms) {
    const bs_attention_arguments &a = head.a;
    if (a.bucket_partial) for_each_bucket(head, [](int, float &share) { share = 0; });
    const int query_start = head.tile * BS_TILE;
    if (query_start >= head.query_count) return;
    const Slice q = head.queries(a.q, query_start), dy = head.queries(a.dy, query_start);

    float y_dot_dy[patch] = {}, log_sum[patch] = {};
#pragma unroll
    for (int r = 0; r < patch; r++) {
        if (!warp_has_rows(q.rows)) break;
        y_dot_dy[r] = row_dot(head.queries(a.y, query_start), dy, patch_row(r));
        if (patch_row(r) >= q.rows) continue;
        log_sum[r] = head.log_sum(query_start + patch_row(r));
        if (score_column(0) == 0) head.y_dot_dy(query_start + patch_row(r)) = y_dot_dy[r];
    }

    Patch dq[head_chunks] = {};
    const int begin = head.window_start(query_start, BS_TILE);
    for (int key_start = begin; key_start < head.key_count; key_start += BS_TILE) {
        if (!head.tiles_meet(query_start, key_start)) break;
        head.load_terms(terms, query_start, key_start);
        const Slice k = head.keys(a.k, key_start);
        const Patch dots = head.products(tiles, q, k);
        Patch d_scores = multiply_transposed(tiles, dy, head.keys(a.v, key_start));
#pragma unroll
        for (int r = 0; r < patch; r++) {
            if (patch_row(r) >= q.rows) break;
            const int query = query_start + patch_row(r);
            const RowMask mask = head.mask(query);
#pragma unroll
            for (int c = 0; c < patch; c++) {
                const int key = key_start + score_column(c);
                const float p = expf(head.score(dots.at[r][c], terms, query, key) - log_sum[r]);
                d_scores.at[r][c] = p * (mask.factor(key) * d_scores.at[r][c] - y_dot_dy[r]);
            }
        }
        head.differentiate_cap(d_scores, dots);
        add_matmul(dq, tiles, d_scores, q.rows, k);
        if (a.bucket_partial) add_to_buckets(head, tiles.left, terms, query_start, key_start);
    }
    store_tile(head.queries(a.dq, query_start), dq, a.scale);
}

/* Adds one query head's part to dk and dv. Its tiles of scores are transposed: a row is a key. */
BS_DEVICE_FUNCTION void add_to_keys(Patch (&dk)[head_chunks], Patch (&dv)[head_chunks],
                                    const Head &head, Tiles &tiles, TileTerms &terms) {
    const bs_attention_arguments &a = head.a;
    const int key_start = head.tile * BS_TILE;
    const Slice k = head.keys(a.k, key_start), v = head.keys(a.v, key_start);
    const int end = head.window_end(key_start + BS_TILE);
    for (int query_start = head.first_meeting(key_start); query_start < end;
         query_start += BS_TILE) {
        if (!head.tiles_meet(query_start, key_start)) continue;
        head.load_terms(terms, query_start, key_start);
        const Slice q = head.queries(a.q, query_start), dy = head.queries(a.dy, query_start);
        const Patch dots = head.products(tiles, k, q);
        Patch weights = dots, d_scores = multiply_transposed(tiles, v, dy);
#pragma unroll
        for (int c = 0; c < patch; c++) {
            if (!warp_has_rows(k.rows) || score_column(c) >= q.rows) break;
            const int query = query_start + score_column(c);
            const float log_sum = head.log_sum(query), y_dot_dy = head.y_dot_dy(query);
            const RowMask mask = head.mask(query);
#pragma unroll
            for (int r = 0; r < patch; r++) {
                const int key = key_start + patch_row(r);
                const float p = expf(head.score(dots.at[r][c], terms, query, key) - log_sum);
                const float factor = mask.factor(key);
                weights.at[r][c] = p * factor;
                d_scores.at[r][c] = p * (factor * d_scores.at[r][c] - y_dot_dy);
            }
        }
        head.differentiate_cap(d_scores, dots);
        add_matmul(dv, tiles, weights, k.rows, dy);
        add_matmul(dk, tiles, d_scores, k.rows, q);
    }
}

/* dk and dv for a tile of keys. `head` starts as the first of the block's heads. */
BS_DEVICE_FUNCTION void attention_backward_keys(Head head, Tiles &tiles, TileTerms &terms) {
    const bs_attention_arguments &a = head.a;
    const int key_start = head.tile * BS_TILE;
    if (key_start >= head.key_count) return;

    Patch dk[head_chunks] = {}, dv[head_chunks] = {};
    for (const int end = head.index + a.block_heads; head.index < end; head.index++) {
        add_to_keys(dk, dv, head, tiles, terms);
    }
    store_tile(head.key_gradients(a.dk), dk, a.scale);
    store_tile(head.key_gradients(a.dv), dv, 1.0F);
}

BS_ATTENTION_KERNEL(attention_backward_queries, head_chunks == 1 ? 2 : 1)
BS_ATTENTION_KERNEL(attention_backward_keys, head_chunks == 1 ? 2 : 1)
