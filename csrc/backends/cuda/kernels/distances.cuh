/* The bias's gradient on tensor cores: d_score summed by key - query, and then by bucket. */
#ifndef BS_BACKENDS_CUDA_KERNELS_DISTANCES_CUH
#define BS_BACKENDS_CUDA_KERNELS_DISTANCES_CUH

#include "backends/cuda/kernels/sweep.cuh"

static_assert(variant.tile == BS_TILE, "a warp has 16 rows");

/* In shared memory: each warp's sums, by distance + radius. Without a bias it takes no room. */
using DistanceTable =
    float[BS_TILE / warp_rows][variant.biased ? 2 * BS_LARGEST_TENSOR_RADIUS + 1 : 1];

/* Sums an 8 × 8 square along its wrapped diagonals. A lane passes its two elements, and gets the
 * sum of its first element's diagonal. */
BS_DEVICE_FUNCTION float sum_wrapped_diagonals(float first, float second) {
    const int row = row_in_square(), column = column_in_square();
    const auto from_row = [&](float value, int other) {
        return __shfl_sync(all_lanes, value, other * row_lanes + ((column + other - row) & 7) / 2);
    };
    float sum = first + from_row(second, row ^ 1);
    sum += from_row(sum, row ^ 2);
    return sum + from_row(sum, row ^ 4);
}

struct DistanceSums {
    const Head &head;
    DistanceTable &table;
    float before = 0, after = 0; /* this lane's part of what is at or beyond the radius */

    /* The whole block calls it, and a barrier must follow. */
    BS_DEVICE_FUNCTION void clear() const {
#pragma unroll 1
        for (int i = lane_in_warp(); i <= 2 * head.a.radius; i += BS_WARP) {
            table[warp_in_block()][i] = 0;
        }
    }

    /* The whole warp calls it. Each distance belongs to one lane, so no barrier is needed. */
    BS_DEVICE_FUNCTION void add(Accumulator<keys_at_once> &d_scores, int key) {
        const int radius = head.a.radius, tile_start = head.tile * BS_TILE;
        /* Squares on one diagonal of squares hold the same distances. */
        constexpr int squares = keys_at_once / 8 + 1;
        float folded[squares + 2][2] = {};
        d_scores.each([&](int row, int column) {
            if (tile_start + own_row(row) < head.masked_rows) return;
            folded[column / 8 - row + 2][column % 2] += d_scores(row, column);
        });

        const int least = key - (tile_start + first_warp_row()) - warp_rows;
        if (least + 1 >= radius || least + warp_rows + keys_at_once - 1 <= -radius) {
            float sum = 0;
            Place<squares>{}.each([&](int i) { sum += folded[i + 1][0] + folded[i + 1][1]; });
            add_beyond(least + 1 >= radius, sum);
            return;
        }
        /* One square's upper triangle and the next one's lower hold 8 distances between them. */
        const int above = column_in_square() - row_in_square();
        float own[2] = {};
        Place<squares + 1>{}.each([&](int i) {
            const float sum = sum_wrapped_diagonals(above >= 0 ? folded[i][0] : folded[i + 1][0],
                                                    above >= -1 ? folded[i][1] : folded[i + 1][1]);
            if (row_in_square() / 2 == i % 4) own[i / 4] = sum;
        });
        Place<2>{}.each([&](int round) {
            const int distance = least + 32 * round + row_in_square() / 2 * 8 + (above & 7);
            if (distance > -radius && distance < radius) {
                table[warp_in_block()][distance + radius] += own[round];
            } else {
                add_beyond(distance > 0, own[round]);
            }
        });
    }

    BS_DEVICE_FUNCTION void add_beyond(bool is_after, float sum) {
        before += is_after ? 0 : sum;
        after += is_after ? sum : 0;
    }

    /* The whole block calls it, to set its partial sum of d_bias. */
    BS_DEVICE_FUNCTION void store() {
        const bs_attention_arguments &a = head.a;
        const int last = 2 * a.radius;
        before = reduce_lanes(before, Add());
        after = reduce_lanes(after, Add());
        if (lane_in_warp() == 0) {
            table[warp_in_block()][0] = before;
            table[warp_in_block()][last] += after;
        }
        __syncthreads();
#pragma unroll 1
        for (int i = thread_in_block(); i <= last; i += BS_TENSOR_BLOCK) {
            table[0][i] = table[0][i] + table[1][i] + table[2][i] + table[3][i];
            table[1][i] = __uint_as_float(item_of(a.buckets, i));
        }
        __syncthreads();
        /* Each bucket is summed by `row_lanes` lanes. */
        constexpr int at_once = BS_TENSOR_BLOCK / row_lanes;
        for (int first = 0; first < a.bucket_count; first += at_once) {
            const unsigned bucket = first + threadIdx.x / row_lanes;
            float sum = 0;
#pragma unroll 4
            for (int i = thread_in_block() % row_lanes; i <= last; i += row_lanes) {
                sum += __float_as_uint(table[1][i]) == bucket ? table[0][i] : 0;
            }
            sum = reduce_lanes<row_lanes>(sum, Add());
            if (static_cast<int>(bucket) >= a.bucket_count || column_in_square() != 0) continue;
            head.bucket_share(static_cast<int>(bucket)) = sum;
        }
    }
};

#endif
