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

/* Turns the gradient of a capped logit into the gradient of the cap's input. */
BS_DEVICE_FUNCTION float through_cap(const bs_loss_arguments &a, float logit, float gradient) {
    const float squashed = logit * a.inverse_cap;
    return a.inverse_cap == 0 ? gradient : gradient * (1.0F - squashed * squashed);
}

#endif
