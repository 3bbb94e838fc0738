/* Adds up the prompts' demands, and finds how many of them fit the devices at once. */
#include "generate/capacity.h"

#include "base/sizes.h"
#include "base/text.h"
#include "generate/prefill.h"
#include "pipeline/state/mesh.h"

/* A row wastes half a page, and reads a page's keys in one run. */
enum { PAGE_ROWS = 16 };

/* From this many sequences on, a step is bound by arithmetic and no longer by reading the weights,
 * so more gain little. A single decoder takes twice as many. */
enum { CPU_SEQUENCES = 32, GPU_SEQUENCES = 128 };

/* A CPU with no cap shares its memory with other programs. By default a call then takes this share
 * of what the device holds already, but may always take this many bytes. */
enum { MODEST_SHARE = 4, MODEST_BYTES = 64 << 20 };

/* It may also take what its largest prompt needs alone, and this share of that for other rows. */
enum { OTHERS_SHARE = 8 };

/* Answers are often much shorter than their limits, so this many rows share one prompt's pages. */
enum { ROWS_PER_MEAN_PROMPT = 8 };

/* Every list of a step is indexed by an int32_t. */
enum { MOST_INDEXED = INT32_MAX / 4 };

bs_demand bs_demand_of(const bs_prompt *prompt, int slots, const bs_cache_shape *caches) {
    const bs_cached_tokens tokens = bs_cached_tokens_of(prompt, slots);
    bs_demand demand = {
        {[BS_HELD_ROWS] = 1,
         [BS_HELD_POSITIONS] = slots * ((int64_t)prompt->target.length + prompt->most_steps),
         [BS_HELD_SOURCE_KEYS] = slots * tokens.source_length}};
    for (bs_cache_kind kind = 0; kind < BS_CACHE_KIND_COUNT; kind++)
        demand.held[BS_HELD_PAGES + kind] = bs_pages_for(caches, kind, tokens);
    return demand;
}

static int64_t all_pages(bs_demand demand) {
    int64_t pages = 0;
    for (int i = BS_HELD_PAGES; i < BS_HELD_COUNT; i++) pages += demand.held[i];
    return pages;
}

typedef struct {
    bs_placed_model *placed;
    const bs_call_shape *call;
    int slots;
    bs_cache_shape caches; /* with no pages */
    bs_demand total, largest;
    const bs_prompt *largest_prompt;
    int64_t longest_prefill;
} sizing;

static sizing start_sizing(bs_placed_model *placed, const bs_call_shape *call, int page_rows) {
    sizing s = {.placed = placed,
                .call = call,
                .slots = bs_slots_per_row(call->options),
                .caches = bs_cache_shape_of(placed->graph, page_rows)};
    int64_t most_pages = -1;
    for (const bs_prompt *prompt = call->prompts; prompt < call->prompts + call->count; prompt++) {
        const bs_demand own = bs_demand_of(prompt, s.slots, &s.caches);
        for (int i = 0; i < BS_HELD_COUNT; i++) {
            s.total.held[i] = bs_size_add(s.total.held[i], own.held[i]);
            s.largest.held[i] = bs_max(s.largest.held[i], own.held[i]);
        }
        if (all_pages(own) > most_pages) s.largest_prompt = prompt;
        most_pages = bs_max(most_pages, all_pages(own));
        /* An eviction or a change of table stores the new tokens again. */
        s.longest_prefill =
            bs_max(s.longest_prefill, (int64_t)bs_stored_tokens(prompt) + prompt->most_steps - 1);
    }
    return s;
}

static bool can_be_indexed(const sizing *s, bs_demand demand) {
    for (int i = 0; i < BS_HELD_COUNT; i++)
        if (demand.held[i] > MOST_INDEXED / (i < BS_HELD_PAGES ? 1 : s->caches.page_rows))
            return false;
    return true;
}

/* A rank with no prompts still has a decoder, to join the others' steps. */
static bs_status make(bs_capacity *capacity, const sizing *s, bs_demand most) {
    const int64_t *held = most.held, *largest = s->largest.held;
    const int decoders = (int)bs_max(1, bs_min(s->call->most_decoders, held[BS_HELD_ROWS]));
    const int64_t rows = bs_max(1, bs_divide_up(held[BS_HELD_ROWS], decoders));
    *capacity = (bs_capacity){
        .most = most,
        .caches = s->caches,
        .decoders = decoders,
        .size = {.rows = rows,
                 .slots = rows * s->slots,
                 .positions = bs_min(held[BS_HELD_POSITIONS], rows * largest[BS_HELD_POSITIONS]),
                 .source_keys =
                     bs_min(held[BS_HELD_SOURCE_KEYS], rows * largest[BS_HELD_SOURCE_KEYS]),
                 .longest = largest[BS_HELD_POSITIONS] / s->slots,
                 .longest_source = largest[BS_HELD_SOURCE_KEYS] / s->slots}};
    for (bs_cache_kind kind = 0; kind < BS_CACHE_KIND_COUNT; kind++)
        capacity->caches.pages[kind] = held[BS_HELD_PAGES + kind];
    return bs_decoder_arena_bytes(capacity->arena_bytes, s->placed, &capacity->caches,
                                  &capacity->size, s->call->options->without_adapters);
}

