/* Copies that scale a matrix, or reorder its columns. Few models need them, so they are not in
 * elementwise.cu, which every model compiles. */
#include "backends/cuda/kernels/groups.cuh"

BS_KERNEL(BS_BLOCK) bs_scale(const bs_scale_arguments a) {
    for_each_span(a.extent, [&](const Stretch &span) {
        const bool masked = a.visible && !a.visible[span.row];
        span.by_warp<BS_WIDE_GROUP>([&](auto place) {
            const auto x = load(a.x, place);
            store(a.y, place, place.make([&](int i) { return masked ? 0.0F : a.scale * x.at[i]; }));
        });
    });
}

BS_KERNEL(BS_BLOCK) bs_regroup(const bs_regroup_arguments a) {
    for_each_place<BS_WIDE_GROUP>(a.extent, [&](auto place) {
        const int column = static_cast<int>(place.column), run = column / a.head_size;
        const int head = run / a.parts, part = run % a.parts;
        auto target = place;
        target.column += static_cast<long long>(part * a.heads + head - run) * a.head_size;
        store(a.y, target, load(a.x, place));
    });
}
