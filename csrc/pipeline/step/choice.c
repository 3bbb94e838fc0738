/* Ranks the numbers of micro-batches, and the schedules, that a step could use. */
#include "base/sizes.h"
#include "graph/recompute.h"
#include "pipeline/step/estimate.h"
#include "pipeline/step/step_state.h"

/* The estimates are rough, so another count has to beat the default by this factor. They are
 * rougher for micro-batches with fewer tokens than a GEMM needs. */
static const double HURDLE = 1.02, SMALL_HURDLE = 1.05;
enum { SMALL_TOKENS = 192 };
/* With this many micro-batches for each device, the pipeline bubble is about 6% of the step. */
enum { AMPLE_PER_DEVICE = 16 };
/* The zero-bubble schedule has to win by this factor, because it takes more memory. */
static const double DEFERRING_HURDLE = 1.005;

void bs_estimate_stages(bs_stage *stages, const bs_step *step, bs_choice choice) {
    const bs_staged *staged = bs_step_program(step, choice);
    const bs_step_size *batch = &step->size;
    bs_work_size size = {.sequences = (double)batch->sequences / (double)choice.micro_batches};
    for (bs_side side = 0; side < BS_SIDE_COUNT; side++)
        size.length[side] = (double)batch->tokens[side] / (double)batch->sequences;

    for (int number = 0; number < bs_pass_count(staged); number++) {
        const bs_pass pass = bs_numbered_pass(staged, number);
        stages[pass.stage].device = staged->stage_device[pass.stage];
        stages[pass.stage].seconds[pass.phase] = bs_pass_seconds(step->placed, staged, pass, &size);
    }
}

bs_status bs_plan_schedule(bs_schedule *schedule, int *kept, bs_choice *choice, const bs_step *step,
                           const bs_stage *stages) {
    const bs_staged *staged = bs_step_program(step, *choice);
    *schedule = (bs_schedule){.stages = stages,
                              .stage_count = staged->stage_count,
                              .links = staged->links.items,
                              .link_count = staged->links.count,
                              .rings = staged->rings.items,
                              .ring_count = staged->rings.count,
                              .device_count = step->placed->device_count,
                              .micro_batches = (int)choice->micro_batches,
                              .backward = step->options->request.backward};
    BS_TRY(bs_schedule_order(schedule, choice->schedule));
    BS_TRY(bs_schedule_add_transfers(schedule));
    return bs_schedule_simulate(&choice->seconds, kept, schedule, NULL);
}

static bs_status simulate(bs_choice *choice, int *kept, const bs_step *step,
                          const bs_stage *stages) {
    bs_schedule schedule;
    const bs_status status = bs_plan_schedule(&schedule, kept, choice, step, stages);
    bs_schedule_free(&schedule);
    return status;
}

/* Sets the choice's seconds. A long step's are extrapolated from two shorter steps. */
static bs_status estimate(bs_choice *choice, int *kept, const bs_step *step, bs_stage *stages) {
    bs_estimate_stages(stages, step, *choice);
    bs_choice longer = *choice, shorter = *choice;
    longer.micro_batches = bs_sampled_micro_batches(step->staged->stage_count);
    shorter.micro_batches = longer.micro_batches / 2;
    if (choice->micro_batches <= longer.micro_batches) return simulate(choice, kept, step, stages);
    BS_TRY(simulate(&longer, kept, step, stages));
    BS_TRY(simulate(&shorter, kept, step, stages));
    const double each =
        (longer.seconds - shorter.seconds) / (double)(longer.micro_batches - shorter.micro_batches);
    choice->seconds =
        longer.seconds + each * (double)(choice->micro_batches - longer.micro_batches);
    return BS_OK;
}

static bs_status simulate_all(bs_choice *choices, int count, const bs_step *step) {
    bs_status status = BS_OK;
    bs_stage *stages = NULL;
    int *kept = NULL;
    BS_TRY_OR_CLEAN(BS_NEW(stages, step->staged->stage_count));
    BS_TRY_OR_CLEAN(BS_NEW(kept, step->staged->stage_count));
    for (bs_choice *choice = choices; choice < choices + count && status == BS_OK; choice++) {
        status = estimate(choice, kept, step, stages);
        const int64_t tokens = bs_max(step->size.tokens[BS_SOURCE], step->size.tokens[BS_TARGET]);
        if (choice->micro_batches != step->size.usual)
            choice->seconds *=
                tokens < SMALL_TOKENS * choice->micro_batches ? SMALL_HURDLE : HURDLE;
        if (choice->schedule == BS_ZERO_BUBBLE) choice->seconds *= DEFERRING_HURDLE;
    }
cleanup:
    free(stages);
    free(kept);
    return status;
}

