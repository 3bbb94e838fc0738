/* Divides measured times by the estimates for the same work, for each device and class of op. */
#include "placement/measured.h"

#include <math.h>

#include "base/interrupt.h"
#include "graph/shared_head.h"

/* A class of op that took no time was fused into another, whose time includes it. */
static const double LEAST_SLOWDOWN = 1e-6;

typedef double class_table[BS_MAX_DEVICES][BS_OP_CLASS_COUNT];

static int ascending(const void *left, const void *right) {
    const double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* It sorts the values. Without any, it returns 0. */
static double median(double *values, int count) {
    qsort(values, (size_t)count, sizeof *values, ascending);
    return count ? values[(count - 1) / 2] : 0;
}

/* What one device did. A class of op that it did not run has zeros. */
typedef struct {
    double slowdowns[BS_OP_CLASS_COUNT], estimated[BS_OP_CLASS_COUNT];
} device_record;

/* `ratios` is working space, [step_count]. */
static void compare(device_record *record, double *ratios, class_table *estimates,
                    const bs_timed_step *steps, int step_count, int device) {
    for (int op_class = 0; op_class < BS_OP_CLASS_COUNT; op_class++) {
        int count = 0;
        for (int step = 0; step < step_count; step++) {
            const double estimate = estimates[step][device][op_class];
            if (estimate > 0)
                ratios[count++] =
                    fmax(steps[step].seconds[device][op_class] / estimate, LEAST_SLOWDOWN);
            record->estimated[op_class] += estimate;
        }
        record->slowdowns[op_class] = median(ratios, count);
    }
}

/* How many times as long `own` takes as `other` over the classes that both ran; 0 if there are
 * none.
 */
static double relative_time(const device_record *own, const device_record *other) {
    double here = 0, there = 0;
    for (int op_class = 0; op_class < BS_OP_CLASS_COUNT; op_class++) {
        if (own->slowdowns[op_class] <= LEAST_SLOWDOWN ||
            other->slowdowns[op_class] <= LEAST_SLOWDOWN)
            continue;
        here += own->estimated[op_class] * own->slowdowns[op_class];
        there += own->estimated[op_class] * other->slowdowns[op_class];
    }
    return there > 0 ? here / there : 0;
}

static double infer_slowdown(const device_record *records, const bs_device_spec *specs,
                             int device_count, int device, int op_class) {
    const device_record *own = &records[device];
    if (own->slowdowns[op_class] > 0) return own->slowdowns[op_class];
    double guesses[BS_MAX_DEVICES + BS_OP_CLASS_COUNT];
    int count = 0;
    for (int other = 0; other < device_count; other++) {
        guesses[count] = records[other].slowdowns[op_class] * relative_time(own, &records[other]);
        count += specs[other].kind == specs[device].kind && guesses[count] > 0;
    }
    if (count) return median(guesses, count);
    const double other_side = own->slowdowns[(op_class + BS_OP_COUNT) % BS_OP_CLASS_COUNT];
    if (other_side > 0) return other_side;
    for (int each = 0; each < BS_OP_CLASS_COUNT; each++)
        if (own->slowdowns[each] > LEAST_SLOWDOWN) guesses[count++] = own->slowdowns[each];
    return median(guesses, count);
}

bs_status bs_find_slowdowns(bs_device_spec *specs, int device_count, const bs_graph *graph,
                            const int *devices, const bs_timed_step *steps, int step_count) {
    bs_status status = BS_OK;
    bs_device_spec nominal[BS_MAX_DEVICES];
    for (int device = 0; device < device_count; device++) {
        nominal[device] = specs[device];
        nominal[device].slowdowns = (bs_slowdowns){0};
    }
    class_table *estimates = NULL;
    double *ratios = NULL;
    device_record *records = NULL;
    BS_TRY_OR_CLEAN(BS_NEW(records, device_count));
    BS_TRY_OR_CLEAN(BS_NEW(estimates, step_count));
    BS_TRY_OR_CLEAN(BS_NEW(ratios, step_count));
    for (int step = 0; step < step_count; step++) {
        const bs_cost_request request = {.graph = graph,
                                         .specs = nominal,
                                         .device_count = device_count,
                                         .workload = &steps[step].size,
                                         .shares_head = bs_shared_eighths(graph, devices) > 0};
        BS_TRY_OR_CLEAN(bs_interrupt_check());
        BS_TRY_OR_CLEAN(bs_estimate_op_classes(estimates[step], &request, devices));
    }
    for (int device = 0; device < device_count; device++)
        compare(&records[device], ratios, estimates, steps, step_count, device);
    for (int device = 0; device < device_count; device++) {
        for (int op_class = 0; op_class < BS_OP_CLASS_COUNT; op_class++) {
            const double slowdown = infer_slowdown(records, specs, device_count, device, op_class);
            if (slowdown > 0) specs[device].slowdowns.of_class[op_class] = (float)slowdown;
        }
    }
cleanup:
    free((void *)estimates);
    free(ratios);
    free(records);
    return status;
}
