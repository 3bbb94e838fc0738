/* Finds a placement of a graph that fits its devices, and exports the steps of that search.
 *
 * bs_place_units goes by estimates. A dry run then gives that placement's exact bytes, and the
 * estimates' error is subtracted from the capacities for another attempt. */
#ifndef BS_PLACEMENT_FITTING_H
#define BS_PLACEMENT_FITTING_H

#include "dry_run/dry_run.h"
#include "placement/placement.h"

/* A search corrects its capacities at most this many times. */
enum { BS_MOST_ATTEMPTS = 6 };

/* As an output device: whichever device the last unit is placed on. */
enum { BS_LAST_DEVICE = -1 };

typedef struct {
    const bs_graph *graph;
    const bs_device_spec *specs; /* [device_count] */
    int device_count;
    bs_balance balance;
    const int *fixed;  /* [units], or NULL: the user's own map, which replaces the balance */
    const int *before; /* [units], or NULL: the placement before the model was changed */
    int output_device; /* where a step leaves its results */
    bool never_interleaves;
} bs_search;

typedef struct {
    int *devices; /* [units]; the caller allocates it */
    bs_dry_run_report report;
    /* Each device's estimated work in a step, with its update. */
    double seconds[BS_MAX_DEVICES];
} bs_placement;

/* Sets `*fits` to whether any placement is found to fit, and if so sets `found`, but for its
 * seconds. It ignores `before`, and does not go on to look for faster cuts or shapes. */
bs_status bs_search_fitting(bs_placement *found, bool *fits, const bs_search *search,
                            const bs_workload *workload);

/* The bytes of a list with a device for each unit. */
size_t bs_placement_bytes(const bs_search *search);

/* The size of a tensor-parallel group. */
int bs_search_ranks(const bs_search *search);

/* bs_place_units for the search's groups, going by `specs`. It names each group's leader. */
bs_status bs_search_by_estimates(int *devices, const bs_search *search, const bs_cost_model *costs,
                                 const bs_device_spec *specs, bs_strategy strategy);

/* bs_cost_model_measure for the search's devices. */
void bs_search_loads(bs_device_load *loads, const bs_search *search, const bs_cost_model *costs,
                     const int *devices);

void bs_search_copy_specs(bs_device_spec *specs, const bs_search *search);

/* bs_cost_model_estimate for the search's groups. The caller frees `costs`, even after a failure.
 */
bs_status bs_search_costs(bs_cost_model *costs, const bs_search *search,
                          const bs_workload *workload, bool shares_head);

/* bs_dry_run on the search's devices. */
bs_status bs_search_dry_run(bs_dry_run_report *report, const bs_search *search, const int *devices,
                            const bs_workload *workload);

/* The most bytes by which any device is over its capacity. It is at most 0 if they all fit. */
int64_t bs_search_excess(const bs_dry_run_report *report, const bs_search *search);

/* Sets `found` to a given placement and its report. */
bs_status bs_search_adopt(bs_placement *found, bool *fits, const bs_search *search,
                          const int *devices, const bs_workload *workload);

/* A setting is a workload with its micro-batches and schedule decided, as the estimates need. */
bs_workload bs_setting_of(const bs_workload *workload, int64_t default_micro_batches);

/* The micro-batches that a step takes by default: enough to overlap, and each bounded in tokens. */
bs_workload bs_usual_setting(const bs_search *search, const bs_workload *workload);

/* Subtracts the estimates' error from the capacity of each device that the placement uses. */
void bs_correct_capacities(bs_device_spec *corrected, const bs_search *search,
                           const bs_cost_model *costs, const int *devices,
                           const bs_dry_run_report *report);

typedef enum { BS_FIRST_THAT_FITS, BS_LEAST_EXCESS } bs_search_goal;

/* Places for one setting, correcting the capacities after each attempt. Sets `best` to the attempt
 * with the least excess, or leaves it as it is if even the estimates do not fit. */
bs_status bs_search_refine(int *best, bool *fits, const bs_search *search,
                           const bs_workload *setting, bs_strategy strategy, bs_search_goal until);

#endif
