/* Drops a batch's padding, and splits its sequences into micro-batches. */
#include "pipeline/step/batch.h"

#include "base/sizes.h"

/* With this many micro-batches for each device, the pipeline bubble is under a fifth of the step.
 * Below the smallest size, in tokens, reading the weights again costs more than a split saves. */
enum { SMALLEST_MICRO_BATCH = 64 };

/* The rows at which GEMMs reach their full speed grow with the device's rate, from those of one CPU
 * core to those of a GPU. */
enum { CORE_ROWS = 256, GPU_ROWS = 8192, LARGEST_MICRO_BATCH = 16384 };
static const double CORE_FLOPS = 100e9;

/* Whether each micro-batch's GEMMs may have to widen or decode the weights again. */
static bool has_narrow_weights(const bs_graph *graph) {
    for (int i = 0; i < graph->parameters.count; i++) {
        const bs_parameter *parameter = &graph->parameters.items[i];
        if (parameter->use != BS_USE_OTHER && parameter->dtype != BS_FLOAT32) return true;
    }
    return false;
}

int64_t bs_micro_batch_tokens(const bs_graph *graph, double flops) {
    /* Every micro-batch then fetches all the weights, or reduces all the gradients. */
    if (graph->options.offloads_weights || graph->options.zero >= BS_SHARDS_GRADIENTS)
        return LARGEST_MICRO_BATCH;
    int64_t rows = CORE_ROWS;
    while (rows < GPU_ROWS && flops * CORE_ROWS > CORE_FLOPS * (double)rows) rows *= 2;
    if (rows < GPU_ROWS && has_narrow_weights(graph)) rows *= 2;
    /* An expert's GEMM gets only its share of the tokens. */
    if (graph->rules.experts) rows = rows * graph->rules.experts / graph->rules.active_experts;
    return bs_min(rows, LARGEST_MICRO_BATCH);
}

/* The places [first, end); an empty extent is {0, 0}. */
typedef struct {
    int64_t first, end;
} extent;

static extent whole_row(const bs_padded_batch *padded, bs_side side, int64_t row) {
    return (extent){bs_padded_row_start(padded, side, row),
                    bs_padded_row_start(padded, side, row + 1)};
}

static extent visible_part(const bs_padded_batch *padded, bs_side side, extent whole) {
    extent part = whole;
    while (part.first < part.end && !bs_padded_is_visible(padded, side, part.first)) part.first++;
    while (part.first < part.end && !bs_padded_is_visible(padded, side, part.end - 1)) part.end--;
    return part.first < part.end ? part : (extent){0};
}

static extent join(extent a, extent b) {
    if (a.end == 0 || b.end == 0) return a.end ? a : b;
    return (extent){bs_min(a.first, b.first), bs_max(a.end, b.end)};
}

/* The part of a sequence whose results are needed even if it is masked. */
static extent scored_part(const bs_padded_batch *padded, int64_t row, extent sequence,
                          const bs_packing *packing) {
    const bs_batch_rules *rules = &packing->rules;
    if (rules->pooling != BS_NO_POOLING) {
        if (packing->loss_only && bs_padded_label_place(padded, rules, row) < 0) return (extent){0};
        const int64_t place = bs_padded_pooled_place(padded, rules, row);
        return (extent){place, place + 1};
    }
    extent part = sequence;
    while (part.first < part.end && bs_padded_label_place(padded, rules, part.first) < 0)
        part.first++;
    while (part.first < part.end && bs_padded_label_place(padded, rules, part.end - 1) < 0)
        part.end--;
    return part.first < part.end ? part : (extent){0};
}

/* `sequence` is on the target side. With `masked_row_sees_all`, a fully masked query takes the mean
 * of all its sequence's values, padding included. So if such a query is scored, its sequence keeps
 * every position. */
