/* Computes the regions of each device's arena, and the offset of every value in them. */
#include "pipeline/step/layout.h"

#include "base/sizes.h"
#include "graph/lifetimes.h"
#include "pipeline/state/param_buffers.h"

int64_t bs_value_bytes(const bs_value *value, int64_t tokens) {
    return bs_size_multiply(bs_value_rows(value, tokens),
                            value->width * bs_dtype_bytes(value->dtype));
}

static int64_t place_bytes(const bs_value *value, const bs_batch *batch) {
    return bs_aligned(bs_value_bytes(value, batch->capacity.tokens[value->side]));
}

int64_t bs_ring_bytes(const bs_value *value, const bs_batch *batch, int depth) {
    return bs_min(bs_value_bytes(value, batch->tokens[value->side]),
                  bs_size_multiply(depth, place_bytes(value, batch)));
}

int64_t bs_ring_offset(const bs_value *value, const bs_batch *batch, int depth, int micro_batch) {
    if (bs_ring_bytes(value, batch, depth) == bs_value_bytes(value, batch->tokens[value->side]))
        return bs_value_bytes(value, batch->micro_batches[micro_batch].first_token[value->side]);
    return micro_batch % depth * place_bytes(value, batch);
}

bs_launch bs_launch_shapes(const bs_op_list *program, const bs_op *op, const bs_micro_batch *size) {
    static char present;
    bs_launch launch = {.kind = op->kind,
                        .settings = op->settings,
                        .queries = {.count = size->sequences, .longest = size->longest[op->side]},
                        .keys = {.count = size->sequences, .longest = size->longest[op->key_side]}};
    for (int i = 0; i < BS_MAX_OPERANDS; i++) {
        const bs_operand operand = bs_op_operand(op, i);
        if (!operand.value) continue;
        const bs_value value = bs_op_list_value(program, operand);
        *bs_launch_operand(&launch, i) =
            (bs_matrix){.data = &present,
                        .rows = bs_value_rows(&value, size->tokens[value.side]),
                        .width = operand.width,
                        .stride = value.width,
                        .dtype = value.dtype};
    }
    return launch;
}

typedef struct {
    bs_layout *layout;
    const bs_placed_model *placed;
    const bs_staged *staged;
    const bs_batch *batch;
    const int *depths;
    bool lean;
    bs_lifetime *lives; /* working space, with `life_values`: an entry for each value */
    int *life_values;
} planning;

/* Takes `bytes` from the end of a region, and returns where they start. */
static int64_t take(int64_t *end, int64_t bytes) {
    const int64_t start = *end;
    *end = bs_aligned(bs_size_add(start, bytes));
    return start;
}

static int64_t micro_batch_bytes(const planning *plan, int value) {
    const bs_value *shape = &plan->staged->program.values.items[value];
    return bs_value_bytes(shape, plan->batch->capacity.tokens[shape->side]);
}

static void place_borders(const planning *plan, int device, int64_t *end) {
    const bs_staged *staged = plan->staged;
    bs_border *borders = plan->layout->borders + (int64_t)device * plan->layout->value_count;
    for (int value = 0; value < plan->layout->value_count; value++) borders[value].start = -1;
    for (int i = 0; i < staged->rings.count; i++) {
        const bs_ring *ring = &staged->rings.items[i];
        if (ring->device != bs_placed_model_leader(plan->placed, device)) continue;
        const bs_value_use *use = &staged->uses[ring->value];
        const bool is_returned =
            use->is_result && staged->stage_device[use->setter.stage] == device;
        bs_border *border = &borders[ring->value];
        border->depth = is_returned ? BS_WHOLE_BATCH : plan->depths[i];
        if (is_returned && use->has_own_buffer) continue;
        border->start = take(end, bs_ring_bytes(&staged->program.values.items[ring->value],
                                                plan->batch, border->depth));
    }
}

