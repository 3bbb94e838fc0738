/* Checks and times a schedule, relying only on what the executor enforces: each device keeps to its
 * list, and waits where schedule.h says that an action does. */
#include <math.h>

#include "base/sizes.h"
#include "pipeline/schedule/schedule.h"

typedef struct {
    const bs_schedule *schedule;
    const bool *via_communicator;
    int *done[BS_ACTION_KIND_COUNT]; /* by kind, then stage or link: micro-batches finished */
    double *sent_at, *released_at;   /* [links, micro-batches] */
    int next[BS_MAX_DEVICES];
    double clock[BS_MAX_DEVICES];
} simulation;

static bs_status reject(const bs_schedule *schedule, const bs_action *action, const char *problem) {
    bs_text text = {0};
    bs_schedule_format(&text, schedule, action);
    bs_set_message("the schedule is wrong: %s\n%s", problem, text.data ? text.data : "");
    free(text.data);
    return BS_INTERNAL;
}

static bool has_run(const simulation *s, bs_pass pass, int micro_batch) {
    return s->done[pass.phase][pass.stage] > micro_batch;
}

/* Whether the pass has what it needs from its own device, and through its links. */
static bool is_fed(const simulation *s, bs_pass pass, int micro_batch) {
    const bs_schedule *schedule = s->schedule;
    if (pass.phase == BS_WEIGHTS)
        return has_run(s, (bs_pass){pass.stage, BS_BACKWARD}, micro_batch);
    for (int link = 0; link < schedule->link_count; link++) {
        if (bs_pass_equal(schedule->links[link].to, pass) &&
            s->done[BS_ACTION_RECEIVE][link] <= micro_batch)
            return false;
    }
    for (int other = 0; other < schedule->stage_count; other++) {
        if (schedule->stages[other].device != schedule->stages[pass.stage].device) continue;
        const bool backward = pass.phase == BS_BACKWARD;
        if ((backward || other < pass.stage) &&
            !has_run(s, (bs_pass){other, BS_FORWARD}, micro_batch))
            return false;
        if (backward && other > pass.stage &&
            !has_run(s, (bs_pass){other, BS_BACKWARD}, micro_batch))
            return false;
    }
    return true;
}

static bool is_finished_with(const simulation *s, int ring, int micro_batch) {
    const bs_ring *own = &s->schedule->rings[ring];
    for (int i = 0; i < own->users.count; i++)
        if (!has_run(s, own->users.items[i], micro_batch)) return false;
    return true;
}

/* Whether the places that the pass sets have been read, and their messages reclaimed. */
static bool has_places(const simulation *s, bs_pass pass, int micro_batch) {
    const bs_schedule *schedule = s->schedule;
    for (int i = 0; i < schedule->ring_count; i++) {
        const bs_ring *ring = &schedule->rings[i];
        if (bs_pass_equal(ring->setter, pass) &&
            ring->device == schedule->stages[pass.stage].device &&
            !is_finished_with(s, i, micro_batch - schedule->depths[i]))
            return false;
    }
    for (int i = 0; i < schedule->link_count; i++) {
        const bs_link *link = &schedule->links[i];
        if (bs_pass_equal(link->from, pass) &&
            s->done[BS_ACTION_RECLAIM][i] <= micro_batch - schedule->depths[link->from_ring])
            return false;
    }
    return true;
}

static bool uses_communicator(const simulation *s, int link) {
    return s->via_communicator && s->via_communicator[link];
}

/* The micro-batch that had this action's place in the receiver's ring; negative if none did. */
static int previous_in_place(const bs_schedule *schedule, const bs_action *action) {
    return action->micro_batch - schedule->depths[schedule->links[action->index].to_ring];
}

static bool is_expected_now(const simulation *s, const bs_action *send) {
    const int receiver = s->schedule->stages[s->schedule->links[send->index].to.stage].device;
    const bs_action_list *list = &s->schedule->actions[receiver];
    if (s->next[receiver] == list->count) return false;
    const bs_action *next = &list->items[s->next[receiver]];
    return next->kind == BS_ACTION_EXPECT && next->index == send->index &&
           next->micro_batch == send->micro_batch;
}

static bool must_wait(const simulation *s, const bs_action *action) {
    switch (action->kind) {
    case BS_ACTION_SEND:
        if (uses_communicator(s, action->index)) return !is_expected_now(s, action);
        return s->done[BS_ACTION_RELEASE][action->index] <= previous_in_place(s->schedule, action);
    case BS_ACTION_RECEIVE:
    case BS_ACTION_EXPECT: return s->done[BS_ACTION_SEND][action->index] <= action->micro_batch;
    default: return false;
    }
}