static void choose_extents(extent *kept, const bs_padded_batch *padded, int64_t row,
                           extent sequence, const bs_packing *packing) {
    const bs_batch_rules *rules = &packing->rules;
    const bool drops_unscored = packing->loss_only && !packing->balances;
    const extent scored = scored_part(padded, row, sequence, packing);
    if (drops_unscored && scored.end == 0) return;

    for (bs_side side = 0; side < BS_SIDE_COUNT; side++)
        kept[side] =
            visible_part(padded, side, side == BS_TARGET ? sequence : whole_row(padded, side, row));
    if (kept[BS_SOURCE].end == 0) kept[BS_SOURCE] = whole_row(padded, BS_SOURCE, row);
    const extent target = kept[BS_TARGET];
    const bool fully_masked =
        scored.end && (target.end == 0 || (rules->causal && scored.first < target.first));
    kept[BS_TARGET] = join(target, scored);
    if (fully_masked && rules->masked_row_sees_all)
        kept[BS_TARGET] = sequence;
    else if (drops_unscored && rules->causal)
        kept[BS_TARGET].end = scored.end;
}

/* Where the sequence that starts at `first` ends. Without positions, each row is one sequence. */
static int64_t sequence_end(const bs_padded_batch *padded, int64_t first) {
    int64_t end = first + (padded->positions ? 1 : padded->length[BS_TARGET]);
    while (!bs_padded_starts_sequence(padded, end)) end++;
    return end;
}

static bs_status find_spans(bs_batch *batch, const bs_padded_batch *padded,
                            const bs_packing *packing) {
    const bool is_ragged = padded->row_starts[BS_TARGET];
    const int64_t places = is_ragged ? 0 : padded->rows * padded->length[BS_TARGET];
    batch->sequences = is_ragged ? padded->rows : 0;
    for (int64_t place = 0; place < places; place = sequence_end(padded, place)) batch->sequences++;
    for (bs_side side = 0; side < BS_SIDE_COUNT; side++)
        BS_TRY(BS_NEW(batch->spans[side], batch->sequences));
    extent sequence = {0};
    for (int64_t index = 0; index < batch->sequences; index++) {
        const int64_t row = is_ragged ? index : sequence.end / padded->length[BS_TARGET];
        sequence = is_ragged ? whole_row(padded, BS_TARGET, row)
                             : (extent){sequence.end, sequence_end(padded, sequence.end)};
        extent kept[BS_SIDE_COUNT] = {0};
        choose_extents(kept, padded, row, sequence, packing);
        for (bs_side side = 0; side < BS_SIDE_COUNT; side++) {
            const int64_t count = kept[side].end - kept[side].first;
            batch->spans[side][index] =
                (bs_span){(int32_t)kept[side].first, (int32_t)count, (int32_t)batch->tokens[side]};
            batch->tokens[side] += count;
        }
    }
    return BS_OK;
}

static int64_t tokens_of(const bs_batch *batch, int64_t sequence) {
    return (int64_t)batch->spans[BS_SOURCE][sequence].count +
           batch->spans[BS_TARGET][sequence].count;
}

static void add_sequence(bs_batch *batch, bs_micro_batch *part, int64_t sequence) {
    bs_micro_batch *most = &batch->capacity;
    for (bs_side side = 0; side < BS_SIDE_COUNT; side++) {
        const bs_span *span = &batch->spans[side][sequence];
        if (part->sequences == 0) part->first_token[side] = span->token;
        part->tokens[side] += span->count;
        part->longest[side] = (int32_t)bs_max(part->longest[side], span->count);
        most->tokens[side] = (int32_t)bs_max(most->tokens[side], part->tokens[side]);
        most->longest[side] = (int32_t)bs_max(most->longest[side], span->count);
    }
    most->sequences = (int32_t)bs_max(most->sequences, ++part->sequences);
}

/* How many micro-batches it takes if each stops at the sequence that brings a side nearest to
 * `tokens`. Memory is sized for the longest sequence anyway, so they may all be as large as that.
 */
static int64_t count_bounded(const bs_batch *batch, int64_t tokens) {
    for (bs_side side = 0; side <= BS_TARGET; side++)
        for (int64_t sequence = 0; sequence < batch->sequences; sequence++)
            tokens = bs_max(tokens, batch->spans[side][sequence].count);
    int64_t count = 1, source = 0, target = 0;
    for (int64_t sequence = 0; sequence < batch->sequences; sequence++) {
        const int64_t more_source = batch->spans[BS_SOURCE][sequence].count,
                      more_target = batch->spans[BS_TARGET][sequence].count;
        if (bs_max(2 * source + more_source, 2 * target + more_target) > 2 * tokens &&
            more_source + more_target > 0) {
            count++;
            source = target = 0;
        }
        source += more_source;
        target += more_target;
    }
    return count;
}

