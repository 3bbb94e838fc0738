/* Times a placement's step, and looks for cuts and shapes that shorten it. */
#ifndef BS_PLACEMENT_SHAPES_H
#define BS_PLACEMENT_SHAPES_H

#include "placement/fitting.h"

/* Sets the seconds of a placement that has its report, and adds the update to its step. */
bs_status bs_time_placement(bs_placement *found, const bs_search *search,
                            const bs_workload *workload);

/* Shortens the training step of a placement that fits: by its cuts, by its shape, and then by
 * sharing its head. */
bs_status bs_speed_up(bs_placement *found, const bs_search *search, const bs_workload *workload);

#endif
