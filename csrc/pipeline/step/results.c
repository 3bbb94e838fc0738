/* A step's results. Ops write each result packed, straight into its own buffer. If that buffer is
 * in the output device's memory, it is unpacked in place and returned, so no second buffer is
 * needed. */
#include "base/sizes.h"
#include "pipeline/state/peers.h"
#include "pipeline/step/step_state.h"

static int value_of(const bs_step *step, int result) {
    return step->placed->graph->results.items[result].value;
}

static bs_result_kind kind_of(const bs_step *step, int result) {
    return step->placed->graph->results.items[result].kind;
}

static const bs_value *shape_of(const bs_step *step, int result) {
    return &step->staged->program.values.items[value_of(step, result)];
}

static int setter_of(const bs_step *step, int result) {
    return step->staged->stage_device[step->staged->uses[value_of(step, result)].setter.stage];
}

static bool is_set_here(const bs_step *step, int result) {
    return bs_placed_model_is_own(step->placed, setter_of(step, result));
}

/* Where the packed rows are, or will arrive from another process. */
static int device_of(const bs_step *step, int result) {
    return bs_placed_model_home(step->placed, setter_of(step, result));
}

static bool is_where_wanted(const bs_step *step, int result) {
    bs_device *const *devices = step->placed->devices;
    return bs_memory_equal(devices[device_of(step, result)]->memory,
                           devices[step->options->output_device]->memory);
}

static bs_status allocate(bs_buffer **buffer, const bs_step *step, int device, int result,
                          int64_t bytes) {
    const bool logits = kind_of(step, result) == BS_RESULT_LOGITS;
    const bs_status status = bs_placed_model_allocate(buffer, step->placed, device, bytes,
                                                      logits ? "the logits" : "hidden states");
    if (status != BS_OUT_OF_MEMORY || !logits) return status;
    return bs_fail(status, "%s. The loss alone needs none: pass return_logits=False", bs_message());
}

bs_status bs_results_open(bs_step *step) {
    const int count = step->placed->graph->results.count;
    BS_TRY(BS_NEW(step->padded, count));
    BS_TRY(BS_NEW(step->packed, count));
    for (int result = 0; result < count; result++) {
        if (!step->staged->uses[value_of(step, result)].has_own_buffer ||
            (step->options->leaves_results && !is_set_here(step, result)))
            continue;
        char **whole = bs_step_border(step, setter_of(step, result), value_of(step, result));
        const bs_value *shape = shape_of(step, result);
        const int device = device_of(step, result);
        if (step->options->logits) {
            *whole = step->options->logits->data;
            continue;
        }
        const bs_batch *batch = &step->batch;
        const int64_t rows = is_where_wanted(step, result)
                                 ? batch->rows * batch->length[shape->side]
                                 : batch->tokens[shape->side];
        /* At least one row, so that there is an address even if every position was dropped. */
        BS_TRY(allocate(&step->packed[result], step, device, result,
                        bs_value_bytes(shape, bs_max(1, rows))));
        *whole = step->packed[result]->data;
    }
    return BS_OK;
}

/* Copies packed rows to their padded places, with one copy for each contiguous range. */
static bs_status unpack(bs_place to, bs_place from, bs_route route, const bs_batch *batch,
                        const bs_value *shape) {
    const bs_span *spans = batch->spans[shape->side];
    for (int64_t i = 0; i < batch->sequences;) {
        const int64_t place = spans[i].place, token = spans[i].token;
        int64_t count = 0;
        for (; i < batch->sequences && spans[i].place == place + count; i++)
            count += spans[i].count;
        BS_TRY(
            bs_transfer((bs_place){to.device, (char *)to.data + bs_value_bytes(shape, place)},
                        (bs_place){from.device, (char *)from.data + bs_value_bytes(shape, token)},
                        bs_value_bytes(shape, count), route));
    }
    return BS_OK;
}

/* Unpacks within one buffer, and zeroes the padding. Rows only move to higher addresses, so it
 * works from the end, in pieces that are too short to overlap their own destination. */
static bs_status unpack_in_place(bs_place buffer, const bs_batch *batch, const bs_value *shape) {
    const bs_backend *backend = buffer.device->backend;
    bs_device_context *context = buffer.device->context;
    const int64_t length = batch->length[shape->side], bytes = bs_value_bytes(shape, 1);
    char *data = buffer.data;
    int64_t done_from = batch->rows * length; /* the positions from here on are final */
    for (int64_t sequence = batch->sequences; sequence-- > 0;) {
        const bs_span span = batch->spans[shape->side][sequence];
        if (span.count == 0) continue;
        const int64_t place = span.place, shift = place - span.token;
        for (int64_t left = span.count; shift > 0 && left > 0;) {
            const int64_t piece = bs_min(left, shift);
            left -= piece;
            const bs_place to = {buffer.device, data + (place + left) * bytes};
            const bs_place from = {buffer.device, data + (span.token + left) * bytes};
            BS_TRY(backend->copy(context, BS_QUEUE_COMPUTE, bs_place_address(to),
                                 bs_place_address(from), piece * bytes));
        }
        const int64_t end = place + span.count;
        if (end < done_from)
            BS_TRY(backend->clear(context, data + end * bytes, (done_from - end) * bytes));
        done_from = place;
    }
    if (done_from > 0) BS_TRY(backend->clear(context, data, done_from * bytes));
    return backend->synchronize(context);
}

