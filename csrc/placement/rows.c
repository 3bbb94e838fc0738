/* Chooses the best split of any row of items, and relaxes the constraints until one fits. */
#include "placement/rows.h"

#include <math.h>

#include "base/sizes.h"
#include "base/worker_group.h"
#include "placement/partition.h"

void bs_totals_add(bs_totals *sum, const bs_totals *term) {
    sum->weight_bytes = bs_size_add(sum->weight_bytes, term->weight_bytes);
    sum->training_bytes = bs_size_add(sum->training_bytes, term->training_bytes);
    sum->kept_bytes = bs_size_add(sum->kept_bytes, term->kept_bytes);
    sum->working_bytes = bs_max(sum->working_bytes, term->working_bytes);
    sum->workers += term->workers;
}

void bs_item_row_free(bs_item_row *row) {
    free(row->item_of_unit);
    free(row->runs);
    free(row->elapsed);
}

typedef struct {
    const bs_split_problem *problem;
    const bs_item_row *row;
    bool trains;
    double margin;  /* a factor on the bytes, to allow for activations */
    bool must_work; /* no device may hold only embeddings */
} attempt;

static double run_load(const void *context, int device, int first, int end) {
    const attempt *a = context;
    const bs_split_problem *p = a->problem;
    const bs_device_spec *spec = &p->specs[device];
    const bs_totals *run = bs_item_run(a->row, first, end);
    const double kept = p->held ? (double)p->held[device] * (double)run->kept_bytes : 0;
    const double bytes = kept + (double)run->working_bytes +
                         (double)(a->trains ? run->training_bytes : run->weight_bytes);
    if (a->must_work && run->workers == 0) return INFINITY;
    if (p->balance == BS_BALANCE_OVERFLOW) return bytes / (double)bs_max(1, spec->capacity);
    if (bytes * a->margin > (double)spec->capacity) return INFINITY;
    const double *elapsed = a->row->elapsed + (int64_t)device * (a->row->items + 1);
    if (p->balance == BS_BALANCE_TIME) return elapsed[end] - elapsed[first];
    return p->held ? bytes : (double)run->weight_bytes;
}

/* Gives each device in turn all that it can hold. Returns whether that covers the row. */
static bool fill_in_turn(int *ends, const attempt *a) {
    int start = 0;
    for (int device = 0; device < a->problem->device_count; start = ends[device++]) {
        ends[device] = a->row->items;
        while (ends[device] > start && isinf(run_load(a, device, start, ends[device])))
            ends[device]--;
    }
    return start == a->row->items;
}

typedef struct {
    const attempt *attempt;
    int first_end;
} low_first;

static double load_beyond_first(const void *context, int device, int first, int end) {
    const low_first *low = context;
    const bool is_allowed = device == 0 ? end == low->first_end : first >= low->first_end;
    const double load = is_allowed ? run_load(low->attempt, device, first, end) : INFINITY;
    return device == 0 && !isinf(load) ? 0 : load;
}

static bs_status split_row(int *ends, double *heaviest, const attempt *a) {
    const bs_split_problem *p = a->problem;
    if (p->balance == BS_BALANCE_SEQUENTIAL) {
        *heaviest = fill_in_turn(ends, a) ? 1 : INFINITY;
        return BS_OK;
    }
    BS_TRY(bs_partition(ends, heaviest, a->row->items, p->device_count, run_load, a));
    if (p->balance != BS_BALANCE_LOW_FIRST || isinf(*heaviest)) return BS_OK;
    *heaviest = INFINITY;
    for (low_first low = {a, 0}; isinf(*heaviest) && low.first_end <= a->row->items;
         low.first_end++)
        BS_TRY(
            bs_partition(ends, heaviest, a->row->items, p->device_count, load_beyond_first, &low));
    return BS_OK;
}

/* The factor by which a row's load is penalized. A head that returns to the first device adds a
 * stage boundary, so it is chosen only if nothing else fits, if the load is a tenth lighter, or if
 * it saves a tied copy when memory is being balanced. Splitting a block makes the device map harder
 * to read, so it has a small penalty too. */
static double handicap(const bs_split_problem *p, const bs_item_row *row) {
    const bool tied = row->runs[0].weight_bytes == p->rows[0].runs[0].weight_bytes;
    const bool is_costly = row->head_returns && !(tied && p->balance == BS_BALANCE_MEMORY);
    return (is_costly ? 1 / 0.9 : 1) * (row->splits_blocks ? 1.02 : 1);
}

/* Tries each row, and sets `devices` if any row can be split. */
static bs_status try_rows(int *devices, bool *found, attempt a) {
    const bs_split_problem *p = a.problem;
    double best = INFINITY;
    for (a.row = p->rows; a.row < p->rows + p->row_count; a.row++) {
        int ends[BS_MAX_DEVICES] = {0};
        double heaviest;
        BS_TRY(split_row(ends, &heaviest, &a));
        heaviest *= handicap(p, a.row);
        if (isinf(heaviest) || heaviest > best * (1 + 1e-9)) continue;
        best = heaviest;
        for (int unit = 0; unit < p->unit_count; unit++)
            for (devices[unit] = 0; ends[devices[unit]] <= a.row->item_of_unit[unit];)
                devices[unit]++;
    }
    *found = !isinf(best);
    return BS_OK;
}

static bs_status refuse(const bs_split_problem *p) {
    const bs_item_row *r = p->rows;
    int64_t capacity = 0, largest_capacity = 0, largest = 0;
    const char *name = "";
    for (int device = 0; device < p->device_count; device++) {
        capacity = bs_size_add(capacity, p->specs[device].capacity);
        largest_capacity = bs_max(largest_capacity, p->specs[device].capacity);
    }
    for (int unit = 0; unit < p->unit_count; unit++) {
        const int64_t bytes = r->runs[(int64_t)r->item_of_unit[unit] * (r->items + 1)].weight_bytes;
        if (bytes <= largest) continue;
        largest = bytes;
        name = p->units[unit].name;
    }
    return bs_fail(BS_PLACEMENT,
                   "the weights do not fit. They take %s, and the largest part that cannot be "
                   "split, %s, takes %s. The devices may hold %s in all, and at most %s each. Add "
                   "devices or raise max_memory",
                   bs_format_bytes(r->runs[r->items - 1].weight_bytes).text, name,
                   bs_format_bytes(largest).text, bs_format_bytes(capacity).text,
                   bs_format_bytes(largest_capacity).text);
}

bs_status bs_split_rows(int *devices, const bs_split_problem *problem) {
    /* Each bit of `concessions` relaxes one constraint, and lower bits are relaxed first. */
    bool found = false;
    for (unsigned concessions = 0; concessions < (problem->held ? 2 : 8) && !found; concessions++)
        BS_TRY(try_rows(
            devices, &found,
            (attempt){.problem = problem,
                      .must_work = !(concessions & 1U),
                      .margin = problem->held || concessions & 2U ? 1 : BS_ACTIVATION_MARGIN,
                      .trains = !(concessions & 4U)}));
    return found ? BS_OK : refuse(problem);
}
