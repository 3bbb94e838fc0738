/* The CPU back end's memory: large buffers come straight from the kernel, on huge pages and on the
 * device's own NUMA node, and go straight back to the kernel. The contracts are those of `allocate`
 * and `release` in backend.h. */
#ifndef BS_BACKENDS_CPU_PAGES_H
#define BS_BACKENDS_CPU_PAGES_H

#include "backends/backend.h"

bs_status bs_pages_allocate(void **data, int node, bs_memory_kind kind, int64_t bytes);

void bs_pages_release(void *data, int node, bs_memory_kind kind, int64_t bytes);

/* The bytes that the process can still map under `ulimit -v` and `ulimit -d`; INT64_MAX without
 * such a limit. */
int64_t bs_pages_left(void);

#endif
