/* Schedules take the time that theory predicts, and the checker catches broken schedules. */
#include <math.h>
#include <string.h>

#include "check.h"
#include "pipeline/schedule/schedule.h"

enum { MOST_STAGES = 8, MOST_RINGS = 8 * MOST_STAGES, MOST_USERS = 3 * MOST_STAGES };

typedef struct {
    bs_stage stages[MOST_STAGES];
    bs_link links[MOST_RINGS];
    bs_ring rings[MOST_RINGS];
    bs_pass users[MOST_RINGS][MOST_USERS];
    int kept[MOST_STAGES];
    bs_schedule schedule;
} chain;

/* Notes that a pass sets or reads a value, and returns the ring that it finds the value in. */
static int use(chain *c, int value, bs_pass setter, bs_pass user) {
    bs_schedule *schedule = &c->schedule;
    const int device = c->stages[user.stage].device;
    const int from_ring = bs_pass_equal(setter, user) ? -1 : use(c, value, setter, setter);
    int ring = 0;
    while (ring < schedule->ring_count &&
           (c->rings[ring].value != value || c->rings[ring].device != device))
        ring++;
    if (ring == schedule->ring_count) {
        c->rings[schedule->ring_count++] = (bs_ring){value, device, setter, {c->users[ring], 0, 0}};
        if (from_ring >= 0)
            c->links[schedule->link_count++] = (bs_link){setter, user, value, from_ring, ring};
    }
    if (from_ring >= 0 || c->rings[ring].users.count == 0)
        c->users[ring][c->rings[ring].users.count++] = user;
    return ring;
}

/* Every pass of a stage reads what an earlier stage's forward pass set. */
static void read_in_stage(chain *c, int value, int setter, int stage) {
    const bs_phase last = c->schedule.backward ? bs_last_phase(&c->stages[stage]) : BS_FORWARD;
    for (bs_phase phase = BS_FORWARD; phase <= last; phase++)
        use(c, value, (bs_pass){setter, BS_FORWARD}, (bs_pass){stage, phase});
}

/* Sets up stages that cost 1 forward and 2 backward, half of that for the weight gradients. If
 * `devices` is NULL, each stage has its own device. */
static void describe_chain(chain *c, int stages, const int *devices, int micro_batches,
                           bs_schedule_kind kind, bool backward) {
    c->schedule = (bs_schedule){.stages = c->stages,
                                .links = c->links,
                                .rings = c->rings,
                                .stage_count = stages,
                                .device_count = MOST_STAGES,
                                .micro_batches = micro_batches,
                                .backward = backward};
    for (int s = 0; s < stages; s++) {
        c->stages[s] = (bs_stage){devices ? devices[s] : s, {1, 2}};
        if (s == 0) continue;
        if (kind == BS_ZERO_BUBBLE) c->stages[s] = (bs_stage){c->stages[s].device, {1, 1, 1}};
        read_in_stage(c, 2 * s, s - 1, s);
        for (bs_phase phase = BS_BACKWARD; backward && phase <= bs_last_phase(&c->stages[s - 1]);
             phase++)
            use(c, 2 * s + 1, (bs_pass){s, BS_BACKWARD}, (bs_pass){s - 1, phase});
    }
}

static bool schedule_chain(chain *c, bs_schedule_kind kind) {
    return CHECK(bs_schedule_order(&c->schedule, kind) == BS_OK) &&
           CHECK(bs_schedule_add_transfers(&c->schedule) == BS_OK);
}

static bool make_chain(chain *c, int stages, const int *devices, int micro_batches,
                       bs_schedule_kind kind) {
    describe_chain(c, stages, devices, micro_batches, kind, true);
    return schedule_chain(c, kind);
}

static double seconds_of(chain *c) {
    double seconds = 0;
    CHECK(bs_schedule_simulate(&seconds, c->kept, &c->schedule, NULL) == BS_OK);
    return seconds;
}

/* Multiplies each pass's time by a factor from 1 to `most`. */
static void vary_times(chain *c, double most) {
    for (int s = 0; s < c->schedule.stage_count; s++)
        for (bs_phase phase = BS_FORWARD; phase < BS_PHASE_COUNT; phase++)
            c->stages[s].seconds[phase] *= 1 + (most - 1) * random_between(0, 100) / 100;
}

static void check_theory(int stages, int micro_batches, bs_schedule_kind kind) {
    chain c;
    double seconds = 0;
    if (make_chain(&c, stages, NULL, micro_batches, kind) &&
        CHECK(bs_schedule_simulate(&seconds, c.kept, &c.schedule, NULL) == BS_OK)) {
        CHECK(seconds ==
              3 * (kind == BS_NAIVE ? stages * micro_batches : stages + micro_batches - 1));
        for (int s = 0; s < stages; s++) {
            const int64_t kept[] = {1, micro_batches, bs_min(micro_batches, stages - s)};
            CHECK(c.kept[s] == kept[kind]);
        }
    }
    bs_schedule_free(&c.schedule);
}

