/* Chooses the number of chunks by the cost model, and places the cuts. */
#include "generate/chunks.h"

#include <math.h>

#include "base/sizes.h"
#include "pipeline/step/estimate.h"

/* A step fills and drains the pipeline, so its size and its chunks grow with the devices. */
enum {
    AMPLE_TOKENS_PER_DEVICE = 8192,
    MODEST_TOKENS_PER_DEVICE = 128,
    MOST_CHUNKS_PER_DEVICE = 16
};

/* Working memory grows with a chunk, so each of its tokens counts as this fraction of the time. */
static const double PRICE_OF_MEMORY = 0.05 / AMPLE_TOKENS_PER_DEVICE;

/* GEMMs work on tiles of rows, so a chunk's tokens are a multiple of this where possible. */
enum { CHUNK_UNIT = 16 };

static int64_t count_devices(const bs_staged *staged) {
    uint64_t devices = 0;
    for (int stage = 0; stage < staged->stage_count; stage++)
        if (staged->pass_starts[stage] < staged->pass_starts[stage + 1])
            devices |= UINT64_C(1) << staged->stage_device[stage];
    return bs_max(1, __builtin_popcountll(devices));
}

int64_t bs_ample_step_tokens(const bs_chunking *how) {
    const int64_t devices = count_devices(how->staged), chunk = how->chunk_tokens;
    if (!chunk) return devices * AMPLE_TOKENS_PER_DEVICE;
    /* Large chunks too must be enough to overlap. */
    const int64_t count = bs_max(devices * AMPLE_TOKENS_PER_DEVICE / chunk, 4 * devices - 3);
    return bs_min(bs_size_multiply(chunk, bs_min(count, devices * MOST_CHUNKS_PER_DEVICE)),
                  INT32_MAX / 2);
}

int64_t bs_modest_step_tokens(const bs_chunking *how) {
    const int64_t devices = count_devices(how->staged);
    const int64_t asked = bs_min(how->chunk_tokens, AMPLE_TOKENS_PER_DEVICE);
    return bs_min(bs_max(asked, devices * MODEST_TOKENS_PER_DEVICE), bs_ample_step_tokens(how));
}

int bs_most_chunks(const bs_chunking *how, int64_t step_tokens) {
    const int64_t count = step_tokens / (how->chunk_tokens ? how->chunk_tokens : BS_SMALLEST_CHUNK);
    return (int)bs_max(1, bs_min(count, count_devices(how->staged) * MOST_CHUNKS_PER_DEVICE));
}

/* One chunk's estimated time in all the stages, and on the device that it occupies longest. */
typedef struct {
    double total, longest;
} chunk_seconds;

/* The chunk's tokens attend to `history` keys on average in a full layer, and to `window` in a
 * windowed layer. */
static chunk_seconds estimate_chunk(const bs_chunking *how, double tokens, double history,
                                    double window) {
    const bs_staged *staged = how->staged;
    const bs_work_size size =
        staged->request.cache == BS_ENCODE
            ? (bs_work_size){tokens / how->source_length, {[BS_SOURCE] = how->source_length}}
            : (bs_work_size){1,
                             {[BS_SOURCE] = how->source_length,
                              [BS_TARGET] = tokens,
                              [BS_HISTORY] = history + tokens / 2,
                              [BS_WINDOW] = window + tokens / 2}};
    double busy[BS_MAX_DEVICES] = {0};
    chunk_seconds seconds = {0};
    for (int stage = 0; stage < staged->stage_count; stage++) {
        const double own =
            bs_pass_seconds(how->placed, staged, (bs_pass){stage, BS_FORWARD}, &size);
        seconds.total += own;
        seconds.longest = fmax(seconds.longest, busy[staged->stage_device[stage]] += own);
    }
    return seconds;
}

/* The first chunk passes through all the stages, and the others follow at the slowest's pace. */
static int choose_count(const bs_chunking *how, int64_t step_tokens, double mean_keys) {
    const double window = fmin(mean_keys, (double)how->placed->graph->rules.window);
    double most = bs_most_chunks(how, step_tokens), least = INFINITY;
    if (how->staged->request.cache == BS_ENCODE)
        most = fmin(most, round((double)step_tokens / how->source_length));
    int best = 1;
    for (int count = 1; most > 1 && count <= most; count += 1 + count / 8) {
        const double tokens = (double)step_tokens / count;
        const chunk_seconds each = estimate_chunk(how, tokens, mean_keys, window);
        const double cost =
            (each.total + (count - 1) * each.longest) * (1 + PRICE_OF_MEMORY * tokens);
        if (cost < least) best = count;
        least = fmin(least, cost);
    }
    return best;
}

/* The next token to place. */
typedef struct {
    int64_t sequence, position;
} cursor;

typedef struct {
    const bs_chunking *how;
    bs_chunks *chunks;
    cursor next;
    /* A token costs 1, and this much more for each key in the full and in the windowed layers. */
    double per_key, per_window_key;
} cutter;

static void price_keys(cutter *self) {
    const double tokens = 4096, keys = 1;
    const double base = estimate_chunk(self->how, tokens, 0, 0).total;
    self->per_key = (estimate_chunk(self->how, tokens, keys, 0).total - base) / base;
    self->per_window_key = (estimate_chunk(self->how, tokens, 0, keys).total - base) / base;
}

