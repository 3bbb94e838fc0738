/* Decides which fast paths an engine takes. Each is tried once for each card, when an engine first
 * wants it, and one that fails leaves a notice for whoever can warn the user. */
#include <string.h>

#include "backends/cuda/cuda.h"
#include "backends/cuda/trial.h"
#include "base/heap.h"

static const struct {
    const char *variable, *title;
    int oldest_architecture;
    bs_trial_design *design;
} paths[BS_FAST_PATH_COUNT] = {
    [BS_TENSOR_ATTENTION] = {"BLOCKSPREAD_ATTENTION", "attention on tensor cores", 80,
                             bs_attention_trial},
    [BS_SPLIT_KEY_DECODING] = {"BLOCKSPREAD_DECODING", "split-key decoding", 0, bs_decoding_trial},
    [BS_PLANNED_PRODUCTS] = {"BLOCKSPREAD_PRODUCTS", "cuBLASLt", 0, bs_products_trial},
    [BS_JOINT_UPDATES] = {"BLOCKSPREAD_UPDATES", "updating many tensors at once", 0,
                          bs_updates_trial},
    [BS_GRAPHS] = {"BLOCKSPREAD_GRAPHS", "replaying CUDA graphs", 0, bs_graphs_trial},
};

typedef struct {
    const bs_card *card;
    bs_fast_path path;
    bool passed, reported;
} verdict;

/* Held during a trial: other engines of the card are waiting for the same verdict. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static BS_LIST(verdict) verdicts;

bs_status bs_cuda_read_switch(bool *changed, const char *variable, const char *usual,
                              const char *other) {
    const char *value = getenv(variable);
    *changed = value && strcmp(value, other) == 0;
    if (!value || !value[0] || *changed || strcmp(value, usual) == 0) return BS_OK;
    return bs_fail(BS_INVALID, "%s must be %s or %s, not '%s'", variable, usual, other, value);
}

static bs_status judge(bool *passed, bs_cuda_engine *engine, bs_fast_path path) {
    for (int i = 0; i < verdicts.count; i++) {
        if (verdicts.items[i].card != engine->card || verdicts.items[i].path != path) continue;
        *passed = verdicts.items[i].passed;
        return BS_OK;
    }
    verdict found = {.card = engine->card, .path = path};
    const bs_status status = bs_trial_hold(&found.passed, engine, path, paths[path].design);
    if (status != BS_OK) {
        return bs_fail(status, "%s, while checking %s (%s=plain does without it)", bs_message(),
                       paths[path].title, paths[path].variable);
    }
    if (!found.passed) {
        BS_TRY(bs_cuda_leave_notice(
            "%s failed its check on cuda:%d, so the plain path is used, which is "
            "slower: %.300s. %s=plain skips the check",
            paths[path].title, engine->card->ordinal, bs_message(), paths[path].variable));
    }
    BS_TRY(BS_APPEND(verdicts, found));
    *passed = found.passed;
    return BS_OK;
}

bs_status bs_cuda_choose_paths(bs_cuda_engine *engine) {
    BS_TRY(bs_cuda_read_switch(&engine->tf32, "BLOCKSPREAD_TF32", "0", "1"));
    for (bs_fast_path path = 0; path < BS_FAST_PATH_COUNT; path++) {
        bool plain, passed = false;
        BS_TRY(bs_cuda_read_switch(&plain, paths[path].variable, "auto", "plain"));
        if (!plain && engine->card->architecture >= paths[path].oldest_architecture) {
            pthread_mutex_lock(&lock);
            const bs_status status = judge(&passed, engine, path);
            pthread_mutex_unlock(&lock);
            BS_TRY(status);
        }
        engine->takes[path] = passed;
    }
    return BS_OK;
}

void bs_cuda_report_path(const bs_cuda_engine *engine, bs_fast_path path) {
    pthread_mutex_lock(&lock);
    for (int i = 0; i < verdicts.count; i++) {
        verdict *own = &verdicts.items[i];
        if (own->card != engine->card || own->path != path || own->reported) continue;
        const bs_status status = bs_cuda_leave_notice(
            "%s keeps failing on cuda:%d, so the plain path is used, which is slower: "
            "%.300s. %s=plain does not try it",
            paths[path].title, engine->card->ordinal, bs_message(), paths[path].variable);
        own->reported = status == BS_OK;
    }
    pthread_mutex_unlock(&lock);
}
