/* Sizes the rings for an order of passes, and inserts the transfers between those passes. */
#include <math.h>

#include "base/sizes.h"
#include "pipeline/schedule/schedule.h"

/* A receiver has a place more than the estimated times need, because real times differ. A sender
 * has at least two, so that a send overlaps the next pass. */
enum { SPARE_PLACES = 1, FEWEST_SENDING_PLACES = 2 };

static int64_t index_of(bs_pass pass) {
    return (int64_t)pass.stage * BS_PHASE_COUNT + pass.phase;
}

static bs_pass pass_of(bs_action action) {
    return (bs_pass){action.index, (bs_phase)action.kind};
}

/* `ends` is [stages, phases, micro-batches]. */
static double end_of(const double *ends, const bs_schedule *schedule, bs_pass pass,
                     int micro_batch) {
    return ends[index_of(pass) * schedule->micro_batches + micro_batch];
}

/* The most micro-batches that are in a ring at once. */
static int most_held(const bs_ring *ring, const bs_schedule *schedule, const double *ends) {
    int most = 1;
    for (int newest = 1, oldest = 0; newest < schedule->micro_batches; newest++) {
        for (; oldest < newest; oldest++) {
            double freed = 0;
            for (int i = 0; i < ring->users.count; i++)
                freed = fmax(freed, end_of(ends, schedule, ring->users.items[i], oldest));
            if (freed >= end_of(ends, schedule, ring->setter, newest)) break;
        }
        most = (int)bs_max(most, newest + 1 - oldest);
    }
    return most;
}

static bs_status find_depths(bs_schedule *schedule) {
    const int64_t count = schedule->micro_batches;
    double *ends;
    BS_TRY(BS_NEW(schedule->depths, schedule->ring_count));
    BS_TRY(BS_NEW(ends, (int64_t)schedule->stage_count * BS_PHASE_COUNT * count));
    for (int device = 0; device < schedule->device_count; device++) {
        const bs_action_list *list = &schedule->actions[device];
        for (const bs_action *action = list->items; action < list->items + list->count; action++)
            ends[index_of(pass_of(*action)) * count + action->micro_batch] = action->ends_at;
    }
    int *depths = schedule->depths;
    for (int ring = 0; ring < schedule->ring_count; ring++)
        depths[ring] = most_held(&schedule->rings[ring], schedule, ends);
    for (const bs_link *link = schedule->links; link < schedule->links + schedule->link_count;
         link++) {
        depths[link->to_ring] = (int)bs_min(count, depths[link->to_ring] + SPARE_PLACES);
        depths[link->from_ring] =
            (int)bs_min(count, bs_max(depths[link->from_ring], FEWEST_SENDING_PLACES));
    }
    free(ends);
    return BS_OK;
}

int bs_most_forward_depth(const bs_ring *ring, int micro_batches) {
    int64_t distance = 0;
    for (int i = 0; i < ring->users.count; i++)
        distance = bs_max(distance, ring->users.items[i].stage - ring->setter.stage);
    const int64_t held = BS_FORWARD_LEAD * distance;
    return (int)bs_min(micro_batches, bs_max(held + SPARE_PLACES, FEWEST_SENDING_PLACES));
}

/* One device's list, as it is being written. */
typedef struct {
    const bs_schedule *schedule;
    bs_action_list *list;
    int *done;     /* [stages, phases] micro-batches */
    int *released; /* [links] micro-batches */
} list_writer;

static bs_status append(const list_writer *w, bs_action_kind kind, int link, int micro_batch,
                        bs_action pass) {
    return BS_APPEND(*w->list, (bs_action){kind, link, micro_batch, pass.ends_at});
}

static bs_status append_waits(const list_writer *w, bs_action pass) {
    for (int i = 0; i < w->schedule->link_count; i++) {
        const bs_link *link = &w->schedule->links[i];
        const int earlier = pass.micro_batch - w->schedule->depths[link->from_ring];
        if (bs_pass_equal(link->from, pass_of(pass)) && earlier >= 0)
            BS_TRY(append(w, BS_ACTION_RECLAIM, i, earlier, pass));
        if (bs_pass_equal(link->to, pass_of(pass)))
            BS_TRY(append(w, BS_ACTION_RECEIVE, i, pass.micro_batch, pass));
    }
    return BS_OK;
}