static int by_seconds(const void *left, const void *right) {
    const bs_choice *a = left, *b = right;
    if (a->seconds != b->seconds) return a->seconds < b->seconds ? -1 : 1;
    if (a->schedule != b->schedule) return a->schedule > b->schedule ? -1 : 1;
    return a->micro_batches < b->micro_batches ? -1 : 1;
}

/* The next micro-batch count to try after `count`, or 0 after the last. The candidates are the
 * fewest, the powers of two, the default and the most; or only the count that was asked for. */
static int64_t next_count(const bs_step *step, int64_t count) {
    const int64_t usual = step->size.usual;
    const int64_t most = step->options->micro_batches ? usual : step->size.most;
    if (count == 0) return step->options->micro_batches ? usual : step->size.fewest;
    if (count >= most) return 0;
    int64_t next = 1;
    while (next <= count) next *= 2;
    return bs_min(next, count < usual ? usual : most);
}

/* The automatic choice never defers under recomputation or sharded gradients, because deferring
 * would use the memory that they are meant to save. */
bool bs_may_defer(const bs_step *step) {
    const bs_graph_options *graph = &step->placed->graph->options;
    if (!step->options->request.backward) return false;
    if (!step->options->chooses_schedule) return step->options->schedule == BS_ZERO_BUBBLE;
    return step->staged->links.count > 0 && !graph->recomputes && graph->zero < BS_SHARDS_GRADIENTS;
}

bool bs_may_pair(const bs_step *step) {
    const bs_step_options *options = step->options;
    return options->request.backward && !options->never_pairs &&
           options->schedule != BS_ZERO_BUBBLE && bs_can_recompute_in_pairs(step->placed->graph);
}

static bool can_recompute_cheap(const bs_step *step) {
    return step->options->request.backward && !step->placed->graph->options.recomputes;
}

/* It costs about 1% of a step. That is worth paying unasked only if long sequences make the slots
 * far larger than a default micro-batch's. */
bool bs_always_recomputes_cheap(const bs_step *step) {
    const bs_step_size *size = &step->size;
    return can_recompute_cheap(step) && bs_max(size->tokens[BS_SOURCE], size->tokens[BS_TARGET]) >
                                            2 * size->micro_batch_tokens * size->usual;
}

bool bs_may_recompute_cheap(const bs_step *step) {
    return can_recompute_cheap(step) && !bs_always_recomputes_cheap(step);
}

bs_status bs_choices_list(bs_choice *choices, int *count, const bs_step *step, bool for_memory) {
    const bs_step_options *options = step->options;
    const int64_t usual = step->size.usual;
    const bool overlaps = options->schedule != BS_NAIVE && step->staged->links.count > 0;
    /* 1F1B is as fast as GPipe in less memory; the naive schedule keeps the least of all. */
    const bool chooses = options->chooses_schedule && overlaps && options->request.backward;
    const int64_t devices = __builtin_popcountll(step->placed->working);
    const int64_t most_for_speed = overlaps ? bs_max(2 * usual, AMPLE_PER_DEVICE * devices) : usual;
    const bool cheap = for_memory && bs_may_recompute_cheap(step);
    *count = 0;
    for (int64_t parts = next_count(step, 0); parts; parts = next_count(step, parts)) {
        if ((parts > most_for_speed) == for_memory || cheap)
            choices[(*count)++] = (bs_choice){
                .micro_batches = parts, .schedule = options->schedule, .recomputes_cheap = cheap};
        if (!for_memory && parts > 1 && parts <= most_for_speed && chooses && bs_may_defer(step))
            choices[(*count)++] = (bs_choice){.micro_batches = parts, .schedule = BS_ZERO_BUBBLE};
        if (for_memory && chooses && parts > 1)
            choices[(*count)++] = (bs_choice){
                .micro_batches = parts, .schedule = BS_NAIVE, .recomputes_cheap = cheap};
        /* Smaller micro-batches save memory with far less arithmetic, so they come first. */
        if (!for_memory || next_count(step, parts) || !bs_may_pair(step)) continue;
        choices[(*count)++] =
            (bs_choice){.micro_batches = parts, .schedule = options->schedule, .in_pairs = true};
        if (chooses && parts > 1)
            choices[(*count)++] =
                (bs_choice){.micro_batches = parts, .schedule = BS_NAIVE, .in_pairs = true};
    }
    if (*count < 2) return BS_OK;
    BS_TRY(simulate_all(choices, *count, step));
    qsort(choices, (size_t)*count, sizeof *choices, by_seconds);
    return BS_OK;
}
