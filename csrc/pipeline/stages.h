/* A program cut into stages: which ops each pass runs, how long each value must live, and which
 * values cross from one device to another. It does not depend on the batch. */
#ifndef BS_PIPELINE_STAGES_H
#define BS_PIPELINE_STAGES_H

#include "graph/program.h"
#include "pipeline/schedule.h"

typedef enum {
    BS_STORE_UNUSED,
    BS_STORE_TEMPORARY, /* within one pass; all of a device's passes share the space */
    BS_STORE_KEPT,      /* from a stage's forward pass to its backward pass, in a slot */
    /* A result, or read by another stage. It has rows for the whole batch, on each device that uses
     * it. No row is written twice in a step, so a send never waits for space. */
    BS_STORE_WHOLE,
} bs_storage;

typedef struct {
    bs_storage storage;
    bs_pass setter;
    int first_op, last_op; /* places in `order` */
    uint64_t devices;      /* a bit for each device that sets or reads it */
    bool has_own_buffer;   /* a result that is handed over, and so is not in its setter's arena */
} bs_value_use;

typedef struct {
    bs_request request;
    bs_op_list program;
    int stage_count;
    int *stage_device;  /* [stages] */
    int *order;         /* [ops] the program's ops, pass by pass */
    int *pass_starts;   /* [2 * stages + 1] places in `order`; see bs_pass_number */
    bs_value_use *uses; /* [values] */
    BS_LIST(bs_link) links;
} bs_staged;

/* Passes in the order that one micro-batch meets them: forward up the chain, then back down. */
static inline int bs_pass_number(const bs_staged *staged, bs_pass pass) {
    return pass.phase == BS_FORWARD ? pass.stage : 2 * staged->stage_count - 1 - pass.stage;
}

static inline bs_pass bs_numbered_pass(const bs_staged *staged, int number) {
    if (number < staged->stage_count) return (bs_pass){number, BS_FORWARD};
    return (bs_pass){2 * staged->stage_count - 1 - number, BS_BACKWARD};
}

static inline const bs_op *bs_staged_op(const bs_staged *staged, int place) {
    return &staged->program.ops.items[staged->order[place]];
}

/* One unit's ops within a pass: places [first, end). */
typedef struct {
    int unit, first, end;
} bs_run;

/* Moves on to the pass's next run, from a zeroed one to its first. False after its last. */
bool bs_next_run(bs_run *run, const bs_staged *staged, bs_pass pass);

/* Whether one of the ops has that parameter, or its gradient, as an operand. */
bool bs_run_uses(const bs_staged *staged, bs_run run, int parameter, bs_role role);

/* A stage is a run of units on one device. `narrow_units` is bs_program_make's. */
bs_status bs_staged_make(bs_staged **staged, const bs_graph *graph, const int *unit_device,
                         const bool *narrow_units, const bs_request *request);

/* The op list, pass by pass, and the links. */
void bs_staged_format(bs_text *text, const bs_staged *staged, const bs_graph *graph);

/* NULL is allowed. */
void bs_staged_free(bs_staged *staged);

#endif
