/* Rotary position embedding, which is also its own gradient. A block takes a row: it finds each
 * sine once, and its threads then split all the heads. */
#include "backends/cuda/kernels/groups.cuh"

/* The angles of consecutive pairs of a head, times the scale, in shared memory. */
struct Angles {
    static constexpr int most = 128;
    float sines[most], cosines[most];
};

struct RotaryRow {
    const bs_rotary_arguments &a;
    long long row, cache_row; /* a negative row of the cache stores nothing */

    template <int n> BS_DEVICE_FUNCTION void put(long long column, const Group<n> &group) const {
        store(a.y, Place<n>{row, column}, group);
        if (column < a.first_cached || cache_row < 0) return;
        store(a.cache, Place<n>{cache_row, column - a.first_cached}, group);
    }

    /* Copies the elements that follow the rotated pairs in each head. */
    template <int n> BS_DEVICE_FUNCTION void copy_unrotated() const {
        const unsigned groups = static_cast<unsigned>(a.head_size - 2 * a.pairs) / n;
        for (unsigned item = threadIdx.x; item < a.heads * groups; item += blockDim.x) {
            const unsigned own = item % groups * n;
            const long long column = a.head_size * (item / groups) + 2 * a.pairs + own;
            put(column, load(a.x, Place<n>{row, column}));
        }
    }

    template <int n>
    BS_DEVICE_FUNCTION void rotate(const Angles &angles, long long first, int count) const {
        const Place<n> all = {};
        const unsigned groups = count / n;
        for (unsigned item = threadIdx.x; item < a.heads * groups; item += blockDim.x) {
            const unsigned pair = item % groups * n;
            const long long column = a.head_size * (item / groups) + first + pair;
            const Fetched<n> stored = fetch(a.x, Place<n>{row, column});
            const Group<n> right = load(a.x, Place<n>{row, column + a.pairs}),
                           left = to_float32(stored);
            const float *sines = &angles.sines[pair], *cosines = &angles.cosines[pair];
            put(column,
                all.make([&](int i) { return left.at[i] * cosines[i] - right.at[i] * sines[i]; }));
            put(column + a.pairs,
                all.make([&](int i) { return right.at[i] * cosines[i] + left.at[i] * sines[i]; }));
        }
    }
};

/* sincosf reduces any angle exactly; the hardware's own sine is far off at the angles of a long
 * sequence. */
BS_DEVICE_FUNCTION void find_angles(Angles &angles, const bs_rotary_arguments &a, long long row,
                                    long long first, int count) {
    const float position = static_cast<float>(item_of(a.positions, row));
    for (int i = thread_in_block(); i < count; i += static_cast<int>(blockDim.x)) {
        float sine, cosine;
        sincosf(position * *row_of(a.frequencies, first + i), &sine, &cosine);
        angles.sines[i] = a.scale * (a.inverse ? -sine : sine);
        angles.cosines[i] = a.scale * cosine;
    }
}

BS_KERNEL(BS_LARGEST_BLOCK) bs_rotary(const bs_rotary_arguments a) {
    __shared__ Angles angles;
    for (long long index = blockIdx.x; index < a.extent.rows; index += gridDim.x) {
        const RotaryRow row = {a, index, a.cache.data ? item_of(a.places, index) : 0};
        const Stretch rest = {index, a.head_size * a.heads, a.extent.width, a.extent.aligned != 0};
        rest.by_block<BS_WIDE_GROUP>([&](auto place) { row.put(place.column, load(a.x, place)); });
        if (a.extent.aligned) {
            row.copy_unrotated<BS_WIDE_GROUP>();
        } else {
            row.copy_unrotated<1>();
        }

        for (long long first = 0; first < a.pairs; first += Angles::most) {
            const int count = static_cast<int>(lesser<long long>(Angles::most, a.pairs - first));
            find_angles(angles, a, index, first, count);
            __syncthreads();
            if (a.extent.aligned) {
                row.rotate<BS_WIDE_GROUP>(angles, first, count);
            } else {
                row.rotate<1>(angles, first, count);
            }
            __syncthreads();
        }
    }
}
