/* Streamed weights are copied a unit at a time into the two ends of one region, in turn. The copy
 * for the next unit is queued before this one's ops, so it runs beside them:
 *
 *   receive queue   | unit 0 | unit 1 |      | unit 2 |      | unit 3 |
 *   compute queue            | unit 0        | unit 1        | unit 2        |
 *
 * A copy waits for the ops before it, which may still read what it overwrites. */
#include "pipeline/planes.h"
#include "pipeline/running.h"

/* Where a run of one unit's ops starts, in one of a device's actions. */
typedef struct {
    const bs_action *action;
    int place;
} cursor;

static const int *pass_of(const bs_step *step, const bs_action *action) {
    const bs_pass pass = {action->index, (bs_phase)action->kind};
    return &step->staged->pass_starts[bs_pass_number(step->staged, pass)];
}

static int unit_at(const bs_step *step, int place) {
    return bs_staged_op(step->staged, place)->unit;
}

/* What the unit streams if its ops start here, and otherwise 0. */
static int64_t bytes_at(const bs_step *step, cursor at) {
    const bool starts = at.place == pass_of(step, at.action)[0] ||
                        unit_at(step, at.place - 1) != unit_at(step, at.place);
    return starts ? step->layout.streamed_bytes[unit_at(step, at.place)] : 0;
}

/* Moves on to the next run that streams anything, and returns its bytes; 0 if there is none. */
static int64_t find_next(cursor *at, const bs_step *step, int device) {
    const bs_action_list *actions = &step->schedule.actions[device];
    for (const bs_action *first = at->action; at->action < actions->items + actions->count;
         at->action++) {
        if (at->action->kind > BS_ACTION_BACKWARD) continue;
        const int *pass = pass_of(step, at->action);
        for (at->place = at->action == first ? at->place + 1 : pass[0]; at->place < pass[1];
             at->place++)
            if (bytes_at(step, *at)) return bytes_at(step, *at);
    }
    return 0;
}

static bool is_read_before(const bs_step *step, int value, int first, int end) {
    for (int place = first; place < end; place++)
        for (int i = 0; i < BS_MAX_INPUTS; i++)
            if (bs_staged_op(step->staged, place)->in[i].value == value) return true;
    return false;
}

/* Only what these ops read: decoding needs no projections of the source, for one. */
static bs_status fetch(char *to, const bs_step *step, int index, cursor at) {
    const bs_spread *spread = step->spread;
    bs_device *device = spread->devices[index];
    BS_TRY(bs_order_queues(step, index, BS_QUEUE_COMPUTE, BS_QUEUE_RECEIVE));
    const int end = pass_of(step, at.action)[1], unit = unit_at(step, at.place);
    for (int place = at.place; place < end && unit_at(step, place) == unit; place++) {
        const bs_op *op = bs_staged_op(step->staged, place);
        for (int i = 0; i < BS_MAX_INPUTS; i++) {
            const int parameter = bs_op_parameter(&step->staged->program, op, BS_MAX_OUTPUTS + i);
            if (parameter < 0 || !spread->graph->parameters.items[parameter].streamed ||
                is_read_before(step, op->in[i].value, at.place, place))
                continue;
            const bs_place from = bs_plane_place(spread, BS_PLANE_WEIGHTS,
                                                 bs_spread_replica(spread, parameter, index));
            const bs_place near = {device, to + step->layout.offsets[op->in[i].value]};
            BS_TRY(device->backend->copy(
                device->engine, BS_QUEUE_RECEIVE, bs_place_address(near), bs_place_address(from),
                bs_parameter_bytes(&spread->graph->parameters.items[parameter])));
        }
    }
    return BS_OK;
}

bs_status bs_stream_advance(bs_stream *stream, const bs_step *step, int device,
                            const bs_action *action, int place) {
    cursor at = {action, place};
    const int64_t bytes = bytes_at(step, at);
    if (bytes == 0) return BS_OK;
    const bs_arena_layout *arena = &step->layout.arenas[device];
    char *low = step->arenas[device] + arena->streamed, *high = step->arenas[device] + arena->end;
    if (!stream->next) BS_TRY(fetch(low, step, device, at));
    *stream = (bs_stream){.current = stream->next ? stream->next : low};
    BS_TRY(bs_order_queues(step, device, BS_QUEUE_RECEIVE, BS_QUEUE_COMPUTE));

    const int64_t following = find_next(&at, step, device);
    if (following == 0 || bytes + following > high - low) return BS_OK;
    stream->next = stream->current == low ? high - following : low;
    return fetch(stream->next, step, device, at);
}
