/* What the grouped GEMMs share: finding the tile of the output that a block computes.
 *
 * Only the GPU knows the offsets, so the host launches as many *row tiles* as any offsets could
 * need. No tile spans two experts. The tiles are numbered expert by expert, and a block whose
 * number is beyond the last has nothing to do. So one CUDA graph serves every routing. */
#ifndef BS_BACKENDS_CUDA_KERNELS_GROUPED_CUH
#define BS_BACKENDS_CUDA_KERNELS_GROUPED_CUH

#include "backends/cuda/kernels/quantized.cuh"

enum class Form : unsigned char { forward, input_gradient, weight_gradient };

/* A factor is stored as [count, depth]; or if it is transposed, as [depth, count]. */
template <Form form> constexpr bool left_is_transposed = form == Form::weight_gradient;
template <Form form> constexpr bool right_is_transposed = form != Form::forward;

/* out [rows, columns] = left [rows, depth] rightᵀ, where right is [columns, depth]. Each matrix
 * starts at the tile's corner, but a quantized one at the start of that row. A block with nothing
 * to do has no rows. */
struct Work {
    bs_rows out, left, right;
    int rows, columns, depth;
    int first_column; /* of the tile, in the whole output */
};

BS_DEVICE_FUNCTION bs_rows from_corner(const bs_rows &matrix, long long row, long long column) {
    const long long bytes = matrix.type == BS_KERNEL_FLOAT32 ? 4 : 2;
    return {static_cast<char *>(matrix.data) + (row * matrix.stride + column) * bytes,
            matrix.stride, matrix.type};
}

BS_DEVICE_FUNCTION bs_rows weight_from_corner(const bs_grouped_arguments &a, long long row,
                                              int column) {
    if (!variant.quantized) return from_corner(a.right, row, column);
    return {static_cast<char *>(a.right.data) + row * a.layout.bytes, a.right.stride, a.right.type};
}

/* An expert's rows from `first` to its last. */
struct ExpertRows {
    int expert, first, count;
};

BS_DEVICE_FUNCTION ExpertRows rows_of(const bs_grouped_arguments &a, int expert) {
    const int first = item_of(a.offsets, expert);
    return {expert, first, item_of(a.offsets, expert + 1) - first};
}

/* The whole warp calls it. Each lane counts the tiles of a range of experts, and the lane whose
 * range has the tile then finds it there. A tile beyond the last has no rows. */
template <int tile_rows>
BS_DEVICE_FUNCTION ExpertRows find_row_tile(const bs_grouped_arguments &a, int tile) {
    const auto tiles_of = [&](int e) { return (rows_of(a, e).count + tile_rows - 1) / tile_rows; };
    const int share = (a.experts + BS_WARP - 1) / BS_WARP;
    int expert = lane_in_warp() * share, own = 0;
#pragma unroll 4
    for (int e = expert; e < lesser(expert + share, a.experts); e++) own += tiles_of(e);
    tile -= running_sum(own) - own;

    const bool found = 0 <= tile && tile < own;
    for (; found && tile >= tiles_of(expert); expert++) tile -= tiles_of(expert);
    const int finder = __ffs(static_cast<int>(__ballot_sync(all_lanes, found))) - 1;
    if (finder < 0) return {};
    const ExpertRows all = rows_of(a, __shfl_sync(all_lanes, expert, finder));
    const int skipped = __shfl_sync(all_lanes, tile, finder) * tile_rows;
    return {all.expert, all.first + skipped, all.count - skipped};
}

/* The whole block calls it. Blocks that run together take a few row tiles across many columns, so
 * that they find most of both factors in the L2 cache. */
template <Form form, int tile_rows, int tile_columns>
BS_DEVICE_FUNCTION Work find_work(const bs_grouped_arguments &a) {
    constexpr unsigned together = 8;
    const int width = form == Form::forward ? a.outer : a.inner;
    const unsigned column_tiles = (width + tile_columns - 1) / tile_columns;
    const unsigned first_tile = blockIdx.x / (together * column_tiles) * together;
    const unsigned tiles = lesser(together, a.row_tiles - first_tile);
    const unsigned block = blockIdx.x - first_tile * column_tiles;
    const int tile = static_cast<int>(first_tile + block % tiles);
    const int column = static_cast<int>(block / tiles) * tile_columns;
    const int columns = lesser(tile_columns, width - column);

    if constexpr (form == Form::weight_gradient) {
        const int expert_tiles = (a.outer + tile_rows - 1) / tile_rows;
        const int row = tile % expert_tiles * tile_rows;
        const ExpertRows own = rows_of(a, tile / expert_tiles);
        return {from_corner(a.out, 1LL * own.expert * a.outer + row, column),
                from_corner(a.left, own.first, row),
                from_corner(a.right, own.first, column),
                a.adds && own.count == 0 ? 0 : lesser(tile_rows, a.outer - row),
                columns,
                own.count,
                column};
    } else {
        const ExpertRows own = find_row_tile<tile_rows>(a, tile);
        const long long weight_row = 1LL * own.expert * a.outer;
        return {from_corner(a.out, own.first, column),
                from_corner(a.left, own.first, 0),
                form == Form::forward ? weight_from_corner(a, weight_row + column, 0)
                                      : weight_from_corner(a, weight_row, column),
                lesser(tile_rows, own.count),
                columns,
                form == Form::forward ? a.inner : a.outer,
                column};
    }
}

/* The nearest numbers that a half-precision type holds. */
template <int n> BS_DEVICE_FUNCTION Group<n> rounded_to(int type, const Group<n> &group) {
    Fetched<n> rounded = {{}, type};
    Place<n / 2>{}.each([&](int i) {
        rounded.words.at[i] = pack_half_pair(type, group.at[2 * i], group.at[2 * i + 1]);
    });
    return to_float32(rounded);
}

/* `before` is what the output held if the op adds to it, and otherwise zeros. */
template <int n>
BS_DEVICE_FUNCTION void store_sums(const bs_rows &out, Place<n> place, float scale,
                                   const Group<n> &sums, const Group<n> &before) {
    store(out, place, place.make([&](int i) { return scale * sums.at[i] + before.at[i]; }));
}

template <int n>
BS_DEVICE_FUNCTION void store_sums(const bs_grouped_arguments &a, const Work &work, Place<n> place,
                                   const Group<n> &sums) {
    store_sums(work.out, place, a.scale, sums, load(present_if(a.adds, work.out), place));
}

#endif
