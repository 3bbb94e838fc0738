/* Finds the largest steps that fit, and runs each as a ragged batch with a row for each piece. */
#include "generate/prefill.h"

#include <string.h>

#include "base/sizes.h"
#include "generate/chunks.h"
#include "pipeline/state/mesh.h"
#include "pipeline/step/arenas.h"
#include "pipeline/step/prepare.h"

/* One of a prefill's two phases: BS_ENCODE or BS_PREFILL. */
typedef struct {
    bs_placed_model *placed;
    const bs_prefill_sequence *sequences;
    const bs_prefill_options *options;
    bs_chunking how;
    bs_chunks chunks;
    bool reads[BS_SIDE_COUNT]; /* whether the program has ops with tokens or keys on each side */
    bool has_full_layers;
} phase;

static bs_cache_use first_use(const bs_placed_model *placed) {
    return placed->graph->rules.has_source ? BS_ENCODE : BS_PREFILL;
}

static bs_status open_phase(phase *self, bs_placed_model *placed, bs_cache_use use,
                            const bs_prefill_options *options) {
    const bs_request request = {.is_long = options->is_long,
                                .without_adapters = options->without_adapters,
                                .cache = (uint8_t)use};
    *self = (phase){.placed = placed,
                    .options = options,
                    .how = {.placed = placed, .chunk_tokens = options->chunk_tokens}};
    BS_TRY(bs_placed_model_program(&self->how.staged, placed, &request));
    const bs_op_list *program = &self->how.staged->program;
    for (const bs_op *op = program->ops.items; op < program->ops.items + program->ops.count; op++) {
        self->reads[op->kind == BS_OP_CHUNK_ATTENTION ? op->key_side : op->side] = true;
        self->has_full_layers |= op->kind == BS_OP_CACHE_WRITE &&
                                 bs_op_list_value(program, op->in[1]).index == BS_INPUT_CACHE_ROWS;
    }
    return BS_OK;
}

static bool encodes(const phase *self) {
    return self->how.staged->request.cache == BS_ENCODE;
}

bs_status bs_prefill_prepare(bs_placed_model *placed, bool is_long, bool without_adapters) {
    const bs_prefill_options options = {.is_long = is_long, .without_adapters = without_adapters};
    for (bs_cache_use use = first_use(placed); use <= BS_PREFILL; use++) {
        phase self;
        BS_TRY(open_phase(&self, placed, use, &options));
        BS_TRY(bs_prepare_program(placed, self.how.staged));
    }
    return BS_OK;
}

/* A source's tokens from its first visible one to its last, which are all that a step keeps. */
static int64_t kept_tokens(const bs_prefill_source *source) {
    int64_t first = 0, end = source->length;
    while (source->mask && first < end && !source->mask[first]) first++;
    while (source->mask && first < end && !source->mask[end - 1]) end--;
    return first < end ? end - first : source->length;
}

/* Sequences that share a ring would overwrite each other's earlier tokens, once the ring wraps. */
static bool is_whole(const bs_prefill_sequence *sequence, int64_t window) {
    return window && sequence->length >= window && (sequence->shares_rings || sequence->shared);
}

static bs_token_run run_of(const phase *self, const bs_prefill_sequence *own) {
    if (encodes(self))
        return (bs_token_run){own->source.is_shared ? 0 : kept_tokens(&own->source), true};
    return (bs_token_run){own->length, is_whole(own, self->placed->graph->rules.window)};
}

/* How many tokens a piece has on a side. On each side but the source's, they end where it does. */
static int64_t piece_tokens(const phase *self, const bs_chunk_piece *piece, bs_side side) {
    if (!self->reads[side]) return 0;
    if (side == BS_SOURCE) return kept_tokens(&self->sequences[piece->sequence].source);
    if (side == BS_HISTORY) return piece->end;
    const int64_t earlier = side == BS_WINDOW ? self->placed->graph->rules.window - 1 : 0;
    return piece->end - bs_max(0, piece->first - earlier);
}

static int count_steps(const phase *self) {
    return self->chunks.step_starts.count - 1;
}

