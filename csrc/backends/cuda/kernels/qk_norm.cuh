/* What the two passes of the norm by head share. A block's threads form *lane groups* of
 * neighbours, and a lane group takes one head of one token at a time. A lane group has about a
 * thread for every eight elements, so a head of 128 elements takes half a warp, and one load for
 * each thread. */
#ifndef BS_BACKENDS_CUDA_KERNELS_QK_NORM_CUH
#define BS_BACKENDS_CUDA_KERNELS_QK_NORM_CUH

#include "backends/cuda/kernels/norm.cuh"

struct LaneGroup {
    bs_normed_heads side; /* the queries or the keys */
    int block;            /* among the blocks of that side */
    int index, lane;      /* of the lane group in the block, and of this thread in the lane group */
    float *by_warp;       /* shared memory */

    BS_DEVICE_FUNCTION LaneGroup(const bs_qk_norm_arguments &a, float *shared)
        : side(a.queries), block(static_cast<int>(blockIdx.x)), by_warp(shared) {
        if (block >= a.queries.blocks) side = a.keys, block -= a.queries.blocks;
        index = thread_in_block() / side.lanes;
        lane = thread_in_block() % side.lanes;
    }

    BS_DEVICE_FUNCTION int groups_in_block() const {
        return BS_BLOCK / side.lanes;
    }

    /* Calls visit(head), as often in every thread of the block. A lane group that has run out of
     * heads gets an empty one, so that it still joins the shuffles. */
    template <class Visit>
    BS_DEVICE_FUNCTION void for_each_head(long long rows, Visit visit) const {
        const long long count = rows * side.heads, groups = groups_in_block();
        for (long long first = block * groups; first < count; first += side.blocks * groups) {
            const long long own = first + index, row = own / side.heads;
            const long long column = (own - row * side.heads) * side.size;
            visit(
                Stretch{row, column, own < count ? column + side.size : column, side.aligned != 0});
        }
    }

    /* Calls visit(place, in_head) for this thread's part. `in_head` counts its columns from the
     * head's first, and is the same for every head. */
    template <class Visit> BS_DEVICE_FUNCTION void each(const Stretch &head, Visit visit) const {
        head.share<BS_WIDE_GROUP>(lane, side.lanes, [&](auto place) {
            visit(place, decltype(place){0, place.column - head.first});
        });
    }

    /* The whole block calls it, with each thread's sum over its own places. */
    BS_DEVICE_FUNCTION float mean(float sum) const {
        if (side.lanes == BS_BLOCK) {
            sum = reduce_block(sum, Add(), by_warp);
        } else {
            for (int distance = side.lanes / 2; distance > 0; distance /= 2)
                sum += __shfl_xor_sync(all_lanes, sum, distance);
        }
        return sum / static_cast<float>(side.size);
    }
};

BS_DEVICE_FUNCTION void copy_rest(const bs_qk_norm_arguments &a) {
    for_each_place<BS_WIDE_GROUP>(
        a.rest, [&](auto place) { store(a.rest_to, place, load(a.rest_from, place)); });
}

#endif
