/* An RMS norm over each head of queries and keys. */
#include "backends/cuda/kernels/qk_norm.cuh"

BS_KERNEL(BS_BLOCK, 4) bs_qk_norm(const bs_qk_norm_arguments a) {
    __shared__ float by_warp[BS_BLOCK_WARPS];
    const LaneGroup lanes(a, by_warp);
    const bs_normed_heads &side = lanes.side;
    lanes.for_each_head(a.rest.rows, [&](const Stretch &head) {
        float squares = 0;
        lanes.each(head, [&](auto place, auto) {
            const auto x = load(side.x, place);
            place.each([&](int i) { squares += x.at[i] * x.at[i]; });
        });
        const float scale = inverse_root(lanes.mean(squares), a.epsilon);
        lanes.each(head, [&](auto place, auto in_head) {
            const auto stored_x = fetch(side.x, place);
            const auto norm_weight = load_norm_weight(side.norm_weight, a.weight_offset, in_head);
            const auto x = to_float32(stored_x);
            store(side.out, place,
                  place.make([&](int i) { return norm_weight.at[i] * (x.at[i] * scale); }));
        });
    });
    copy_rest(a);
}
