/* The kernels with no intrinsics, for any processor. */
#define ISA_SYMBOL bs_isa_plain
#define ISA_NAME "plain"
#define ISA_FLOPS 15e9
#define LANES 4
#define TILE_VECTORS 2

#include "backends/cpu/kernels/table.h"
