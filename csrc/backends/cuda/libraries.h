/* cuBLAS and NVRTC. */
#ifndef BS_BACKENDS_CUDA_LIBRARIES_H
#define BS_BACKENDS_CUDA_LIBRARIES_H

#include <stdint.h>

#include "backends/cuda/abi.h"
#include "backends/cuda/symbols.h"

typedef struct {
    BS_CUBLAS_FUNCTIONS(BS_FUNCTION_POINTER)
} bs_cublas_functions;

typedef struct {
    BS_NVRTC_FUNCTIONS(BS_FUNCTION_POINTER)
} bs_nvrtc_functions;

typedef struct {
    bs_cublas_functions cublas;
    bs_nvrtc_functions nvrtc;
    int nvrtc_major, nvrtc_minor;
    uint64_t nvrtc_build; /* tells apart builds that report the same version */
    char *cache_folder;   /* or NULL */
} bs_cuda_libraries;

/* Constant once bs_cuda_require_libraries has succeeded. */
extern bs_cuda_libraries bs_libraries;

/* Fails unless bs_cuda_load_libraries has succeeded. */
bs_status bs_cuda_require_libraries(void);

#endif
