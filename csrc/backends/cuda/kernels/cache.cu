/* The key/value cache: storing rows, and one query's attention to the rows of its sequence. */
#include "backends/cuda/kernels/groups.cuh"

BS_KERNEL(BS_BLOCK) bs_cache_write(const bs_embed_arguments a) {
    for_each_place<BS_WIDE_GROUP>(a.extent, [&](auto place) {
        const int entry = item_of(a.ids, place.row);
        if (entry >= 0) store(a.indexed, place.in_row(entry), load(a.tokens, place));
    });
}

/* The one head of one sequence that a block takes. */
struct CachedHead {
    const bs_cached_attention_arguments &a;
    int sequence, index, first_key, keys;
    long long q_column, k_column;
    float *scores;
    int begin = 0, end; /* the keys that the block weighs */

    /* `number` indexes the heads of all the sequences together. */
    BS_DEVICE_FUNCTION CachedHead(const bs_cached_attention_arguments &arguments, unsigned number)
        : a(arguments), sequence(static_cast<int>(number) / a.heads),
          index(static_cast<int>(number) % a.heads), first_key(a.key_offsets[sequence]),
          keys(a.key_offsets[sequence + 1] - first_key),
          q_column(static_cast<long long>(index) * a.head_size),
          k_column(static_cast<long long>(index / a.group) * a.head_size),
          scores(a.scores + static_cast<long long>(first_key) * a.heads +
                 static_cast<long long>(index) * keys),
          end(keys) {}

    /* A split's partial result. A sequence's last split may be short, so each earlier sequence
     * shifts the slot by one. */
    BS_DEVICE_FUNCTION float *part(int split) const {
        const long long slot = static_cast<long long>(first_key / BS_SPLIT_KEYS) + sequence + split;
        return a.parts + (slot * a.heads + index) * (a.head_size + 2);
    }

    /* A key's row of the cache; -1 if it is masked or past the end. */
    BS_DEVICE_FUNCTION int row_of_key(int key) const {
        if (key >= end) return -1;
        const int row = item_of(a.places, first_key + key);
        return a.visible[first_key + key] ? row : -1;
    }

    /* Zeros for row -1, and beyond the head's last column. */
    template <int n>
    BS_DEVICE_FUNCTION Fetched<n> fetch_part(const bs_rows &matrix, int row, long long start,
                                             int column) const {
        if (row < 0 || column >= a.head_size) return {{}, matrix.type};
        return fetch(matrix, Place<n>{row, start + column});
    }
};

/* The kernel is bound by memory latency, so a thread loads this many groups at once. */
constexpr int cache_batch = 4;

template <int n> BS_DEVICE_FUNCTION float score_key(const CachedHead &head, int key) {
    const bs_cached_attention_arguments &a = head.a;
    const int row = head.row_of_key(key);
    if (row < 0) return minus_infinity();
    const int entry = key + 1 - head.keys + a.radius;
    const float bias =
        a.bias.data ? row_of(a.bias, item_of(a.buckets, entry < 0 ? 0 : entry))[head.index] : 0;
    float product = 0;
    for (int first = 0; first < a.head_size; first += cache_batch * n) {
        Fetched<n> qs[cache_batch], ks[cache_batch];
#pragma unroll
        for (int i = 0; i < cache_batch; i++) {
            qs[i] = head.fetch_part<n>(a.q, head.sequence, head.q_column, first + i * n);
            ks[i] = head.fetch_part<n>(a.cache, row, head.k_column, first + i * n);
        }
#pragma unroll
        for (int i = 0; i < cache_batch; i++) {
            const Group<n> q = to_float32(qs[i]), k = to_float32(ks[i]);
            Place<n>{}.each([&](int j) { product += q.at[j] * k.at[j]; });
        }
    }
    return a.scale * product + bias;
}

/* A lane group of `group_lanes` neighbours takes the columns of one key, and the lane groups split
 * the keys. */
constexpr int group_lanes = 8, lane_groups = BS_BLOCK / group_lanes;

template <int n> BS_DEVICE_FUNCTION Group<n> mix_values(const CachedHead &head, int column) {
    const bs_cached_attention_arguments &a = head.a;
    Group<n> mixed = {};
    for (int first = head.begin + thread_in_block() / group_lanes; first < head.end;
         first += cache_batch * lane_groups) {
        int rows[cache_batch];
        float weights[cache_batch];
        Fetched<n> vs[cache_batch];
#pragma unroll
        for (int i = 0; i < cache_batch; i++) rows[i] = head.row_of_key(first + i * lane_groups);
#pragma unroll
        for (int i = 0; i < cache_batch; i++) {
            weights[i] = rows[i] < 0 ? 0 : head.scores[first + i * lane_groups];
            vs[i] = head.fetch_part<n>(a.cache, rows[i], a.values + head.k_column, column);
        }
#pragma unroll
        for (int i = 0; i < cache_batch; i++) {
            const Group<n> v = to_float32(vs[i]);
            Place<n>{}.each([&](int j) { mixed.at[j] += weights[i] * v.at[j]; });
        }
    }
    return mixed;
}

using LaneGroupSums = float[lane_groups][group_lanes * BS_WIDE_GROUP];

