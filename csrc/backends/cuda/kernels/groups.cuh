/* Reading and writing rows of any float type, a group of neighbouring elements at a time.
 *
 * The type is tested at run time, once for each group, so one kernel serves every combination. A
 * kernel's body is a generic lambda that takes a Place. It is compiled twice: for whole groups,
 * which move in accesses of up to 16 bytes, and for single elements, which serve the ends of rows
 * and operands that are not aligned. */
#ifndef BS_BACKENDS_CUDA_KERNELS_GROUPS_CUH
#define BS_BACKENDS_CUDA_KERNELS_GROUPS_CUH

#include "backends/cuda/kernels/common.cuh"

template <int n> struct Group {
    float at[n];
};

/* Where a group of n elements starts. */
template <int n> struct Place {
    static constexpr int size = n;
    long long row, column;

    BS_DEVICE_FUNCTION Place in_row(long long other) const {
        return {other, column};
    }

    /* The group whose elements are element(0), element(1) and so on. */
    template <class Element> BS_DEVICE_FUNCTION Group<n> make(Element element) const {
        Group<n> group;
#pragma unroll
        for (int i = 0; i < n; i++) group.at[i] = element(i);
        return group;
    }

    template <class Visit> BS_DEVICE_FUNCTION void each(Visit visit) const {
#pragma unroll
        for (int i = 0; i < n; i++) visit(i);
    }
};

template <int n> struct alignas(n < 4 ? 4 * n : 16) Words {
    unsigned at[n];
};

/* A group as it was in memory. A thread stalls only when it first uses what it has loaded, so
 * fetching all the operands before converting any keeps their loads in flight together. */
template <int n> struct Fetched {
    Words<n> words;
    int type;
};

/* A float32 vector, which is the same in every row. */
BS_DEVICE_FUNCTION bs_rows repeated(const float *vector) {
    return {const_cast<float *>(vector), 0, BS_KERNEL_FLOAT32};
}

/* Tells the compiler that a matrix is float32, which spares the code for the other types. */
BS_DEVICE_FUNCTION bs_rows as_float32(const bs_rows &matrix) {
    return {matrix.data, matrix.stride, BS_KERNEL_FLOAT32};
}

BS_DEVICE_FUNCTION bs_rows present_if(bool present, const bs_rows &matrix) {
    return {present ? matrix.data : nullptr, matrix.stride, matrix.type};
}

template <class Element, int n>
BS_DEVICE_FUNCTION Element *address_of(const bs_rows &matrix, Place<n> place) {
    return static_cast<Element *>(matrix.data) + place.row * matrix.stride + place.column;
}

/* An absent matrix reads as zeros. */
template <int n> BS_DEVICE_FUNCTION Fetched<n> fetch(const bs_rows &matrix, Place<n> place) {
    Fetched<n> fetched = {{}, matrix.type};
    if (!matrix.data) return fetched;
    if (matrix.type == BS_KERNEL_FLOAT32) {
        fetched.words = *reinterpret_cast<const Words<n> *>(address_of<float>(matrix, place));
    } else if constexpr (n == 1) {
        fetched.words.at[0] = *address_of<unsigned short>(matrix, place);
    } else {
        const Words<n / 2> pairs =
            *reinterpret_cast<const Words<n / 2> *>(address_of<unsigned short>(matrix, place));
#pragma unroll
        for (int i = 0; i < n / 2; i++) fetched.words.at[i] = pairs.at[i];
    }
    return fetched;
}

template <int n> BS_DEVICE_FUNCTION Group<n> to_float32(const Fetched<n> &fetched) {
    const Place<n> all = {};
    const unsigned (&words)[n] = fetched.words.at;
    if (fetched.type == BS_KERNEL_FLOAT32) {
        return all.make([&](int i) { return __uint_as_float(words[i]); });
    }
    if (fetched.type == BS_KERNEL_FLOAT16) {
        return all.make([&](int i) {
            return from_float16(static_cast<unsigned short>(words[i / 2] >> i % 2 * 16));
        });
    }
    return all.make([&](int i) {
        return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000U : words[i / 2] << 16);
    });
}

template <int n> BS_DEVICE_FUNCTION Group<n> load(const bs_rows &matrix, Place<n> place) {
    return to_float32(fetch(matrix, place));
}