static void place_slots(const planning *plan, int stage, int count, int64_t *end) {
    bs_slots *slots = &plan->layout->slots[stage];
    for (int value = 0; value < plan->staged->program.values.count; value++) {
        const bs_value_use *use = &plan->staged->uses[value];
        if (use->storage == BS_STORE_KEPT && use->setter.stage == stage)
            plan->layout->offsets[value] = take(&slots->bytes, micro_batch_bytes(plan, value));
    }
    slots->count = count;
    slots->start = take(end, bs_size_multiply(slots->bytes, count));
}

/* The most bytes that any of a device's passes needs. */
typedef struct {
    int64_t temporaries, scratch;
    int64_t head_scratch,
        below_head; /* `below_head` is the temporaries that the head leaves alone */
} pass_needs;

/* The end of the last of `count` placed temporaries that is alive at an op. */
static int64_t end_of_alive(const bs_lifetime *lives, int count, int place) {
    int64_t end = 0;
    for (const bs_lifetime *life = lives; life < lives + count; life++)
        if (life->first <= place && place <= life->last)
            end = bs_max(end, bs_aligned(bs_size_add(life->offset, life->bytes)));
    return end;
}

/* Places one pass's temporaries, and raises `needs` to what the pass needs. */
static bs_status place_pass(const planning *plan, const bs_device *device, bs_pass pass,
                            pass_needs *needs) {
    const bs_staged *staged = plan->staged;
    const int *starts = &staged->pass_starts[bs_pass_number(staged, pass)];
    int count = 0, head = -1;
    for (int place = starts[0]; place < starts[1]; place++) {
        const bs_op *op = bs_staged_op(staged, place);
        if (plan->batch->capacity.tokens[op->side] == 0) continue;
        const bs_launch launch = bs_launch_shapes(&staged->program, op, &plan->batch->capacity);
        if (op->kind == BS_OP_HEAD_LOSS) head = place;
        int64_t *scratch = head == place ? &needs->head_scratch : &needs->scratch;
        *scratch = bs_max(*scratch, bs_device_scratch_bytes(device, &launch));
        for (int i = 0; i < BS_MAX_OUTPUTS; i++) {
            const int value = op->out[i].value;
            const bs_value_use *use = &staged->uses[value];
            if (use->storage != BS_STORE_TEMPORARY || !bs_op_creates(op, i)) continue;
            plan->life_values[count] = value;
            plan->lives[count++] = (bs_lifetime){.bytes = micro_batch_bytes(plan, value),
                                                 .first = use->first_op,
                                                 .last = use->last_op};
        }
    }
    int64_t needed;
    BS_TRY(bs_pack_lifetimes(&needed, plan->lives, count));
    for (int i = 0; i < count; i++)
        plan->layout->offsets[plan->life_values[i]] = plan->lives[i].offset;
    needs->temporaries = bs_max(needs->temporaries, needed);
    if (head >= 0) needs->below_head = end_of_alive(plan->lives, count, head);
    return BS_OK;
}

/* Enough bytes for the flat parameters of any two blocks at once, or of any other unit alone. */
static int64_t flat_param_bytes(const planning *plan, int device, bool for_gradients) {
    const bs_placed_model *placed = plan->placed;
    int64_t bytes = 0;
    for (int unit = 0; unit < placed->graph->units.count; unit++) {
        const bs_flat_param *flat_param = &placed->flat_params[unit];
        const int64_t copies = bs_is_in_block(placed->graph->units.items[unit].kind) ? 2 : 1;
        const int64_t each = for_gradients ? flat_param->gradient_bytes : flat_param->weight_bytes;
        if (placed->unit_device[unit] == bs_placed_model_leader(placed, device))
            bytes = bs_max(bytes, bs_size_multiply(copies, each));
    }
    return bytes;
}

/* The bytes of the device's parameters with their gradients and AdamW's state, whether or not those
 * exist yet. */
