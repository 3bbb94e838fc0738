/* Searches for a placement of a graph that fits its devices.
 *
 * bs_place_units goes by estimates. A dry run then gives that placement's exact bytes, and the
 * estimates' error is subtracted from the capacities for another attempt.
 *
 * Any thread may search. A search stops with BS_INTERRUPTED if the thread's interrupt asks it to,
 * and leaves nothing allocated. */
#ifndef BS_PLACEMENT_SEARCH_H
#define BS_PLACEMENT_SEARCH_H

#include "dry_run/dry_run.h"
#include "placement/rows.h"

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

/* Sets `found` to `before` if that fits, and otherwise to the balance's best placement that fits.
 * For training, BS_BALANCE_TIME simulates the step to choose the cuts, and also tries a V shape and
 * interleaving. If nothing fits, `found` is the placement that exceeds the capacities by the least,
 * and the call still succeeds. */
bs_status bs_search_placement(bs_placement *found, const bs_search *search,
                              const bs_workload *workload);

/* Sets `*fits` to whether any placement is found to fit, and if so sets `found`, but for its
 * seconds. It ignores `before`, and does not go on to look for faster cuts or shapes. */
bs_status bs_search_fitting(bs_placement *found, bool *fits, const bs_search *search,
                            const bs_workload *workload);

/* Sets `found` to a placement on which a `typical` step is clearly shorter than on `before`, by at
 * least `least_seconds`, and on which the `largest` step fits and overlaps. If there is none, it
 * sets `found` to `before`. The report is for the largest step. */
bs_status bs_search_faster(bs_placement *found, const bs_search *search, const bs_workload *typical,
                           const bs_workload *largest, double least_seconds);

/* Sets `found` for an unknown workload. It keeps `before` unless a move would help. The report has
 * the weights, and with `trains` their gradients and AdamW's state.
 *
 * It fails with BS_PLACEMENT if the balance cannot fit the weights. The caller must still compare
 * the report with the capacities, since a fixed map is not refused and the attempts are limited. */
bs_status bs_search_without_workload(bs_placement *found, const bs_search *search, bool trains);

/* Sets bytes[d] to what must be set aside for NCCL on device d. NCCL's memory depends on the
 * placement, and the placement on the memory that is left, so the bytes are raised until they cover
 * the placement that they lead to. `mesh` is as for bs_dry_run_nccl. */
bs_status bs_search_nccl_bytes(int64_t *bytes, const bs_search *search, const bs_workload *workload,
                               const bs_mesh *mesh);

#endif
