#include "generate/generate.h"

#include "base/sizes.h"
#include "generate/search.h"
#include "pipeline/mesh.h"

typedef struct {
    const bs_spread *spread;
    const bs_padded_batch *prompts;
    const bs_generation *options;
    int64_t *sequences;
    int groups;
    int lengths[BS_MAX_DEVICES];
} generating;

/* The crew is NULL when the only group runs on the caller's thread. */
static bs_status run_group(bs_crew *crew, void *context, int index) {
    generating *all = context;
    const bs_generation *options = all->options;
    const int64_t first = all->prompts->rows * index / all->groups;
    bs_padded_batch own = *all->prompts;
    own.rows = all->prompts->rows * (index + 1) / all->groups - first;
    for (bs_side side = 0; side < BS_SIDE_COUNT; side++) {
        if (own.ids[side]) own.ids[side] += first * own.length[side];
        if (own.mask[side]) own.mask[side] += first * own.length[side];
    }

    bs_status status = BS_OK;
    bs_search search = {0};
    bs_decoder decoder = {0};
    const bs_interrupt *interrupt = crew ? NULL : options->interrupt;
    int64_t *sequences = all->sequences + first * options->returned * options->max_length;
    BS_TRY_OR_CLEAN(bs_search_open(&search, sequences, &own, options->first_row + first, options,
                                   all->spread->graph->rules.classes));
    BS_TRY_OR_CLEAN(bs_decoder_open(&decoder, all->spread, &own, search.slots_per_row,
                                    options->max_length - search.length, interrupt));
    for (;;) {
        double live = search.live_count;
        if (bs_mesh_takes_all(all->spread, false))
            BS_TRY_OR_CLEAN(bs_mesh_agree(all->spread, &live, 1, false));
        if (live == 0) break;
        BS_TRY_OR_CLEAN(bs_decoder_step(&decoder, search.live, search.live_count));
        if (search.live_count == 0) continue;
        BS_TRY_OR_CLEAN(bs_search_advance(&search, decoder.logits));
        if (crew) BS_TRY_OR_CLEAN(bs_crew_check(crew));
        if ((interrupt && interrupt->requested(interrupt->context)) ||
            (options->on_token && !options->on_token(options->context, search.length)))
            BS_TRY_OR_CLEAN(bs_fail(BS_INTERRUPTED, "interrupted"));
    }
    all->lengths[index] = search.longest;
cleanup:
    bs_decoder_close(&decoder);
    bs_search_close(&search);
    return status;
}

static bs_status run_groups(generating *all) {
    bs_worker threads[BS_MAX_DEVICES], *workers[BS_MAX_DEVICES];
    bs_status status = BS_OK;
    int started = 0;
    for (; started < all->groups; started++) {
        workers[started] = &threads[started];
        BS_TRY_OR_CLEAN(bs_worker_start(workers[started]));
    }
    status = bs_crew_run(workers, all->groups, run_group, all, all->options->interrupt);
cleanup:
    while (started > 0) bs_worker_stop(workers[--started]);
    return status;
}

bs_status bs_generate(int64_t *sequences, int *length, bs_spread *spread,
                      const bs_padded_batch *prompts, const bs_generation *options) {
    BS_TRY(bs_device_check_process(spread->devices[0]));
    BS_TRY(bs_batch_check(prompts, &spread->graph->rules));
    int most_at_once;
    BS_TRY(bs_decoder_prepare(&most_at_once, spread));
    const int64_t groups = options->on_token ? 1 : bs_min(prompts->rows, most_at_once);
    generating all = {
        .spread = spread, .prompts = prompts, .options = options, .groups = (int)groups};
    all.sequences = sequences;
    BS_TRY(groups == 1 ? run_group(NULL, &all, 0) : run_groups(&all));
    *length = 0;
    for (int group = 0; group < groups; group++) *length = (int)bs_max(*length, all.lengths[group]);
    return BS_OK;
}
