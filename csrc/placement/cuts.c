/* A local search over a placement's cuts: first on a lower bound of the step, which is cheap, and
 * then on its simulated schedule. */
#include "placement/cuts.h"

#include <math.h>

#include "base/interrupt.h"
#include "base/sizes.h"

/* A move shifts some neighbouring cuts by up to this many items, which is a whole block. */
enum { LONGEST_SHIFT = 2 };

/* A simulation's effort is its micro-batches times the square of its stages. This much takes about
 * a twentieth of a second. */
static const double MOST_EFFORT = 3e5;

/* A move must shorten the simulated step by this factor. */
static const double LEAST_GAIN = 1.002;

typedef struct {
    int ends[BS_MAX_DEVICES]; /* the item at which each stage ends */
} cuts;

/* Shifts the ends of stages `first` to `last`. */
typedef struct {
    int first, last, shift;
    double unevenness, bound; /* of the cuts that it leads to */
} move;

typedef struct {
    const bs_cost_model *costs;
    bs_item_row row;
    bs_unit_time *elapsed; /* [devices, items + 1]: the time of the items before each */
    int device_count, stage_count;
    int stage_device[BS_MAX_DEVICES], held[BS_MAX_DEVICES];
    double most_bytes[BS_MAX_DEVICES];
    int micro_batches; /* a long step is simulated only until it has settled */
    double repeats;    /* the step's micro-batches over those */
    bool fills;        /* the bound includes the pipeline's fill and drain, and the update */
    cuts best;
    BS_LIST(move) moves;
} tuner;

static int start_of(const cuts *c, int stage) {
    return stage ? c->ends[stage - 1] : 0;
}

static const bs_totals *totals_of(const tuner *t, const cuts *c, int stage) {
    return bs_item_run(&t->row, start_of(c, stage), c->ends[stage]);
}

/* As in a step, the first stage never defers its weight gradients. */
static bs_unit_time time_of(const tuner *t, const cuts *c, int stage) {
    const bs_unit_time *own = t->elapsed + (int64_t)t->stage_device[stage] * (t->row.items + 1);
    bs_unit_time time = own[c->ends[stage]];
    bs_unit_time_add(&time, &own[start_of(c, stage)], -1);
    if (stage == 0 || t->costs->schedule != BS_ZERO_BUBBLE) {
        time.passes[BS_BACKWARD] += time.passes[BS_WEIGHTS];
        time.passes[BS_WEIGHTS] = 0;
    }
    return time;
}

static void count_bytes(double *bytes, const tuner *t, const cuts *c) {
    for (int device = 0; device < t->device_count; device++) bytes[device] = 0;
    for (int stage = 0; stage < t->stage_count; stage++) {
        const bs_totals *own = totals_of(t, c, stage);
        bytes[t->stage_device[stage]] +=
            (double)own->training_bytes + t->held[stage] * (double)own->kept_bytes;
    }
}

static bool is_allowed(const tuner *t, const cuts *c) {
    for (int stage = 0; stage < t->stage_count; stage++)
        if (c->ends[stage] <= start_of(c, stage) || c->ends[stage] > t->row.items) return false;
    for (int stage = 0; stage < t->stage_count; stage++)
        if (totals_of(t, c, stage)->workers == 0 && totals_of(t, &t->best, stage)->workers > 0)
            return false;
    double bytes[BS_MAX_DEVICES];
    count_bytes(bytes, t, c);
    for (int device = 0; device < t->device_count; device++)
        if (bytes[device] > t->most_bytes[device]) return false;
    return true;
}

/* No step is shorter than any device's work, plus its wait for the first micro-batch, plus the
 * earlier stages' last backward passes unless it has weight gradients to compute meanwhile.
 * `unevenness` is a smooth maximum of the same times, so that it also falls when one of several
 * slowest devices is relieved. */