BS_DEVICE_FUNCTION float load_one(const bs_rows &matrix, long long row, long long column) {
    return load(matrix, Place<1>{row, column}).at[0];
}

BS_DEVICE_FUNCTION unsigned pack_half_pair(int type, float low, float high) {
    return type == BS_KERNEL_FLOAT16 ? to_float16_pair(low, high) : to_bfloat16_pair(low, high);
}

/* Storing to an absent matrix does nothing. */
template <int n>
BS_DEVICE_FUNCTION void store(const bs_rows &matrix, Place<n> place, const Group<n> &group) {
    if (!matrix.data) return;
    if (matrix.type == BS_KERNEL_FLOAT32) {
        Words<n> words;
        place.each([&](int i) { words.at[i] = __float_as_uint(group.at[i]); });
        *reinterpret_cast<Words<n> *>(address_of<float>(matrix, place)) = words;
    } else if constexpr (n == 1) {
        *address_of<unsigned short>(matrix, place) =
            static_cast<unsigned short>(pack_half_pair(matrix.type, group.at[0], 0));
    } else {
        Words<n / 2> pairs;
#pragma unroll
        for (int i = 0; i < n; i += 2) {
            pairs.at[i / 2] = pack_half_pair(matrix.type, group.at[i], group.at[i + 1]);
        }
        *reinterpret_cast<Words<n / 2> *>(address_of<unsigned short>(matrix, place)) = pairs;
    }
}

BS_DEVICE_FUNCTION void store_one(const bs_rows &matrix, long long row, long long column,
                                  float value) {
    store(matrix, Place<1>{row, column}, {{value}});
}

template <int n>
BS_DEVICE_FUNCTION Group<n> dropped(const Group<n> &x, const RowMask &mask, Place<n> place) {
    if (mask.dropout.threshold == 0) return x;
    return place.make([&](int i) { return x.at[i] * mask.factor(place.column + i); });
}

/* The addend may be absent. */
template <int n>
BS_DEVICE_FUNCTION Group<n> dropout_add(const bs_rows &x, const bs_rows &addend,
                                        const RowMask &mask, Place<n> place) {
    const auto stored_addend = fetch(addend, place);
    auto sum = dropped(load(x, place), mask, place);
    if (addend.data) {
        const auto more = to_float32(stored_addend);
        place.each([&](int i) { sum.at[i] += more.at[i]; });
    }
    return sum;
}

/* Columns [first, end) of a row. `first` is a multiple of every size of group. */
struct Stretch {
    long long row, first, end;
    bool aligned;

    /* Calls visit(place) for this thread's part, when `threads` threads take turns. */
    template <int n, class Visit>
    BS_DEVICE_FUNCTION void share(int thread, int threads, Visit visit) const {
        const long long singles = aligned ? end & -n : first;
        const int step = threads * n, own = thread * n;
#pragma unroll 1
        for (long long column = first + own; column < singles; column += step) {
            visit(Place<n>{row, column});
        }
#pragma unroll 1
        for (long long column = singles + thread; column < end; column += threads) {
            visit(Place<1>{row, column});
        }
    }

    template <int n, class Visit> BS_DEVICE_FUNCTION void by_warp(Visit visit) const {
        share<n>(lane_in_warp(), BS_WARP, visit);
    }

    template <int n, class Visit> BS_DEVICE_FUNCTION void by_block(Visit visit) const {
        share<n>(thread_in_block(), static_cast<int>(blockDim.x), visit);
    }
};

BS_DEVICE_FUNCTION Stretch whole_row(const bs_extent &extent, long long row) {
    return {row, 0, extent.width, extent.aligned != 0};
}

/* Cuts rows into spans, and calls visit(stretch) for each in every lane of one warp. */
template <class Visit> BS_DEVICE_FUNCTION void for_each_span(const bs_extent &extent, Visit visit) {
    for_each_by_warp(extent.rows * extent.spans, [&](long long item) {
        const long long row = item / extent.spans;
        const long long first = (item - row * extent.spans) * extent.span;
        visit(Stretch{row, first, lesser(first + extent.span, extent.width), extent.aligned != 0});
    });
}

/* Calls visit(place) so that the grid covers every element once. */
template <int n, class Visit>
BS_DEVICE_FUNCTION void for_each_place(const bs_extent &extent, Visit visit) {
    for_each_span(extent, [&](const Stretch &span) { span.by_warp<n>(visit); });
}

#endif
