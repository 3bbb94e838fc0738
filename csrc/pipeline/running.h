/* The state of a step, shared by the files that prepare and run it. Nothing is allocated while the
 * devices run, and they change only their own memory and the `messages`. */
#ifndef BS_PIPELINE_RUNNING_H
#define BS_PIPELINE_RUNNING_H

#include "pipeline/layout.h"
#include "pipeline/step.h"

/* One link's value for one micro-batch. */
typedef struct {
    bs_event *copied; /* the sender's: its copy has arrived */
    bool sent;        /* that event has been recorded, so it may be waited for */
} bs_message_state;

typedef struct {
    int64_t micro_batches;
    bs_schedule_kind schedule;
    double seconds; /* simulated */
} bs_choice;

typedef struct {
    bs_spread *spread;
    const bs_step_options *options;
    const bs_staged *staged;
    bs_batch batch;
    bs_choice choice;
    bs_stage *stages;
    int *kept; /* [stages] */
    bs_schedule schedule;
    bs_layout layout;

    char *arenas[BS_MAX_DEVICES];
    char **wholes;              /* [devices, values] row 0 of each whole-batch value */
    bs_buffer **packed;         /* [results] on the devices that set them */
    bs_buffer **padded;         /* [results] on the output device's account until the step ends */
    bs_message_state *messages; /* [links, micro-batches] */
    int64_t *staging_offsets;   /* [links] */
    bs_event *fences[BS_MAX_DEVICES]; /* orders one of a device's queues after another */
} bs_step;

static inline char **bs_step_whole(const bs_step *step, int device, int value) {
    return &step->wholes[(int64_t)device * step->layout.value_count + value];
}

static inline bs_trace *bs_step_trace(const bs_step *step, int device) {
    return step->options->traces ? &step->options->traces[device] : NULL;
}

/* executor.c: the task that runs one device's actions. Its context is the step. */
bs_status bs_execute(bs_crew *crew, void *context, int device);

/* messages.c: transfers between stages. */
bs_status bs_messages_open(bs_step *step);
bs_status bs_message_send(const bs_step *step, bs_crew *crew, bs_action action);
bs_status bs_message_receive(const bs_step *step, bs_crew *crew, bs_action action);
void bs_messages_close(bs_step *step);
/* Holds up later work in one of a device's queues until the work now in another is done. */
bs_status bs_order_queues(const bs_step *step, int index, bs_queue first, bs_queue then);

/* streaming.c: weights that come from the host as they are needed. */

/* One device's progress. It starts zeroed. */
typedef struct {
    char *current, *next; /* where the running unit's weights are, and the next one's if fetched */
} bs_stream;

/* Comes before each op of each of a device's passes, in order. */
bs_status bs_stream_advance(bs_stream *stream, const bs_step *step, int device,
                            const bs_action *action, int place);

/* choice.c: how many micro-batches, and which schedule. */

/* Powers of two up to the most rows, and two more, for each of two schedules. */
enum { BS_MOST_CHOICES = 2 * 34 };

/* Lists, fastest first, the choices that the options leave for a batch that is packed by default:
 * those worth making for speed, or with `for_memory` the others. */
bs_status bs_choices_list(bs_choice *choices, int *count, const bs_step *step, bool for_memory);

/* Sets each stage's device and its estimated seconds, for the batch in so many equal parts. */
void bs_estimate_stages(bs_stage *stages, const bs_step *step, int64_t micro_batches);

/* Fills in a zeroed schedule, checks it, and times it. Free it even after a failure. */
bs_status bs_plan_schedule(bs_schedule *schedule, int *kept, bs_choice *choice, const bs_step *step,
                           const bs_stage *stages);

/* results.c: buffers for the results before the step, and their padded forms after it. */
bs_status bs_results_open(bs_step *step);
bs_status bs_results_deliver(bs_step_results *results, bs_step *step);
void bs_results_close(bs_step *step);

#endif
