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
    bs_spread *spread;
    const bs_step_options *options;
    const bs_staged *staged;
    bs_batch batch;
    bs_stage *stages;
    int *kept; /* [stages] */
    bs_schedule schedule;
    bs_layout layout;

    char *arenas[BS_MAX_DEVICES];
    char **wholes;                    /* [devices, values] row 0 of each whole-batch value */
    bs_buffer **packed;               /* [results] on the devices that set them */
    bs_message_state *messages;       /* [links, micro-batches] */
    int64_t *staging_offsets;         /* [links] */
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

/* results.c: buffers for the results before the step, and their padded forms after it. */
bs_status bs_results_open(bs_step *step);
bs_status bs_results_deliver(bs_step_results *results, bs_step *step);
void bs_results_close(bs_step *step);

#endif
