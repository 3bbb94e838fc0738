/* Records when each device did what, by the device's own clock, and reports it on the host's. */
#ifndef BS_PIPELINE_STEP_TRACE_H
#define BS_PIPELINE_STEP_TRACE_H

#include "backends/device.h"
#include "base/heap.h"
#include "graph/cost.h"
#include "pipeline/step/batch.h"

/* The kind of a span in which a stage computes. */
static inline const char *bs_phase_span_name(bs_phase phase) {
    return phase == BS_FORWARD ? "forward" : phase == BS_BACKWARD ? "backward" : "weight gradient";
}

typedef struct {
    const char *name;                  /* a static string; NULL if the span is not an op's */
    int unit;                          /* -1 for an op that serves all the units */
    int64_t weight_rows, weight_width; /* of a GEMM; otherwise 0 */
    bs_cost cost;
    bool is_on_source;
} bs_traced_op;

typedef struct {
    const char *kind;       /* a static string */
    int stage, micro_batch; /* -1 where they do not apply */
    double start, end;      /* as bs_clock_seconds; set by bs_trace_finish */
    bs_queue queue;
    bs_event *events[2];
    bs_traced_op op;
} bs_trace_span;

/* One device's spans. Only its worker adds to it. Every function accepts NULL, and does nothing. */
typedef struct {
    bool times_ops; /* each op gets a span too, inside the span of its pass */
    bs_device *device;
    bs_event *origin;
    double origin_seconds;
    BS_LIST(bs_trace_span) spans;
    int open;  /* the latest span that is not an op's */
    int timed; /* the leading spans that have their times, and no longer have events */
} bs_trace;

/* Opens a span at this point of `span.queue`. `trace` starts zeroed, but for `times_ops`. */
bs_status bs_trace_begin(bs_trace *trace, bs_device *device, bs_trace_span span);

/* Closes the span that bs_trace_begin opened last. */
bs_status bs_trace_end(bs_trace *trace);

static inline bool bs_trace_times_ops(const bs_trace *trace) {
    return trace && trace->times_ops;
}

/* If the trace times ops, these two bracket one op in the compute queue. Its span has the kind,
 * stage and micro-batch of the open span. */
bs_status bs_trace_begin_op(bs_trace *trace, bs_traced_op op);
bs_status bs_trace_end_op(bs_trace *trace);

/* Describes an op of a program, as it runs on one of a batch's micro-batches. */
bs_traced_op bs_describe_op(const bs_op_list *program, const bs_op *op, const bs_batch *batch,
                            int micro_batch);

/* Works out the times, once the device has been synchronised. */
bs_status bs_trace_finish(bs_trace *trace);

/* Works out the times of the older spans if there are many, so that a long generation holds few
 * events. It waits for those spans, so call it only between steps. */
bs_status bs_trace_trim(bs_trace *trace);

void bs_trace_free(bs_trace *trace);

/* Aligns the device's clock with the host's, and blocks to do so. The first bs_trace_begin calls it
 * if the caller has not. */
bs_status bs_trace_start(bs_trace *trace, bs_device *device);

#endif
