/* Searches for the best placement of a graph: one that fits (placement/fitting.h), and then a
 * faster one (placement/shapes.h).
 *
 * Any thread may search. A search stops with BS_INTERRUPTED if the thread's interrupt asks it to,
 * and leaves nothing allocated. */
#ifndef BS_PLACEMENT_SEARCH_H
#define BS_PLACEMENT_SEARCH_H

#include "placement/fitting.h"

/* Sets `found` to `before` if that fits, and otherwise to the balance's best placement that fits.
 * For training, BS_BALANCE_TIME simulates the step to choose the cuts, and also tries a V shape and
 * interleaving. If nothing fits, `found` is the placement that exceeds the capacities by the least,
 * and the call still succeeds. */
bs_status bs_search_placement(bs_placement *found, const bs_search *search,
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
