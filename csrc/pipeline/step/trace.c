/* Brackets each span with timed events, and converts their times to the host's clock. */
#include "pipeline/step/trace.h"

#include "base/clock.h"

static bs_status mark(bs_event **event, const bs_device *device, bs_queue queue) {
    BS_TRY(device->backend->create_event(event, device->context, true));
    return device->backend->record(device->context, queue, *event);
}

bs_status bs_trace_start(bs_trace *trace, bs_device *device) {
    if (!trace || trace->origin) return BS_OK;
    trace->device = device;
    BS_TRY(mark(&trace->origin, device, BS_QUEUE_RECEIVE));
    BS_TRY(device->backend->wait_on_host(device->context, trace->origin));
    trace->origin_seconds = bs_clock_seconds();
    return BS_OK;
}

static bs_status open_span(bs_trace *trace, bs_trace_span span) {
    const bs_device *device = trace->device;
    BS_TRY(BS_APPEND(trace->spans, span));
    bs_event **events = trace->spans.items[trace->spans.count - 1].events;
    BS_TRY(device->backend->create_event(&events[1], device->context, true));
    return mark(&events[0], device, span.queue);
}

static bs_status close_span(const bs_trace *trace, int index) {
    const bs_trace_span *span = &trace->spans.items[index];
    return trace->device->backend->record(trace->device->context, span->queue, span->events[1]);
}

bs_status bs_trace_begin(bs_trace *trace, bs_device *device, bs_trace_span span) {
    if (!trace) return BS_OK;
    BS_TRY(bs_trace_start(trace, device));
    trace->open = trace->spans.count;
    return open_span(trace, span);
}

bs_status bs_trace_end(bs_trace *trace) {
    return trace ? close_span(trace, trace->open) : BS_OK;
}

bs_status bs_trace_begin_op(bs_trace *trace, bs_traced_op op) {
    if (!bs_trace_times_ops(trace)) return BS_OK;
    const bs_trace_span *pass = &trace->spans.items[trace->open];
    return open_span(trace, (bs_trace_span){.kind = pass->kind,
                                            .stage = pass->stage,
                                            .micro_batch = pass->micro_batch,
                                            .queue = BS_QUEUE_COMPUTE,
                                            .op = op});
}

bs_status bs_trace_end_op(bs_trace *trace) {
    return bs_trace_times_ops(trace) ? close_span(trace, trace->spans.count - 1) : BS_OK;
}

static bs_operand weight_of(const bs_op *op) {
    switch (op->kind) {
    case BS_OP_LINEAR:
    case BS_OP_LINEAR_BACKWARD_INPUT:
    case BS_OP_GROUPED_LINEAR:
    case BS_OP_GROUPED_LINEAR_BACKWARD_INPUT:
    case BS_OP_HEAD_LOSS: return op->in[1];
    default: return bs_op_is_weight_gemm(op) ? op->out[0] : (bs_operand){0};
    }
}

/* The mean length of some sequences, on each side. */
static bs_work_size size_of(const bs_batch *batch, int first, int count) {
    bs_work_size size = {.sequences = count};
    for (bs_side side = 0; side < BS_SIDE_COUNT; side++)
        for (int i = first; batch->spans[side] && i < first + count; i++)
            size.length[side] += (double)batch->spans[side][i].count / count;
    return size;
}

bs_traced_op bs_describe_op(const bs_op_list *program, const bs_op *op, const bs_batch *batch,
                            int micro_batch) {
    const bs_micro_batch *own = &batch->micro_batches[micro_batch];
    const bs_operand weight = weight_of(op);
    bs_traced_op traced = {.name = bs_op_name(op->kind),
                           .unit = op->unit,
                           .is_on_source = op->side == BS_SOURCE,
                           .weight_rows = bs_op_list_value(program, weight).rows,
                           .weight_width = weight.width};
    /* Attention's cost is not linear in the length, so the mean length would not do. */
    const bool is_quadratic = op->kind == BS_OP_ATTENTION || op->kind == BS_OP_ATTENTION_BACKWARD ||
                              op->kind == BS_OP_CHUNK_ATTENTION;
    const int together = is_quadratic ? 1 : own->sequences;
    for (int i = 0; i < own->sequences; i += together) {
        const bs_work_size size = size_of(batch, own->first_sequence + i, together);
        bs_cost_add_op(&traced.cost, program, op, &size);
    }
    return traced;
}

static void destroy_events(const bs_trace *trace, bs_trace_span *span) {
    for (int i = 0; i < 2; i++) {
        bs_device_destroy_event(trace->device, span->events[i]);
        span->events[i] = NULL;
    }
}

static bs_status time_next_span(bs_trace *trace) {
    const bs_device *device = trace->device;
    bs_trace_span *span = &trace->spans.items[trace->timed];
    BS_TRY(device->backend->elapsed(&span->start, device->context, trace->origin, span->events[0]));
    BS_TRY(device->backend->elapsed(&span->end, device->context, trace->origin, span->events[1]));
    span->start += trace->origin_seconds;
    span->end += trace->origin_seconds;
    destroy_events(trace, span);
    trace->timed++;
    return BS_OK;
}

bs_status bs_trace_finish(bs_trace *trace) {
    while (trace && trace->timed < trace->spans.count) BS_TRY(time_next_span(trace));
    return BS_OK;
}

bs_status bs_trace_trim(bs_trace *trace) {
    enum { RECENT_SPANS = 256 }; /* the spans before these have almost always ended */
    while (trace && trace->timed < trace->spans.count - RECENT_SPANS) {
        const bs_device *device = trace->device;
        BS_TRY(device->backend->wait_on_host(device->context,
                                             trace->spans.items[trace->timed].events[1]));
        BS_TRY(time_next_span(trace));
    }
    return BS_OK;
}

void bs_trace_free(bs_trace *trace) {
    if (!trace) return;
    for (int i = 0; i < trace->spans.count; i++) destroy_events(trace, &trace->spans.items[i]);
    bs_device_destroy_event(trace->device, trace->origin);
    free(trace->spans.items);
    *trace = (bs_trace){0};
}
