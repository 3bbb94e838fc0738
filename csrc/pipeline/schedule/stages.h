/* A program split into stages: which ops each pass runs, how long each value must live, and which
 * values cross from one device to another. It does not depend on the batch. */
#ifndef BS_PIPELINE_SCHEDULE_STAGES_H
#define BS_PIPELINE_SCHEDULE_STAGES_H

#include "graph/program.h"
#include "pipeline/schedule/schedule.h"

typedef enum {
    BS_STORE_UNUSED,
    BS_STORE_TEMPORARY, /* within one pass; all of a device's passes share the space */
    BS_STORE_KEPT,      /* from one of a stage's passes to a later one, in a slot */
    BS_STORE_BORDER, /* a result, or read by another stage: in a ring on each device that uses it */
} bs_storage;

typedef struct {
    bs_storage storage;
    bs_pass setter;
    int first_op, last_op; /* indices into `order` */
    bool is_result; /* the device that sets it holds the whole batch's rows, in place of a ring */
    bool has_own_buffer; /* a result that is returned to the caller, so it is not in an arena */
} bs_value_use;

typedef struct {
    bs_request request;
    bs_op_list program;
    int stage_count;
    int *stage_device;  /* [stages] */
    int *order;         /* [ops] the program's ops, pass by pass */
    int *pass_starts;   /* [passes + 1] indices into `order`; see bs_pass_number */
    bs_value_use *uses; /* [values] */
    BS_LIST(bs_link) links;
    BS_LIST(bs_ring) rings;
    bool is_prepared; /* see pipeline/step/prepare.h */
} bs_staged;

static inline int bs_pass_count(const bs_staged *staged) {
    return BS_PHASE_COUNT * staged->stage_count;
}

/* Numbers the passes in an order that one micro-batch could run them in: forward through the
 * stages, then backward, with each stage's weight gradients after its backward pass. */
static inline int bs_pass_number(const bs_staged *staged, bs_pass pass) {
    if (pass.phase == BS_FORWARD) return pass.stage;
    return bs_pass_count(staged) - 2 * (pass.stage + 1) + (pass.phase == BS_WEIGHTS);
}

static inline bs_pass bs_numbered_pass(const bs_staged *staged, int number) {
    if (number < staged->stage_count) return (bs_pass){number, BS_FORWARD};
    const int left = bs_pass_count(staged) - 1 - number;
    return (bs_pass){left / 2, left % 2 ? BS_BACKWARD : BS_WEIGHTS};
}

static inline const bs_op *bs_staged_op(const bs_staged *staged, int place) {
    return &staged->program.ops.items[staged->order[place]];
}

/* A run: one unit's ops within a pass, at indices [first, end) of `order`. */
typedef struct {
    int unit, first, end;
} bs_run;

/* Advances `run` to the pass's next run. A zeroed `run` advances to the first. Returns false after
 * the last run. */
bool bs_next_run(bs_run *run, const bs_staged *staged, bs_pass pass);

/* Whether one of the run's ops has the parameter as an operand, in this role. */
bool bs_run_uses(const bs_staged *staged, bs_run run, int parameter, bs_role role);

/* A stage is a sequence of units on one device. `half_precision_units` is as for bs_program_make.
 * The caller frees `*staged` with bs_staged_free. */
bs_status bs_staged_make(bs_staged **staged, const bs_graph *graph, const int *unit_device,
                         const bool *half_precision_units, const bs_request *request);

/* Prints the op list, pass by pass, and the links. */
void bs_staged_format(bs_text *text, const bs_staged *staged, const bs_graph *graph);

/* NULL is allowed. */
void bs_staged_free(bs_staged *staged);

#endif
