/* Tests everything in the core that threads share. `make sanitize-threads` runs this under
 * ThreadSanitizer, which detects a missing lock. Without it, only the results are checked. */
#include <unistd.h>

#include "backends/cpu/thread_pool.h"
#include "generate/decoder.h"
#include "tiny_model.h"

enum { WORKERS = 4, ROUNDS = 50 };

/* Runs `body` on two threads at once. */
static void run_twice(void *(*body)(void *), void *first, void *second) {
    pthread_t other;
    REQUIRE(bs_thread_start(&other, body, second) == BS_OK);
    body(first);
    pthread_join(other, NULL);
}

/* Each task waits for the previous task, and then adds to the shared sum. */
typedef struct {
    bs_worker *workers[WORKERS];
    bool done[WORKERS];
    int sum;
    int failing; /* the task that fails in place of signalling, or -1 */
} relay;

static bs_status pass_on(bs_worker_group *worker_group, void *context, int index) {
    relay *race = context;
    if (index > 0) BS_TRY(bs_worker_group_await(worker_group, &race->done[index - 1]));
    if (index == race->failing) return bs_fail(BS_DEVICE, "dropped by %d", index);
    race->sum += index;
    bs_worker_group_signal(worker_group, &race->done[index]);
    return BS_OK;
}

static void *run_relays(void *context) {
    relay *race = context;
    for (int round = 0; round < ROUNDS; round++) {
        memset(race->done, 0, sizeof race->done);
        race->sum = 0;
        race->failing = round % (WORKERS + 1) - 1;
        const bs_status status = bs_worker_group_run(race->workers, WORKERS, pass_on, race, NULL);
        if (race->failing < 0)
            CHECK(status == BS_OK && race->sum == WORKERS * (WORKERS - 1) / 2);
        else
            CHECK(status == BS_DEVICE && strstr(bs_message(), "dropped"));
    }
    return NULL;
}

static void worker_groups_share_workers_in_any_order_and_the_first_error_wakes_all(void) {
    bs_worker workers[WORKERS];
    relay up, down;
    for (int i = 0; i < WORKERS; i++) {
        REQUIRE(bs_worker_start(&workers[i]) == BS_OK);
        up.workers[i] = down.workers[WORKERS - 1 - i] = &workers[i];
    }
    run_twice(run_relays, &up, &down);
    for (int i = 0; i < WORKERS; i++) bs_worker_stop(&workers[i]);
}

typedef struct {
    int before[WORKERS], after[WORKERS];
    int slow; /* the thread, if any, that is slow enough for the others to fall asleep */
} ring;

static void take_neighbours(void *context, int thread) {
    ring *values = context;
    if (thread == values->slow) usleep(1000);
    values->after[thread] = values->before[(thread + 1) % WORKERS] + 1;
}

static void *drive_a_pool(void *unused) {
    static const int cores[WORKERS] = {0, 1, 0, 1};
    bs_thread_pool *pool;
    if (!CHECK(bs_thread_pool_start(&pool, cores, WORKERS) == BS_OK)) return unused;
    ring values = {0};
    for (int round = 0; round < ROUNDS; round++) {
        values.slow = round % (2 * WORKERS);
        bs_thread_pool_run(pool, take_neighbours, &values);
        memcpy(values.before, values.after, sizeof values.before);
    }
    bs_thread_pool_stop(pool);
    for (int i = 0; i < WORKERS; i++) CHECK(values.before[i] == ROUNDS);
    return unused;
}

static void a_thread_pool_sees_the_last_round_whether_it_spun_or_slept(void) {
    run_twice(drive_a_pool, NULL, NULL);
}

typedef struct {
    bs_device *device;
    bs_buffer *shared; /* one reference, which the thread releases */
    int index;
} borrower;

static void *borrow_and_allocate(void *context) {
    const borrower *self = context;
    for (int round = 0; round < ROUNDS; round++) {
        bs_buffer *own = NULL, *adopted = NULL;
        CHECK(bs_device_allocate(&own, self->device, 64, "a test") == BS_OK);
        CHECK(bs_device_adopt(&adopted, self->device, self->shared, "a test") == BS_OK);
        ((int *)self->shared->data)[self->index] = round;
        bs_device_release(self->device, &adopted);
        bs_device_release(self->device, &own);
    }
    bs_buffer_release(self->shared);
    return NULL;
}

static void threads_share_a_buffer_and_a_devices_memory_count(void) {
    tiny_model model = {0};
    bs_buffer *shared;
    set_up(-1);
    if (CHECK(open_model(&model, 1) == BS_OK &&
              bs_buffer_create(&shared, model.devices[0]->memory, BS_DEVICE_MEMORY, 64) == BS_OK))
        run_twice(borrow_and_allocate, &(borrower){model.devices[0], shared, 0},
                  &(borrower){model.devices[0], bs_buffer_retain(shared), 1});
    close_model(&model);
}

static void *train_on_all_devices(void *losses) {
    CHECK(train(losses, DEVICES) == BS_OK);
    return NULL;
}

static void two_models_train_and_generate_at_once(void) {
    double first[STEPS + 1] = {0}, second[STEPS + 1] = {0};
    set_up(-1);
    run_twice(train_on_all_devices, first, second);
    for (int step = 0; step <= STEPS; step++) CHECK(first[step] > 0 && first[step] == second[step]);
}

enum { PROMPTS = 7 };

static bool keep_length(void *context, int64_t index, const int64_t *tokens, const int *lengths) {
    (void)tokens;
    ((int32_t *)context)[index] = *lengths;
    return true;
}

/* Rows move between the decoders' threads, and all the threads' steps add to the same traces. */
enum { MANY_ROWS = 16 };

