/* Dynamic programming in two passes: the least maximum load, then the most even split. */
#include "placement/partition.h"

#include <math.h>

#include "base/heap.h"
#include "base/interrupt.h"

/* Loads this close count as equal, so that rounding does not decide a tie. */
static const double TIE = 1e-9;

typedef struct {
    int items, devices;
    bs_run_load load;
    const void *context;
    double
        *best; /* [devices + 1, items + 1]: the score of the first d devices on the first i items */
    int *start; /* same shape: where the run of the last of those devices starts */
} table;

/* With no `bound`, a split's score is its heaviest load. With a bound, the score is the sum of the
 * squared loads, none of which may exceed the bound. */
static bs_status solve(const table *t, const double *bound) {
    const int64_t pitch = t->items + 1;
    for (int end = 0; end <= t->items; end++) t->best[end] = end ? INFINITY : 0;
    for (int device = 0; device < t->devices; device++) {
        const double *before = t->best + device * pitch;
        for (int end = 0; end <= t->items; end++) {
            BS_TRY(bs_interrupt_check());
            double best = before[end]; /* this device gets nothing */
            int start = end;
            for (int first = end; first-- > 0;) {
                if (before[first] >= best) continue; /* no load can lower a score */
                const double load = t->load(t->context, device, first, end);
                if (bound && load > *bound) continue;
                const double score =
                    bound ? before[first] + load * load : fmax(before[first], load);
                if (score < best * (bound ? 1 - TIE : 1)) {
                    best = score;
                    start = first;
                }
            }
            t->best[(device + 1) * pitch + end] = best;
            t->start[(device + 1) * pitch + end] = start;
        }
    }
    return BS_OK;
}

bs_status bs_partition(int *ends, double *heaviest, int items, int devices, bs_run_load load,
                       const void *context) {
    bs_status status = BS_OK;
    table t = {.items = items, .devices = devices, .load = load, .context = context};
    const int64_t pitch = items + 1;
    BS_TRY_OR_CLEAN(BS_NEW(t.best, (devices + 1) * pitch));
    BS_TRY_OR_CLEAN(BS_NEW(t.start, (devices + 1) * pitch));

    BS_TRY_OR_CLEAN(solve(&t, NULL));
    *heaviest = t.best[devices * pitch + items];
    if (isinf(*heaviest)) goto cleanup;
    BS_TRY_OR_CLEAN(solve(&t, &(double){*heaviest * (1 + TIE)}));
    for (int device = devices, end = items; device-- > 0;) {
        ends[device] = end;
        end = t.start[(device + 1) * pitch + end];
    }
cleanup:
    free(t.best);
    free(t.start);
    return status;
}