static int64_t training_bytes(const bs_placed_model *placed, int device) {
    const bs_graph_options *options = &placed->graph->options;
    const int64_t state_parts = options->zero == BS_SHARDS_STATE ? options->data_count : 1;
    int64_t bytes = 0;
    for (int i = 0; i < placed->param_copies.count; i++) {
        if (placed->param_copies.items[i].device != device) continue;
        const int64_t gradient = bs_param_buffer_bytes(placed, BS_BUFFER_GRADIENTS, i);
        bytes = bs_size_add(bytes, gradient);
        if (bs_param_buffer_place(placed, BS_BUFFER_WEIGHTS, i).device)
            bytes = bs_size_add(bytes, bs_param_buffer_bytes(placed, BS_BUFFER_WEIGHTS, i));
        if (placed->param_copies.items[i].is_owner && !options->offloads_state)
            bytes =
                bs_size_add(bytes, bs_size_add(bs_param_buffer_bytes(placed, BS_BUFFER_MASTERS, i),
                                               2 * gradient / state_parts));
    }
    return bytes;
}

/* Each chunk of the loss reads and writes the head's whole gradient, so larger chunks are faster.
 * They may take half of the spare memory, which is 7/8 of the device's size less what training
 * needs. The chunk size decides the order of a sum, and so its bits, so it must not depend on what
 * is free or held at the moment. `besides` is the arena's bytes without its scratch. */
static void enlarge_loss_chunks(pass_needs *needs, const planning *plan, int device,
                                int64_t besides) {
    const int64_t scratch = bs_max(needs->scratch, needs->head_scratch);
    const bs_placed_model *placed = plan->placed;
    const bs_op_list *program = &plan->staged->program;
    const bs_op *op = program->ops.items, *end = op + program->ops.count;
    while (op < end && op->kind != BS_OP_HEAD_LOSS) op++;
    if (op == end || !op->out[2].value || placed->unit_device[op->unit] != device) return;
    const bs_backend *backend = placed->devices[device]->backend;
    bs_launch head = bs_launch_shapes(program, op, &plan->batch->capacity);
    if (head.in[0].rows <= backend->head_rows) return;

    const int64_t needed =
        bs_size_add(training_bytes(placed, device), bs_size_add(besides, scratch));
    const int64_t spare = (placed->sizes[device] / 8 * 7 - needed) / 2;
    for (int64_t rows = backend->most_head_rows; rows > backend->head_rows; rows /= 2) {
        head.settings.chunk_rows = (int)rows;
        const int64_t bytes = bs_device_scratch_bytes(placed->devices[device], &head);
        if (bs_max(0, bytes - scratch) > spare) continue;
        plan->layout->head_rows = (int)rows;
        needs->head_scratch = bytes;
        return;
    }
}

/* A slot holds a collective's whole input, up to a size at which a barrier costs next to nothing.
 */
static int64_t mailbox_slot_bytes(const planning *plan) {
    enum { ENOUGH_BYTES = 8 << 20 };
    const bs_op_list *program = &plan->staged->program;
    int64_t bytes = 0;
    for (const bs_op *op = program->ops.items; op < program->ops.items + program->ops.count; op++) {
        if (!bs_op_is_collective(op->kind)) continue;
        const int64_t row = bs_value_bytes(&program->values.items[op->in[0].value], 1);
        bytes = bs_max(bytes,
                       bs_max(row, bs_min(micro_batch_bytes(plan, op->in[0].value), ENOUGH_BYTES)));
    }
    return bs_aligned(bytes);
}

