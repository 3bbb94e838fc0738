/* The state of a step, shared by the files that prepare and run it. No device memory is allocated
 * once the actions have begun, and a worker changes only its own device's memory, `prepared`,
 * `channels`, and the bookkeeping of its own gradients. */
#ifndef BS_PIPELINE_STEP_STEP_STATE_H
#define BS_PIPELINE_STEP_STEP_STATE_H

#include "backends/launch_queue.h"
#include "pipeline/state/mesh.h"
#include "pipeline/state/shards.h"
#include "pipeline/step/layout.h"
#include "pipeline/step/options.h"

/* Something that one worker tells another, which then waits for the event. */
typedef struct {
    bs_event *event;
    bool is_recorded; /* the teller sets it, and the other worker clears it */
} bs_notice;

/* One link's value for one micro-batch in flight. */
typedef struct {
    bs_notice copied;                /* the sender's copy is done */
    bs_notice released;              /* the receiver's last reader is done */
    int send_ticket, receive_ticket; /* if a communicator is used */
} bs_message_state;

/* One rank's part in a link. Micro-batch m has messages[m % count]. */
typedef struct {
    bs_message_state *messages;
    int count;
    int64_t staging_offset;
} bs_channel;

typedef struct {
    int64_t micro_batches;
    bs_schedule_kind schedule;
    bool in_pairs, recomputes_cheap; /* see bs_request; each is only to save memory */
    double seconds;                  /* simulated */
} bs_choice;

/* The first op that writes a gradient whose memory is uninitialized. */
typedef struct {
    const bs_action *action; /* NULL: there is none */
    int place;
    bool overwrites; /* it sets the whole gradient, which then needs no zeroing */
} bs_first_write;

/* The sizes that decide the choice. Ranks use the maximum over all ranks, so they choose alike. */
typedef struct {
    int64_t sequences, tokens[BS_SIDE_COUNT];
    int64_t fewest, usual, most; /* micro-batches */
    int64_t micro_batch_tokens;  /* see bs_packing */
} bs_step_size;

typedef struct {
    bs_placed_model *placed;
    const bs_step_options *options;
    /* `staged` is the chosen program: programs[0], programs[1] if weight gradients are deferred, or
     * programs[2] if more is recomputed than in those. The last is made only when memory is short.
     */
    const bs_staged *staged, *programs[3];
    bs_batch batch;
    bs_step_size size;
    bs_choice choice;
    bs_stage *stages;
    int *kept; /* [stages] */
    bs_schedule schedule;
    bs_layout layout;

    char *arenas[BS_MAX_DEVICES];
    char **borders;       /* [devices, values] the start of each ring or result */
    bs_buffer **packed;   /* [results] on the devices that set them */
    bs_buffer **padded;   /* [results] charged to the output device until the step ends */
    bs_channel *channels; /* [links, ranks] */
    int64_t staged_mailboxes[BS_MAX_DEVICES]; /* a leader's offset in the staging memory */
    bs_launch_group *launch_groups;           /* [groups] NULL without tensor parallelism */
    bs_event *fences[BS_MAX_DEVICES];         /* orders one of a device's queues after another */
    bool prepared[BS_MAX_DEVICES];            /* the device has prepared its launch lists */
    int *last_additions; /* [parameter copies] the index after the last op that adds to each */
    bs_first_write *first_writes; /* [parameter copies] */
} bs_step;

static inline char **bs_step_border(const bs_step *step, int device, int value) {
    return &step->borders[(int64_t)device * step->layout.value_count + value];
}

/* A micro-batch's rows of a value that leaves its stage. */
static inline char *bs_step_border_rows(const bs_step *step, int device, int value,
                                        int micro_batch) {
    const int64_t index = (int64_t)device * step->layout.value_count + value;
    return step->borders[index] + bs_ring_offset(&step->staged->program.values.items[value],
                                                 &step->batch, step->layout.borders[index].depth,
                                                 micro_batch);
}

/* All the ranks of a group run their leader's actions. */
static inline const bs_action_list *bs_step_actions(const bs_step *step, int device) {
    return &step->schedule.actions[bs_placed_model_leader(step->placed, device)];
}

static inline const bs_staged *bs_step_program(const bs_step *step, bs_choice choice) {
    const bool saves_memory = choice.in_pairs || choice.recomputes_cheap;
    return step->programs[saves_memory ? 2 : choice.schedule == BS_ZERO_BUBBLE];
}

static inline bs_trace *bs_step_trace(const bs_step *step, int device) {
    return step->options->traces ? &step->options->traces[device] : NULL;
}

/* One unit's whole gradient, while it is being reduce-scattered. */
typedef struct {
    bs_run run;
    char *start;
    int64_t bytes; /* 0: there is none */
    int ticket;
} bs_pending_reduction;

/* How far a worker has run ahead of its GPU. */
typedef struct {
    bs_event *marks[2]; /* the latest event and the previous event; NULL until recorded */
    double seconds;     /* estimated work queued since the latest event */
} bs_pacing;

