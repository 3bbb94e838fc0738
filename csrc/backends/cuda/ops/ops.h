/* What the files that launch ops share. Every function that takes a device context runs on its
 * worker thread, with its GPU's context current, and queues its work in the compute stream. */
#ifndef BS_BACKENDS_CUDA_OPS_OPS_H
#define BS_BACKENDS_CUDA_OPS_OPS_H

#include "backends/cuda/ops/launch.h"

/* An op has a launcher, and may have a function that sizes its scratch. */
typedef bs_status bs_cuda_op(const bs_cuda_context *context, const bs_launch *launch);
typedef int64_t bs_cuda_op_scratch(const bs_launch *launch);

/* Some ops can also be launched for up to BS_MOST_TENSORS tensors at once. */
typedef bs_status bs_cuda_joint_op(const bs_cuda_context *context, const bs_launch *launches,
                                   int count);

/* rows.c */
bs_cuda_op bs_cuda_embed, bs_cuda_embed_backward, bs_cuda_activate, bs_cuda_activate_backward,
    bs_cuda_dropout_add, bs_cuda_rotary, bs_cuda_loss, bs_cuda_convert, bs_cuda_scale,
    bs_cuda_regroup, bs_cuda_gather, bs_cuda_gather_backward;
/* One launch for a rotary op and the cache write of its output's last columns. */
bs_status bs_cuda_rotary_and_store(const bs_cuda_context *context, const bs_launch *rotary,
                                   const bs_launch *cache_write);
bs_variant bs_activate_variant(const bs_launch *launch);
bs_token_dropout bs_cuda_token_dropout(const bs_cuda_context *context, const bs_launch *launch);
/* to = from, in any two float types, or from a quantized one. With a stride of 0, a float `from` is
 * broadcast to every row. */
bs_status bs_cuda_convert_rows(const bs_cuda_context *context, bs_matrix to, bs_matrix from);

/* norm.c */
bs_cuda_op bs_cuda_norm, bs_cuda_norm_backward;
bs_cuda_op_scratch bs_cuda_norm_backward_scratch;
bs_variant bs_norm_variant(const bs_launch *launch);

/* qk_norm.c */
bs_cuda_op bs_cuda_qk_norm, bs_cuda_qk_norm_backward;
bs_cuda_op_scratch bs_cuda_qk_norm_backward_scratch;

/* updates.c */
bs_cuda_op bs_cuda_adamw, bs_cuda_sgd, bs_cuda_adafactor;
bs_cuda_op_scratch bs_cuda_adafactor_scratch;
bs_cuda_joint_op bs_cuda_update_many;

/* attention.c */
bs_cuda_op bs_cuda_attention, bs_cuda_chunk_attention, bs_cuda_attention_backward;
bs_cuda_op_scratch bs_cuda_attention_backward_scratch;
/* The modules for one pass. They round the head's size up, and choose the tile. */
bs_module bs_plain_attention_module(bs_variant variant, bool backward);
bs_module bs_tensor_attention_module(bs_variant variant, bool backward);
/* The module that the launch uses, unless it is a tensor-core module that fails its self-test. */
bs_module bs_best_attention_module(const bs_cuda_context *context, const bs_launch *launch);

/* decoding.c. With fewer keys in every sequence, splitting them would not repay a second launch. */
enum { BS_FEWEST_SPLIT_KEYS = 2 * BS_SPLIT_KEYS + 1 };
bs_cuda_op bs_cuda_store_in_cache, bs_cuda_cached_attention;
bs_cuda_op_scratch bs_cuda_cached_attention_scratch;

/* gemm.c */
bs_cuda_op bs_cuda_linear, bs_cuda_linear_backward_input, bs_cuda_linear_backward_weight;
bs_cuda_op_scratch bs_cuda_linear_scratch, bs_cuda_converted_weight_scratch,
    bs_cuda_linear_backward_weight_scratch;
/* Creates the cuBLAS handles and workspace, or nothing on failure. Closing needs idle queues. */
bs_status bs_cuda_open_cublas(bs_cuda_context *context);
void bs_cuda_close_cublas(bs_cuda_context *context);

/* scaled_gemm.c: the launcher and scratch size of the GEMMs that bs_cuda_scales_rows selects. */
bool bs_cuda_scales_rows(const bs_launch *launch);
bs_cuda_op bs_cuda_scaled_gemm;
bs_cuda_op_scratch bs_cuda_scaled_gemm_scratch;

/* panel_gemm.c: the same for the GEMMs of a quantized weight. */
bs_cuda_op bs_cuda_panel_gemm;
bs_cuda_op_scratch bs_cuda_panel_gemm_scratch;

/* quantized.c. Decodes `from`; or with `ids` and an EMBED's settings, looks its rows up. */
bs_status bs_cuda_dequantize(const bs_cuda_context *context, bs_matrix to, bs_matrix from,
                             bs_matrix ids, const bs_op_settings *lookup);
/* Whether a weight is quantized, and as wide as a whole number of blocks, as the fast kernels need.
 */
bool bs_has_whole_blocks(bs_matrix weight);
/* The few-row kernel's module for a forward GEMM, the rows of its tile for x of this type, and the
 * threads of each of its `tiles` blocks. */
bs_module bs_few_row_quantized_module(const bs_launch *launch);
int bs_few_quantized_rows(const bs_cuda_context *context, bs_dtype dtype);
int bs_few_row_quantized_threads(bs_matrix weight, int64_t tiles);
/* Whether the op is a LINEAR for that kernel, and its launcher. It takes a float32 bias and no
 * scratch. */
bool bs_cuda_decodes_in_registers(const bs_cuda_context *context, const bs_launch *launch);
bs_cuda_op bs_cuda_few_row_quantized_linear;

/* route.c */
bs_cuda_op bs_cuda_route, bs_cuda_route_backward, bs_cuda_expert_load;
bs_cuda_op_scratch bs_cuda_route_scratch;

/* grouped_gemm.c: one launcher for the three ops. */
bs_cuda_op bs_cuda_grouped_gemm;
bs_cuda_op_scratch bs_cuda_grouped_gemm_scratch;
bs_module bs_plain_grouped_module(const bs_launch *launch);
/* Lists the modules, besides the plain kernels', that the op may use with any number of rows.
 * Returns how many there are. */
enum { BS_MOST_FAST_GROUPED_MODULES = 2 };
int bs_fast_grouped_modules(bs_module *modules, const bs_cuda_context *context,
                            const bs_launch *launch);

/* reductions.c */
bs_cuda_op bs_cuda_sum_squares;
bs_cuda_op_scratch bs_cuda_sum_squares_scratch;
bs_cuda_joint_op bs_cuda_sum_squares_of_many;

/* sum += the column sums of x. `sum` has any shape of that size. */
bs_status bs_cuda_sum_columns(const bs_cuda_context *context, bs_matrix sum, bs_matrix x,
                              void *scratch);
int64_t bs_cuda_sum_columns_scratch(int64_t rows, int64_t width);

/* The bytes of rows * width floats, rounded up to the alignment. */
static inline int64_t bs_cuda_float_bytes(int64_t rows, int64_t width) {
    return bs_aligned(bs_size_multiply(bs_size_multiply(rows, width), sizeof(float)));
}

#endif
