/* What NVRTC compiles. It sees only the files that ../sources.c embeds. */
#include "backends/cuda/kernels/attention.cu"
#include "backends/cuda/kernels/attention_backward.cu"
#include "backends/cuda/kernels/cross_entropy.cu"
#include "backends/cuda/kernels/elementwise.cu"
#include "backends/cuda/kernels/embed.cu"
#include "backends/cuda/kernels/norm.cu"
#include "backends/cuda/kernels/rotary.cu"
#include "backends/cuda/kernels/sums.cu"
