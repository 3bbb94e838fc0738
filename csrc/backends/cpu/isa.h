/* The kernels of kernels/, compiled once for each instruction set by the isa_*.c files. */
#ifndef BS_BACKENDS_CPU_ISA_H
#define BS_BACKENDS_CPU_ISA_H

#include "backends/cpu/packed_gemm.h"

struct bs_isa {
    const char *name;
    double flops; /* roughly what one core reaches in a large GEMM */
    bs_cpu_kernel kernels[BS_OP_COUNT];
    /* Copies between matrices of one shape, on this thread. Either may be half precision, and the
     * source may be quantized. */
    void (*convert)(bs_matrix to, bs_matrix from);
    bs_gemm_function *multiply; /* or NULL */
    /* NULL, or a faster GEMM for a float32 weight with a short side. Its scratch holds
     * bs_skinny_floats. */
    bs_gemm_function *multiply_skinny;
    /* NULL, or a faster GEMM where bs_fits_quads. Its scratch holds bs_quads_floats. */
    bs_gemm_function *multiply_in_quads;
    /* NULL, or a GEMM that rounds both operands to bfloat16. It needs bs_cpu_has_bfloat16(). */
    bs_gemm_function *multiply_in_bfloat16;
};

extern const bs_isa bs_isa_avx512, bs_isa_avx2, bs_isa_neon, bs_isa_plain;

/* amx.c: a multiply_in_bfloat16 on Intel's matrix unit, or NULL if this process may not use AMX. */
bs_gemm_function *bs_amx_gemm(void);

/* The instruction set that a device opened now should use. */
const bs_isa *bs_isa_chosen(void);
/* The function that such a device should use for large GEMMs in bfloat16, or NULL. */
bs_gemm_function *bs_bfloat16_chosen(void);

/* Functions between these two macros are compiled for a target of their own. Naming it in the
 * source keeps the build free of per-file flags. */
#define BS_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BS_BEGIN_TARGET(name)                                                                      \
    BS_PRAGMA(clang attribute push(__attribute__((target(name))), apply_to = function))
#define BS_END_TARGET BS_PRAGMA(clang attribute pop)
#else
#define BS_BEGIN_TARGET(name) BS_PRAGMA(GCC push_options) BS_PRAGMA(GCC target(name))
#define BS_END_TARGET BS_PRAGMA(GCC pop_options)
#endif

#endif
