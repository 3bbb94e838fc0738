#include "base/crew.h"

#include <stdatomic.h>
#include <time.h>

enum { POLL_NANOSECONDS = 50 * 1000 * 1000, NANOSECONDS = 1000 * 1000 * 1000 };

/* Longer than any op. A device that has hung must not keep the process from ending. */
enum { ENDING_MILLISECONDS = 30 * 1000 };

static pthread_mutex_t submitting = PTHREAD_MUTEX_INITIALIZER;

static atomic_int crews_at_work;
static atomic_bool ending;

static void before_fork(void) {
    pthread_mutex_lock(&submitting);
}

static void after_fork(void) {
    pthread_mutex_unlock(&submitting);
}

static void after_fork_in_child(void) {
    atomic_store(&crews_at_work, 0);
    after_fork();
}

/* Otherwise a child could inherit the lock from a thread that it does not have. */
__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

struct bs_crew {
    pthread_mutex_t lock;
    pthread_cond_t changed;  /* a flag was set, or the crew was stopped */
    pthread_cond_t finished; /* the last task ended */
    atomic_bool stopped;
    int running;
    bs_error error;
    bs_task task;
    void *context;
};

typedef struct {
    bs_job job; /* first, so that the job's address is the member's */
    bs_crew *crew;
    int index;
} crew_member;

static void stop_locked(bs_crew *crew, bs_status status) {
    bs_error_keep_first(&crew->error, status);
    atomic_store(&crew->stopped, true);
    pthread_cond_broadcast(&crew->changed);
}

static bool is_stopped(void *crew) {
    return atomic_load(&((bs_crew *)crew)->stopped);
}

static void run_member(bs_job *job) {
    const crew_member *member = (const crew_member *)job;
    bs_crew *crew = member->crew;
    const bs_interrupt stop = {is_stopped, crew};
    bs_interrupt_watch(&stop);
    const bs_status status = crew->task(crew, crew->context, member->index);
    bs_interrupt_watch(NULL);
    pthread_mutex_lock(&crew->lock);
    if (status != BS_OK) stop_locked(crew, status);
    if (--crew->running == 0) pthread_cond_signal(&crew->finished);
    pthread_mutex_unlock(&crew->lock);
}

static void wait_a_little(bs_crew *crew) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += POLL_NANOSECONDS;
    until.tv_sec += until.tv_nsec / NANOSECONDS;
    until.tv_nsec %= NANOSECONDS;
    pthread_cond_timedwait(&crew->finished, &crew->lock, &until);
}

static bs_status refuse_while_ending(void) {
    return atomic_load(&ending) ? bs_fail(BS_INTERRUPTED, "the process is ending") : BS_OK;
}

static bs_status run_crew(bs_worker *const *workers, int count, bs_task task, void *context,
                          const bs_interrupt *interrupt) {
    bs_crew crew = {.lock = PTHREAD_MUTEX_INITIALIZER,
                    .changed = PTHREAD_COND_INITIALIZER,
                    .finished = PTHREAD_COND_INITIALIZER,
                    .running = count,
                    .task = task,
                    .context = context};
    crew_member members[BS_MAX_DEVICES];
    /* Crews that share workers must reach them all in one order, or each could wait for the other.
     */
    pthread_mutex_lock(&submitting);
    for (int i = 0; i < count; i++) {
        members[i] = (crew_member){.job.run = run_member, .crew = &crew, .index = i};
        bs_worker_submit(workers[i], &members[i].job);
    }
    pthread_mutex_unlock(&submitting);

    pthread_mutex_lock(&crew.lock);
    while (crew.running > 0) {
        wait_a_little(&crew);
        if (refuse_while_ending() != BS_OK) stop_locked(&crew, BS_INTERRUPTED);
        if (crew.running == 0 || !interrupt || atomic_load(&crew.stopped)) continue;
        pthread_mutex_unlock(&crew.lock);
        const bool requested = interrupt->requested(interrupt->context);
        pthread_mutex_lock(&crew.lock);
        if (requested) stop_locked(&crew, bs_fail(BS_INTERRUPTED, "interrupted"));
    }
    pthread_mutex_unlock(&crew.lock);
    return bs_error_raise(&crew.error);
}

/* Counted first and refused second: bs_crews_end does the reverse, so one sees the other. */
bs_status bs_crew_run(bs_worker *const *workers, int count, bs_task task, void *context,
                      const bs_interrupt *interrupt) {
    atomic_fetch_add(&crews_at_work, 1);
    bs_status status = refuse_while_ending();
    if (status == BS_OK) status = run_crew(workers, count, task, context, interrupt);
    atomic_fetch_sub(&crews_at_work, 1);
    return status;
}

void bs_crews_end(void) {
    atomic_store(&ending, true);
    for (int waited = 0; waited < ENDING_MILLISECONDS && atomic_load(&crews_at_work) > 0; waited++)
        nanosleep(&(struct timespec){.tv_nsec = NANOSECONDS / 1000}, NULL);
}

bs_status bs_crew_check(bs_crew *crew) {
    return atomic_load(&crew->stopped) ? bs_fail(BS_INTERRUPTED, "stopped") : BS_OK;
}

void bs_crew_stop(bs_crew *crew, bs_status status) {
    pthread_mutex_lock(&crew->lock);
    stop_locked(crew, status);
    pthread_mutex_unlock(&crew->lock);
}

void bs_crew_signal(bs_crew *crew, bool *flag) {
    pthread_mutex_lock(&crew->lock);
    *flag = true;
    pthread_cond_broadcast(&crew->changed);
    pthread_mutex_unlock(&crew->lock);
}

bs_status bs_crew_await(bs_crew *crew, const bool *flag) {
    pthread_mutex_lock(&crew->lock);
    while (!*flag && !atomic_load(&crew->stopped)) pthread_cond_wait(&crew->changed, &crew->lock);
    pthread_mutex_unlock(&crew->lock);
    return bs_crew_check(crew);
}