static void run_many_rows(float *losses, bs_placed_model *placed, bs_step_options options) {
    int64_t ids[MANY_ROWS * LENGTH];
    for (int i = 0; i < MANY_ROWS * LENGTH; i++) ids[i] = i * 7 % VOCAB_SIZE;
    const bs_padded_batch batch = {
        .rows = MANY_ROWS, .length = {LENGTH, LENGTH}, .ids = {ids, ids}, .labels = ids};
    bs_buffer *buffers[MOST_WEIGHTS] = {0};
    options.request.results[BS_RESULT_LOSSES] = true;
    options.micro_batches = MANY_ROWS;
    CHECK(bs_step_run(&(bs_step_results){losses, buffers}, placed, &batch, &options) == BS_OK);
}

static void workers_take_turns_with_the_places_of_their_rings(void) {
    tiny_model one = {0}, three = {0};
    if (CHECK(open_model(&one, 1) == BS_OK && open_model(&three, DEVICES) == BS_OK)) {
        for (int kind = -1; kind < BS_SCHEDULE_KIND_COUNT; kind++) {
            const bs_step_options options = {.request.backward = kind >= 0,
                                             .schedule =
                                                 kind < 0 ? BS_1F1B : (bs_schedule_kind)kind};
            float expected[MANY_ROWS * LENGTH] = {0}, found[MANY_ROWS * LENGTH] = {0};
            run_many_rows(expected, one.placed, options);
            run_many_rows(found, three.placed, options);
            for (int i = 0; i < MANY_ROWS * LENGTH; i++)
                CHECK(found[i] == expected[i] && found[i] > 0);
        }
    }
    close_model(&one);
    close_model(&three);
}

static void decoders_exchange_rows_and_pages_between_rounds(void) {
    static const int64_t ids[] = {1, 2, 3, 4, 5, 6, 7, 8, 9}, starts[] = {0, 1, 3, 4, 5, 7, 8, 9};
    static const int32_t most_steps[PROMPTS] = {40, 2, 20, 1, 5, 18, 3}, none[PROMPTS] = {0};
    int32_t lengths[PROMPTS] = {0};
    const bs_ragged_prompts prompts = {.count = PROMPTS,
                                       .ids = ids,
                                       .starts = starts,
                                       .fewest_steps = none,
                                       .most_steps = most_steps,
                                       .bounds.rows = 4,
                                       .on_result = keep_length,
                                       .context = lengths};
    bs_trace traces[DEVICES] = {0};
    const bs_generation options = {.beams = 2,
                                   .returned = 1,
                                   .repetition_penalty = 1.1,
                                   .forced_first = -1,
                                   .forced_last = -1,
                                   .traces = traces};
    tiny_model model = {0};
    set_up(-1);
    CHECK(open_model(&model, DEVICES) == BS_OK &&
          bs_generate_batch(model.placed, &prompts, &options) == BS_OK);
    CHECK(memcmp(lengths, most_steps, sizeof lengths) == 0);
    for (int i = 0; i < DEVICES; i++) bs_trace_free(&traces[i]);
    close_model(&model);
}

static atomic_int ops_left; /* before one fails */
static bool ops_are_slow;

/* The count is relaxed, or it would order the threads and so hide their races. */
static bs_status run_op_or_not(bs_device_context *context, const bs_launch *launch) {
    if (ops_are_slow) usleep(10 * 1000);
    if (atomic_fetch_sub_explicit(&ops_left, 1, memory_order_relaxed) == 0)
        return bs_fail(BS_DEVICE, "injected");
    return run_op(context, launch);
}

static bool yes(void *unused) {
    (void)unused;
    return true;
}

/* Stops a step and a generation by failing the op after `ops` ops, or with -1 by an interrupt. */
static void check_stops(bs_placed_model *placed, int ops) {
    ops_are_slow = ops < 0;
    const bs_interrupt *interrupt = ops_are_slow ? &(bs_interrupt){.requested = yes} : NULL;
    const bs_status expected = ops_are_slow ? BS_INTERRUPTED : BS_DEVICE;
    double loss;
    ops_left = ops;
    CHECK(take_step(&loss, placed, true, NULL, interrupt) == expected);
    ops_left = ops;
    CHECK(generate(placed, 3, interrupt) == expected);
    ops_are_slow = false;
    ops_left = -1;
    bs_gradients_clear(placed);
}

static void errors_and_interrupts_stop_steps_and_generation_on_every_thread(void) {
    tiny_model model = {0};
    double before = 0, after = 1;
    set_up(-1);
    backend.run = run_op_or_not;
    ops_left = -1;
    if (CHECK(open_model(&model, DEVICES) == BS_OK &&
              take_step(&before, model.placed, true, NULL, NULL) == BS_OK)) {
        int groups;
        CHECK(bs_decoder_prepare(&groups, model.placed, false) == BS_OK && groups > 1);
        for (int ops = -1; ops < 170; ops += 19) check_stops(model.placed, ops);
        CHECK(take_step(&after, model.placed, true, NULL, NULL) == BS_OK && after == before);
    }
    close_model(&model);
}

RUN_TESTS("threads", worker_groups_share_workers_in_any_order_and_the_first_error_wakes_all,
          a_thread_pool_sees_the_last_round_whether_it_spun_or_slept,
          threads_share_a_buffer_and_a_devices_memory_count, two_models_train_and_generate_at_once,
          workers_take_turns_with_the_places_of_their_rings,
          decoders_exchange_rows_and_pages_between_rounds,
          errors_and_interrupts_stop_steps_and_generation_on_every_thread)
