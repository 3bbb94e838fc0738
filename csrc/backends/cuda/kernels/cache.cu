/* The key/value cache: storing rows, and one query's attention to the rows of its sequence. */
#include "backends/cuda/kernels/common.cuh"

BS_KERNEL(BS_BLOCK) bs_cache_write(const bs_embed_arguments a) {
    for_each_span<BS_SPAN>(a.rows, a.width, [&](long long row, long long first, long long end) {
        float *entry = row_of(a.table, item_of(a.ids, row));
        const float *from = row_of(a.tokens, row);
        for (long long column = first; column < end; column += BS_WARP)
            entry[column] = from[column];
    });
}

/* A block takes one head of one sequence. Its warps share out the keys to score, and its threads
 * then share out the columns of the result. */
BS_KERNEL(BS_BLOCK) bs_cached_attention(const bs_cached_attention_arguments a) {
    __shared__ float by_warp[BS_BLOCK_WARPS];
    const int sequence = static_cast<int>(blockIdx.x) / a.heads,
              head = static_cast<int>(blockIdx.x) % a.heads;
    const int first = a.key_offsets[sequence], keys = a.key_offsets[sequence + 1] - first;
    const long long own = static_cast<long long>(head) * a.head_size;
    const long long column = static_cast<long long>(head / a.group) * a.head_size;
    const float *q = row_of(a.q, sequence) + own;
    float *scores =
        a.scores + static_cast<long long>(first) * a.heads + static_cast<long long>(head) * keys;

    float largest = minus_infinity();
    for (int key = warp_in_block(); key < keys; key += BS_BLOCK_WARPS) {
        float score = minus_infinity();
        if (a.visible[first + key]) {
            const float *k = row_of(a.cache, item_of(a.places, first + key)) + column;
            float product = 0;
            for (int i = lane_in_warp(); i < a.head_size; i += BS_WARP) product += q[i] * k[i];
            score = a.scale * reduce_lanes(product, Add());
            const int entry = key + 1 - keys + a.radius;
            if (a.bias.data)
                score += row_of(a.bias, item_of(a.buckets, entry < 0 ? 0 : entry))[head];
        }
        if (lane_in_warp() == 0) scores[key] = score;
        largest = fmaxf(largest, score);
    }
    largest = reduce_block(largest, Larger(), by_warp);

    float sum = 0;
    for (int key = thread_in_block(); key < keys; key += BS_BLOCK) {
        scores[key] = expf(scores[key] - largest);
        sum += scores[key];
    }
    sum = reduce_block(sum, Add(), by_warp);

    for (int i = thread_in_block(); i < a.head_size; i += BS_BLOCK) {
        float mixed = 0;
        for (int key = 0; key < keys; key++) {
            if (!a.visible[first + key]) continue;
            mixed += scores[key] *
                     row_of(a.cache, item_of(a.places, first + key))[a.values + column + i];
        }
        row_of(a.y, sequence)[own + i] = mixed / sum;
    }
}
