/* The key/value cache: storing rows, and one query's attention to the rows of its sequence. */
#include "backends/cuda/kernels/groups.cuh"

BS_KERNEL(BS_BLOCK) bs_cache_write(const bs_embed_arguments a) {
    for_each_place<BS_WIDE_GROUP>(a.extent, [&](auto place) {
        const int entry = item_of(a.ids, place.row);
        store(a.table, place.in_row(entry), load(a.tokens, place));
    });
}

/* The one head of one sequence that a block takes. */
struct CachedHead {
    const bs_cached_attention_arguments &a;
    int sequence, index, first_key, keys;
    long long q_column, k_column;
    float *scores;

    BS_DEVICE_FUNCTION explicit CachedHead(const bs_cached_attention_arguments &arguments)
        : a(arguments), sequence(static_cast<int>(blockIdx.x) / a.heads),
          index(static_cast<int>(blockIdx.x) % a.heads), first_key(a.key_offsets[sequence]),
          keys(a.key_offsets[sequence + 1] - first_key),
          q_column(static_cast<long long>(index) * a.head_size),
          k_column(static_cast<long long>(index / a.group) * a.head_size),
          scores(a.scores + static_cast<long long>(first_key) * a.heads +
                 static_cast<long long>(index) * keys) {}

    /* A key's row of the cache; -1 if it is hidden or does not exist. */
    BS_DEVICE_FUNCTION int row_of_key(int key) const {
        if (key >= keys) return -1;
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

/* The time goes on waiting for memory, so a thread asks for this many groups at once. */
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
            const Group<n> q = widen(qs[i]), k = widen(ks[i]);
            Place<n>{}.each([&](int j) { product += q.at[j] * k.at[j]; });
        }
    }
    return a.scale * product + bias;
}

/* Neighbouring lanes take the columns of one key, and such teams share out the keys. */
constexpr int team_lanes = 8, teams = BS_BLOCK / team_lanes;

template <int n> BS_DEVICE_FUNCTION Group<n> mix_values(const CachedHead &head, int column) {
    const bs_cached_attention_arguments &a = head.a;
    Group<n> mixed = {};
    for (int first = thread_in_block() / team_lanes; first < head.keys;
         first += cache_batch * teams) {
        int rows[cache_batch];
        float weights[cache_batch];
        Fetched<n> vs[cache_batch];
#pragma unroll
        for (int i = 0; i < cache_batch; i++) rows[i] = head.row_of_key(first + i * teams);
#pragma unroll
        for (int i = 0; i < cache_batch; i++) {
            weights[i] = rows[i] < 0 ? 0 : head.scores[first + i * teams];
            vs[i] = head.fetch_part<n>(a.cache, rows[i], a.values + head.k_column, column);
        }
#pragma unroll
        for (int i = 0; i < cache_batch; i++) {
            const Group<n> v = widen(vs[i]);
            Place<n>{}.each([&](int j) { mixed.at[j] += weights[i] * v.at[j]; });
        }
    }
    return mixed;
}

using TeamSums = float[teams][team_lanes * BS_WIDE_GROUP];

template <int n>
BS_DEVICE_FUNCTION void cached_attention(const CachedHead &head, float *by_warp, TeamSums &sums) {
    const bs_cached_attention_arguments &a = head.a;
    float largest = minus_infinity();
    for (int key = thread_in_block(); key < head.keys; key += BS_BLOCK) {
        const float score = head.scores[key] = score_key<n>(head, key);
        largest = fmaxf(largest, score);
    }
    largest = reduce_block(largest, Larger(), by_warp);

    float total = 0;
    for (int key = thread_in_block(); key < head.keys; key += BS_BLOCK) {
        total += head.scores[key] = expf(head.scores[key] - largest);
    }
    total = reduce_block(total, Add(), by_warp);

    const int thread = thread_in_block(), own = thread % team_lanes * n;
    for (int first = 0; first < a.head_size; first += team_lanes * n) {
        const Group<n> mixed = mix_values<n>(head, first + own);
        Place<n>{}.each([&](int j) { sums[thread / team_lanes][own + j] = mixed.at[j]; });
        __syncthreads();
        if (thread < team_lanes * n && first + thread < a.head_size) {
            float sum = 0;
            for (const auto &of_team : sums) sum += of_team[thread];
            store_one(a.y, head.sequence, head.q_column + first + thread, sum / total);
        }
        __syncthreads();
    }
}

BS_KERNEL(BS_BLOCK) bs_cached_attention(const bs_cached_attention_arguments a) {
    __shared__ float by_warp[BS_BLOCK_WARPS];
    __shared__ TeamSums sums;
    if (a.aligned) {
        cached_attention<BS_WIDE_GROUP>(CachedHead(a), by_warp, sums);
    } else {
        cached_attention<1>(CachedHead(a), by_warp, sums);
    }
}