/* Raises the sizes in `most` to those of a step. */
static void measure_step(bs_batch *most, const phase *self, int step) {
    const bs_chunk_piece *pieces = self->chunks.pieces.items + self->chunks.step_starts.items[step];
    const int count =
        self->chunks.step_starts.items[step + 1] - self->chunks.step_starts.items[step];
    bs_micro_batch *capacity = &most->capacity;
    most->sequences = bs_max(most->sequences, count);
    most->micro_batch_count = (int)bs_max(most->micro_batch_count, pieces[count - 1].chunk + 1);
    for (bs_side side = 0; side < BS_SIDE_COUNT; side++) {
        int64_t in_step = 0, in_chunk = 0;
        for (int i = 0, first = 0; i < count; i++) {
            if (pieces[i].chunk != pieces[first].chunk) {
                first = i;
                in_chunk = 0;
            }
            const int64_t tokens = piece_tokens(self, &pieces[i], side);
            in_step += tokens;
            in_chunk = bs_min(in_chunk + tokens, INT32_MAX);
            capacity->sequences = (int32_t)bs_max(capacity->sequences, i + 1 - first);
            capacity->tokens[side] = (int32_t)bs_max(capacity->tokens[side], in_chunk);
            capacity->longest[side] = (int32_t)bs_max(capacity->longest[side], tokens);
        }
        most->tokens[side] = bs_max(most->tokens[side], in_step);
    }
}

/* Whether the arenas would exceed a capacity on any rank; or with `allocates`, cannot be had. */
static bs_status is_short(bool *anywhere, const phase *self, const int64_t *bytes, bool allocates) {
    const bs_status status = allocates ? bs_arenas_reserve(self->placed, bytes) : BS_OK;
    if (status != BS_OUT_OF_MEMORY) BS_TRY(status);
    double any = status != BS_OK;
    for (int device = 0; device < self->placed->device_count; device++)
        any += bytes[device] && !bs_arena_fits(self->placed, device, bytes[device]);
    BS_TRY(bs_mesh_agree_on_forward(self->placed, &any, 1));
    *anywhere = any > 0;
    return BS_OK;
}

/* Cuts the tokens into the largest steps that fit on every rank, or else into the smallest, and
 * reserves arenas that serve all of them. Sets `steps` to the most that any rank has. */
static bs_status fit_steps(int *steps, phase *self) {
    for (int64_t tokens = bs_ample_step_tokens(&self->how);;) {
        BS_TRY(bs_chunks_cut(&self->chunks, &self->how, tokens));
        bs_batch most = {0};
        int64_t bytes[BS_MAX_DEVICES] = {0};
        for (int step = 0; step < count_steps(self); step++) measure_step(&most, self, step);
        if (most.sequences) BS_TRY(bs_arenas_measure(bytes, self->placed, self->how.staged, most));

        tokens = bs_min(tokens, most.tokens[encodes(self) ? BS_SOURCE : BS_TARGET]);
        enum { CAN_SHRINK, STEPS };
        double any[] = {[CAN_SHRINK] = tokens > BS_SMALLEST_CHUNK, [STEPS] = count_steps(self)};
        BS_TRY(bs_mesh_agree_on_forward(self->placed, any, BS_COUNT_OF(any)));
        *steps = (int)any[STEPS];
        if (any[CAN_SHRINK] == 0) return bs_arenas_reserve(self->placed, bytes);
        bool too_large;
        BS_TRY(is_short(&too_large, self, bytes, false));
        if (!too_large) BS_TRY(is_short(&too_large, self, bytes, true));
        if (!too_large) return BS_OK;
        tokens = bs_max(tokens / 2, BS_SMALLEST_CHUNK);
    }
}

/* The host arrays of a step's batch. */
typedef struct {
    int64_t *starts[BS_SIDE_COUNT], *ids, *positions;
    int32_t *rows[BS_SIDE_COUNT], *window_rows, *chunks;
    uint8_t *mask;
} columns;

static bs_status allocate_columns(columns *to, const phase *self, const bs_chunk_piece *pieces,
                                  int count) {
    for (bs_side side = 0; side < BS_SIDE_COUNT; side++) {
        BS_TRY(BS_NEW(to->starts[side], count + 1));
        int64_t *starts = to->starts[side];
        for (int i = 0; i < count; i++)
            starts[i + 1] = starts[i] + (side == BS_SOURCE && self->reads[side]
                                             ? self->sequences[pieces[i].sequence].source.length
                                             : piece_tokens(self, &pieces[i], side));
        if (starts[count] > INT32_MAX / 2)
            return bs_fail(BS_INVALID,
                           "too many tokens for one step of the prefill: lower prefill_chunk_size");
        BS_TRY(BS_NEW(to->rows[side], starts[count]));
    }
    const int64_t sources = to->starts[BS_SOURCE][count], targets = to->starts[BS_TARGET][count];
    BS_TRY(BS_NEW(to->ids, encodes(self) ? sources : targets));
    BS_TRY(BS_NEW(to->positions, targets));
    BS_TRY(BS_NEW(to->window_rows, targets));
    BS_TRY(BS_NEW(to->mask, sources));
    return BS_NEW(to->chunks, count);
}