/* What is wrong with starting the action now, whatever the other devices do; or NULL. */
static const char *find_fault(const simulation *s, const bs_action *action) {
    const bs_schedule *schedule = s->schedule;
    const int index = action->index, micro_batch = action->micro_batch;
    if (micro_batch != s->done[action->kind][index] || micro_batch >= schedule->micro_batches)
        return "a micro-batch is repeated or out of order";
    switch (action->kind) {
    case BS_ACTION_SEND:
        if (has_run(s, schedule->links[index].from, micro_batch)) return NULL;
        return "a value is sent before it is computed";
    case BS_ACTION_RECEIVE:
        if (!uses_communicator(s, index) || s->done[BS_ACTION_EXPECT][index] > micro_batch)
            return NULL;
        return "a value is received before it is expected";
    case BS_ACTION_RELEASE:
        if (is_finished_with(s, schedule->links[index].to_ring, micro_batch)) return NULL;
        return "a value is released before its last reader";
    case BS_ACTION_RECLAIM:
        if (s->done[BS_ACTION_SEND][index] > micro_batch) return NULL;
        return "a value is reclaimed before it is sent";
    case BS_ACTION_EXPECT:
        if (s->done[BS_ACTION_RELEASE][index] > previous_in_place(schedule, action)) return NULL;
        return "a value is expected in a place that is in use";
    default: break;
    }
    const bs_pass pass = {index, (bs_phase)action->kind};
    if (!is_fed(s, pass, micro_batch)) return "a pass runs before its inputs are there";
    return has_places(s, pass, micro_batch) ? NULL : "a pass sets a place that is in use";
}

static void perform(simulation *s, double *clock, int *kept, const bs_action *action) {
    const bs_schedule *schedule = s->schedule;
    const int index = action->index, micro_batch = action->micro_batch;
    const int64_t first_message = (int64_t)index * schedule->micro_batches;
    if (action->kind == BS_ACTION_SEND) {
        const int previous = uses_communicator(s, index) ? -1 : previous_in_place(schedule, action);
        if (previous >= 0) *clock = fmax(*clock, s->released_at[first_message + previous]);
        s->sent_at[first_message + micro_batch] = *clock;
    } else if (action->kind == BS_ACTION_RECEIVE) {
        *clock = fmax(*clock, s->sent_at[first_message + micro_batch]);
    } else if (action->kind == BS_ACTION_RELEASE) {
        s->released_at[first_message + micro_batch] = *clock;
    } else if (action->kind <= BS_ACTION_WEIGHTS) {
        *clock += schedule->stages[index].seconds[action->kind];
        const int held = micro_batch + 1 - s->done[bs_last_phase(&schedule->stages[index])][index];
        if (schedule->backward) kept[index] = (int)bs_max(kept[index], held);
    }
    s->done[action->kind][index]++;
}

/* Runs a device's actions until it has to wait. Sets `*moved` if it ran any. */
static bs_status advance(simulation *s, int device, int *kept, bool *moved) {
    const bs_action_list *list = &s->schedule->actions[device];
    for (; s->next[device] < list->count; s->next[device]++, *moved = true) {
        const bs_action *action = &list->items[s->next[device]];
        const char *fault = find_fault(s, action);
        if (fault) return reject(s->schedule, action, fault);
        if (must_wait(s, action)) return BS_OK;
        perform(s, &s->clock[device], kept, action);
    }
    return BS_OK;
}

static bs_status simulate(simulation *s, double *seconds, int *kept) {
    const bs_schedule *schedule = s->schedule;
    for (int stage = 0; stage < schedule->stage_count; stage++) kept[stage] = 0;
    for (bool moved = true; moved;) {
        moved = false;
        for (int device = 0; device < schedule->device_count; device++)
            BS_TRY(advance(s, device, kept, &moved));
    }
    *seconds = 0;
    for (int device = 0; device < schedule->device_count; device++) {
        const bs_action_list *list = &schedule->actions[device];
        if (s->next[device] < list->count)
            return reject(schedule, &list->items[s->next[device]], "an action waits for ever");
        *seconds = fmax(*seconds, s->clock[device]);
    }
    for (int stage = 0; stage < schedule->stage_count; stage++) {
        const bs_pass last = {stage, schedule->backward ? bs_last_phase(&schedule->stages[stage])
                                                        : BS_FORWARD};
        if (!has_run(s, last, schedule->micro_batches - 1))
            return reject(schedule, NULL, "a stage does not finish every micro-batch");
    }
    return BS_OK;
}

bs_status bs_schedule_simulate(double *seconds, int *kept, const bs_schedule *schedule,
                               const bool *via_communicator) {
    bs_status status = BS_OK;
    simulation s = {.schedule = schedule, .via_communicator = via_communicator};
    for (int kind = 0; kind < BS_COUNT_OF(s.done); kind++)
        BS_TRY_OR_CLEAN(BS_NEW(s.done[kind], bs_max(schedule->stage_count, schedule->link_count)));
    const int64_t messages = (int64_t)schedule->link_count * schedule->micro_batches;
    BS_TRY_OR_CLEAN(BS_NEW(s.sent_at, messages));
    BS_TRY_OR_CLEAN(BS_NEW(s.released_at, messages));
    status = simulate(&s, seconds, kept);
cleanup:
    for (int kind = 0; kind < BS_COUNT_OF(s.done); kind++) free(s.done[kind]);
    free(s.sent_at);
    free(s.released_at);
    return status;
}