static void assess(move *m, const tuner *t, const cuts *c) {
    const double count = t->fills ? t->micro_batches : 1;
    double seconds[BS_MAX_DEVICES] = {0}, update[BS_MAX_DEVICES] = {0}, before = 0;
    for (int stage = 0; stage < t->stage_count; stage++) {
        const bs_unit_time time = time_of(t, c, stage);
        const int device = t->stage_device[stage];
        if (t->fills && seconds[device] == 0) seconds[device] = before;
        seconds[device] += count * bs_unit_seconds(&time);
        update[device] += t->fills * time.update / t->repeats;
        before += time.passes[BS_FORWARD] +
                  (t->costs->schedule != BS_ZERO_BUBBLE) * time.passes[BS_BACKWARD];
    }
    double longest = 0, longest_update = 0, sum = 0;
    for (int device = 0; device < t->device_count; device++) {
        longest = fmax(longest, seconds[device]);
        longest_update = fmax(longest_update, update[device]);
    }
    /* The 16-norm, by operations that round alike on every machine. */
    for (int device = 0; longest > 0 && device < t->device_count; device++) {
        double power = seconds[device] / longest;
        for (int i = 0; i < 4; i++) power *= power;
        sum += power;
    }
    m->bound = longest + longest_update;
    m->unevenness = longest * sqrt(sqrt(sqrt(sqrt(sum)))) + longest_update;
}

static cuts after(const tuner *t, const move *m) {
    cuts c = t->best;
    for (int stage = m->first; stage <= m->last; stage++) c.ends[stage] += m->shift;
    return c;
}

static int by_unevenness(const void *left, const void *right) {
    const move *a = left, *b = right;
    if (a->unevenness != b->unevenness) return a->unevenness < b->unevenness ? -1 : 1;
    if (a->first != b->first) return a->first - b->first;
    return a->last != b->last ? a->last - b->last : a->shift - b->shift;
}

/* Lists the allowed moves from the best cuts, the most promising first. */
static bs_status list_moves(tuner *t) {
    t->moves.count = 0;
    for (move m = {0}; m.first < t->stage_count - 1; m.first++) {
        BS_TRY(bs_interrupt_check());
        for (m.last = m.first; m.last < t->stage_count - 1; m.last++) {
            for (m.shift = -LONGEST_SHIFT; m.shift <= LONGEST_SHIFT; m.shift++) {
                const cuts c = after(t, &m);
                if (m.shift == 0 || !is_allowed(t, &c)) continue;
                assess(&m, t, &c);
                BS_TRY(BS_APPEND(t->moves, m));
            }
        }
    }
    if (t->moves.count) qsort(t->moves.items, (size_t)t->moves.count, sizeof(move), by_unevenness);
    return BS_OK;
}

static bs_status even_out(tuner *t) {
    move last;
    assess(&last, t, &t->best);
    for (int round = 0; round < t->row.items; round++) {
        BS_TRY(list_moves(t));
        if (!t->moves.count || t->moves.items[0].unevenness * (1 + 1e-6) >= last.unevenness) break;
        last = t->moves.items[0];
        t->best = after(t, &last);
    }
    return BS_OK;
}

static bs_status simulate(double *seconds, const tuner *t, const cuts *c) {
    bs_stage stages[BS_MAX_DEVICES];
    double update[BS_MAX_DEVICES] = {0}, longest_update = 0;
    for (int stage = 0; stage < t->stage_count; stage++) {
        const bs_unit_time time = time_of(t, c, stage);
        stages[stage] = (bs_stage){.device = t->stage_device[stage]};
        for (bs_phase phase = BS_FORWARD; phase < BS_PHASE_COUNT; phase++)
            stages[stage].seconds[phase] = time.passes[phase];
        longest_update = fmax(longest_update, update[stages[stage].device] += time.update);
    }
    bs_schedule schedule = {.stages = stages,
                            .stage_count = t->stage_count,
                            .device_count = t->device_count,
                            .micro_batches = t->micro_batches,
                            .backward = true};
    const bs_status status = bs_schedule_order(&schedule, t->costs->schedule);
    *seconds = 0;
    for (const bs_action_list *list = schedule.actions; list < schedule.actions + t->device_count;
         list++)
        if (list->count) *seconds = fmax(*seconds, list->items[list->count - 1].ends_at);
    *seconds += longest_update / t->repeats;
    bs_schedule_free(&schedule);
    return status;
}