static void free_columns(columns *all) {
    for (bs_side side = 0; side < BS_SIDE_COUNT; side++) {
        free(all->starts[side]);
        free(all->rows[side]);
    }
    free(all->ids);
    free(all->positions);
    free(all->window_rows);
    free(all->mask);
    free(all->chunks);
}

/* A masked token may have no row. Attention still multiplies its value by a weight of 0, so it
 * reads the first row that the source has instead. */
static void write_source(const columns *to, const phase *self, int row,
                         const bs_prefill_source *source) {
    int32_t substitute = 0;
    for (int64_t i = source->length; i-- > 0;)
        if (source->rows[i] >= 0) substitute = source->rows[i];
    for (int64_t i = 0, place = to->starts[BS_SOURCE][row]; i < source->length; i++, place++) {
        if (encodes(self)) to->ids[place] = source->ids[i];
        to->mask[place] = !source->mask || source->mask[i];
        to->rows[BS_SOURCE][place] =
            source->rows[i] < 0 && !encodes(self) ? substitute : source->rows[i];
    }
}

static void write_target(const columns *to, const phase *self, int row,
                         const bs_chunk_piece *piece) {
    const bs_prefill_sequence *own = &self->sequences[piece->sequence];
    const bs_batch_rules *rules = &self->placed->graph->rules;
    const bool skips_pad = rules->position_rule == BS_COUNT_NON_PAD;
    int64_t position = piece->first, place = to->starts[BS_TARGET][row];
    for (int64_t i = 0; skips_pad && i < piece->first; i++)
        position -= own->ids[i] == rules->pad_id;
    for (int64_t i = piece->first; i < piece->end; i++, place++) {
        const bool stores = i >= own->shared;
        to->ids[place] = own->ids[i];
        to->positions[place] = position;
        position += !skips_pad || own->ids[i] != rules->pad_id;
        to->rows[BS_TARGET][place] = stores && self->has_full_layers ? own->rows[i] : -1;
        to->window_rows[place] =
            stores && i > piece->end - rules->window ? own->window_rows[i] : -1;
    }
    for (bs_side side = BS_HISTORY; side <= BS_WINDOW; side++) {
        const int64_t count = piece_tokens(self, piece, side);
        if (!count) continue;
        const int32_t *rows = side == BS_HISTORY ? own->rows : own->window_rows;
        memcpy(to->rows[side] + to->starts[side][row], rows + piece->end - count,
               (size_t)count * sizeof *rows);
    }
}

/* A step beyond this rank's last is empty, so that the rank still joins the collectives. */
static bs_status run_step(const phase *self, int step) {
    bs_status status = BS_OK;
    const int *starts = self->chunks.step_starts.items;
    const int count = step < count_steps(self) ? starts[step + 1] - starts[step] : 0;
    const bs_chunk_piece *pieces = count ? &self->chunks.pieces.items[starts[step]] : NULL;
    columns all = {0};
    BS_TRY_OR_CLEAN(allocate_columns(&all, self, pieces, count));
    for (int row = 0; row < count; row++) {
        const bs_chunk_piece *piece = &pieces[row];
        all.chunks[row] = piece->chunk;
        if (self->reads[BS_SOURCE])
            write_source(&all, self, row, &self->sequences[piece->sequence].source);
        if (self->reads[BS_TARGET]) write_target(&all, self, row, piece);
    }
    bs_padded_batch batch = {.rows = count,
                             .mask[BS_SOURCE] = all.mask,
                             .positions = all.positions,
                             .window_rows = all.window_rows,
                             .micro_batches = all.chunks};
    batch.ids[encodes(self) ? BS_SOURCE : BS_TARGET] = all.ids;
    for (bs_side side = 0; side < BS_SIDE_COUNT; side++) {
        batch.row_starts[side] = all.starts[side];
        batch.cache_rows[side] = all.rows[side];
    }
    const bs_step_options options = {.request = self->how.staged->request,
                                     .schedule = BS_1F1B,
                                     .micro_batches = count ? pieces[count - 1].chunk + 1 : 1,
                                     .caches = self->options->caches,
                                     .traces = self->options->traces,
                                     .interrupt = bs_interrupt_watched()};
    status = bs_step_run(&(bs_step_results){0}, self->placed, &batch, &options);
cleanup:
    free_columns(&all);
    return status;
}

