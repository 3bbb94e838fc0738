/* Starts rows, deals them to the decoders for each round, and reports those that have ended. */
#include "generate/scheduler.h"

#include <limits.h>
#include <math.h>

#include "base/sizes.h"
#include "generate/async_decode.h"
#include "generate/host_decode.h"
#include "generate/search_selftest.h"
#include "pipeline/state/mesh.h"

/* A row takes more pages once it has them for fewer steps than this, so rounds stay this long. */
enum { FEWEST_STEPS_AHEAD = 32 };

/* A row gets pages for this multiple of its expected length, so that few rows need more. */
static const double HEADROOM = 1.5;

typedef struct {
    bs_placed_model *placed;
    const bs_generation_job *job;
    bs_search_gpus gpus;
    bs_capacity capacity;
    bs_caches caches;
    bs_decoder *decoders;        /* [capacity.decoders] */
    bs_gpu_search *gpu_searches; /* likewise, if the GPUs search */
    bs_host_decode *on_host;     /* otherwise */

    int64_t started; /* prompts */
    bs_demand held;  /* by the rows; `caches` counts their pages */
    /* The rows that have not ended, in the order that they started. Those with pages come first. */
    bs_row_state *rows;
    int row_count;
    int64_t ended_steps, ended_limits; /* sums over the rows that have ended */

    /* The rows of the next round, and their rotary table. */
    bs_row_state **chosen;
    int chosen_count;
    bool is_long;
} scheduler;

static bs_status find_capacity(scheduler *s, bool is_dry) {
    const bs_generation_job *job = s->job;
    bs_call_shape call = {
        .prompts = job->prompts, .count = job->count, .options = job->options, .gpus = &s->gpus};
    BS_TRY(bs_decoder_prepare(&call.most_decoders, s->placed, job->options->without_adapters));
    if (job->on_step) call.most_decoders = 1;
    BS_TRY(bs_async_decode_find_gpus(&s->gpus, s->placed, job->options->beams));
    bool passed = true;
    if (s->gpus.count && !is_dry)
        BS_TRY(bs_search_selftest_run(&passed, &s->gpus, bs_interrupt_watched()));
    if (!passed) s->gpus.count = 0;
    return job->bounds ? bs_capacity_fit(&s->capacity, s->placed, &call, *job->bounds)
                       : bs_capacity_for_all(&s->capacity, s->placed, &call);
}

static bs_status open_scheduler(scheduler *s, bool is_dry) {
    BS_TRY(find_capacity(s, is_dry));
    const bs_capacity *capacity = &s->capacity;
    const bs_generation *options = s->job->options;
    BS_TRY(BS_NEW(s->rows, capacity->most.held[BS_HELD_ROWS]));
    BS_TRY(BS_NEW(s->chosen, capacity->most.held[BS_HELD_ROWS]));
    BS_TRY(bs_caches_open(&s->caches, s->placed, &capacity->caches));
    BS_TRY(BS_NEW(s->decoders, capacity->decoders));
    for (int i = 0; i < capacity->decoders; i++)
        BS_TRY(bs_decoder_open(&s->decoders[i], &s->caches, &capacity->size, capacity->arena_bytes,
                               options->without_adapters));
    if (s->gpus.count) {
        BS_TRY(BS_NEW(s->gpu_searches, capacity->decoders));
        for (int i = 0; i < capacity->decoders; i++)
            BS_TRY(bs_gpu_search_open(&s->gpu_searches[i], &s->gpus, &capacity->size, options));
        return BS_OK;
    }
    if (is_dry) return BS_OK;
    BS_TRY(BS_NEW(s->on_host, 1));
    return bs_host_decode_open(s->on_host, capacity->decoders, &capacity->size, options,
                               s->placed->graph->rules.classes);
}

static void close_scheduler(scheduler *s) {
    if (s->on_host) bs_host_decode_close(s->on_host);
    for (int i = 0; i < s->capacity.decoders; i++) {
        if (s->gpu_searches) bs_gpu_search_close(&s->gpu_searches[i]);
        if (s->decoders) bs_decoder_close(&s->decoders[i]);
    }
    for (int i = 0; i < s->row_count; i++) bs_row_close(&s->rows[i], &s->caches);
    bs_caches_close(&s->caches);
    free(s->on_host);
    free(s->gpu_searches);
    free(s->decoders);
    free(s->rows);
    free((void *)s->chosen);
}

