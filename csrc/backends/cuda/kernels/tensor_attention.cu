/* Attention in 16 bits, forward: attention.cu's running softmax, on tensor cores. */
#include "backends/cuda/kernels/sweep.cuh"

template <int size>
BS_DEVICE_FUNCTION void tensor_attention(const bs_attention_arguments &a,
                                         Stage<size> (&stages)[2]) {
    const Head head = head_with_last_tile_first(a);
    const int query_start = head.tile * BS_TILE;
    if (query_start >= head.query_count) return;
    const RowMask masks[] = {head.mask(query_start + own_row(0)),
                             head.mask(query_start + own_row(1))};

    Sums<size> y = {};
    float largest[] = {minus_infinity(), minus_infinity()}; /* score, times log2(e) */
    float sum[2] = {}; /* of the weights, over this lane's columns only */
    sweep_keys(head, stages,
               [&](Sums<keys_at_once> &weights, const Stage<size> &stage, int first, int key) {
                   float origin[] = {minus_infinity(), minus_infinity()}, shrink[2];
                   weights.each([&](int half, int column) {
                       origin[half] = fmaxf(origin[half], weights(half, column));
                   });
                   for_each_half([&](int half) {
                       const float now = fmaxf(
                           largest[half], reduce_lanes<row_lanes>(origin[half], Larger()) * log2_e);
                       /* Until a row has met a key, -inf less -inf would be NaN. */
                       origin[half] = now == minus_infinity() ? 0.0F : now;
                       shrink[half] = quick_exp2(largest[half] - origin[half]);
                       largest[half] = now;
                       sum[half] *= shrink[half];
                   });
                   y.each([&](int half, int column) { y(half, column) *= shrink[half]; });
                   weights.each([&](int half, int column) {
                       float &weight = weights(half, column);
                       sum[half] += weight = quick_exp2(weight * log2_e - origin[half]);
                   });
                   if (a.dropout.threshold) {
                       weights.each([&](int half, int column) {
                           if (!masks[half].keeps(key + column_in_square() + column))
                               weights(half, column) = 0;
                       });
                   }
                   add_weighted_rows(y, weights, stage.weighted, first, a.q.type);
               });

    const Group<2> factors = Place<2>{}.make([&](int half) {
        const int query = query_start + own_row(half);
        const float total = reduce_lanes<row_lanes>(sum[half], Add());
        const bool skipped = query < head.skipped_queries;
        if (query < head.query_count && column_in_square() == 0) {
            head.log_sum(query) = skipped ? 0.0F : largest[half] / log2_e + logf(total);
        }
        return skipped ? 0.0F : a.dropout.scale / total;
    });
    store_sums(head.queries(a.y, query_start), y, factors);
}

BS_TENSOR_KERNEL(tensor_attention, 64, 4)
BS_TENSOR_KERNEL(tensor_attention, 128, 2)
