/* Compiles every kernel for one instruction set, as the table ISA_SYMBOL. Include it once in a
 * file, after defining ISA_SYMBOL, ISA_NAME, ISA_FLOPS, LANES and TILE_VECTORS. */
#include "backends/cpu/isa.h"
#include "backends/cpu/kernels/activate.h"
#include "backends/cpu/kernels/adafactor.h"
#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/cache.h"
#include "backends/cpu/kernels/convert.h"
#include "backends/cpu/kernels/dropout.h"
#include "backends/cpu/kernels/embed.h"
#include "backends/cpu/kernels/few_rows_quantized.h"
#include "backends/cpu/kernels/loss.h"
#include "backends/cpu/kernels/norm.h"
#include "backends/cpu/kernels/optimizer.h"
#include "backends/cpu/kernels/rearrange.h"
#include "backends/cpu/kernels/rotary.h"
#include "backends/cpu/kernels/route.h"
#include "backends/cpu/kernels/sum_squares.h"
#if defined(NATIVE_TRANSPOSE) || defined(NATIVE_DOT_PAIRS)
#include "backends/cpu/kernels/packed.h"
#endif
#ifdef NATIVE_TRANSPOSE
#include "backends/cpu/kernels/skinny.h"
#endif
#ifdef NATIVE_SUM_QUADS
#include "backends/cpu/kernels/quads.h"
#endif

const bs_isa ISA_SYMBOL = {
    .name = ISA_NAME,
    .flops = ISA_FLOPS,
    .convert = convert_matrix,
#ifdef NATIVE_TRANSPOSE
    .multiply = multiply_packed,
    .multiply_skinny = multiply_skinny,
#endif
#ifdef NATIVE_SUM_QUADS
    .multiply_in_quads = multiply_in_quads,
#endif
#ifdef NATIVE_DOT_PAIRS
    .multiply_in_bfloat16 = multiply_in_pairs,
#endif
    .kernels = {
        [BS_OP_EMBED] = {.phases = {embed}},
        [BS_OP_EMBED_BACKWARD] = {.phases = {embed_backward}},
        [BS_OP_LINEAR] = {.phases = {linear_any_few_rows}, .scratch_floats = any_few_rows_scratch},
        [BS_OP_ROUTE] = {.phases = {route}, .finish = route_finish},
        [BS_OP_ROUTE_BACKWARD] = {.phases = {route_backward}},
        [BS_OP_EXPERT_LOAD] = {.phases = {expert_load}},
        [BS_OP_GATHER] = {.phases = {gather}},
        [BS_OP_GATHER_BACKWARD] = {.phases = {gather_backward}},
        [BS_OP_NORM] = {.phases = {norm}},
        [BS_OP_NORM_BACKWARD] = {{norm_backward}, add_norm_partial_sums, norm_backward_scratch},
        [BS_OP_QK_NORM] = {.phases = {qk_norm}},
        [BS_OP_QK_NORM_BACKWARD] = {{qk_norm_backward},
                                    add_norm_partial_sums,
                                    qk_norm_backward_scratch},
        [BS_OP_ACTIVATE] = {.phases = {activate}},
        [BS_OP_ACTIVATE_BACKWARD] = {.phases = {activate_backward}},
        [BS_OP_DROPOUT_ADD] = {.phases = {dropout_add}},
        [BS_OP_CONVERT] = {.phases = {convert}},
        [BS_OP_SCALE] = {.phases = {scale_rows}},
        [BS_OP_REGROUP] = {.phases = {regroup}},
        [BS_OP_ROTARY] = {.phases = {rotary}, .scratch_floats = rotary_scratch},
        [BS_OP_ATTENTION] = {.phases = {attention}, .scratch_floats = attention_scratch},
        [BS_OP_ATTENTION_BACKWARD] = {{attention_backward},
                                      attention_backward_finish,
                                      attention_scratch},
        [BS_OP_CACHE_WRITE] = {.phases = {cache_write}},
        [BS_OP_CHUNK_ATTENTION] = {.phases = {chunk_attention},
                                   .scratch_floats = attention_scratch},
        [BS_OP_CACHED_ATTENTION] = {.phases = {cached_attention},
                                    .scratch_floats = cached_attention_scratch},
        [BS_OP_CROSS_ENTROPY] = {.phases = {cross_entropy}},
        [BS_OP_TARGET_LOSS] = {.phases = {target_loss}},
        [BS_OP_SUM_SQUARES] = {{sum_squares}, sum_squares_finish, sum_squares_scratch},
        [BS_OP_ADAMW] = {.phases = {adamw}},
        [BS_OP_SGD] = {.phases = {sgd}},
        [BS_OP_ADAFACTOR] = {.phases = {adafactor_measure, adafactor_join_columns,
                                        adafactor_update},
                             .scratch_floats = adafactor_scratch},
    }};
