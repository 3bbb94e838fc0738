/* The three linear ops and their grouped forms. Each of a device's threads computes its own slice
 * of the result, with our own kernel or a single-threaded CBLAS, so devices never share a thread
 * pool. */
#ifndef BS_BACKENDS_CPU_GEMM_H
#define BS_BACKENDS_CPU_GEMM_H

#include "backends/cpu/share.h"
#include "backends/cpu/thread_pool.h"

/* Up to this many rows, our own linear kernel beats the BLAS. */
enum { BS_MOST_FEW_ROWS = 16 };

/* Whether a launch takes bs_gemm_kernel, and not the instruction set's kernel for few rows. */
bool bs_gemm_takes(const bs_isa *isa, const bs_launch *launch);

bool bs_blas_is_loaded(void);

/* The kernel for a linear op, or NULL for any other. */
const bs_cpu_kernel *bs_gemm_kernel(bs_op_kind kind);

/* Loads OpenBLAS or MKL privately from `path`, once. Only the linear ops need it. Without
 * `all_gemms`, the BLAS gets only the GEMMs for which the instruction set has no better kernel. */
bs_status bs_cpu_load_blas(const char *path, bool all_gemms);

/* glibc allocates a thread's storage in OpenBLAS at its first call, and ends the process if it
 * cannot. So under `ulimit -v` or `ulimit -d`, this has each thread of a new pool make that call.
 */
bs_status bs_blas_prepare_threads(bs_thread_pool *pool);

#endif