bs_status bs_capacity_for_all(bs_capacity *capacity, bs_placed_model *placed,
                              const bs_call_shape *call) {
    const sizing s = start_sizing(placed, call, 1);
    if (!can_be_indexed(&s, s.total))
        return bs_fail(BS_INVALID,
                       "too many tokens to generate at once: lower the rows, beams or length");
    return make(capacity, &s, s.total);
}

typedef struct {
    sizing sizing;
    bs_capacity_bounds bounds; /* with the default rows filled in */
    bool is_modest;
    int64_t prefill_bytes[BS_MAX_DEVICES];
    int64_t alone_bytes[BS_MAX_DEVICES]; /* of the capacity for the largest prompt alone */
} fitting;

static int64_t most_pages(const fitting *f) {
    return f->bounds.cache_tokens ? bs_divide_up(f->bounds.cache_tokens, PAGE_ROWS) : BS_SIZE_LIMIT;
}

/* How many prompts of the mean size the largest prompt's pages could hold. */
static int64_t means_in_largest(const sizing *s) {
    if (!s->call->count) return 0;
    return all_pages(s->largest) / bs_divide_up(all_pages(s->total), s->call->count);
}

/* Room for the largest prompt and for `others` of the mean size. They add pages only once they are
 * too many to share the largest's, which are free whenever it is not at its longest. */
static bs_demand scaled(const fitting *f, int64_t others) {
    const sizing *s = &f->sizing;
    const int64_t count = s->call->count, rows = bs_min(bs_min(count, f->bounds.rows), 1 + others);
    const int64_t with_pages = bs_max(0, others / ROWS_PER_MEAN_PROMPT - means_in_largest(s));
    bs_demand most = {{[BS_HELD_ROWS] = rows}};
    for (int i = BS_HELD_ROWS + 1; count && i < BS_HELD_COUNT; i++) {
        const int64_t total = s->total.held[i], largest = s->largest.held[i];
        const int64_t means = i < BS_HELD_PAGES ? bs_min(others, 2 * rows) : with_pages;
        const int64_t room = largest + bs_size_multiply(means, bs_divide_up(total, count));
        most.held[i] = bs_min(room, bs_min(total, bs_size_multiply(rows, largest)));
        if (i >= BS_HELD_PAGES) most.held[i] = bs_min(most.held[i], most_pages(f));
    }
    return most;
}

/* The first decoder's arenas also serve the prefill. */
static void count_bytes(int64_t *bytes, const fitting *f, const bs_capacity *capacity) {
    const bs_placed_model *placed = f->sizing.placed;
    const bs_call_shape *call = f->sizing.call;
    for (int index = 0; index < placed->device_count; index++) {
        const bs_device *device = placed->devices[index];
        const int64_t arena = bs_device_footprint(device, capacity->arena_bytes[index]);
        int64_t each = arena;
        if (index == bs_decoder_logits_device(placed))
            each +=
                bs_device_footprint(device, bs_decoder_logits_bytes(placed, capacity->size.slots));
        if (call->gpus->count && call->gpus->devices[index])
            each += bs_device_footprint(
                device, bs_gpu_search_bytes(call->gpus, index, &capacity->size, call->options));
        const int64_t prefill = bs_device_footprint(device, f->prefill_bytes[index]);
        bytes[index] =
            bs_size_add(bs_size_multiply(capacity->decoders, each), bs_max(0, prefill - arena));
    }
    bs_caches_add_bytes(bytes, placed, &capacity->caches);
}

static bs_status measure(int64_t *bytes, const fitting *f, int64_t others) {
    bs_capacity capacity;
    BS_TRY(make(&capacity, &f->sizing, scaled(f, others)));
    count_bytes(bytes, f, &capacity);
    return BS_OK;
}

static int64_t spare_bytes(const fitting *f, int index) {
    const bs_placed_model *placed = f->sizing.placed;
    const bs_device *device = placed->devices[index];
    const int64_t spare = bs_max(0, placed->capacities[index] - device->held);
    if (!f->is_modest || !device->backend->is_host || device->limit < BS_SIZE_LIMIT) return spare;
    const int64_t alone = f->alone_bytes[index];
    return bs_min(spare, bs_max(bs_max(MODEST_BYTES, device->held / MODEST_SHARE),
                                bs_size_add(alone, alone / OTHERS_SHARE)));
}

