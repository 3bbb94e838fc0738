#include "comm/post.h"

#include <math.h>

#include "base/clock.h"
#include "base/heap.h"

static const double CREW_POLL_SECONDS = 0.02;

struct bs_post {
    pthread_mutex_t lock;
    pthread_cond_t for_courier, for_waiters;
    bs_post_news news;
    bs_post_job *last;
    bool has_news;
    bs_error stopped;
};

bs_status bs_post_create(bs_post **post) {
    BS_TRY(BS_NEW(*post, 1));
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_mutex_init(&(*post)->lock, NULL);
    pthread_cond_init(&(*post)->for_courier, &monotonic);
    pthread_cond_init(&(*post)->for_waiters, &monotonic);
    pthread_condattr_destroy(&monotonic);
    return BS_OK;
}

void bs_post_free(bs_post *post) {
    free(post);
}

static void wait_for(bs_post *post, pthread_cond_t *condition, double seconds) {
    double whole;
    const double fraction = modf(bs_clock_seconds() + seconds, &whole);
    pthread_cond_timedwait(condition, &post->lock,
                           &(struct timespec){(time_t)whole, (long)(fraction * 1e9)});
}

static void wake_courier(bs_post *post) {
    post->has_news = true;
    pthread_cond_signal(&post->for_courier);
}

bs_status bs_post_submit(bs_post *post, bs_post_job *job) {
    pthread_mutex_lock(&post->lock);
    const bs_status status = bs_error_raise(&post->stopped);
    if (status == BS_OK) {
        *(post->last ? &post->last->next : &post->news.jobs) = job;
        post->last = job;
        wake_courier(post);
    }
    pthread_mutex_unlock(&post->lock);
    return status;
}

bs_status bs_post_await(bs_post *post, bs_crew *crew, const bs_post_job *job) {
    if (job->done) return BS_OK;
    bs_status status = BS_OK;
    pthread_mutex_lock(&post->lock);
    post->news.waiters++;
    wake_courier(post);
    while (!job->done && status == BS_OK) {
        status = bs_error_raise(&post->stopped);
        if (status == BS_OK && crew) status = bs_crew_check(crew);
        if (status == BS_OK) wait_for(post, &post->for_waiters, CREW_POLL_SECONDS);
    }
    post->news.waiters--;
    pthread_mutex_unlock(&post->lock);
    return status;
}

void bs_post_note(bs_post *post, int change) {
    if (!post) return;
    pthread_mutex_lock(&post->lock);
    post->news.busy_wires += change;
    post->news.noted_at = bs_clock_seconds();
    if (change > 0) wake_courier(post);
    pthread_mutex_unlock(&post->lock);
}

void bs_post_stop(bs_post *post, const char *reason) {
    if (!post) return;
    pthread_mutex_lock(&post->lock);
    bs_error_keep_first(&post->stopped, bs_fail(BS_DEVICE, "%s", reason));
    pthread_cond_broadcast(&post->for_waiters);
    wake_courier(post);
    pthread_mutex_unlock(&post->lock);
}

bs_status bs_post_check(bs_post *post) {
    if (!post) return BS_OK;
    pthread_mutex_lock(&post->lock);
    const bs_status status = bs_error_raise(&post->stopped);
    pthread_mutex_unlock(&post->lock);
    return status;
}

bs_post_news bs_post_take(bs_post *post, double seconds) {
    pthread_mutex_lock(&post->lock);
    if (!post->has_news && seconds > 0) wait_for(post, &post->for_courier, seconds);
    const bs_post_news news = post->news;
    post->news.jobs = post->last = NULL;
    post->has_news = false;
    pthread_mutex_unlock(&post->lock);
    return news;
}

void bs_post_complete(bs_post *post, bs_post_job *job) {
    pthread_mutex_lock(&post->lock);
    job->done = true;
    pthread_cond_broadcast(&post->for_waiters);
    pthread_mutex_unlock(&post->lock);
}