/* The executor's state on one device, as it walks that device's actions. */
typedef struct {
    const bs_step *step;
    bs_worker_group *worker_group;
    int device;
    const bs_action *action;
    bs_launch_queue launch_queue;
    bs_bucket bucket;
    /* The running unit's prefetched weights, and the next unit's if their prefetch has started. */
    char *weights, *next_weights;
    int next_ticket;
    bs_pending_reduction reductions[2];
    int end; /* the index in `reductions` of the running unit */
    bs_pacing pacing;
    int exchanges; /* with the other ranks, so far */
} bs_executor;

/* executor.c: the task that runs one device's actions. Its context is the step, whose batch is
 * at the start of the device's arena. */
bs_status bs_execute(bs_worker_group *worker_group, void *context, int device);

/* Calls the back end's `warm_up` for the ops that the device's actions will issue. No transfer
 * between processes may be under way on any device. */
bs_status bs_warm_up(const bs_step *step, bs_worker_group *worker_group, int device);

/* messages.c: transfers between stages. Each rank sends to the same rank of the other group. These
 * calls also open and close what a group's collectives need. */
bs_status bs_messages_open(bs_step *step);
bs_status bs_messages_expect(bs_step *step);           /* adds the expects to the schedule */
bs_status bs_message_act(const bs_executor *executor); /* runs any action but a pass */
void bs_messages_rewind(const bs_step *step);          /* readies them to be sent again */
void bs_messages_close(bs_step *step);
/* Makes later work in the device's queue `then` wait for the work now in its queue `first`. */
bs_status bs_order_queues(const bs_step *step, int index, bs_queue first, bs_queue then);

/* collectives.c: tensor parallelism. */

/* Whether a group exchanges through the host, because some rank cannot copy to another. */
bool bs_group_is_staged(const bs_placed_model *placed, int leader);

/* Adds the launches that make up an all-reduce or an all-gather to the executor's launch queue. */
bs_status bs_collective_add(bs_executor *executor, const bs_launch *collective);

/* Completes the launch of an op that `depends_on_rank`. */
void bs_launch_for_rank(bs_launch *launch, int rank);

/* prefetch.c: call this before each of a device's runs, in order. */
bs_status bs_weights_prefetch(bs_executor *executor, bs_run run);

/* pacing.c: call bs_pacing_after after each run, and bs_pacing_close after the last run or a
 * failure. */
bs_status bs_pacing_after(bs_executor *executor, bs_pass pass, bs_run run);
void bs_pacing_close(const bs_executor *executor);

/* zeroing.c: makes sure that each unset gradient is either zeroed or overwritten by its first GEMM.
 * Call bs_zeroing_start before a device's actions. Call bs_zeroing_start_run before a run whose
 * gradients are computed at `start`, rather than in the gradient buffer. */
bs_status bs_zeroing_start(bs_executor *executor);
bs_status bs_zeroing_start_run(bs_executor *executor, bs_run run, char *start);
bool bs_zeroing_overwrites(const bs_executor *executor, int place);

/* reduction.c: call these before each run, after each run, and after the last run. */
bs_status bs_reduction_before(bs_executor *executor, bs_run run);
bs_status bs_reduction_after(bs_executor *executor, bs_run run);
bs_status bs_reduction_finish(bs_executor *executor);

/* Readies a reduced gradient for further accumulation. It queues the zeroing of everything but this
 * rank's shard, so that the next reduction counts the existing total only once. */
bs_status bs_reduction_reopen(const bs_placed_model *placed, int param_copy);

/* choice.c: how many micro-batches, and which schedule. */

/* Powers of two up to the most rows, two more, and one in pairs, for each of two schedules. */
enum { BS_MOST_CHOICES = 2 * 35 };

/* Whether the options leave the zero-bubble schedule among the choices. */
bool bs_may_defer(const bs_step *step);

/* Whether the options leave recomputation in pairs among the choices. */
bool bs_may_pair(const bs_step *step);

/* Whether every choice recomputes cheap values; and whether only those that save memory do. */
bool bs_always_recomputes_cheap(const bs_step *step);
bool bs_may_recompute_cheap(const bs_step *step);

/* Lists the choices that the options allow for the step's size, fastest first. Without `for_memory`
 * it lists the choices that may be fastest, and with it the slower choices that may save memory. */
bs_status bs_choices_list(bs_choice *choices, int *count, const bs_step *step, bool for_memory);

/* Sets each stage's device and its estimated seconds, assuming equal micro-batches. */
void bs_estimate_stages(bs_stage *stages, const bs_step *step, bs_choice choice);

/* Fills in a zeroed schedule, checks it, and times it. Free it even after a failure. */
bs_status bs_plan_schedule(bs_schedule *schedule, int *kept, bs_choice *choice, const bs_step *step,
                           const bs_stage *stages);

/* results.c: buffers for the results before the step, and their padded forms after it. */
bs_status bs_results_open(bs_step *step);
bs_status bs_results_share(const bs_step *step);
bs_status bs_results_deliver(bs_step_results *results, bs_step *step);
void bs_results_close(bs_step *step);

#endif
