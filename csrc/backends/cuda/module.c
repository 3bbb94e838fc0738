#include "backends/cuda/module.h"

#include <pthread.h>

#include "backends/cuda/compile.h"
#include "base/heap.h"

typedef struct {
    const bs_card *card;
    bs_cubin cubin; /* shared by cards of one architecture, so that they compile once */
    bs_kernels kernels;
} loaded_module;

/* Held while compiling: the other devices' workers are waiting for the same result. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static BS_LIST(loaded_module) modules;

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
    const bs_cache_entry entry = bs_cuda_cache_entry(card->architecture);
    bs_cubin cubin = {0};
    if (bs_cuda_cache_read(&cubin, entry)) {
        const bs_status status = load(kernels, card, cubin);
        if (status != BS_OK) free(cubin.data);
        /* An entry that the driver refuses is replaced, or it would fail every later run too. */
        if (status != BS_DEVICE) return status;
    }

    bs_text log = {0};
    bs_status status = bs_cuda_compile(&cubin, &log, card->architecture);
    free(log.data);
    if (status != BS_OK) return status;
    bs_cuda_cache_write(entry, cubin);
    status = load(kernels, card, cubin);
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
    pthread_mutex_lock(&lock);
    const bs_status status = find_or_load(kernels, card);
    pthread_mutex_unlock(&lock);
    return status;
}
