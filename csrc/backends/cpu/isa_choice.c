/* Detects the processor's instruction sets, and holds the process-wide choice among them. */
#include "backends/cpu/isa_choice.h"

#include <stdatomic.h>
#include <string.h>

#include "backends/cpu/isa.h"

#ifdef __x86_64__
#include <cpuid.h>

/* Older versions of clang do not know F16C by name in __builtin_cpu_supports. */
static bool has_f16c(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

static _Atomic(const bs_isa *) chosen;
static _Atomic(bs_gemm_function *) bfloat16_gemm;

bool bs_cpu_has_bfloat16(void) {
#ifdef __x86_64__
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx512f") && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) &&
           (eax >> 5 & 1U); /* AVX512-BF16 */
#elif defined(__aarch64__)
    return getauxval(AT_HWCAP2) >> 14 & 1U; /* HWCAP2_BF16 */
#else
    return false;
#endif
}

bool bs_cpu_bfloat16_is_faster(void) {
#ifdef __x86_64__
    return bs_cpu_has_bfloat16() && (__builtin_cpu_is("amd") || bs_amx_gemm());
#else
    return false;
#endif
}

bs_gemm_function *bs_bfloat16_chosen(void) {
    return atomic_load(&bfloat16_gemm);
}

static bs_gemm_function *best_in_bfloat16(const bs_isa *isa) {
    if (!isa->multiply_in_bfloat16 || !bs_cpu_has_bfloat16()) return NULL;
    bs_gemm_function *on_tiles = bs_amx_gemm();
    return on_tiles ? on_tiles : isa->multiply_in_bfloat16;
}

/* The index-th instruction set that this processor has, best first. */
static const bs_isa *supported(int index) {
    const bs_isa *sets[4] = {0};
    int count = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) sets[count++] = &bs_isa_avx512;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c())
        sets[count++] = &bs_isa_avx2;
#elif defined(__aarch64__)
    sets[count++] = &bs_isa_neon;
#endif
    sets[count++] = &bs_isa_plain;
    return index < count ? sets[index] : NULL;
}

const bs_isa *bs_isa_chosen(void) {
    const bs_isa *isa = atomic_load(&chosen);
    return isa ? isa : supported(0);
}

const char *bs_cpu_instruction_set(int index) {
    const bs_isa *isa = supported(index);
    return isa ? isa->name : NULL;
}

bs_status bs_cpu_choose_instruction_set(const char *name, bool bfloat16) {
    for (int i = 0; supported(i); i++) {
        if (strcmp(supported(i)->name, name) != 0) continue;
        atomic_store(&chosen, supported(i));
        atomic_store(&bfloat16_gemm, bfloat16 ? best_in_bfloat16(supported(i)) : NULL);
        return BS_OK;
    }
    return bs_fail(BS_DEVICE, "this processor has no instruction set named \"%s\"", name);
}