static bs_status deliver_losses(float *losses, const bs_step *step, int result) {
    const int device = device_of(step, result);
    const bs_value *shape = shape_of(step, result);
    const int64_t tokens = step->batch.tokens[shape->side];
    const bs_place from = {step->placed->devices[device],
                           *bs_step_border(step, device, value_of(step, result))};
    float *packed;
    BS_TRY(BS_NEW(packed, tokens));
    bs_status status = bs_download(packed, from, bs_value_bytes(shape, tokens));
    if (status == BS_OK)
        status = unpack((bs_place){.data = losses}, (bs_place){.data = packed}, (bs_route){0},
                        &step->batch, shape);
    free(packed);
    return status;
}

static bs_status deliver_buffer(bs_buffer **delivered, const bs_step *step, int result) {
    const bs_batch *batch = &step->batch;
    const bs_value *shape = shape_of(step, result);
    const int from = device_of(step, result), to = step->options->output_device;
    bs_device *source = step->placed->devices[from], *output = step->placed->devices[to];
    const int64_t positions = batch->rows * batch->length[shape->side];
    const bool full = batch->tokens[shape->side] == positions;
    if (is_where_wanted(step, result)) {
        *delivered = bs_buffer_retain(step->packed[result]);
        return full ? BS_OK : unpack_in_place((bs_place){source, (*delivered)->data}, batch, shape);
    }

    BS_TRY(allocate(&step->padded[result], step, to, result, bs_value_bytes(shape, positions)));
    *delivered = bs_buffer_retain(step->padded[result]);
    const bs_place place = {output, (*delivered)->data};
    if (!full) BS_TRY(bs_clear(place, (*delivered)->bytes));
    return unpack(place, (bs_place){source, step->packed[result]->data},
                  bs_placed_model_route(step->placed, from, to), batch, shape);
}

/* Sends a result to the first device of each other process of the pipeline. */
static bs_status share(const bs_step *step, int result) {
    const bs_placed_model *placed = step->placed;
    const bs_value *shape = shape_of(step, result);
    bs_buffer *buffer = step->options->logits ? step->options->logits : step->packed[result];
    bs_hop hops[BS_MAX_DEVICES];
    const int count = bs_peers_relay(hops, placed, setter_of(step, result));
    for (const bs_hop *hop = hops; hop < hops + count; hop++)
        BS_TRY(bs_mesh_transfer(placed, (bs_spot){hop->to, buffer, buffer->data},
                                (bs_spot){hop->from, buffer, buffer->data},
                                bs_value_bytes(shape, step->batch.tokens[shape->side])));
    return BS_OK;
}

bs_status bs_results_share(const bs_step *step) {
    for (int result = 0; result < step->placed->graph->results.count; result++)
        if (step->staged->uses[value_of(step, result)].has_own_buffer &&
            !step->options->leaves_results)
            BS_TRY(share(step, result));
    return BS_OK;
}

/* This goes in reverse order so that the losses, which come last, are delivered first. They are in
 * an arena, which may be freed when another result is allocated. */
bs_status bs_results_deliver(bs_step_results *results, bs_step *step) {
    for (int result = step->placed->graph->results.count; result-- > 0;) {
        if (step->packed[result])
            BS_TRY(deliver_buffer(&results->buffers[result], step, result));
        else if (kind_of(step, result) == BS_RESULT_LOSSES && is_set_here(step, result) &&
                 step->options->request.results[BS_RESULT_LOSSES])
            BS_TRY(deliver_losses(results->losses, step, result));
    }
    return BS_OK;
}

void bs_results_close(bs_step *step) {
    const bs_placed_model *placed = step->placed;
    for (int result = 0; step->packed && result < placed->graph->results.count; result++) {
        if (!step->packed[result]) continue;
        bs_device_release(placed->devices[device_of(step, result)], &step->packed[result]);
        bs_device_release(placed->devices[step->options->output_device], &step->padded[result]);
    }
    free((void *)step->packed);
    free((void *)step->padded);
    step->packed = step->padded = NULL;
}
