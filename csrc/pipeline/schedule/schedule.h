/* A schedule is data: a list of actions for each device.
 *
 * bs_schedule_order orders the passes, bs_schedule_add_transfers sizes the rings and inserts the
 * transfers, and bs_schedule_simulate checks and times the result. pipeline/step/executor.c runs
 * it. */
#ifndef BS_PIPELINE_SCHEDULE_SCHEDULE_H
#define BS_PIPELINE_SCHEDULE_SCHEDULE_H

#include "base/worker_group.h"
#include "graph/list.h"

/* Two stages and four micro-batches; a letter is a forward pass, a digit pair a backward one:
 *
 *   naive   device 0  a...11b...22c...33d...44     gpipe  abcd...11223344    1f1b  ab..11c22d33.44
 *           device 1  .a11...b22...c33...d44..            .abcd11223344..          .a11b22c33d44..
 *
 * 1F1B is as busy as GPipe, but a stage keeps only as many micro-batches as there are stages from
 * it to the end, where GPipe keeps them all.
 *
 * The zero-bubble schedule is 1F1B with the weight gradients deferred to their own passes. Nothing
 * waits for those passes, so they fill the bubbles, and the first stage's last backward pass starts
 * sooner. Each stage then keeps about as many micro-batches as there are devices.
 *
 * Without a backward pass all the kinds are the same, and a stage runs at most BS_FORWARD_LEAD
 * micro-batches ahead of the next stage. */
typedef enum {
    BS_NAIVE,
    BS_GPIPE,
    BS_1F1B,
    BS_ZERO_BUBBLE,
    BS_SCHEDULE_KIND_COUNT
} bs_schedule_kind;

enum { BS_FORWARD_LEAD = 3 };

/* The stages form a chain, and a device may host several. */
typedef struct {
    int device;
    double seconds[BS_PHASE_COUNT]; /* estimated; 0 for BS_WEIGHTS if there is no such pass */
} bs_stage;

/* The pass after which a stage frees a micro-batch's activations. */
static inline bs_phase bs_last_phase(const bs_stage *stage) {
    return stage->seconds[BS_WEIGHTS] > 0 ? BS_WEIGHTS : BS_BACKWARD;
}

/* One of a stage's passes. */
typedef struct {
    int stage;
    bs_phase phase;
} bs_pass;

static inline bool bs_pass_equal(bs_pass a, bs_pass b) {
    return a.stage == b.stage && a.phase == b.phase;
}

/* One device's memory for a value that leaves its stage. A ring of depth d has d places, and
 * micro-batch m takes place m % d. */
typedef struct {
    int value, device;
    bs_pass setter;         /* it may be on another device */
    BS_LIST(bs_pass) users; /* the passes on this device that set or read the value */
} bs_ring;

/* A value that crosses devices: from the pass that sets it to its first reader on another
 * device. */
typedef struct {
    bs_pass from, to;
    int value;
    int from_ring, to_ring;
} bs_link;

/* A message's life, with rings of depth 2 at both ends. Each arrow is a wait:
 *
 *   sender     F.0  send.0 ---------------> reclaim.0  F.2  send.2
 *                     |                                       ^
 *                     v                                       |
 *   receiver        receive.0  F.0 ... B.0  release.0 --------+
 *
 * A release or a reclaim is listed only if a later micro-batch takes the place. */
typedef enum {
    BS_ACTION_FORWARD = BS_FORWARD,
    BS_ACTION_BACKWARD = BS_BACKWARD,
    BS_ACTION_WEIGHTS = BS_WEIGHTS,
    BS_ACTION_SEND,    /* waits for the release of its place in the receiver's ring */
    BS_ACTION_RECEIVE, /* waits for the send */
    BS_ACTION_RELEASE, /* the receiver has finished with the message */
    BS_ACTION_RECLAIM, /* waits until the message has left the sender's ring */
    BS_ACTION_EXPECT,  /* posts a receive on a communicator; BS_ACTION_RECEIVE waits for it */
    BS_ACTION_KIND_COUNT
} bs_action_kind;

typedef struct {
    bs_action_kind kind;
    int index; /* a pass's stage; otherwise the link */
    int micro_batch;
    double ends_at; /* the simulated end of its pass, or of the sender's pass */
} bs_action;

typedef BS_LIST(bs_action) bs_action_list;

/* The caller fills in the fields before `actions`, and keeps their arrays alive. */
typedef struct {
    const bs_stage *stages;
    const bs_link *links;
    const bs_ring *rings;
    int stage_count, link_count, ring_count, device_count, micro_batches;
    bool backward;
    bs_action_list actions[BS_MAX_DEVICES];
    int *depths; /* [rings] */
} bs_schedule;

/* Every schedule settles into a repeating pattern within this many micro-batches. So to compare
 * schedules, it is enough to simulate these. */
static inline int bs_sampled_micro_batches(int stage_count) {
    return stage_count < 8 ? 128 : 16 * stage_count;
}

/* Fills the empty lists with the passes. */
bs_status bs_schedule_order(bs_schedule *schedule, bs_schedule_kind kind);

/* Sets `depths`, and inserts the transfers. A link's send comes right after the pass that sets it,
 * and its receive right before the pass that first reads it.
 *
 * Each ring is deep enough that, in the times that ordered the passes, a place is free strictly
 * before the next value for it is ready. So every new wait is for an earlier moment of a timeline
 * that runs to its end, and no cycle of waits can form, however wrong those times are. */
bs_status bs_schedule_add_transfers(bs_schedule *schedule);

/* The most that a ring's depth can be without a backward pass, whatever the times. */
int bs_most_forward_depth(const bs_ring *ring, int micro_batches);

/* A communicator may block a send, and every op after it, until the matching receive is posted. So
 * every device must start its transfers in one global order: the order in which the senders' passes
 * end. This adds a BS_ACTION_EXPECT for each link that is `via_communicator`. */
bs_status bs_schedule_add_expects(bs_schedule *schedule, const bool *via_communicator);

/* Simulates the lists as the executor would run them. It fails on a deadlock, on an action that is
 * missing, repeated or too early, or on a write to a place that is still in use. The message then
 * prints the schedule with that action marked. Otherwise it sets `*seconds` to the step's estimated
 * time, and kept[s] to the most micro-batches that stage s holds at once.
 *
 * `via_communicator` is NULL until the expects have been added. A send on such a link and its
 * expect then wait for each other, which is the most that any communicator asks. */
bs_status bs_schedule_simulate(double *seconds, int *kept, const bs_schedule *schedule,
                               const bool *via_communicator);

/* Prints a line for each device. `marked` may point to one of the actions, or be NULL. */
void bs_schedule_format(bs_text *text, const bs_schedule *schedule, const bs_action *marked);

void bs_schedule_free(bs_schedule *schedule);

#endif