/* The first device that has too little memory for `bytes`, or -1. */
static int short_device(const fitting *f, const int64_t *bytes) {
    const bs_placed_model *placed = f->sizing.placed;
    for (int index = 0; index < placed->device_count; index++)
        if (!bs_placed_model_is_idle(placed, index) && bytes[index] > spare_bytes(f, index))
            return index;
    return -1;
}

static bs_status check_bounds(const fitting *f) {
    const sizing *s = &f->sizing;
    const bs_prompt *first = NULL;
    int64_t needed = 0;
    for (const bs_prompt *own = s->call->prompts; own < s->call->prompts + s->call->count; own++) {
        const bs_demand demand = bs_demand_of(own, s->slots, &s->caches);
        if (!can_be_indexed(s, demand))
            return bs_fail(BS_INVALID,
                           "prompts[%lld] has too many tokens to generate at once: lower "
                           "max_new_tokens, num_beams or num_return_sequences",
                           (long long)own->index);
        for (int i = BS_HELD_PAGES; i < BS_HELD_COUNT; i++) {
            if (demand.held[i] > most_pages(f) && (!first || own->index < first->index))
                first = own;
            needed = bs_max(needed, demand.held[i] * PAGE_ROWS);
        }
    }
    if (!first) return BS_OK;
    return bs_fail(BS_INVALID,
                   "prompts[%lld] and its new tokens do not fit in max_cache_tokens=%lld; every "
                   "prompt fits in %lld",
                   (long long)first->index, (long long)f->bounds.cache_tokens, (long long)needed);
}

static bs_status check_largest_fits(const fitting *f) {
    const bs_placed_model *placed = f->sizing.placed;
    const bs_prompt *prompt = f->sizing.largest_prompt;
    const int device = short_device(f, f->alone_bytes);
    if (device < 0 || !prompt) return BS_OK;
    return bs_fail(
        BS_OUT_OF_MEMORY,
        "prompts[%lld] does not fit in memory even by itself: with %d tokens and up to %d new "
        "ones, it needs %s on %s, which has %s to spare",
        (long long)prompt->index,
        prompt->source.length ? prompt->source.length : prompt->target.length, prompt->most_steps,
        bs_format_bytes(f->alone_bytes[device]).text, placed->devices[device]->name,
        bs_format_bytes(spare_bytes(f, device)).text);
}

static int64_t default_rows(const sizing *s) {
    const bs_placed_model *placed = s->placed;
    const bs_device *head = placed->devices[placed->unit_device[placed->graph->units.count - 1]];
    const int64_t each = head->backend->is_host ? CPU_SEQUENCES : GPU_SEQUENCES;
    const int decoders = s->call->most_decoders;
    return bs_max(decoders, bs_max(2, decoders) * each / s->slots);
}

/* Bisects for the most prompts that fit beside the largest. Pages for twice the rows are enough
 * that a run of large prompts seldom leaves a row's place empty. */
static bs_status count_others(int64_t *fitting_others, const fitting *f) {
    int64_t low = 0;
    int64_t high = ROWS_PER_MEAN_PROMPT * (2 * f->bounds.rows + means_in_largest(&f->sizing));
    for (int64_t others = high; low < high; others = high - (high - low) / 2) {
        int64_t bytes[BS_MAX_DEVICES];
        const bool is_indexed = can_be_indexed(&f->sizing, scaled(f, others));
        if (is_indexed) BS_TRY(measure(bytes, f, others));
        if (is_indexed && short_device(f, bytes) < 0)
            low = others;
        else
            high = others - 1;
    }
    double negated = (double)-low; /* so that the ranks' maximum is their least */
    BS_TRY(bs_mesh_agree_on_forward(f->sizing.placed, &negated, 1));
    *fitting_others = (int64_t)-negated;
    return BS_OK;
}

bs_status bs_capacity_fit(bs_capacity *capacity, bs_placed_model *placed, const bs_call_shape *call,
                          bs_capacity_bounds bounds) {
    fitting f = {.sizing = start_sizing(placed, call, PAGE_ROWS),
                 .bounds = bounds,
                 .is_modest = !bounds.rows && !bounds.cache_tokens};
    if (!bounds.rows) f.bounds.rows = default_rows(&f.sizing);
    BS_TRY(check_bounds(&f));
    const bs_prefill_options prefill = {.without_adapters = call->options->without_adapters,
                                        .chunk_tokens = call->options->prefill_chunk_size};
    BS_TRY(bs_prefill_arena_bytes(f.prefill_bytes, placed,
                                  f.sizing.largest.held[BS_HELD_SOURCE_KEYS] / f.sizing.slots,
                                  f.sizing.longest_prefill, &prefill));
    BS_TRY(measure(f.alone_bytes, &f, 0));
    BS_TRY(check_largest_fits(&f));
    int64_t others;
    BS_TRY(count_others(&others, &f));
    return make(capacity, &f.sizing, scaled(&f, others));
}
