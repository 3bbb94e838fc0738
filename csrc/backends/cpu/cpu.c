/* Implements backend.h for the CPU: chooses each op's kernel, and runs it on the thread pool. */
#include "backends/cpu/cpu.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "backends/cpu/gemm.h"
#include "backends/cpu/isa.h"
#include "backends/cpu/pages.h"
#include "backends/cpu/thread_pool.h"
#include "base/clock.h"
#include "base/heap.h"

/* An op whose operands are all smaller than this is not worth waking the other threads for. */
#ifdef __SANITIZE_THREAD__
/* Even tiny models then show the sanitizer how each kernel splits its work. */
enum { SMALLEST_SHARED_OPERAND = 1 };
#else
enum { SMALLEST_SHARED_OPERAND = 8192 };
#endif

/* The rough bandwidth of one core in the kernels other than GEMMs. */
static const double CORE_BYTES_PER_SECOND = 10e9;

typedef struct {
    const bs_isa *isa;
    bs_thread_pool *pool;
    int threads;
    bs_gemm_function *in_bfloat16;
} cpu_context;

typedef struct {
    double seconds;
} cpu_event;

/* The threads of all the open devices. */
static _Atomic int open_threads;

static bs_status cpu_open(bs_device_context **context, const bs_device_options *options) {
    if (options->core_count < 1) return bs_fail(BS_INVALID, "a CPU device needs at least one core");
    cpu_context *cpu;
    BS_TRY(BS_NEW(cpu, 1));
    *cpu = (cpu_context){.isa = bs_isa_chosen(), .threads = options->core_count};
    cpu->in_bfloat16 = bs_bfloat16_chosen();
    bs_status status = bs_thread_pool_start(&cpu->pool, options->cores, options->core_count);
    if (status == BS_OK) status = bs_blas_prepare_threads(cpu->pool);
    if (status != BS_OK) {
        bs_thread_pool_stop(cpu->pool);
        free(cpu);
        return status;
    }
    open_threads += cpu->threads;
    *context = (bs_device_context *)cpu;
    return BS_OK;
}

static void cpu_close(bs_device_context *context) {
    open_threads -= ((cpu_context *)context)->threads;
    bs_thread_pool_stop(((cpu_context *)context)->pool);
    free(context);
}

static bs_status cpu_describe(bs_device_facts *facts, bs_device_context *context) {
    const cpu_context *cpu = (const cpu_context *)context;
    const int64_t page = sysconf(_SC_PAGESIZE);
    *facts = (bs_device_facts){.total_bytes = page * sysconf(_SC_PHYS_PAGES),
                               .free_bytes = page * sysconf(_SC_AVPHYS_PAGES),
                               .flops = cpu->threads * cpu->isa->flops,
                               .bytes_per_second = cpu->threads * CORE_BYTES_PER_SECOND};
    (void)snprintf(facts->model, sizeof facts->model, "%d %s, %s%s", cpu->threads,
                   cpu->threads == 1 ? "core" : "cores", cpu->isa->name,
                   cpu->in_bfloat16 ? " with bfloat16" : "");
    return BS_OK;
}

static bs_status cpu_prepare(bs_device_context *context) {
    (void)context;
    return BS_OK;
}

static bs_status cpu_connect(bool *direct, bool *broken, bs_device_context *context,
                             bs_device_context *peer) {
    (void)context, (void)peer;
    *direct = true;
    *broken = false;
    return BS_OK;
}

static bs_status cpu_copy_with_host(bs_device_context *context, bs_address to, bs_address from,
                                    int64_t bytes) {
    (void)context;
    memcpy(to.data, from.data, (size_t)bytes);
    return BS_OK;
}

static bs_status cpu_copy(bs_device_context *context, bs_queue queue, bs_address to,
                          bs_address from, int64_t bytes) {
    (void)queue;
    return cpu_copy_with_host(context, to, from, bytes);
}

static bs_status cpu_clear(bs_device_context *context, void *data, int64_t bytes) {
    (void)context;
    memset(data, 0, (size_t)bytes);
    return BS_OK;
}

static const bs_cpu_kernel *find_kernel(const cpu_context *cpu, const bs_launch *launch) {
    const bs_cpu_kernel *gemm = bs_gemm_kernel(launch->kind);
    return gemm && bs_gemm_takes(cpu->isa, launch) ? gemm : &cpu->isa->kernels[launch->kind];
}

static int64_t thread_scratch_floats(const bs_cpu_kernel *kernel, const bs_launch *launch) {
    return kernel->scratch_floats ? bs_aligned(kernel->scratch_floats(launch)) : 0;
}

int64_t bs_cpu_scratch_bytes(int threads, const bs_launch *launch) {
    const cpu_context cpu = {.isa = bs_isa_chosen(), .threads = threads};
    return bs_cpu_backend.scratch_bytes((const bs_device_context *)&cpu, launch);
}