/* What the rows would hold with a prompt added, or with `sign` -1, taken away. */
static bs_demand held_with(const scheduler *s, const bs_prompt *prompt, int sign) {
    bs_demand sum = bs_demand_of(prompt, bs_slots_per_row(s->job->options), &s->caches.shape);
    for (int i = 0; i < BS_HELD_PAGES; i++) sum.held[i] = s->held.held[i] + sign * sum.held[i];
    return sum;
}

static bool can_start(const scheduler *s) {
    if (s->started == s->job->count) return false;
    const bs_demand held = held_with(s, &s->job->prompts[s->started], 1);
    for (int i = 0; i < BS_HELD_PAGES; i++)
        if (held.held[i] > s->capacity.most.held[i]) return false;
    return true;
}

/* A row is expected to use as much of its limit as the ended rows did of theirs; or until one has
 * ended, all of it. */
static int next_horizon(const scheduler *s, const bs_token_search *search) {
    const int most = search->prompt->most_steps;
    if (!s->job->bounds || !s->ended_limits ||
        !bs_rows_can_grow(&s->placed->graph->rules, search->options))
        return most;
    const double expected = most * (double)s->ended_steps / (double)s->ended_limits;
    return (int)fmin(most, HEADROOM * fmax(expected, search->steps + FEWEST_STEPS_AHEAD));
}

/* Gives a row its pages for the next round, if need be from the younger rows. If even theirs are
 * too few, it evicts the row too, and returns false. */
static bool give_pages(scheduler *s, bs_row_state *row) {
    const bs_token_search *search = &row->search;
    if (row->horizon >= bs_min(search->prompt->most_steps, search->steps + FEWEST_STEPS_AHEAD))
        return true;
    const int horizon = next_horizon(s, search);
    for (bs_row_state *end = s->rows + s->row_count; end > row;) {
        if (bs_row_reserve(row, &s->caches, horizon)) return true;
        bs_row_evict(--end, &s->caches);
    }
    return false;
}

static bs_status start_rows(scheduler *s) {
    for (int i = 0; i < s->row_count || can_start(s); i++) {
        if (i == s->row_count) {
            const bs_prompt *prompt = &s->job->prompts[s->started++];
            s->held = held_with(s, prompt, 1);
            s->rows[s->row_count++] = (bs_row_state){0};
            BS_TRY(bs_row_open(&s->rows[i], &s->caches, prompt, s->job->options));
        }
        if (!give_pages(s, &s->rows[i])) break;
    }
    return BS_OK;
}

static bool has_waiting_rows(const scheduler *s) {
    return s->started < s->job->count || (s->row_count && !s->rows[s->row_count - 1].horizon);
}

/* A step has one rotary table. The rows that take the other table wait, so that rows which change
 * tables at different steps still run together afterwards. */
static void choose_rows(scheduler *s) {
    int count = 0, long_rows = 0;
    for (; count < s->row_count && s->rows[count].horizon; count++)
        long_rows += bs_row_is_long(&s->rows[count]);
    s->is_long = 2 * long_rows > count;
    s->chosen_count = 0;
    for (int i = 0; i < count; i++)
        if (bs_row_is_long(&s->rows[i]) == s->is_long) s->chosen[s->chosen_count++] = &s->rows[i];
}

/* Stores the chosen rows that are new or stale. `*has_rows` is false once no rank has a row. */
static bs_status store_rows(bool *has_rows, scheduler *s) {
    enum { ROWS, STALE };
    double any[] = {[ROWS] = s->chosen_count, [STALE] = 0};
    for (int i = 0; i < s->chosen_count; i++) any[STALE] += bs_row_is_stale(s->chosen[i]);
    BS_TRY(bs_mesh_agree_on_forward(s->placed, any, BS_COUNT_OF(any)));
    *has_rows = any[ROWS] > 0;
    if (any[STALE] == 0) return BS_OK;
    return bs_rows_store(s->chosen, s->chosen_count, &s->decoders->placed, &s->caches,
                         s->job->options, s->is_long);
}

