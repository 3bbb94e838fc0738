/* Decoding the rows of base/quantized_rows.h, to the same bits as the host does. */
#ifndef BS_BACKENDS_CUDA_KERNELS_QUANTIZED_CUH
#define BS_BACKENDS_CUDA_KERNELS_QUANTIZED_CUH

#include "backends/cuda/kernels/groups.cuh"

/* A 4-bit type's levels, in shared memory. Each has a bank of its own, and lanes that read one word
 * share the read, so a warp's lookups never conflict. */
struct alignas(256) Levels {
    static constexpr int count = 16;
    float at[count];
};

/* The whole block calls it, once. It is a barrier. */
BS_DEVICE_FUNCTION const Levels &share_levels(int type) {
    __shared__ Levels levels;
    if (thread_in_block() == 0) {
        constexpr Levels nf4 = {BS_NF4_LEVELS}, fp4 = {BS_FP4_LEVELS};
#pragma unroll
        for (int i = 0; i < Levels::count; i++)
            levels.at[i] = type == BS_KERNEL_NF4 ? nf4.at[i] : fp4.at[i];
    }
    __syncthreads();
    return levels;
}

/* One of a word's signed bytes. It is put into the last bits of 2^23, because a GPU converts
 * integers at an eighth of the rate at which it adds. */
BS_DEVICE_FUNCTION float signed_byte(unsigned word, int index) {
    const unsigned bits = __byte_perm(word ^ 0x80808080U, 0x4b000000U, 0x7440 + index);
    return __uint_as_float(bits) - (0x1p23F + 128);
}

template <bool int8> BS_DEVICE_FUNCTION float scaled(float level, float scale) {
    return int8 ? level * scale * BS_INT8_STEP : level * scale;
}

/* 32 bytes of a row's codes, and their scale: a block of 4-bit weights, or 32 weights in int8. */
struct Chunk {
    Words<BS_BLOCK_WORDS> codes;
    float scale;

    /* Weights 8 * index to 8 * index + 7, before they are scaled. A 4-bit code becomes a byte
     * offset in two steps, of which the first serves four groups. */
    template <bool int8>
    BS_DEVICE_FUNCTION Group<BS_WIDE_GROUP> unscaled(const Levels &levels, int index) const {
        return Place<BS_WIDE_GROUP>{}.make([&](int i) {
            if constexpr (int8) {
                return signed_byte(codes.at[2 * index + i / 4], i % 4);
            } else {
                const unsigned offsets = index % 2 ? codes.at[i] >> 2 : codes.at[i] << 2;
                return look_up(levels.at, offsets & 0x3c3c3c3cU, index / 2);
            }
        });
    }

    /* The same weights, rounded to the variant's type. */
    template <bool int8> BS_DEVICE_FUNCTION Words<4> pairs(const Levels &levels, int index) const {
        const auto group = unscaled<int8>(levels, index);
        Words<4> packed;
        Place<4>{}.each([&](int i) {
            packed.at[i] = pack_half_pair(variant.type, scaled<int8>(group.at[2 * i], scale),
                                          scaled<int8>(group.at[2 * i + 1], scale));
        });
        return packed;
    }

    /* For 4-bit codes: makes the group at `place` the first, since registers cannot be indexed. */
    BS_DEVICE_FUNCTION Chunk from(unsigned place) const {
        Chunk rest = *this;
        Place<BS_BLOCK_WORDS>{}.each([&](int i) { rest.codes.at[i] >>= bs_code_shift(place); });
        return rest;
    }
};

template <bool int8> constexpr int chunk_weights = int8 ? BS_BLOCK_BYTES : BS_BLOCK_WEIGHTS;

struct QuantizedRow {
    const char *data;
    bs_row_layout layout;
    bool int8;

    BS_DEVICE_FUNCTION QuantizedRow(const bs_rows &matrix, const bs_row_layout &its_layout,
                                    long long row)
        : data(static_cast<const char *>(matrix.data) + row * its_layout.bytes), layout(its_layout),
          int8(matrix.type == BS_KERNEL_INT8) {}

    template <class T> BS_DEVICE_FUNCTION const T &item(long long offset, long long index) const {
        return reinterpret_cast<const T *>(data + offset)[index];
    }

    /* The chunk that has the code at `place`, which is a column plus the row's phase. */
    BS_DEVICE_FUNCTION Chunk fetch_chunk(unsigned place) const {
        const unsigned index = int8 ? place / chunk_weights<true> : place / chunk_weights<false>;
        return {item<Words<BS_BLOCK_WORDS>>(0, index),
                item<float>(layout.scales, int8 ? 0 : index)};
    }

    /* One weight; or eight, if 8 divides both the column and the width. */
    template <int n>
    BS_DEVICE_FUNCTION Group<n> decode(const Levels &levels, unsigned column) const {
        const Place<n> all = {};
        if (int8) {
            const float scale = item<float>(layout.scales, 0);
            const auto codes = item<Words<(n + 3) / 4>>(0, column / (n == 1 ? 4 : n));
            return all.make([&](int i) {
                const int byte = n == 1 ? static_cast<int>(column % 4) : i % 4;
                return scaled<true>(signed_byte(codes.at[i / 4], byte), scale);
            });
        }
        const unsigned place = column + (layout.phase ? item<int>(layout.phase, 0) : 0);
        const float scale = item<float>(layout.scales, place / BS_BLOCK_WEIGHTS);
        const auto codes = item<Words<n>>(0, bs_code_word(place) / n);
        return all.make([&](int i) {
            return scaled<false>(levels.at[codes.at[i] >> bs_code_shift(place) & 15], scale);
        });
    }
};

#endif