static bs_status run_phase(phase *self, const bs_prefill_sequence *sequences, int64_t count) {
    bs_status status = BS_OK;
    bs_token_run *runs;
    BS_TRY(BS_NEW(runs, count));
    for (int64_t i = 0; i < count; i++) {
        runs[i] = run_of(self, &sequences[i]);
        self->how.source_length += (double)kept_tokens(&sequences[i].source) / (double)count;
    }
    self->sequences = sequences;
    self->how.runs = runs;
    self->how.count = count;
    int steps;
    BS_TRY_OR_CLEAN(fit_steps(&steps, self));
    /* The steps allocate nothing more, so a dry run is complete. */
    if (self->placed->devices[self->placed->mesh.first_device]->is_meta) goto cleanup;
    for (int step = 0; step < steps; step++) {
        BS_TRY_OR_CLEAN(run_step(self, step));
        BS_TRY_OR_CLEAN(bs_interrupt_check());
    }
cleanup:
    bs_chunks_free(&self->chunks);
    free(runs);
    return status;
}

bs_status bs_prefill_run(bs_placed_model *placed, const bs_prefill_sequence *sequences,
                         int64_t count, const bs_prefill_options *options) {
    for (bs_cache_use use = first_use(placed); use <= BS_PREFILL; use++) {
        phase self;
        BS_TRY(open_phase(&self, placed, use, options));
        BS_TRY(run_phase(&self, sequences, count));
    }
    return BS_OK;
}

/* Sizes that cover every step of a modest size. Only a chunk's first piece can have a past. */
static bs_batch bound_steps(const phase *self, int64_t longest_source, int64_t longest) {
    const bs_batch_rules *rules = &self->placed->graph->rules;
    const bool refills_whole = rules->window && rules->window <= rules->short_positions;
    const int64_t whole = encodes(self)   ? longest_source
                          : refills_whole ? bs_min(longest, rules->short_positions)
                                          : 0;
    const int64_t modest = bs_modest_step_tokens(&self->how), tokens = bs_max(modest, whole);
    bs_batch most = {.sequences = modest,
                     .micro_batch_count = bs_most_chunks(&self->how, modest),
                     .capacity.sequences = (int32_t)modest};
    for (bs_side side = 0; side < BS_SIDE_COUNT; side++) {
        if (!self->reads[side]) continue;
        const bool is_cross = side == BS_SOURCE && !encodes(self);
        const int64_t past = side == BS_HISTORY  ? longest
                             : side == BS_WINDOW ? bs_min(longest, rules->window)
                                                 : 0;
        const int64_t own = is_cross ? modest * longest_source : tokens;
        most.tokens[side] = own + most.micro_batch_count * past;
        most.capacity.tokens[side] = (int32_t)bs_min(own + past, INT32_MAX);
        most.capacity.longest[side] =
            (int32_t)bs_min(own + past, side == BS_SOURCE ? longest_source : longest);
    }
    return most;
}

bs_status bs_prefill_arena_bytes(int64_t *bytes, bs_placed_model *placed, int64_t longest_source,
                                 int64_t longest, const bs_prefill_options *options) {
    memset(bytes, 0, (size_t)placed->device_count * sizeof *bytes);
    for (bs_cache_use use = first_use(placed); use <= BS_PREFILL; use++) {
        phase self;
        int64_t own[BS_MAX_DEVICES];
        if ((use == BS_ENCODE ? longest_source : longest) == 0) continue;
        BS_TRY(open_phase(&self, placed, use, options));
        BS_TRY(bs_arenas_measure(own, placed, self.how.staged,
                                 bound_steps(&self, longest_source, longest)));
        for (int i = 0; i < placed->device_count; i++) bytes[i] = bs_max(bytes[i], own[i]);
    }
    return BS_OK;
}
