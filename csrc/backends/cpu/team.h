/* The threads of one CPU device. The device's worker leads; the others follow it through each op.
 *
 * Between ops a follower spins for a moment, because the next op is usually microseconds away, and
 * then sleeps: an idle device uses no CPU. */
#ifndef BS_BACKENDS_CPU_TEAM_H
#define BS_BACKENDS_CPU_TEAM_H

#include "base/status.h"

typedef struct bs_team bs_team;

/* Pins the calling thread, the leader, to cores[0], and starts a follower on each other core. */
bs_status bs_team_start(bs_team **team, const int *cores, int count);

/* From the leader: calls `body` on every thread, and returns when all have finished. */
void bs_team_run(bs_team *team, void (*body)(void *context, int thread), void *context);

/* From the leader. NULL is allowed. */
void bs_team_stop(bs_team *team);

/* Confines the calling thread to some cores. Where that is forbidden, it runs unpinned. */
void bs_pin_thread(const int *cores, int count);

#endif
