/* The gradients of the norm by head, with the formulas of norm_backward.cu. Each lane group sums
 * the weight's gradient over its heads in a row of its own. The rows of small lane groups are in
 * shared memory, and are added up at the end; a lane group that is a whole block uses the block's
 * share. */
#include "backends/cuda/kernels/qk_norm.cuh"

struct alignas(16) LaneGroupSums {
    float at[BS_BLOCK_WARPS * BS_WIDEST_WARP_HEAD];
};

/* `sums` is the lane group's row, and may be absent. */
BS_DEVICE_FUNCTION void differentiate_head(const bs_qk_norm_arguments &a, const LaneGroup &lanes,
                                           const Stretch &head, const bs_rows &sums) {
    const bs_normed_heads &side = lanes.side;
    const auto each_with_operands = [&](auto visit) {
        lanes.each(head, [&](auto place, auto in_head) {
            const auto x = fetch(side.x, place), dy = fetch(side.dy, place);
            const auto norm_weight = load_norm_weight(side.norm_weight, a.weight_offset, in_head);
            visit(place, in_head, to_float32(x), to_float32(dy), norm_weight);
        });
    };
    float squares = 0, along_x = 0;
    each_with_operands([&](auto place, auto, auto x, auto dy, auto norm_weight) {
        place.each([&](int i) {
            squares += x.at[i] * x.at[i];
            along_x += norm_weight.at[i] * dy.at[i] * x.at[i];
        });
    });
    const float scale = inverse_root(lanes.mean(squares), a.epsilon);
    const float pull = lanes.mean(along_x) * scale;
    each_with_operands([&](auto place, auto in_head, auto x, auto dy, auto norm_weight) {
        store(side.out, place, place.make([&](int i) {
            return scale * (norm_weight.at[i] * dy.at[i] - x.at[i] * scale * pull);
        }));
        const auto before = load(sums, in_head);
        store(sums, in_head,
              place.make([&](int i) { return before.at[i] + x.at[i] * scale * dy.at[i]; }));
    });
}

BS_KERNEL(BS_BLOCK, 3) bs_qk_norm_backward(const bs_qk_norm_arguments a) {
    __shared__ float by_warp[BS_BLOCK_WARPS];
    __shared__ LaneGroupSums group_sums;
    const LaneGroup lanes(a, by_warp);
    const bs_normed_heads &side = lanes.side;
    float *share = side.shares.data ? row_of(side.shares, lanes.block) : nullptr;
    const bool combines = share && lanes.groups_in_block() > 1;
    const int stride = static_cast<int>(side.shares.stride), own = lanes.index * stride;
    const bs_rows sums = repeated(combines ? &group_sums.at[own] : share);

    lanes.each(Stretch{0, 0, side.size, side.aligned != 0},
               [&](auto, auto in_head) { store(sums, in_head, {}); });
    lanes.for_each_head(a.rest.rows,
                        [&](const Stretch &head) { differentiate_head(a, lanes, head, sums); });
    if (combines) {
        __syncthreads();
        for (int column = thread_in_block(); column < side.size; column += BS_BLOCK) {
            float sum = 0;
            for (int i = 0; i < lanes.groups_in_block(); i++)
                sum += group_sums.at[i * stride + column];
            share[column] = sum;
        }
    }
    copy_rest(a);
}
