/* Our GEMM kernels for large matrices are right on this processor. */
#include "backends/cpu/cpu.h"
#include "backends/cpu/isa.h"
#include "backends/cpu/isa_choice.h"
#include "gemm_cases.h"

static void gemms_in_float32_are_right(void) {
    SKIP_UNLESS(bs_isa_chosen()->multiply, "this CPU has no packed GEMM kernel, and uses the BLAS");
    check_gemm_function("packed", bs_isa_chosen()->multiply, false);
}

static void thin_gemms_are_right(void) {
    SKIP_UNLESS(bs_isa_chosen()->multiply_in_quads, "this CPU has no kernel for thin GEMMs");
    check_quads_function(bs_isa_chosen()->multiply_in_quads);
}

static void skinny_gemms_are_right(void) {
    SKIP_UNLESS(bs_isa_chosen()->multiply_skinny, "this CPU has no kernel for skinny GEMMs");
    for (int i = 0; bs_cpu_instruction_set(i); i++) {
        REQUIRE(bs_cpu_choose_instruction_set(bs_cpu_instruction_set(i), false) == BS_OK);
        if (bs_isa_chosen()->multiply_skinny)
            check_skinny_function(bs_isa_chosen()->multiply_skinny);
    }
    REQUIRE(bs_cpu_choose_instruction_set(bs_cpu_instruction_set(0), false) == BS_OK);
}

static void bfloat16_gemms_match_the_reference_on_rounded_factors(void) {
    const bs_isa *isa = bs_isa_chosen();
    SKIP_UNLESS(isa->multiply_in_bfloat16 && bs_cpu_has_bfloat16(),
                "this CPU has no bfloat16 instructions");
    printf("comparing %s with bfloat16%s\n", isa->name, bs_amx_gemm() ? ", and AMX" : "");
    check_gemm_function("pairs", isa->multiply_in_bfloat16, true);
    if (bs_amx_gemm()) check_gemm_function("AMX", bs_amx_gemm(), true);
}

RUN_TESTS("gemm", gemms_in_float32_are_right, thin_gemms_are_right, skinny_gemms_are_right,
          bfloat16_gemms_match_the_reference_on_rounded_factors)