static bs_status place_device(const planning *plan, int device, const int *kept) {
    const bs_staged *staged = plan->staged;
    bs_arena_layout *arena = &plan->layout->arenas[device];
    take(&arena->end, plan->batch->metadata_count * (int64_t)sizeof(int32_t));
    arena->borders = arena->end;
    place_borders(plan, device, &arena->end);
    arena->slots = arena->end;
    pass_needs needs = {0};
    for (int stage = 0; stage < staged->stage_count; stage++) {
        if (staged->stage_device[stage] != bs_placed_model_leader(plan->placed, device)) continue;
        place_slots(plan, stage, kept[stage], &arena->end);
        for (bs_phase phase = BS_FORWARD; phase < BS_PHASE_COUNT; phase++)
            BS_TRY(
                place_pass(plan, plan->placed->devices[device], (bs_pass){stage, phase}, &needs));
    }
    arena->temporaries = take(&arena->end, needs.temporaries);
    arena->head_scratch = bs_size_add(arena->temporaries, needs.below_head);
    const int64_t prefetched = flat_param_bytes(plan, device, false);
    const int64_t gradients = staged->request.backward ? flat_param_bytes(plan, device, true) : 0;
    if (!plan->lean)
        enlarge_loss_chunks(&needs, plan, device,
                            bs_size_add(arena->end, bs_size_add(prefetched, gradients)));
    const int64_t overhang = bs_size_add(arena->head_scratch, needs.head_scratch) - arena->end;
    arena->scratch = take(&arena->end, bs_max(needs.scratch, overhang));
    arena->prefetched = take(&arena->end, prefetched);
    arena->gradients = take(&arena->end, gradients);
    arena->mailbox = take(&arena->end, bs_mailbox_bytes(plan->layout, plan->placed));
    return BS_OK;
}

bs_status bs_layout_make(bs_layout *layout, const bs_placed_model *placed, const bs_staged *staged,
                         const bs_batch *batch, const int *kept, const int *depths, bool lean) {
    bs_status status = BS_OK;
    planning plan = {.layout = layout,
                     .placed = placed,
                     .staged = staged,
                     .batch = batch,
                     .depths = depths,
                     .lean = lean};
    const int64_t values = layout->value_count = staged->program.values.count;
    layout->mailbox_slot_bytes = mailbox_slot_bytes(&plan);
    BS_TRY_OR_CLEAN(BS_NEW(layout->slots, staged->stage_count));
    BS_TRY_OR_CLEAN(BS_NEW(layout->offsets, values));
    BS_TRY_OR_CLEAN(BS_NEW(layout->borders, values * placed->device_count));
    BS_TRY_OR_CLEAN(BS_NEW(plan.lives, values));
    BS_TRY_OR_CLEAN(BS_NEW(plan.life_values, values));
    for (int device = 0; device < placed->device_count; device++)
        if (!bs_placed_model_is_idle(placed, device))
            BS_TRY_OR_CLEAN(place_device(&plan, device, kept));
cleanup:
    free(plan.lives);
    free(plan.life_values);
    return status;
}

void bs_layout_format(bs_text *text, const bs_layout *layout, const bs_placed_model *placed) {
    for (int device = 0; device < placed->device_count; device++) {
        const bs_arena_layout *at = &layout->arenas[device];
        if (!bs_placed_model_is_own(placed, device)) continue;
        bs_text_add(text,
                    "device %d (%s): %s = batch %s + borders %s + kept for backward %s + "
                    "temporaries %s + scratch %s + fetched weights %s + gradients being summed %s",
                    device, placed->devices[device]->name, bs_format_bytes(at->end).text,
                    bs_format_bytes(at->borders).text,
                    bs_format_bytes(at->slots - at->borders).text,
                    bs_format_bytes(at->temporaries - at->slots).text,
                    bs_format_bytes(at->scratch - at->temporaries).text,
                    bs_format_bytes(at->prefetched - at->scratch).text,
                    bs_format_bytes(at->gradients - at->prefetched).text,
                    bs_format_bytes(at->mailbox - at->gradients).text);
        if (at->end > at->mailbox)
            bs_text_add(text, " + mailbox %s", bs_format_bytes(at->end - at->mailbox).text);
        bs_text_add(text, "\n");
    }
    if (layout->head_rows)
        bs_text_add(text, "the loss takes up to %d rows at a time\n", layout->head_rows);
}

void bs_layout_free(bs_layout *layout) {
    free(layout->slots);
    free(layout->offsets);
    free(layout->borders);
    *layout = (bs_layout){0};
}
