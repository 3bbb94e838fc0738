/* What the losses share: rows without a label, and the gradient's way back through a cap. */
#ifndef BS_BACKENDS_CUDA_KERNELS_LOSS_CUH
#define BS_BACKENDS_CUDA_KERNELS_LOSS_CUH

#include "backends/cuda/kernels/groups.cuh"

/* The whole block calls it, for a row whose label is negative. */
BS_DEVICE_FUNCTION void ignore_row(const bs_loss_arguments &a, const Stretch &row) {
    if (thread_in_block() == 0) *row_of(a.losses, row.row) = 0;
    if (!a.d_logits.data) return;
    row.by_block<BS_WIDE_GROUP>([&](auto place) { store(a.d_logits, place, {}); });
}

template <int n>
BS_DEVICE_FUNCTION void store_gradient(const bs_loss_arguments &a, Place<n> place,
                                       const Group<n> &logits, Group<n> gradient) {
    if (a.inverse_cap != 0) {
        place.each([&](int i) {
            const float squashed = logits.at[i] * a.inverse_cap;
            gradient.at[i] *= 1.0F - squashed * squashed;
        });
    }
    store(a.d_logits, place, gradient);
}

#endif