static bool is_finished_with(const list_writer *w, const bs_ring *ring, int micro_batch) {
    for (int i = 0; i < ring->users.count; i++)
        if (w->done[index_of(ring->users.items[i])] <= micro_batch) return false;
    return true;
}

/* They come before the pass's sends, which may wait. */
static bs_status append_releases(const list_writer *w, bs_action pass) {
    const bs_schedule *schedule = w->schedule;
    for (int i = 0; i < schedule->link_count; i++) {
        const int ring = schedule->links[i].to_ring, next = w->released[i];
        if (schedule->rings[ring].device != schedule->stages[pass.index].device ||
            next >= schedule->micro_batches - schedule->depths[ring] ||
            !is_finished_with(w, &schedule->rings[ring], next))
            continue;
        BS_TRY(append(w, BS_ACTION_RELEASE, i, w->released[i]++, pass));
    }
    return BS_OK;
}

static bs_status append_pass(const list_writer *w, bs_action pass) {
    BS_TRY(append_waits(w, pass));
    BS_TRY(BS_APPEND(*w->list, pass));
    w->done[index_of(pass_of(pass))]++;
    BS_TRY(append_releases(w, pass));
    for (int i = 0; i < w->schedule->link_count; i++)
        if (bs_pass_equal(w->schedule->links[i].from, pass_of(pass)))
            BS_TRY(append(w, BS_ACTION_SEND, i, pass.micro_batch, pass));
    return BS_OK;
}

bs_status bs_schedule_add_transfers(bs_schedule *schedule) {
    bs_status status = BS_OK;
    list_writer writer = {.schedule = schedule};
    BS_TRY(find_depths(schedule));
    BS_TRY_OR_CLEAN(BS_NEW(writer.done, (int64_t)schedule->stage_count * BS_PHASE_COUNT));
    BS_TRY_OR_CLEAN(BS_NEW(writer.released, schedule->link_count));
    for (int device = 0; device < schedule->device_count && status == BS_OK; device++) {
        const bs_action_list passes = schedule->actions[device];
        writer.list = &schedule->actions[device];
        *writer.list = (bs_action_list){0};
        for (int i = 0; i < passes.count && status == BS_OK; i++)
            status = append_pass(&writer, passes.items[i]);
        free(passes.items);
    }
cleanup:
    free(writer.done);
    free(writer.released);
    return status;
}

/* The device's first send to `receiver` through a communicator, from action `*next` on; or NULL. */
static const bs_action *next_send(int *next, const bs_schedule *schedule,
                                  const bool *via_communicator, int device, int receiver) {
    for (const bs_action_list *list = &schedule->actions[device]; *next < list->count; ++*next) {
        const bs_action *action = &list->items[*next];
        if (action->kind == BS_ACTION_SEND && via_communicator[action->index] &&
            schedule->stages[schedule->links[action->index].to.stage].device == receiver)
            return action;
    }
    return NULL;
}

/* Merges the sends to a device into its own actions: by time, and then by device. */
static bs_status merge_expects(bs_action_list *merged, const bs_schedule *schedule,
                               const bool *via_communicator, int receiver) {
    const bs_action_list *own = &schedule->actions[receiver];
    int next[BS_MAX_DEVICES] = {0};
    while (next[receiver] < own->count) {
        const bs_action *first = NULL;
        int source = 0;
        for (int device = 0; device < schedule->device_count; device++) {
            const bs_action *action =
                device == receiver
                    ? &own->items[next[receiver]]
                    : next_send(&next[device], schedule, via_communicator, device, receiver);
            if (!action || (first && first->ends_at <= action->ends_at)) continue;
            first = action;
            source = device;
        }
        if (!first) break;
        BS_TRY(BS_APPEND(*merged, *first));
        if (source != receiver) merged->items[merged->count - 1].kind = BS_ACTION_EXPECT;
        next[source]++;
    }
    return BS_OK;
}

bs_status bs_schedule_add_expects(bs_schedule *schedule, const bool *via_communicator) {
    for (int device = 0; device < schedule->device_count; device++) {
        bs_action_list merged = {0};
        const bs_status status = merge_expects(&merged, schedule, via_communicator, device);
        free(schedule->actions[device].items);
        schedule->actions[device] = merged;
        BS_TRY(status);
    }
    return BS_OK;
}
