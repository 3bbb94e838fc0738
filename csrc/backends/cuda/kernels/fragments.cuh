/* Products on tensor cores, from which attention in 16 bits is built.
 *
 * A block *owns* BS_TILE tokens of one side, queries or keys, and each of its warps keeps 16 of
 * them in registers as rows. The *other* side streams through shared memory. Matrices in registers
 * are laid out as the instruction wants them: of every 8 × 8 square, lane 4 r + c has elements
 * (r, 2 c) and (r, 2 c + 1). So a lane has a part of two rows, 8 apart. */
#ifndef BS_BACKENDS_CUDA_KERNELS_FRAGMENTS_CUH
#define BS_BACKENDS_CUDA_KERNELS_FRAGMENTS_CUH

#include "backends/cuda/kernels/tiles.cuh"

constexpr int warp_rows = 16, row_lanes = 4;
static_assert(BS_TENSOR_BLOCK / BS_WARP * warp_rows == BS_TILE, "a block covers a tile");

BS_DEVICE_FUNCTION int row_in_square() {
    return static_cast<int>(threadIdx.x % BS_WARP / row_lanes);
}

BS_DEVICE_FUNCTION int column_in_square() {
    return static_cast<int>(threadIdx.x % row_lanes * 2);
}

BS_DEVICE_FUNCTION int first_warp_row() {
    return static_cast<int>(threadIdx.x / BS_WARP * warp_rows);
}

/* This lane's row of the tile. `half` is 0 or 1. */
BS_DEVICE_FUNCTION int own_row(int half) {
    return first_warp_row() + 8 * half + row_in_square();
}

/* Calls visit(0) and visit(1). */
template <class Visit> BS_DEVICE_FUNCTION void for_each_half(Visit visit) {
    Place<2>{}.each(visit);
}

/* A warp's rows, in float32. */
template <int columns> struct Sums {
    float at[columns / 8][4];

    /* `column` is even or odd, plus a multiple of 8: column_in_square() is still to be added. */
    BS_DEVICE_FUNCTION float &operator()(int half, int column) {
        return at[column / 8][2 * half + column % 2];
    }

    /* Calls visit(half, column) for each of this lane's elements. */
    template <class Visit> static BS_DEVICE_FUNCTION void each(Visit visit) {
#pragma unroll
        for (int i = 0; i < columns / 2; i++) visit(i / 2 % 2, i / 4 * 8 + i % 2);
    }
};

/* A warp's rows, in pairs of 16 bits. */
template <int columns> struct Factor {
    unsigned at[columns / 16][4];
};

/* Beyond the slice's edges it holds zeros. */
template <int columns> BS_DEVICE_FUNCTION Factor<columns> load_factor(const Slice &slice) {
    Factor<columns> factor;
#pragma unroll
    for (int i = 0; i < columns / 4; i++) {
        const Place<2> place = {own_row(i % 2), i / 2 * 8 + column_in_square()};
        const bool exists = place.row < slice.rows && i / 2 * 8 < slice.width;
        factor.at[i / 4][i % 4] =
            exists ? *reinterpret_cast<unsigned *>(address_of<short>(slice.matrix, place)) : 0;
    }
    return factor;
}

/* out = the sums, with each of the lane's rows times its factor. */
template <int columns>
BS_DEVICE_FUNCTION void store_sums(const Slice &out, Sums<columns> &sums, Group<2> factors) {
#pragma unroll
    for (int i = 0; i < columns / 4; i++) {
        const int half = i % 2, column = i / 2 * 8;
        const Place<2> place = {own_row(half), column + column_in_square()};
        const unsigned pair = narrow_pair(out.matrix.type, sums(half, column) * factors.at[half],
                                          sums(half, column + 1) * factors.at[half]);
        if (place.row >= out.rows || column >= out.width) continue;
        *reinterpret_cast<unsigned *>(address_of<short>(out.matrix, place)) = pair;
    }
}

/* One step of the other side. The padding puts eight rows in different banks. */
template <int size> struct alignas(16) Streamed {
    static constexpr int rows = BS_TILE * 64 / size;
    unsigned short at[rows][size + 8];

    /* The whole block starts to fill it, with zeros beyond the slice's edges. */
    BS_DEVICE_FUNCTION void request(const Slice &slice) {
        constexpr unsigned row_parts = size / BS_WIDE_GROUP;
        constexpr int rows_at_once = BS_TENSOR_BLOCK / row_parts;
        const int own = static_cast<int>(threadIdx.x / row_parts);
        const int column = static_cast<int>(threadIdx.x % row_parts * BS_WIDE_GROUP);
        const int present = column < slice.width ? slice.rows - own : 0;
        const short *from = address_of<short>(slice.matrix, Place<1>{own, column});
#pragma unroll
        for (int row = 0; row < rows; row += rows_at_once) {
            start_copy<16>(&at[own + row][column], from, row < present);
            from += rows_at_once * slice.matrix.stride;
        }
    }
};

template <bool value> struct Constant {
    static constexpr bool is = value;
};

/* Only the products are compiled once for each type; the code between them is shared. */
template <class Visit> BS_DEVICE_FUNCTION void with_type(int type, Visit visit) {
    if (type == BS_KERNEL_FLOAT16) {
        visit(Constant<true>());
    } else {
        visit(Constant<false>());
    }
}

/* own otherᵀ, for `columns` of the other's rows from `first` on. */
template <int columns, int size>
BS_DEVICE_FUNCTION Sums<columns> dot_rows(const Factor<size> &own, const Streamed<size> &other,
                                          int first, int type) {
    const unsigned lane = threadIdx.x % BS_WARP;
    const unsigned row = first + lane % 8 + lane / 16 * 8, column = lane & 8;
    Sums<columns> sums = {};
    with_type(type, [&](auto float16) {
#pragma unroll
        for (int i = 0; i < size / 16 * (columns / 16); i++) {
            const int k = i / (columns / 16), n = i % (columns / 16);
            unsigned b[4];
            load_squares<false>(b, &other.at[row + 16 * n][column + 16 * k]);
            multiply_add<decltype(float16)::is>(sums.at[2 * n], own.at[k], b[0], b[1]);
            multiply_add<decltype(float16)::is>(sums.at[2 * n + 1], own.at[k], b[2], b[3]);
        }
    });
    return sums;
}

/* sums += weights other, for the same rows. The weights are rounded to 16 bits. */
template <int columns, int size>
BS_DEVICE_FUNCTION void add_weighted_rows(Sums<size> &sums, Sums<columns> &weights,
                                          const Streamed<size> &other, int first, int type) {
    const unsigned lane = threadIdx.x % BS_WARP;
    const unsigned row = first + lane % 16, column = lane / 16 * 8;
    with_type(type, [&](auto float16) {
        constexpr bool is_float16 = decltype(float16)::is;
#pragma unroll
        for (int k = 0; k < columns / 16; k++) {
            unsigned a[4];
            Place<4>{}.each([&](int i) {
                const int half = i % 2, pair = 16 * k + i / 2 * 8;
                a[i] = narrow_pair(is_float16 ? BS_KERNEL_FLOAT16 : BS_KERNEL_BFLOAT16,
                                   weights(half, pair), weights(half, pair + 1));
            });
#pragma unroll
            for (int n = 0; n < size / 16; n++) {
                unsigned b[4];
                load_squares<true>(b, &other.at[row + 16 * k][column + 16 * n]);
                multiply_add<is_float16>(sums.at[2 * n], a, b[0], b[1]);
                multiply_add<is_float16>(sums.at[2 * n + 1], a, b[2], b[3]);
            }
        }
    });
}

#endif
