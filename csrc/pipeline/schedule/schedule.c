/* Orders each device's passes by list scheduling. */
#include "pipeline/schedule/schedule.h"

#include <math.h>
#include <string.h>

#include "base/interrupt.h"
#include "base/sizes.h"

/* The order comes from simulating the step in estimated time, always starting the pass that can
 * start soonest. The kinds of schedule differ only in how many micro-batches a stage may hold. This
 * works for any assignment of stages to devices, and an order that the simulation has completed
 * cannot deadlock. */
typedef struct {
    const bs_schedule *schedule;
    bs_schedule_kind kind;
    const double *patience;
    int *done;        /* [stages, phases] micro-batches finished, always in order */
    double *finished; /* [stages, phases, micro-batches] when */
    double free_at[BS_MAX_DEVICES];
    int working; /* devices that have a stage */
} simulator;

/* Each row gives, for each phase, the fraction of its own duration by which a pass is held back in
 * favour of more urgent work. A forward pass is urgent because it feeds another device, and nothing
 * waits for weight gradients. With all zeros, a tiny difference in the estimates can cost a tenth
 * of a zero-bubble step. No row is always the best, so each is simulated. */
static const double PATIENCES[][BS_PHASE_COUNT] = {
    {0}, {0, 0, 0.4}, {0, 0.05, 0.05}, {0, 0.1, 0.4}};

static int *done(const simulator *simulation, bs_pass pass) {
    return &simulation->done[pass.stage * BS_PHASE_COUNT + (int)pass.phase];
}

static double *finished(const simulator *simulation, bs_pass pass, int micro_batch) {
    const int64_t row = done(simulation, pass) - simulation->done;
    return &simulation->finished[row * simulation->schedule->micro_batches + micro_batch];
}

static bool is_allowed(const simulator *simulation, bs_pass pass) {
    const bs_schedule *schedule = simulation->schedule;
    if (*done(simulation, pass) == schedule->micro_batches) return false;
    if (!schedule->backward) return pass.phase == BS_FORWARD;
    const bs_phase last = bs_last_phase(&schedule->stages[pass.stage]);
    const int forwards = *done(simulation, (bs_pass){pass.stage, BS_FORWARD});
    if (pass.phase != BS_FORWARD)
        return pass.phase <= last &&
               (simulation->kind != BS_GPIPE || forwards == schedule->micro_batches);

    const int in_flight = forwards - *done(simulation, (bs_pass){pass.stage, BS_BACKWARD});
    const int held = forwards - *done(simulation, (bs_pass){pass.stage, last});
    const int to_end = schedule->stage_count - pass.stage;
    switch (simulation->kind) {
    case BS_NAIVE: return held < 1;
    case BS_1F1B: return held < to_end;
    case BS_ZERO_BUBBLE: /* one more micro-batch in flight makes up for uneven stages */
        return in_flight < to_end + (to_end > 1) &&
               held < to_end + bs_max(1, bs_min(pass.stage, simulation->working - 1));
    default: return true;
    }
}

/* When a pass finishes a micro-batch; INFINITY if that is not known yet. */
static double end_of(const simulator *simulation, bs_pass pass, int micro_batch) {
    if (micro_batch < 0) return 0;
    return *done(simulation, pass) > micro_batch ? *finished(simulation, pass, micro_batch)
                                                 : INFINITY;
}

/* When the pass's next micro-batch could start; INFINITY if that is not known yet. */
static double earliest_start(const simulator *simulation, bs_pass pass) {
    if (!is_allowed(simulation, pass)) return INFINITY;
    const int micro_batch = *done(simulation, pass);
    double start = simulation->free_at[simulation->schedule->stages[pass.stage].device];
    if (!simulation->schedule->backward && pass.stage + 1 < simulation->schedule->stage_count)
        start = fmax(start, end_of(simulation, (bs_pass){pass.stage + 1, BS_FORWARD},
                                   micro_batch - BS_FORWARD_LEAD));
    bs_pass before = {pass.stage + (pass.phase == BS_FORWARD ? -1 : 1), pass.phase};
    if (pass.phase == BS_WEIGHTS) before = (bs_pass){pass.stage, BS_BACKWARD};
    if (before.stage < 0) return start;
    if (before.stage == simulation->schedule->stage_count)
        before = (bs_pass){pass.stage, BS_FORWARD};
    return fmax(start, end_of(simulation, before, micro_batch));
}

