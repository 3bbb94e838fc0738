/* GROUPED_LINEAR for a few rows of each expert, as in decoding, where the time is that of reading
 * the active experts' weights. The weight has the variant's type, the factors' rows are aligned,
 * and K is a multiple of 8.
 *
 * A warp streams four rows of the weight, 16 bytes of each for every lane, and multiplies them with
 * up to four rows of x. Tiles are this small so that even one token gives every multiprocessor
 * many warps. */
#include "backends/cuda/kernels/grouped.cuh"

constexpr int warp_columns = BS_FEW_ROW_COLUMNS / (BS_FEW_ROW_BLOCK / BS_WARP);
constexpr int lane_depth = variant.type == BS_KERNEL_FLOAT32 ? BS_GROUP : BS_WIDE_GROUP;
constexpr int step_depth = BS_WARP * lane_depth;

struct Weights {
    Fetched<lane_depth> at[warp_columns];
};

/* Whatever lies beyond the weight's edges reads as zeros. */
BS_DEVICE_FUNCTION Weights fetch_weights(const Work &work, int first_column, int depth) {
    const bs_rows weight = {work.right.data, work.right.stride, variant.type};
    Weights weights;
    Place<warp_columns>{}.each([&](int i) {
        const bool present = first_column + i < work.columns && depth < work.depth;
        weights.at[i] =
            fetch(present_if(present, weight), Place<lane_depth>{first_column + i, depth});
    });
    return weights;
}

BS_KERNEL(BS_FEW_ROW_BLOCK, 4) bs_few_row_linear(const bs_grouped_arguments a) {
    const Work work = find_work<Form::forward, BS_FEW_ROWS, BS_FEW_ROW_COLUMNS>(a);
    const int first_column = warp_in_block() * warp_columns;
    if (work.rows == 0 || first_column >= work.columns) return;
    const auto each_row = [&](auto visit) {
        Place<BS_FEW_ROWS>{}.each([&](int row) {
            if (row < work.rows) visit(row);
        });
    };

    float sums[BS_FEW_ROWS][warp_columns] = {};
    Weights next = fetch_weights(work, first_column, lane_in_warp() * lane_depth);
#pragma unroll 1
    for (int depth = lane_in_warp() * lane_depth; depth < work.depth; depth += step_depth) {
        /* The loads of x come first, so that they do not queue behind the next weights. */
        Fetched<lane_depth> rows[BS_FEW_ROWS];
        Place<BS_FEW_ROWS>{}.each([&](int row) {
            rows[row] =
                fetch(present_if(row < work.rows, work.left), Place<lane_depth>{row, depth});
        });
        Group<lane_depth> weights[warp_columns];
        Place<warp_columns>{}.each([&](int i) {
            weights[i] = to_float32(next.at[i]);
            if (variant.type == BS_KERNEL_FLOAT32 && a.rounds)
                weights[i] = rounded_to(a.left.type, weights[i]);
        });
        next = fetch_weights(work, first_column, depth + step_depth);
        each_row([&](int row) {
            const auto x = to_float32(rows[row]);
            Place<lane_depth * warp_columns>{}.each([&](int i) {
                const int column = i % warp_columns, k = i / warp_columns;
                sums[row][column] += x.at[k] * weights[column].at[k];
            });
        });
    }

    /* Each sum goes to a lane of its own, so that all are stored at once. */
    float own = 0;
    each_row([&](int row) {
        Place<warp_columns>{}.each([&](int column) {
            const float sum = reduce_lanes(sums[row][column], Add());
            if (lane_in_warp() == row * warp_columns + column) own = sum;
        });
    });
    const Place<1> place = {lane_in_warp() / warp_columns,
                            first_column + lane_in_warp() % warp_columns};
    if (place.row < work.rows && place.column < work.columns) store_sums(a, work, place, {{own}});
}
