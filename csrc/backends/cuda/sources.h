/* The text of the kernels, embedded in the library for NVRTC to compile. */
#ifndef BS_BACKENDS_CUDA_SOURCES_H
#define BS_BACKENDS_CUDA_SOURCES_H

enum { BS_CUDA_SOURCE_COUNT = 27 };

/* The first is the program. The rest are what it includes, by the names that it uses. */
extern const char *const bs_cuda_source_names[BS_CUDA_SOURCE_COUNT];
extern const char *const bs_cuda_source_texts[BS_CUDA_SOURCE_COUNT];

#endif