/* The cost of a sequence's first `count` tokens. */
static double cost_before(const cutter *self, int64_t count) {
    const double n = (double)count, w = fmin(n, (double)self->how->placed->graph->rules.window);
    return n + self->per_key * n * n / 2 + self->per_window_key * w * (n - w / 2);
}

/* Returns the run that the cursor is in, after moving it past any that have ended. Some token
 * must be left. */
static const bs_token_run *settle(cursor *at, const bs_chunking *how) {
    while (at->position == how->runs[at->sequence].length) *at = (cursor){at->sequence + 1, 0};
    return &how->runs[at->sequence];
}

/* How many of the next tokens come nearest to `goal`, without cutting a whole run. They exceed
 * `most` only if they are one whole run. */
static int64_t round_to_runs(const cutter *self, int64_t goal, int64_t most) {
    int64_t taken = 0;
    for (cursor at = self->next; taken < goal;) {
        const bs_token_run *run = settle(&at, self->how);
        const int64_t left = run->length - at.position;
        if (!run->is_whole && taken + left >= goal) return goal;
        if (run->is_whole && taken && (taken + left > most || taken + left / 2 > goal)) break;
        taken += left;
        at.position = run->length;
    }
    return taken;
}

static double cost_of_next(const cutter *self, int64_t tokens) {
    double cost = 0;
    for (cursor at = self->next; tokens > 0;) {
        const int64_t end = settle(&at, self->how)->length;
        const int64_t count = bs_min(tokens, end - at.position);
        cost += cost_before(self, at.position + count) - cost_before(self, at.position);
        at.position += count;
        tokens -= count;
    }
    return cost;
}

/* How many of the next `tokens` make the first of `count` chunks with equal costs. */
static int64_t equal_share(const cutter *self, int64_t tokens, int count) {
    if (count == 1) return tokens;
    const double goal = cost_of_next(self, tokens) / count;
    int64_t low = 1, high = bs_max(1, tokens / CHUNK_UNIT);
    while (low < high) {
        const int64_t middle = (low + high) / 2;
        if (cost_of_next(self, middle * CHUNK_UNIT + CHUNK_UNIT / 2) < goal)
            low = middle + 1;
        else
            high = middle;
    }
    return bs_min(low * CHUNK_UNIT, tokens);
}

static bs_status add_chunk(cutter *self, int chunk, int64_t tokens) {
    for (cursor *at = &self->next; tokens > 0;) {
        const int64_t end = settle(at, self->how)->length;
        const bs_chunk_piece piece = {at->sequence, at->position,
                                      bs_min(at->position + tokens, end), chunk};
        BS_TRY(BS_APPEND(self->chunks->pieces, piece));
        tokens -= piece.end - piece.first;
        at->position = piece.end;
    }
    return BS_OK;
}

/* The size of the fewest equal steps that hold `tokens`. */
static int64_t even_step(int64_t tokens, int64_t step_tokens) {
    return tokens <= step_tokens ? tokens : bs_divide_up(tokens, 1 + (tokens - 1) / step_tokens);
}

/* Adds a step of up to `count` chunks, and takes its tokens off those that are `left`. All the
 * steps are about equally large, unless the chunks have a given size. */
static bs_status add_step(cutter *self, int64_t *left, int64_t step_tokens, int count) {
    const bool is_given = self->how->chunk_tokens > 0;
    const int64_t size = bs_min(self->how->chunk_tokens, step_tokens);
    const int64_t goal = is_given ? bs_min(*left, size * count) : even_step(*left, step_tokens);
    int64_t tokens = round_to_runs(self, goal, step_tokens);
    for (int chunk = 0; chunk < count && tokens > 0; chunk++) {
        const int64_t own =
            is_given ? round_to_runs(self, bs_min(size, tokens), bs_min(size, tokens))
                     : round_to_runs(self, equal_share(self, tokens, count - chunk), tokens);
        BS_TRY(add_chunk(self, chunk, own));
        tokens -= own;
        *left -= own;
    }
    return BS_APPEND(self->chunks->step_starts, self->chunks->pieces.count);
}

bs_status bs_chunks_cut(bs_chunks *chunks, const bs_chunking *how, int64_t step_tokens) {
    chunks->pieces.count = chunks->step_starts.count = 0;
    BS_TRY(BS_APPEND(chunks->step_starts, 0));
    int64_t left = 0;
    double pairs = 0;
    for (const bs_token_run *run = how->runs; run < how->runs + how->count; run++) {
        left += run->length;
        pairs += (double)run->length * (double)run->length / 2;
    }
    if (left == 0) return BS_OK;

    cutter self = {.how = how, .chunks = chunks};
    const int count = how->chunk_tokens
                          ? bs_most_chunks(how, step_tokens)
                          : choose_count(how, even_step(left, step_tokens), pairs / (double)left);
    if (count > 1 && !how->chunk_tokens) price_keys(&self);
    while (left > 0) BS_TRY(add_step(&self, &left, step_tokens, count));
    return BS_OK;
}

void bs_chunks_free(bs_chunks *chunks) {
    free(chunks->pieces.items);
    free(chunks->step_starts.items);
    *chunks = (bs_chunks){0};
}
