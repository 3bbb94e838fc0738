/* Starts threads with a large stack and blocked signals, and runs a worker's job loop. */
#include "base/thread.h"

#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>

#include "base/sizes.h"

/* This is the usual default. Under `ulimit -s unlimited` the default is only 2 MiB, which NVRTC can
 * overrun. */
enum { LEAST_STACK_BYTES = 8 << 20 };

static int create(pthread_t *thread, void *(*body)(void *), void *argument) {
    pthread_attr_t attributes;
    size_t bytes = 0;
    int error = pthread_attr_init(&attributes);
    if (error) return error;
    pthread_attr_getstacksize(&attributes, &bytes);
    if (bytes < LEAST_STACK_BYTES) pthread_attr_setstacksize(&attributes, LEAST_STACK_BYTES);
    error = pthread_create(thread, &attributes, body, argument);
    pthread_attr_destroy(&attributes);
    return error;
}

bs_status bs_thread_start(pthread_t *thread, void *(*body)(void *), void *argument) {
    sigset_t blocked, before;
    sigfillset(&blocked);
    /* Fault signals stay unblocked, or a fault would kill the process before faulthandler could
     * report it. */
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGILL);
    sigdelset(&blocked, SIGFPE);
    sigdelset(&blocked, SIGTRAP);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    const int error = create(thread, body, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error ? bs_fail(BS_DEVICE, "could not start a thread: %s", strerror(error)) : BS_OK;
}

typedef struct {
    void (*body)(void *context, int64_t first, int64_t end);
    void *context;
    int64_t first, end;
    pthread_t thread;
    bool has_thread;
} loop_part;

static void *run_part(void *argument) {
    const loop_part *part = argument;
    part->body(part->context, part->first, part->end);
    return NULL;
}

void bs_in_parallel(void (*body)(void *context, int64_t first, int64_t end), void *context,
                    int64_t count, int64_t least) {
    enum { MOST_THREADS = 128 };
    cpu_set_t allowed;
    const int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
    const int64_t threads = bs_max(1, bs_min(bs_min(cores, MOST_THREADS), count / least));
    loop_part parts[MOST_THREADS];
    for (int64_t i = 0; i < threads; i++) {
        parts[i] =
            (loop_part){body, context, count * i / threads, .end = count * (i + 1) / threads};
        parts[i].has_thread =
            i > 0 && bs_thread_start(&parts[i].thread, run_part, &parts[i]) == BS_OK;
    }
    for (int64_t i = 0; i < threads; i++) {
        if (parts[i].has_thread)
            pthread_join(parts[i].thread, NULL);
        else
            run_part(&parts[i]);
    }
}

static void *work(void *argument) {
    bs_worker *worker = argument;
    for (;;) {
        pthread_mutex_lock(&worker->lock);
        while (!worker->first && !worker->stopping) pthread_cond_wait(&worker->wake, &worker->lock);
        bs_job *job = worker->first;
        if (job) worker->first = job->next;
        pthread_mutex_unlock(&worker->lock);
        if (!job) return NULL;
        (void)bs_message(); /* allocates its storage; see bs_worker_start */
        job->run(job);
    }
}

/* glibc allocates a thread's error message at its first use, and ends the process if it cannot. So
 * the stack must leave some address space over, and the worker uses it before its first job. */
bs_status bs_worker_start(bs_worker *worker) {
    enum { SPARE_BYTES = 1 << 20 };
    *worker = (bs_worker){.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
    void *spare =
        mmap(NULL, SPARE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (spare == MAP_FAILED)
        return bs_fail(BS_OUT_OF_MEMORY, "the host has no memory left for another thread");
    const bs_status status = bs_thread_start(&worker->thread, work, worker);
    munmap(spare, SPARE_BYTES);
    return status;
}

void bs_worker_submit(bs_worker *worker, bs_job *job) {
    job->next = NULL;
    pthread_mutex_lock(&worker->lock);
    if (worker->first)
        worker->last->next = job;
    else
        worker->first = job;
    worker->last = job;
    pthread_cond_signal(&worker->wake);
    pthread_mutex_unlock(&worker->lock);
}

void bs_worker_stop(bs_worker *worker) {
    pthread_mutex_lock(&worker->lock);
    worker->stopping = true;
    pthread_cond_signal(&worker->wake);
    pthread_mutex_unlock(&worker->lock);
    pthread_join(worker->thread, NULL);
}
