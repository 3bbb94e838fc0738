/* The largest batch that a model will see, and how it will be trained or run. */
#ifndef BS_DRY_RUN_WORKLOAD_H
#define BS_DRY_RUN_WORKLOAD_H

#include "pipeline/schedule/schedule.h"

/* Whether a model that recomputes its blocks does so in pairs: see graph/recompute.h. A step pairs
 * them only if it must. With BS_PAIRS_EXPECTED the cost model assumes that it will. */
typedef enum { BS_PAIRS_IF_NEEDED, BS_PAIRS_NEVER, BS_PAIRS_EXPECTED } bs_pairing;

typedef struct {
    int64_t rows; /* with 0 rows, only the parameter buffers are allocated */
    int64_t length[BS_SIDE_COUNT];
    int64_t micro_batches; /* at most `rows`; with 0, the step chooses */
    bs_op_kind optimizer;  /* an update op; or BS_OP_COUNT, for no training */
    bs_schedule_kind schedule;
    bs_pairing pairing;
    int new_tokens, beams; /* 0 new tokens: no generation */
    bool has_mean;         /* the optimizer keeps a running mean of the gradients */
    bool chooses_schedule; /* the step may replace `schedule` */
} bs_workload;

static inline bool bs_workload_trains(const bs_workload *workload) {
    return workload->optimizer != BS_OP_COUNT;
}

#endif
