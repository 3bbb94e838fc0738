/* The kernels, loaded onto a card. */
#ifndef BS_BACKENDS_CUDA_MODULE_H
#define BS_BACKENDS_CUDA_MODULE_H

#include "backends/cuda/driver.h"
#include "backends/cuda/kernels/arguments.h"

#define BS_KERNEL_MEMBER(name, arguments) bs_cu_function name;
typedef struct {
    BS_KERNELS(BS_KERNEL_MEMBER)
} bs_kernels;

/* Finds the card's kernels, which the first call compiles or reads from the cache. They stay loaded
 * as long as the process. The card's context is current, and NVRTC has been loaded. */
bs_status bs_cuda_load_kernels(bs_kernels *kernels, const bs_card *card);

#endif
