/* Compiles the kernels with AVX-512's width and tile but no intrinsics, so that this shape is
 * tested on any processor. */
#define ISA_SYMBOL sixteen_lanes
#define ISA_NAME "sixteen lanes"
#define ISA_FLOPS 1
#define LANES 16
#define TILE_VECTORS 4
#define NATIVE_DOT_PAIRS(a, b, sum)                                                                \
    ((sum) + (vec)((a) << 16) * (vec)((b) << 16) + (vec)((a) & ~0xffffU) * (vec)((b) & ~0xffffU))
#include "backends/cpu/kernels/table.h"

#include "gemm_cases.h"
#include "op_cases.h"

/* A device accepts only this processor's instruction sets, so each thread's share is run here, in
 * sequence. */
static void run_case(op_case *c, const bs_isa *isa, bs_op_kind kind, int number) {
    enum { THREADS = 3 };
    const bs_cpu_kernel *kernel = &isa->kernels[kind];
    make_case(c, kind, number);
    const int64_t floats = kernel->scratch_floats ? kernel->scratch_floats(&c->launch) : 0;
    _Atomic int64_t taken = 0;
    bs_share share = {.taken = &taken,
                      .launch = &c->launch,
                      .isa = isa,
                      .threads = THREADS,
                      .scratch_floats = bs_aligned(floats)};
    c->launch.scratch =
        guarded_scratch(&c->pool, share.scratch_floats * THREADS * (int64_t)sizeof(float));
    for (int i = 0; i < BS_MOST_PHASES && kernel->phases[i]; i++)
        for (share.thread = 0; share.thread < THREADS; share.thread++) kernel->phases[i](&share);
    if (kernel->finish) kernel->finish(&share);
}

static void sixteen_lanes_agree_with_the_plain_kernels(void) {
    for (int test = 0; test < BS_OP_COUNT * CASES_OF_AN_OP; test++) {
        const bs_op_kind kind = (bs_op_kind)(test / CASES_OF_AN_OP);
        if (!bs_isa_plain.kernels[kind].phases[0]) continue;
        op_case expected, found;
        run_case(&expected, &bs_isa_plain, kind, test % CASES_OF_AN_OP);
        run_case(&found, &sixteen_lanes, kind, test % CASES_OF_AN_OP);
        bs_set_message("%s, case %d", bs_op_name(kind), test % CASES_OF_AN_OP);
        check_same_outputs(&found, &expected);
        guarded_release(&found.pool);
        guarded_release(&expected.pool);
    }
}

static void bfloat16_gemms_match_the_reference_on_rounded_factors(void) {
    check_gemm_function(sixteen_lanes.name, sixteen_lanes.multiply_in_bfloat16, true);
}

RUN_TESTS("vector_widths", sixteen_lanes_agree_with_the_plain_kernels,
          bfloat16_gemms_match_the_reference_on_rounded_factors)
