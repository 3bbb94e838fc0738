#include "backends/cuda/module.h"

#include <errno.h>
#include <time.h>

#include "backends/cuda/compile.h"
#include "backends/cuda/cuda.h"
#include "base/heap.h"
#include "base/interrupt.h"
#include "base/thread.h"

typedef struct {
    const bs_card *card;
    bs_cubin cubin; /* shared by cards of one architecture, so that they compile once */
    bs_kernels kernels;
} loaded_module;

/* Held while compiling: the other devices' workers are waiting for the same result. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static BS_LIST(loaded_module) modules;

/* NVRTC takes half a minute and cannot be stopped, so it has a thread of its own. A worker that is
 * interrupted leaves it running, and the next one takes its result. */
static struct {
    bool has_thread;
    pthread_t thread;
    int architecture;
    bs_cubin cubin;
    bs_error error;
} compilation;

static void *compile_and_keep(void *unused) {
    bs_text log = {0};
    const bs_status status = bs_cuda_compile(&compilation.cubin, &log, compilation.architecture);
    free(log.data);
    bs_error_keep_first(&compilation.error, status);
    if (status == BS_OK)
        bs_cuda_cache_write(bs_cuda_cache_entry(compilation.architecture), compilation.cubin);
    return unused;
}

static bs_status wait_a_little(void) {
    nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    return bs_interrupt_check();
}

static bs_status join_compilation(void) {
    while (pthread_tryjoin_np(compilation.thread, NULL) == EBUSY) BS_TRY(wait_a_little());
    compilation.has_thread = false;
    return BS_OK;
}

static bs_status compile(bs_cubin *cubin, int architecture) {
    if (compilation.has_thread && compilation.architecture != architecture) {
        BS_TRY(join_compilation());
        free(compilation.cubin.data);
    }
    if (!compilation.has_thread) {
        compilation.architecture = architecture;
        compilation.cubin = (bs_cubin){0};
        compilation.error.status = BS_OK;
        BS_TRY(bs_thread_start(&compilation.thread, compile_and_keep, NULL));
        compilation.has_thread = true;
    }
    BS_TRY(join_compilation());
    *cubin = compilation.cubin;
    return bs_error_raise(&compilation.error);
}

void bs_cuda_finish_compiling(void) {
    if (bs_cuda_forked()) return;
    pthread_mutex_lock(&lock);
    if (compilation.has_thread && join_compilation() == BS_OK) free(compilation.cubin.data);
    pthread_mutex_unlock(&lock);
}

/* Asking for each function also loads it now, rather than in the middle of a step. */
static bs_status find_functions(bs_kernels *kernels, const bs_card *card, bs_cu_module module) {
#define FIND(name, arguments)                                                                      \
    BS_TRY(BS_DRIVER(card, cuModuleGetFunction, &kernels->name, module, "bs_" #name));
    BS_KERNELS(FIND)
    return BS_OK;
}

/* On success, `modules` owns the cubin. */
static bs_status load(bs_kernels *kernels, const bs_card *card, bs_cubin cubin) {
    bs_cu_module module;
    BS_TRY(BS_DRIVER(card, cuModuleLoadData, &module, cubin.data));
    bs_status status = find_functions(kernels, card, module);
    if (status == BS_OK) status = BS_APPEND(modules, (loaded_module){card, cubin, *kernels});
    if (status != BS_OK) bs_driver.cuModuleUnload(module);
    return status;
}

static bs_status load_new_architecture(bs_kernels *kernels, const bs_card *card) {
    bs_cubin cubin = {0};
    if (bs_cuda_cache_read(&cubin, bs_cuda_cache_entry(card->architecture))) {
        const bs_status status = load(kernels, card, cubin);
        if (status != BS_OK) free(cubin.data);
        /* An entry that the driver refuses is replaced, or it would fail every later run too. */
        if (status != BS_DEVICE) return status;
    }

    BS_TRY(compile(&cubin, card->architecture));
    const bs_status status = load(kernels, card, cubin);
    if (status != BS_OK) free(cubin.data);
    return status;
}

static bs_status find_or_load(bs_kernels *kernels, const bs_card *card) {
    const loaded_module *alike = NULL;
    for (int i = 0; i < modules.count; i++) {
        const loaded_module *module = &modules.items[i];
        if (module->card == card) {
            *kernels = module->kernels;
            return BS_OK;
        }
        if (module->card->architecture == card->architecture) alike = module;
    }
    return alike ? load(kernels, card, alike->cubin) : load_new_architecture(kernels, card);
}

bs_status bs_cuda_load_kernels(bs_kernels *kernels, const bs_card *card) {
    while (pthread_mutex_trylock(&lock) == EBUSY) BS_TRY(wait_a_little());
    const bs_status status = find_or_load(kernels, card);
    pthread_mutex_unlock(&lock);
    return status;
}