static void equal_stages_take_the_textbook_time_and_memory(void) {
    for (int stages = 1; stages <= MOST_STAGES; stages++)
        for (int micro_batches = 1; micro_batches <= 12; micro_batches++)
            for (bs_schedule_kind kind = 0; kind <= BS_1F1B; kind++)
                check_theory(stages, micro_batches, kind);
}

/* No schedule can do better: the last device waits for the first micro-batch, and never again. */
static void zero_bubble_idles_only_while_the_pipeline_fills(void) {
    for (int stages = 2; stages <= MOST_STAGES; stages++) {
        for (int micro_batches = 2 * stages; micro_batches <= 4 * stages; micro_batches++) {
            chain c;
            double seconds = 0;
            if (make_chain(&c, stages, NULL, micro_batches, BS_ZERO_BUBBLE) &&
                CHECK(bs_schedule_simulate(&seconds, c.kept, &c.schedule, NULL) == BS_OK)) {
                CHECK(seconds == 3 * micro_batches + stages - 1);
                for (int s = 0; s < stages; s++) CHECK(c.kept[s] <= stages + (s == 0));
            }
            bs_schedule_free(&c.schedule);
        }
    }
}

/* Simulates the schedule with rendezvous semantics: a send blocks until its peer expects it. */
static bool runs_with_blocking_sends(const bs_schedule *schedule) {
    int next[MOST_STAGES] = {0}, left = 0;
    for (int device = 0; device < MOST_STAGES; device++) left += schedule->actions[device].count;
    for (int before = 0; left != before;) {
        before = left;
        for (int device = 0; device < MOST_STAGES; device++) {
            if (next[device] == schedule->actions[device].count) continue;
            const bs_action own = schedule->actions[device].items[next[device]];
            if (own.kind == BS_ACTION_EXPECT) continue;
            if (own.kind == BS_ACTION_SEND) {
                const int to = schedule->stages[schedule->links[own.index].to.stage].device;
                const bs_action other = schedule->actions[to].items[next[to]];
                if (other.kind != BS_ACTION_EXPECT || other.index != own.index ||
                    other.micro_batch != own.micro_batch)
                    continue;
                next[to]++, left--;
            }
            next[device]++, left--;
        }
    }
    return left == 0;
}

/* Stages on random devices, with random times. One stage's output goes to all the later stages, as
 * an encoder's does. */
static bool make_random_chain(chain *c, int round, int micro_batches) {
    const bs_schedule_kind kind = (bs_schedule_kind)(round % BS_SCHEDULE_KIND_COUNT);
    const int stages = random_between(1, MOST_STAGES), encoder = random_between(0, stages - 1);
    const int last_device = random_between(1, MOST_STAGES - 1);
    int devices[MOST_STAGES];
    for (int s = 0; s < MOST_STAGES; s++) devices[s] = random_between(0, last_device);
    describe_chain(c, stages, devices, micro_batches, kind, round % 5 > 0);
    for (int s = encoder + 1; s < stages; s++) read_in_stage(c, 0, encoder, s);
    if (round % 3) vary_times(c, 4); /* equal times make ties */
    return schedule_chain(c, kind);
}

static void any_assignment_of_stages_to_devices_runs(void) {
    for (int round = 0; round < 2000; round++) {
        chain c;
        if (make_random_chain(&c, round, random_between(1, 30))) {
            double seconds = seconds_of(&c);
            CHECK(seconds <= 4 * 3 * c.schedule.stage_count * c.schedule.micro_batches);
            bool carried[MOST_RINGS];
            const bool carries_all = round % 7 < 3;
            for (int i = 0; i < MOST_RINGS; i++) carried[i] = carries_all || random_between(0, 1);
            CHECK(bs_schedule_add_expects(&c.schedule, carried) == BS_OK);
            CHECK(bs_schedule_simulate(&seconds, c.kept, &c.schedule, carried) == BS_OK);
            if (carries_all) CHECK(runs_with_blocking_sends(&c.schedule));
        }
        bs_schedule_free(&c.schedule);
    }
}

static void only_gpipe_needs_rings_that_grow_with_the_batch(void) {
    for (int round = 0; round < 400; round++) {
        chain c;
        const bool is_made = make_random_chain(&c, round, 100);
        const bool keeps_all = c.schedule.backward && round % BS_SCHEDULE_KIND_COUNT == BS_GPIPE;
        for (int i = 0; is_made && !keeps_all && i < c.schedule.ring_count; i++)
            CHECK(c.schedule.depths[i] <= (c.schedule.backward
                                               ? 2 * c.schedule.stage_count + 2
                                               : bs_most_forward_depth(&c.rings[i], 100)));
        bs_schedule_free(&c.schedule);
    }
}

/* The time that the same lists would take if no send had to wait for a place. */
static double seconds_without_rings(chain *c) {
    for (int i = 0; i < c->schedule.ring_count; i++)
        c->schedule.depths[i] = c->schedule.micro_batches;
    return seconds_of(c);
}