static bs_status run_round(scheduler *s) {
    bs_round round = {.decoders = s->decoders,
                      .count = (int)bs_max(1, bs_min(s->capacity.decoders, s->chosen_count)),
                      .most_steps = INT_MAX,
                      .has_waiting_rows = has_waiting_rows(s),
                      .reports_early = s->job->bounds != NULL,
                      .on_step = s->job->on_step,
                      .context = s->job->context};
    for (int i = 0; i < round.count; i++) {
        s->decoders[i].row_count = 0;
        s->decoders[i].is_long = s->is_long;
        s->decoders[i].traces = s->job->options->traces;
        s->decoders[i].number = i;
    }
    for (int i = 0; i < s->chosen_count; i++) {
        bs_decoder *decoder = &s->decoders[i % round.count];
        bs_row_state *row = decoder->rows[decoder->row_count++] = s->chosen[i];
        const bs_prompt *prompt = row->search.prompt;
        const int64_t pause = bs_min(row->horizon, s->is_long ? INT_MAX : prompt->first_long_step);
        if (pause < prompt->most_steps)
            round.most_steps = (int)bs_min(round.most_steps, pause - row->search.steps);
    }
    return s->on_host ? bs_host_decode_run(s->on_host, &round)
                      : bs_async_decode_run(s->gpu_searches, &round);
}

static bs_status report_ended_rows(scheduler *s) {
    bs_status status = BS_OK;
    int kept = 0;
    for (bs_row_state *row = s->rows; row < s->rows + s->row_count; row++) {
        if (!row->search.is_done || status != BS_OK) {
            s->rows[kept++] = *row;
            continue;
        }
        status = s->job->on_end(s->job->context, &row->search);
        s->held = held_with(s, row->search.prompt, -1);
        s->ended_steps += row->search.steps;
        s->ended_limits += row->search.prompt->most_steps;
        bs_row_close(row, &s->caches);
    }
    s->row_count = kept;
    return status;
}

static bs_status run_rounds(scheduler *s) {
    for (bool has_rows;;) {
        BS_TRY(start_rows(s));
        choose_rows(s);
        BS_TRY(store_rows(&has_rows, s));
        if (!has_rows) return BS_OK;
        bs_error error = {.status = BS_OK};
        bs_error_keep_first(&error, run_round(s));
        bs_error_keep_first(&error, report_ended_rows(s));
        BS_TRY(bs_error_raise(&error));
        BS_TRY(bs_interrupt_check()); /* a round of threads may be too short to poll */
    }
}

bs_status bs_scheduler_run(bs_placed_model *placed, const bs_generation_job *job) {
    BS_TRY(bs_device_check_process(placed->devices[0]));
    if (job->count == 0 && !bs_mesh_needs_all_ranks(placed, false)) return BS_OK;
    scheduler s = {.placed = placed, .job = job};
    bs_status status = open_scheduler(&s, false);
    if (status == BS_OK) status = run_rounds(&s);
    /* The devices' capacities date from when the model was placed. */
    if (status == BS_OUT_OF_MEMORY && job->bounds && s.capacity.most.held[BS_HELD_ROWS] > 1)
        status = bs_fail(status,
                         "%s. The call was sized for %lld prompts at once; pass a lower max_rows, "
                         "or max_cache_tokens",
                         bs_message(), (long long)s.capacity.most.held[BS_HELD_ROWS]);
    close_scheduler(&s);
    return status;
}

/* Only a prefill allocates after the start. A trail of zeros has every slot live. */
static bs_status run_prefills(scheduler *s) {
    bool has_rows;
    BS_TRY(start_rows(s));
    choose_rows(s);
    BS_TRY(store_rows(&has_rows, s));
    for (bs_row_state *row = s->rows; row < s->rows + s->row_count; row++) {
        bs_token_search *search = &row->search;
        if (search->prompt->first_long_step >= search->prompt->most_steps) continue;
        search->steps = search->prompt->first_long_step;
        search->live = search->slots;
    }
    choose_rows(s);
    return store_rows(&has_rows, s);
}

bs_status bs_scheduler_dry_run(bs_placed_model *placed, const bs_generation_job *job) {
    scheduler s = {.placed = placed, .job = job};
    bs_status status = open_scheduler(&s, true);
    if (status == BS_OK) status = run_prefills(&s);
    close_scheduler(&s);
    return status;
}