/* Ties go to the earlier phase, and then to the older micro-batch. */
static double choose_next(bs_pass *next, const simulator *simulation) {
    double soonest = INFINITY;
    for (bs_phase phase = BS_FORWARD; phase < BS_PHASE_COUNT; phase++) {
        for (int stage = 0; stage < simulation->schedule->stage_count; stage++) {
            const bs_pass pass = {stage, phase};
            const double delayed_start =
                earliest_start(simulation, pass) +
                simulation->patience[phase] * simulation->schedule->stages[stage].seconds[phase];
            const bool older = !isinf(delayed_start) && delayed_start == soonest &&
                               phase == next->phase &&
                               *done(simulation, pass) < *done(simulation, *next);
            if (delayed_start < soonest || older) {
                soonest = delayed_start;
                *next = pass;
            }
        }
    }
    return isinf(soonest) ? soonest : earliest_start(simulation, *next);
}

/* Appends the passes to `lists` unless that is NULL, and sets when the last one ends. */
static bs_status simulate(double *end, bs_action_list *lists, simulator simulation) {
    const bs_schedule *schedule = simulation.schedule;
    memset(simulation.done, 0,
           (size_t)schedule->stage_count * BS_PHASE_COUNT * sizeof *simulation.done);
    for (*end = 0;;) {
        bs_pass pass = {0};
        const double start = choose_next(&pass, &simulation);
        if (isinf(start)) return BS_OK;
        if (pass.stage == 0) BS_TRY(bs_interrupt_check());
        const bs_stage *stage = &schedule->stages[pass.stage];
        const bs_action action = {(bs_action_kind)pass.phase, pass.stage,
                                  (*done(&simulation, pass))++, start + stage->seconds[pass.phase]};
        *finished(&simulation, pass, action.micro_batch) = simulation.free_at[stage->device] =
            action.ends_at;
        *end = fmax(*end, action.ends_at);
        if (lists) BS_TRY(BS_APPEND(lists[stage->device], action));
    }
}

bs_status bs_schedule_order(bs_schedule *schedule, bs_schedule_kind kind) {
    bs_status status = BS_OK;
    simulator simulation = {.schedule = schedule, .kind = kind, .patience = PATIENCES[0]};
    uint64_t working = 0;
    for (int i = 0; i < schedule->stage_count; i++)
        working |= UINT64_C(1) << schedule->stages[i].device;
    simulation.working = __builtin_popcountll(working);
    const int64_t passes = (int64_t)schedule->stage_count * BS_PHASE_COUNT;
    BS_TRY_OR_CLEAN(BS_NEW(simulation.done, passes));
    BS_TRY_OR_CLEAN(BS_NEW(simulation.finished, passes * schedule->micro_batches));
    bs_schedule sample = *schedule;
    sample.micro_batches =
        (int)bs_min(sample.micro_batches, bs_sampled_micro_batches(sample.stage_count));
    double end, soonest = INFINITY;
    for (int i = 0; kind == BS_ZERO_BUBBLE && i < BS_COUNT_OF(PATIENCES); i++) {
        simulator candidate = simulation;
        candidate.schedule = &sample;
        candidate.patience = PATIENCES[i];
        BS_TRY_OR_CLEAN(simulate(&end, NULL, candidate));
        if (end < soonest) simulation.patience = candidate.patience;
        soonest = fmin(soonest, end);
    }
    status = simulate(&end, schedule->actions, simulation);
cleanup:
    free(simulation.done);
    free(simulation.finished);
    return status;
}

void bs_schedule_format(bs_text *text, const bs_schedule *schedule, const bs_action *marked) {
    static const char *const names[BS_ACTION_KIND_COUNT] = {
        "F", "B", "W", "send", "receive", "release", "reclaim", "expect"};
    for (int device = 0; device < schedule->device_count; device++) {
        bs_text_add(text, "device %d:", device);
        for (int i = 0; i < schedule->actions[device].count; i++) {
            const bs_action *action = &schedule->actions[device].items[i];
            bs_text_add(text, action == marked ? " >>%s%d.%d<<" : " %s%d.%d", names[action->kind],
                        action->index, action->micro_batch);
        }
        bs_text_add(text, "\n");
    }
}

void bs_schedule_free(bs_schedule *schedule) {
    for (int device = 0; device < schedule->device_count; device++) {
        free(schedule->actions[device].items);
        schedule->actions[device] = (bs_action_list){0};
    }
    free(schedule->depths);
    schedule->depths = NULL;
}