/* Splits the sequences, in order, into non-empty micro-batches with about equal numbers of tokens.
 * Any empty micro-batches that `pads` asks for come last. */
static bs_status split_sequences(bs_batch *batch, const bs_packing *packing) {
    int64_t tokens_left = batch->tokens[BS_SOURCE] + batch->tokens[BS_TARGET], sequences_left = 0;
    for (int64_t sequence = 0; sequence < batch->sequences; sequence++)
        sequences_left += tokens_of(batch, sequence) > 0;
    const int64_t fewest = count_bounded(batch, packing->micro_batch_tokens);
    int64_t count = packing->micro_batches;
    if (count == 0) {
        const int64_t overlapping =
            packing->devices > 1 ? BS_MICRO_BATCHES_PER_DEVICE * packing->devices : 1;
        count = bs_max(bs_min(overlapping, tokens_left / SMALLEST_MICRO_BATCH), fewest);
    }
    /* Results other than the loss are wanted even if every position was dropped. */
    batch->micro_batch_count = (int)bs_max(bs_min(count, sequences_left), !packing->loss_only);
    batch->most_micro_batches = (int)bs_max(sequences_left, batch->micro_batch_count);
    batch->fewest_micro_batches = (int)bs_min(fewest, batch->micro_batch_count);
    const int filled = batch->micro_batch_count;
    if (packing->pads) batch->micro_batch_count = (int)bs_max(filled, count);
    BS_TRY(BS_NEW(batch->micro_batches, batch->micro_batch_count));

    int64_t sequence = 0;
    for (int index = 0; index < batch->micro_batch_count; index++) {
        bs_micro_batch *part = &batch->micro_batches[index];
        part->first_sequence = (int32_t)sequence;
        if (index >= filled) continue;
        const int64_t later = filled - 1 - index, goal = tokens_left / (later + 1);
        for (int64_t taken = 0; sequence < batch->sequences; sequence++) {
            const int64_t tokens = tokens_of(batch, sequence);
            if (later && taken && (sequences_left == later || taken + tokens / 2 > goal)) break;
            add_sequence(batch, part, sequence);
            taken += tokens;
            tokens_left -= tokens;
            sequences_left -= tokens > 0;
        }
    }
    return BS_OK;
}

static bs_status split_as_given(bs_batch *batch, const int32_t *given, const bs_packing *packing) {
    const int filled = batch->sequences ? given[batch->sequences - 1] + 1 : 1;
    batch->fewest_micro_batches = batch->most_micro_batches = filled;
    batch->micro_batch_count = (int)bs_max(filled, packing->pads ? packing->micro_batches : 0);
    BS_TRY(BS_NEW(batch->micro_batches, batch->micro_batch_count));
    for (int index = 0, sequence = 0; index < batch->micro_batch_count; index++) {
        batch->micro_batches[index].first_sequence = sequence;
        for (; sequence < batch->sequences && given[sequence] == index; sequence++)
            add_sequence(batch, &batch->micro_batches[index], sequence);
    }
    return BS_OK;
}

bs_status bs_batch_pack(bs_batch *batch, const bs_padded_batch *padded, const bs_packing *packing) {
    batch->rows = padded->rows;
    for (bs_side side = 0; side < BS_SIDE_COUNT; side++) batch->length[side] = padded->length[side];
    BS_TRY(find_spans(batch, padded, packing));
    return padded->micro_batches ? split_as_given(batch, padded->micro_batches, packing)
                                 : split_sequences(batch, packing);
}

void bs_batch_free(bs_batch *batch) {
    for (bs_side side = 0; side < BS_SIDE_COUNT; side++) free(batch->spans[side]);
    free(batch->micro_batches);
    free(batch->metadata);
    *batch = (bs_batch){0};
}