/* The statistics of a softmax whose weights are exp(score - largest). */
struct Weighing {
    float largest, total;
};

/* Caps this thread's scores, and returns the largest. */
BS_DEVICE_FUNCTION float cap_scores(const CachedHead &head) {
    float largest = minus_infinity();
#pragma unroll 1
    for (int key = head.begin + thread_in_block(); key < head.end; key += BS_BLOCK) {
        if (head.row_of_key(key) < 0) continue;
        float &score = head.scores[key];
        score = head.a.cap * tanhf(score / head.a.cap);
        largest = fmaxf(largest, score);
    }
    return largest;
}

/* Leaves the weights of the block's keys in `scores`. */
template <int n> BS_DEVICE_FUNCTION Weighing weigh_keys(const CachedHead &head, float *by_warp) {
    float largest = minus_infinity();
    for (int key = head.begin + thread_in_block(); key < head.end; key += BS_BLOCK) {
        const float score = head.scores[key] = score_key<n>(head, key);
        largest = fmaxf(largest, score);
    }
    if (head.a.cap > 0) largest = cap_scores(head);
    largest = reduce_block(largest, Larger(), by_warp);

    /* Every key of a split may be masked, and -inf minus -inf would be NaN. */
    const float origin = largest == minus_infinity() ? 0.0F : largest;
    float total = 0;
    for (int key = head.begin + thread_in_block(); key < head.end; key += BS_BLOCK) {
        total += head.scores[key] = expf(head.scores[key] - origin);
    }
    return {largest, reduce_block(total, Add(), by_warp)};
}

/* Calls take(column, the weighted sum of its values) in one thread for each column of the head. */
template <int n, class Take>
BS_DEVICE_FUNCTION void sum_values(const CachedHead &head, LaneGroupSums &sums, Take take) {
    const int thread = thread_in_block(), own = thread % group_lanes * n;
    for (int first = 0; first < head.a.head_size; first += group_lanes * n) {
        const Group<n> mixed = mix_values<n>(head, first + own);
        Place<n>{}.each([&](int j) { sums[thread / group_lanes][own + j] = mixed.at[j]; });
        __syncthreads();
        if (thread < group_lanes * n && first + thread < head.a.head_size) {
            float sum = 0;
            for (const auto &of_group : sums) sum += of_group[thread];
            take(first + thread, sum);
        }
        __syncthreads();
    }
}

template <int n>
BS_DEVICE_FUNCTION void cached_attention(const CachedHead &head, float *by_warp,
                                         LaneGroupSums &sums) {
    const float total = weigh_keys<n>(head, by_warp).total;
    sum_values<n>(head, sums, [&](int column, float sum) {
        store_one(head.a.y, head.sequence, head.q_column + column, sum / total);
    });
}

BS_KERNEL(BS_BLOCK) bs_cached_attention(const bs_cached_attention_arguments a) {
    __shared__ float by_warp[BS_BLOCK_WARPS];
    __shared__ LaneGroupSums sums;
    if (a.aligned) {
        cached_attention<BS_WIDE_GROUP>(CachedHead(a, blockIdx.x), by_warp, sums);
    } else {
        cached_attention<1>(CachedHead(a, blockIdx.x), by_warp, sums);
    }
}

/* A few heads with many keys would leave most of a GPU idle, so here a block takes one split of a
 * head's keys. The operands are aligned. */
BS_KERNEL(BS_BLOCK) bs_split_attention(const bs_cached_attention_arguments a) {
    __shared__ float by_warp[BS_BLOCK_WARPS];
    __shared__ LaneGroupSums sums;
    CachedHead head(a, blockIdx.x / a.splits);
    const int split = static_cast<int>(blockIdx.x) % a.splits;
    head.begin = split * BS_SPLIT_KEYS;
    head.end = lesser(head.begin + BS_SPLIT_KEYS, head.keys);
    if (head.begin >= head.keys) return;

    float *part = head.part(split);
    const Weighing weighing = weigh_keys<BS_WIDE_GROUP>(head, by_warp);
    sum_values<BS_WIDE_GROUP>(head, sums, [&](int column, float sum) { part[column] = sum; });
    if (thread_in_block() != 0) return;
    part[a.head_size] = weighing.largest;
    part[a.head_size + 1] = weighing.total;
}

/* Adds up a head's splits, in the order of their keys. A block has any number of threads. */
BS_KERNEL(BS_BLOCK) bs_split_attention_merge(const bs_cached_attention_arguments a) {
    const CachedHead head(a, blockIdx.x);
    const int splits = (head.keys + BS_SPLIT_KEYS - 1) / BS_SPLIT_KEYS;
    float largest = minus_infinity();
    for (int split = 0; split < splits; split++)
        largest = fmaxf(largest, head.part(split)[a.head_size]);
    for (int column = thread_in_block(); column < a.head_size;
         column += static_cast<int>(blockDim.x)) {
        float sum = 0, total = 0;
        for (int split = 0; split < splits; split++) {
            const float *part = head.part(split);
            const float shrink = expf(part[a.head_size] - largest);
            sum += shrink * part[column];
            total += shrink * part[a.head_size + 1];
        }
        store_one(a.y, head.sequence, head.q_column + column, sum / total);
    }
}
