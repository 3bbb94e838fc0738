/* The self-test case of the grouped GEMMs' fast kernels. */
#ifndef BS_BACKENDS_CUDA_SELFTEST_EXPERTS_H
#define BS_BACKENDS_CUDA_SELFTEST_EXPERTS_H

#include "backends/cuda/selftest/selftest.h"

/* The module under test is the tensor-core kernels' or the few-row kernel's. */
bs_selftest_case bs_experts_selftest;

#endif