static void rings_cost_no_time_and_little_if_the_estimates_are_wrong(void) {
    for (int round = 0; round < 1000; round++) {
        chain c;
        const bool are_wrong = round % 7 < 4;
        if (make_random_chain(&c, round, 40)) {
            if (are_wrong) vary_times(&c, 1.5);
            const double seconds = seconds_of(&c);
            CHECK(seconds <= (are_wrong ? 1.02 : 1) * seconds_without_rings(&c));
        }
        bs_schedule_free(&c.schedule);
    }
}

/* After the first micro-batch, one leaves each time that the slowest stage finishes one. */
static void a_forward_pass_keeps_the_pace_of_its_slowest_stage(void) {
    for (int round = 0; round < 200; round++) {
        chain c;
        describe_chain(&c, random_between(1, MOST_STAGES), NULL, 30, BS_1F1B, false);
        vary_times(&c, 10);
        double total = 0, slowest = 0;
        for (int s = 0; s < c.schedule.stage_count; s++) {
            total += c.stages[s].seconds[BS_FORWARD];
            slowest = fmax(slowest, c.stages[s].seconds[BS_FORWARD]);
        }
        if (schedule_chain(&c, BS_1F1B)) CHECK(fabs(seconds_of(&c) - total - 29 * slowest) < 1e-9);
        bs_schedule_free(&c.schedule);
    }
}

/* Takes each release and reclaim out in turn, moves it before its pass, and makes each ring less
 * deep than its actions assume. */
static void a_place_that_is_reused_too_soon_is_caught(void) {
    chain c;
    double seconds;
    int checked = 0;
    if (!make_chain(&c, 3, NULL, 9, BS_ZERO_BUBBLE)) return;
    for (int device = 0; device < 3; device++) {
        bs_action_list *list = &c.schedule.actions[device];
        for (bs_action *action = list->items; action < list->items + list->count; action++) {
            const bs_action own = *action;
            if (own.kind != BS_ACTION_RELEASE && own.kind != BS_ACTION_RECLAIM) continue;
            const size_t rest = (size_t)(list->items + --list->count - action) * sizeof own;
            memmove(action, action + 1, rest);
            CHECK(bs_schedule_simulate(&seconds, c.kept, &c.schedule, NULL) == BS_INTERNAL);
            memmove(action + 1, action, rest);
            list->count++;
            *action = own;
            checked++;
            if (own.kind != BS_ACTION_RELEASE || action[-1].kind > BS_ACTION_WEIGHTS) continue;
            *action = action[-1];
            action[-1] = own;
            CHECK(bs_schedule_simulate(&seconds, c.kept, &c.schedule, NULL) == BS_INTERNAL);
            CHECK(strstr(bs_message(), "released before its last reader"));
            action[-1] = *action;
            *action = own;
        }
    }
    CHECK(checked > 30);
    for (int i = 0; i < c.schedule.ring_count; i++) {
        c.schedule.depths[i]--;
        CHECK(bs_schedule_simulate(&seconds, c.kept, &c.schedule, NULL) == BS_INTERNAL);
        c.schedule.depths[i]++;
    }
    CHECK(seconds_of(&c) > 0);
    bs_schedule_free(&c.schedule);
}

/* Device 0's list is F0.0 send0.0 F0.1 send0.1 receive1.0 B0.0 receive1.1 B0.1. This swaps two of
 * its actions, and keeps the first `count`. */
static void check_rejected(int first, int second, int count, const char *problem,
                           const char *marked) {
    chain c;
    double seconds;
    if (make_chain(&c, 2, NULL, 2, BS_1F1B)) {
        bs_action *actions = c.schedule.actions[0].items;
        const bs_action moved = actions[first];
        actions[first] = actions[second];
        actions[second] = moved;
        c.schedule.actions[0].count = count;
        CHECK(bs_schedule_simulate(&seconds, c.kept, &c.schedule, NULL) == BS_INTERNAL);
        CHECK(strstr(bs_message(), problem) && strstr(bs_message(), marked));
    }
    bs_schedule_free(&c.schedule);
}

static void a_broken_schedule_is_printed_with_the_fault_marked(void) {
    check_rejected(1, 4, 8, "waits for ever", "F0.0 >>receive1.0<<");
    check_rejected(0, 1, 8, "sent before it is computed", ">>send0.0<<");
    check_rejected(4, 5, 8, "before its inputs", ">>B0.0<<");
    check_rejected(0, 2, 8, "out of order", ">>F0.1<<");
    check_rejected(0, 0, 7, "does not finish", "receive1.1\n");
}

RUN_TESTS("schedules", equal_stages_take_the_textbook_time_and_memory,
          zero_bubble_idles_only_while_the_pipeline_fills, any_assignment_of_stages_to_devices_runs,
          only_gpipe_needs_rings_that_grow_with_the_batch,
          rings_cost_no_time_and_little_if_the_estimates_are_wrong,
          a_forward_pass_keeps_the_pace_of_its_slowest_stage,
          a_place_that_is_reused_too_soon_is_caught,
          a_broken_schedule_is_printed_with_the_fault_marked)