/* Takes the first move that shortens the simulated step, until none does or the effort is spent. */
static bs_status shorten(tuner *t) {
    const cuts given = t->best;
    double least, seconds;
    BS_TRY(simulate(&least, t, &given));
    BS_TRY(even_out(t));
    BS_TRY(simulate(&seconds, t, &t->best));
    if (seconds * LEAST_GAIN >= least) t->best = given;
    least = fmin(least, seconds);

    const double effort = (double)t->micro_batches * t->stage_count * t->stage_count;
    BS_TRY(list_moves(t));
    for (int next = 0, left = (int)(MOST_EFFORT / effort); left > 0 && next < t->moves.count;) {
        const move *m = &t->moves.items[next++];
        if (m->bound * LEAST_GAIN >= least) continue;
        const cuts c = after(t, m);
        BS_TRY(simulate(&seconds, t, &c));
        left--;
        if (seconds * LEAST_GAIN >= least) continue;
        least = seconds;
        t->best = c;
        next = 0;
        BS_TRY(list_moves(t));
    }
    return BS_OK;
}

/* Reads the stages off a placement. Returns false if there are too many to search. */
static bool find_stages(tuner *t, const int *devices) {
    for (int item = 0; item < t->row.items; item++) {
        int unit = 0;
        while (unit < t->costs->unit_count && t->row.item_of_unit[unit] != item) unit++;
        if (unit == t->costs->unit_count) return false;
        if (item == 0 || devices[unit] != t->stage_device[t->stage_count - 1]) {
            if (t->stage_count == BS_MAX_DEVICES) return false;
            t->stage_device[t->stage_count++] = devices[unit];
        }
        t->best.ends[t->stage_count - 1] = item + 1;
    }
    return true;
}

static void set_limits(tuner *t, const bs_device_spec *specs) {
    const double margin = t->costs->is_typical ? BS_ACTIVATION_MARGIN : 1;
    bs_cost_model_count_held(t->held, t->costs, t->stage_count);
    count_bytes(t->most_bytes, t, &t->best);
    for (int device = 0; device < t->device_count; device++)
        t->most_bytes[device] =
            fmax(t->most_bytes[device], (double)specs[device].capacity / margin);
}

static bs_status improve(int *devices, tuner t, const bs_device_spec *specs) {
    bs_status status = BS_OK;
    BS_TRY_OR_CLEAN(bs_cost_model_make_row(&t.row, t.costs, false, bs_may_split_blocks(t.costs)));
    if (!find_stages(&t, devices)) goto cleanup;
    BS_TRY_OR_CLEAN(BS_NEW(t.elapsed, (int64_t)t.device_count * (t.row.items + 1)));
    for (int device = 0; device < t.device_count; device++)
        bs_cost_model_time_row(t.elapsed + (int64_t)device * (t.row.items + 1), t.costs, &t.row,
                               device);
    set_limits(&t, specs);
    t.micro_batches = (int)bs_min(t.costs->micro_batches, bs_sampled_micro_batches(t.stage_count));
    t.repeats = t.fills ? (double)t.costs->micro_batches / t.micro_batches : 1;
    BS_TRY_OR_CLEAN(t.fills ? shorten(&t) : even_out(&t));
    for (int unit = 0; unit < t.costs->unit_count; unit++) {
        int stage = 0;
        while (t.best.ends[stage] <= t.row.item_of_unit[unit]) stage++;
        devices[unit] = t.stage_device[stage];
    }
    bs_gather_head_parts(devices, t.costs);
cleanup:
    bs_item_row_free(&t.row);
    free(t.elapsed);
    free(t.moves.items);
    return status;
}

bs_status bs_even_out_cuts(int *devices, const bs_cost_model *costs, const bs_device_spec *specs,
                           int device_count) {
    return improve(devices, (tuner){.costs = costs, .device_count = device_count}, specs);
}

bs_status bs_tune_cuts(int *devices, const bs_cost_model *costs, const bs_device_spec *specs,
                       int device_count) {
    return improve(devices, (tuner){.costs = costs, .device_count = device_count, .fills = true},
                   specs);
}
