/* Splits the prompts into groups, and runs their search on the GPUs or on the host. */
#include "generate/generate.h"

#include "base/sizes.h"
#include "generate/async_decode.h"
#include "generate/search.h"
#include "generate/search_selftest.h"
#include "pipeline/state/mesh.h"

typedef struct {
    bs_padded_batch prompts;
    int64_t first_row; /* in the global batch, over all data-parallel ranks */
    int64_t *sequences;
    int longest;
} row_group;

typedef struct {
    const bs_placed_model *placed;
    const bs_generation *options;
    bs_decoding decoding;
    row_group groups[BS_MAX_DEVICES];
    int count;
    bs_search_gpus gpus;
    bs_async_decode_group *on_gpus; /* [count] if the search runs on the GPUs */
    bs_decoder *decoders;           /* [count] if it runs on the host */
} generating;

static void split_rows(generating *all, int64_t *sequences, const bs_padded_batch *prompts) {
    const bs_generation *options = all->options;
    for (int index = 0; index < all->count; index++) {
        const int64_t first = prompts->rows * index / all->count;
        row_group *group = &all->groups[index];
        *group = (row_group){.prompts = *prompts, .first_row = options->first_row + first};
        group->sequences = sequences + first * options->returned * options->max_length;
        bs_padded_batch *own = &group->prompts;
        own->rows = prompts->rows * (index + 1) / all->count - first;
        for (bs_side side = 0; side < BS_SIDE_COUNT; side++) {
            if (own->ids[side]) own->ids[side] += first * own->length[side];
            if (own->mask[side]) own->mask[side] += first * own->length[side];
        }
    }
}

static bs_status search_group_on_host(bs_worker_group *worker_group, void *context, int index) {
    (void)worker_group;
    generating *all = context;
    const bs_generation *options = all->options;
    row_group *group = &all->groups[index];
    bs_status status = BS_OK;
    bs_search search = {0};
    bs_decoder *decoder = &all->decoders[index];
    BS_TRY_OR_CLEAN(bs_search_open(&search, group->sequences, &group->prompts, group->first_row,
                                   options, all->placed->graph->rules.classes));
    BS_TRY_OR_CLEAN(bs_decoder_open(decoder, all->placed, &group->prompts, all->decoding));
    for (;;) {
        const int stale = bs_decoder_is_stale(decoder) ? search.live_count : 0;
        enum { LIVE, STALE };
        double most[] = {[LIVE] = search.live_count, [STALE] = stale}; /* of any rank */
        if (bs_mesh_needs_all_ranks(all->placed, false))
            BS_TRY_OR_CLEAN(bs_mesh_agree(all->placed, most, BS_COUNT_OF(most), false));
        if (most[LIVE] == 0) break;
        if (most[STALE] > 0) BS_TRY_OR_CLEAN(bs_decoder_refill(decoder, search.live, stale));
        BS_TRY_OR_CLEAN(bs_decoder_step(decoder, search.live, search.live_count));
        if (search.live_count == 0) continue;
        BS_TRY_OR_CLEAN(bs_search_advance(&search, decoder->logits));
        BS_TRY_OR_CLEAN(bs_interrupt_check());
        if (options->on_token && !options->on_token(options->context, search.length))
            BS_TRY_OR_CLEAN(bs_fail(BS_INTERRUPTED, "interrupted"));
    }
    group->longest = search.longest;
cleanup:
    bs_search_close(&search);
    return status;
}

/* Gives each group of rows a thread. A single group runs on the caller's thread, with a NULL worker
 * group. */
static bs_status run_groups(generating *all, bs_task task) {
    if (all->count == 1) return task(NULL, all, 0);
    bs_worker threads[BS_MAX_DEVICES], *workers[BS_MAX_DEVICES];
    bs_status status = BS_OK;
    int started = 0;
    for (; started < all->count; started++) {
        workers[started] = &threads[started];
        BS_TRY_OR_CLEAN(bs_worker_start(workers[started]));
    }
    status = bs_worker_group_run(workers, all->count, task, all, bs_interrupt_watched());
cleanup:
    while (started > 0) bs_worker_stop(workers[--started]);
    return status;
}

/* The decoders close together, so that the peak memory does not depend on the threads' timing. */
static bs_status search_on_host(generating *all) {
    BS_TRY(BS_NEW(all->decoders, all->count));
    const bs_status status = run_groups(all, search_group_on_host);
    for (int i = 0; i < all->count; i++) bs_decoder_close(&all->decoders[i]);
    free(all->decoders);
    return status;
}

static bs_status open_on_gpus(bs_worker_group *worker_group, void *context, int index) {
    (void)worker_group;
    const generating *all = context;
    const row_group *group = &all->groups[index];
    return bs_async_decode_open(&all->on_gpus[index], group->sequences, all->placed,
                                &group->prompts, group->first_row, all->options, all->decoding,
                                &all->gpus);
}

static bs_status search_on_gpus(generating *all) {
    BS_TRY(BS_NEW(all->on_gpus, all->count));
    bs_status status = run_groups(all, open_on_gpus);
    if (status == BS_OK) status = bs_async_decode_run(all->on_gpus, all->count);
    for (int i = 0; i < all->count; i++) {
        all->groups[i].longest = all->on_gpus[i].search.longest;
        bs_async_decode_close(&all->on_gpus[i]);
    }
    free(all->on_gpus);
    return status;
}

/* The decoder leaves masked tokens out, but transformers counts them in a window. */
static bs_status check_gaps(const bs_padded_batch *prompts, int64_t window, int max_length) {
    const int64_t length = prompts->length[BS_TARGET];
    const uint8_t *mask = prompts->mask[BS_TARGET];
    if (!mask || !window || max_length - 1 <= window) return BS_OK;
    for (int64_t place = 0; place < prompts->rows * length; place++)
        if (place % length && mask[place - 1] && !mask[place])
            return bs_fail(BS_INVALID,
                           "row %lld of the prompts has padding between its tokens, which would "
                           "count in this model's sliding window; put all padding on the left, or "
                           "pass an attention_mask of ones if those pad ids are text",
                           (long long)(place / length));
    return BS_OK;
}

bs_status bs_generate(int64_t *sequences, int *length, bs_placed_model *placed,
                      const bs_padded_batch *prompts, const bs_generation *options) {
    BS_TRY(bs_device_check_process(placed->devices[0]));
    const bs_batch_rules *rules = &placed->graph->rules;
    BS_TRY(bs_padded_check(prompts, rules));
    BS_TRY(check_gaps(prompts, rules->window, options->max_length));
    int most_at_once;
    BS_TRY(bs_decoder_prepare(&most_at_once, placed, options->without_adapters));
    generating all = {.placed = placed,
                      .options = options,
                      .decoding = bs_decoding_of(prompts, options, rules),
                      .count = options->on_token ? 1 : (int)bs_min(prompts->rows, most_at_once)};
    split_rows(&all, sequences, prompts);

    bool uses_gpus = false;
    BS_TRY(bs_async_decode_find_gpus(&all.gpus, placed, options->beams));
    if (all.gpus.count)
        BS_TRY(bs_search_selftest_run(&uses_gpus, &all.gpus, bs_interrupt_watched()));
    BS_TRY(uses_gpus ? search_on_gpus(&all) : search_on_host(&all));
    *length = 0;
    for (int i = 0; i < all.count; i++) *length = (int)bs_max(*length, all.groups[i].longest);
    return BS_OK;
}
