/* Allocates host memory: small buffers from the C heap, and large buffers with mmap. */
#include "backends/cpu/pages.h"

#include "base/sizes.h"
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/sizes.h"

enum { HUGE_PAGE_BYTES = 2 << 20, PREFERRED_NODE_POLICY = 1 };

#ifdef __SANITIZE_ADDRESS__
#define SMALLEST_MAPPING BS_SIZE_LIMIT /* the sanitizer guards only what malloc returns */
#else
#define SMALLEST_MAPPING (256 << 10)
#endif

static size_t whole_pages(int64_t bytes) {
    return (size_t)bs_round_up(bytes, sysconf(_SC_PAGESIZE));
}

/* Maps one huge page extra and unmaps both ends, so that the start is aligned to a huge page. */
static void *map_aligned(size_t bytes) {
    const size_t spare = bytes >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : 0;
    char *mapped =
        mmap(NULL, bytes + spare, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return NULL;
    if (!spare) return mapped;
    const size_t before = -(uintptr_t)mapped % HUGE_PAGE_BYTES;
    if (before) munmap(mapped, before);
    munmap(mapped + before + bytes, spare - before);
    (void)madvise(mapped + before, bytes, MADV_HUGEPAGE);
    return mapped + before;
}

/* This is only a hint. If a container forbids the call, the pages are placed at first touch. */
static void prefer_node(void *data, size_t bytes, int node) {
    if (node < 0 || node >= 63) return;
    const unsigned long nodes = 1UL << node;
    (void)syscall(SYS_mbind, data, bytes, PREFERRED_NODE_POLICY, &nodes, 64UL, 0U);
}

bs_status bs_pages_allocate(void **data, int node, bs_memory_kind kind, int64_t bytes) {
    (void)kind;
    if (bytes < SMALLEST_MAPPING) {
        if (posix_memalign(data, BS_ALIGNMENT, (size_t)bytes) != 0) *data = NULL;
    } else {
        *data = map_aligned(whole_pages(bytes));
        if (*data) prefer_node(*data, whole_pages(bytes), node);
    }
    return *data ? BS_OK
                 : bs_fail(BS_OUT_OF_MEMORY, "the host refused %lld bytes", (long long)bytes);
}

void bs_pages_release(void *data, int node, bs_memory_kind kind, int64_t bytes) {
    (void)node, (void)kind;
    if (bytes < SMALLEST_MAPPING)
        free(data);
    else
        munmap(data, whole_pages(bytes));
}

static int64_t limit_on(int resource) {
    struct rlimit limit;
    const bool is_set = getrlimit(resource, &limit) == 0 && limit.rlim_cur < (rlim_t)INT64_MAX;
    return is_set ? (int64_t)limit.rlim_cur : INT64_MAX;
}

int64_t bs_pages_left(void) {
    const int64_t total_limit = limit_on(RLIMIT_AS), data_limit = limit_on(RLIMIT_DATA);
    if (total_limit == INT64_MAX && data_limit == INT64_MAX) return INT64_MAX;
    char text[256] = "";
    const int file = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    if (file >= 0) {
        if (read(file, text, sizeof text - 1) < 0) *text = 0;
        close(file);
    }
    enum { TOTAL = 0, DATA = 5 }; /* the file's fields */
    int64_t used[DATA + 1];
    char *next = text;
    for (int i = 0; i <= DATA; i++) used[i] = strtoll(next, &next, 10) * sysconf(_SC_PAGESIZE);
    return bs_min(total_limit - used[TOTAL], data_limit - used[DATA]);
}