static int64_t cpu_scratch_bytes(const bs_device_context *context, const bs_launch *launch) {
    const cpu_context *cpu = (const cpu_context *)context;
    int64_t floats = thread_scratch_floats(find_kernel(cpu, launch), launch);
    if (launch->kind == BS_OP_LINEAR) { /* a smaller micro-batch may take the other kernel */
        bs_launch few = *launch;
        few.in[0].rows = bs_min(few.in[0].rows, BS_MOST_FEW_ROWS);
        floats = bs_max(floats, thread_scratch_floats(&cpu->isa->kernels[BS_OP_LINEAR], &few));
    }
    return bs_size_multiply(floats, cpu->threads * (int64_t)sizeof(float));
}

typedef struct {
    void (*phase)(const bs_share *share);
    bs_share share;
} shared_phase;

static void run_share(void *context, int thread) {
    const shared_phase *shared = context;
    bs_share share = shared->share;
    share.thread = thread;
    shared->phase(&share);
}

static bs_status cpu_run(bs_device_context *context, const bs_launch *launch) {
    const cpu_context *cpu = (const cpu_context *)context;
    int64_t largest = 0, longest_side = 0;
    for (int i = 0; i < BS_MAX_OPERANDS; i++) {
        const bs_matrix *operand = bs_launch_operand((bs_launch *)launch, i);
        largest = bs_max(largest, operand->rows * operand->width);
        longest_side = bs_max(longest_side, bs_max(operand->rows, operand->stride));
    }
    const bool is_gemm = bs_gemm_kernel(launch->kind) != NULL;
    if (is_gemm && !bs_blas_is_loaded())
        return bs_fail(BS_DEVICE, "no BLAS library has been loaded");
    if (is_gemm && longest_side > INT_MAX)
        return bs_fail(BS_INVALID, "a matrix has a side of %lld; the BLAS takes at most %d",
                       (long long)longest_side, INT_MAX);

    const bs_cpu_kernel *kernel = find_kernel(cpu, launch);
    _Alignas(64) _Atomic int64_t taken = 0;
    const bs_share share = {.launch = launch,
                            .isa = cpu->isa,
                            .in_bfloat16 = cpu->in_bfloat16,
                            .threads = largest < SMALLEST_SHARED_OPERAND ? 1 : cpu->threads,
                            .scratch_floats = thread_scratch_floats(kernel, launch),
                            .interrupt = bs_interrupt_watched(),
                            .taken = &taken,
                            .open_threads = open_threads};
    for (int i = 0; i < BS_MOST_PHASES && kernel->phases[i]; i++) {
        taken = 0;
        if (share.threads == 1)
            kernel->phases[i](&share);
        else
            bs_thread_pool_run(cpu->pool, run_share, &(shared_phase){kernel->phases[i], share});
    }
    if (bs_share_is_stopped(&share)) return bs_fail(BS_INTERRUPTED, "stopped");
    if (kernel->finish) kernel->finish(&share);
    return BS_OK;
}

static bs_status cpu_create_event(bs_event **event, bs_device_context *context, bool timed) {
    (void)context, (void)timed;
    cpu_event *made;
    BS_TRY(BS_NEW(made, 1));
    *event = (bs_event *)made;
    return BS_OK;
}

static void cpu_destroy_event(bs_device_context *context, bs_event *event) {
    (void)context;
    free(event);
}

static bs_status cpu_record(bs_device_context *context, bs_queue queue, bs_event *event) {
    (void)context, (void)queue;
    ((cpu_event *)event)->seconds = bs_clock_seconds();
    return BS_OK;
}

static bs_status cpu_wait(bs_device_context *context, bs_queue queue, bs_event *event) {
    (void)context, (void)queue, (void)event;
    return BS_OK;
}

static bs_status cpu_wait_on_host(bs_device_context *context, bs_event *event) {
    (void)context, (void)event;
    return BS_OK;
}

static bs_status cpu_elapsed(double *seconds, bs_device_context *context, bs_event *start,
                             bs_event *end) {
    (void)context;
    *seconds = ((const cpu_event *)end)->seconds - ((const cpu_event *)start)->seconds;
    return BS_OK;
}

static bs_status cpu_synchronize(bs_device_context *context) {
    (void)context;
    return BS_OK;
}

static uintptr_t cpu_stream_handle(const bs_device_context *context) {
    (void)context;
    return 0;
}

const bs_backend bs_cpu_backend = {
    .name = "cpu",
    .is_host = true,
    .open = cpu_open,
    .close = cpu_close,
    .describe = cpu_describe,
    .prepare = cpu_prepare,
    .allocate = bs_pages_allocate,
    .release = bs_pages_release,
    .connect = cpu_connect,
    .copy = cpu_copy,
    .copy_with_host = cpu_copy_with_host,
    .clear = cpu_clear,
    .scratch_bytes = cpu_scratch_bytes,
    .run = cpu_run,
    .head_rows = 256,
    .most_head_rows = 256,
    .create_event = cpu_create_event,
    .destroy_event = cpu_destroy_event,
    .record = cpu_record,
    .wait = cpu_wait,
    .wait_on_host = cpu_wait_on_host,
    .elapsed = cpu_elapsed,
    .synchronize = cpu_synchronize,
    .stream_handle = cpu_stream_handle,
};
