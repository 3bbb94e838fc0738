/* Wires that NCCL carries, between cards. Each has a communicator and a stream of its own.
 *
 * NCCL has no time-out, and work whose peer has gone never ends. So the communicators do not block,
 * and every wait is a poll that the crew or the post can stop. */
#ifndef BS_COMM_NCCL_H
#define BS_COMM_NCCL_H

#include "backends/cuda/abi.h"
#include "comm/post.h"

/* Loads the library, once, and refuses one that cannot order two communicators on a card. */
bs_status bs_nccl_load(const char *path);

/* What the members of one new group must all be given. */
bs_status bs_nccl_new_id(bs_nccl_id *id);

/* Returns once every member has called it, each on a thread of its own. `end` has the wire's device
 * and members. The post may be NULL. Close `*wire` even after a failure, if it has been set. */
bs_status bs_nccl_open(bs_wire **wire, bs_wire end, bs_post *post, bs_crew *crew,
                       const bs_nccl_id *id);

/* NCCL connects at first use, and allocates as it does so, which can deadlock in the middle of a
 * step. This has every member exchange a number with each of the others, or with `sums` add one. */
bs_status bs_nccl_greet(bs_wire *wire, bs_crew *crew, bool sums);

#endif
