/* Finds the instruction sets that this processor has, and chooses whose kernels to use. Any thread
 * may call these functions. */
#ifndef BS_BACKENDS_CPU_ISA_CHOICE_H
#define BS_BACKENDS_CPU_ISA_CHOICE_H

#include <stdbool.h>

#include "base/status.h"

/* The name of the index-th supported instruction set, best first; NULL past the end. */
const char *bs_cpu_instruction_set(int index);

/* Chooses the kernels for devices that are opened from now on. The default is the best instruction
 * set. With `bfloat16`, large GEMMs round their operands to bfloat16 if the processor has
 * instructions for that type. */
bs_status bs_cpu_choose_instruction_set(const char *name, bool bfloat16);

bool bs_cpu_has_bfloat16(void);

/* Whether those instructions are known to beat float32. AMX does, and so does AVX512-BF16 on AMD's
 * processors; on Intel's it is slower, and Arm's have not been timed. */
bool bs_cpu_bfloat16_is_faster(void);

#endif
