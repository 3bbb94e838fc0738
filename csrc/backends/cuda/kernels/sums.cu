/* Sums over many rows. A large one takes two launches: blocks write their shares, and the same
 * kernel then adds those up. The order depends on the shape alone. */
#include "backends/cuda/kernels/common.cuh"

BS_KERNEL(BS_BLOCK) bs_sum_columns(const bs_sum_columns_arguments a) {
    __shared__ float by_warp[BS_BLOCK_WARPS][BS_WARP];
    const long long strips = (a.width + BS_WARP - 1) / BS_WARP;
    const long long slab = blockIdx.x / strips;
    const long long column = blockIdx.x % strips * BS_WARP + lane_in_warp();
    const long long end = column < a.width ? lesser((slab + 1) * a.slab_rows, a.rows) : 0;

    float sum = 0;
    for (long long row = slab * a.slab_rows + warp_in_block(); row < end; row += BS_BLOCK_WARPS) {
        float term = row_of(a.x, row)[column];
        if (a.row_centers) term = deviation(term, a.row_centers[row]);
        if (a.row_scales) term *= a.row_scales[row];
        if (a.factor.data) term *= row_of(a.factor, row)[column];
        sum += term;
    }
    by_warp[warp_in_block()][lane_in_warp()] = sum;
    __syncthreads();

    if (warp_in_block() > 0 || column >= a.width) return;
    for (int warp = 1; warp < BS_BLOCK_WARPS; warp++) sum += by_warp[warp][lane_in_warp()];
    if (a.partial) {
        a.partial[slab * a.width + column] = sum;
    } else {
        row_of(a.sum, column / a.sum_width)[column % a.sum_width] += sum;
    }
}

/* In float64, where the square of a finite float32 cannot overflow. */
BS_KERNEL(BS_BLOCK) bs_sum_squares(const bs_sum_squares_arguments a) {
    __shared__ double by_warp[BS_BLOCK_WARPS];
    double sum = 0;
    for (long long i = thread_in_grid(); i < a.count; i += threads_in_grid()) {
        sum += a.x ? static_cast<double>(a.x[i]) * a.x[i] : a.squares[i];
    }
    sum = reduce_block(sum, Add(), by_warp);
    if (thread_in_block() == 0) a.sums[blockIdx.x] = sum;
}
