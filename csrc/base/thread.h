/* Threads: a worker with a queue of jobs, and how any thread of ours is started. */
#ifndef BS_BASE_THREAD_H
#define BS_BASE_THREAD_H

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/status.h"

/* Starts a thread with signals blocked, so that Ctrl-C reaches the interpreter's main thread. */
bs_status bs_thread_start(pthread_t *thread, void *(*body)(void *), void *argument);

/* Calls `body` on parts of [0, count), with a short-lived thread for each core that the calling
 * thread may use, and waits. A part has at least `least` items. It cannot fail: the caller runs the
 * parts for which no thread starts. */
void bs_in_parallel(void (*body)(void *context, int64_t first, int64_t end), void *context,
                    int64_t count, int64_t least);

/* A job belongs to whoever submits it, and must live until its `run` has been called. */
typedef struct bs_job {
    void (*run)(struct bs_job *job);
    struct bs_job *next;
} bs_job;

/* Runs jobs in the order they were submitted, and sleeps while it has none. */
typedef struct {
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    bs_job *first, *last;
    bool stopping;
} bs_worker;

bs_status bs_worker_start(bs_worker *worker);

/* Any thread may submit. */
void bs_worker_submit(bs_worker *worker, bs_job *job);

/* Lets the queued jobs finish, and ends the thread. */
void bs_worker_stop(bs_worker *worker);

#endif
