/* Where the devices' threads leave work for MPI.
 *
 * MPI is reached through mpi4py, and no worker may touch Python. So one Python thread, the courier,
 * takes jobs from here, keeps them moving while the devices compute, and watches the time. Any
 * thread may call these functions. */
#ifndef BS_COMM_POST_H
#define BS_COMM_POST_H

#include "comm/wire.h"

typedef struct bs_post bs_post;

/* In host memory. A `peer` is a rank, and `tag` tells apart the pairs of devices in two ranks. */
typedef struct {
    bs_parcel parcel;
    int tag;
} bs_letter;

/* It belongs to whoever submits it, who may free it only once it is done. */
typedef struct bs_post_job {
    int channel; /* the courier's number for a communicator */
    bs_letter *letters;
    int count;
    _Atomic bool done;
    struct bs_post_job *next;
} bs_post_job;

bs_status bs_post_create(bs_post **post);

/* NULL is allowed. */
void bs_post_free(bs_post *post);

bs_status bs_post_submit(bs_post *post, bs_post_job *job);

/* Fails if the post, or the crew if there is one, is stopped first. */
bs_status bs_post_await(bs_post *post, bs_crew *crew, const bs_post_job *job);

/* Tells of NCCL's work, which the courier only times: `change` is 1 when a wire becomes busy, -1
 * when it is idle again, and 0 when it has got further. The post may be NULL. */
void bs_post_note(bs_post *post, int change);

/* Fails every wait, now and later. The first reason stays. The post may be NULL here too. */
void bs_post_stop(bs_post *post, const char *reason);
bs_status bs_post_check(bs_post *post);

/* The courier's side. */

typedef struct {
    bs_post_job *jobs; /* the new ones, in order */
    int waiters;       /* threads that are held up by a job */
    int busy_wires;
    double noted_at; /* the time of the latest note */
} bs_post_news;

/* Waits so long for a new job, a new waiter, or a wire to become busy. */
bs_post_news bs_post_take(bs_post *post, double seconds);

void bs_post_complete(bs_post *post, bs_post_job *job);

#endif
