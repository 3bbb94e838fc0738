/* The NCCL communicator: loads the library, enqueues ops, polls them, and aborts them. */
#include "comm/nccl.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <time.h>

#include "backends/cuda/runtime/context.h"
#include "backends/cuda/runtime/events.h"
#include "backends/transfer.h"
#include "base/heap.h"
#include "base/sizes.h"

/* The first version that has NCCL_LAUNCH_ORDER_IMPLICIT. */
enum { OLDEST_VERSION = 22600 };

typedef struct {
    BS_NCCL_FUNCTIONS(BS_FUNCTION_POINTER)
} nccl_functions;

static nccl_functions nccl; /* constant once loaded */
static atomic_bool loaded;

typedef struct {
    bs_communicator endpoint;
    const bs_gpu *gpu;
    bs_request_queue *request_queue;
    pthread_mutex_t lock; /* guards the next two fields, and every NCCL call that uses them */
    bs_nccl_communicator communicator;
    bool is_aborted;
    bs_cu_stream stream;
    bs_cu_event computed;
    BS_LIST(bs_cu_event) done;   /* by ticket, from `first_ticket` on; reused after `finish` */
    int tickets, first_ticket;   /* the tickets before the first are known to be done */
    bs_buffer *handshake_buffer; /* one float to send, and one to receive */
} nccl_communicator;

static bs_status check(const nccl_communicator *self, const char *call, bs_cu_result result) {
    if (result == BS_ncclSuccess || result == BS_ncclInProgress) return BS_OK;
    const char *hint = result == BS_ncclInvalidUsage
                           ? ". If a GPU is used twice, pass transport=\"host\""
                           : ". NCCL_DEBUG=WARN tells more";
    return bs_fail(BS_DEVICE, "%s failed%s%s: %s (%s)%s", call, self ? " on " : "",
                   self ? self->endpoint.device->name : "", nccl.ncclGetErrorString(result),
                   nccl.ncclGetLastError(NULL), hint);
}

#define NCCL(self, function, ...) check((self), #function, nccl.function(__VA_ARGS__))

/* Callers hold the GIL, so two loads cannot race. */
bs_status bs_nccl_load(const char *path) {
    static const char *const names[] = {BS_NCCL_FUNCTIONS(BS_FUNCTION_NAME)};
    if (loaded) return BS_OK;
    int version = 0;
    BS_TRY(bs_cuda_load_symbols(&nccl, names, BS_COUNT_OF(names), path, "NCCL"));
    BS_TRY(NCCL(NULL, ncclGetVersion, &version));
    if (version < OLDEST_VERSION)
        return bs_fail(BS_DEVICE,
                       "%s is NCCL %d.%d, but 2.26 or later is needed; transport=\"host\" does "
                       "without it",
                       path, version / 10000, version / 100 % 100);
    loaded = true;
    return BS_OK;
}

bs_status bs_nccl_new_id(bs_nccl_id *id) {
    BS_TRY(bs_cuda_refuse_forked_child());
    if (!loaded) return bs_fail(BS_INTERNAL, "NCCL has not been loaded");
    return NCCL(NULL, ncclGetUniqueId, id);
}

/* Takes the communicator's lock, or fails if the communicator has been aborted. */
static bs_status lock_communicator(nccl_communicator *self) {
    pthread_mutex_lock(&self->lock);
    if (!self->is_aborted) return BS_OK;
    pthread_mutex_unlock(&self->lock);
    return bs_fail(BS_DEVICE, "NCCL has been stopped on %s", self->endpoint.device->name);
}

static bs_status unlock_communicator(nccl_communicator *self, bs_status status) {
    pthread_mutex_unlock(&self->lock);
    return status;
}

/* Runs `call` under the lock, so that no abort can happen during it, and yields its status. */
#define UNLESS_ABORTED(self, call)                                                                 \
    (lock_communicator(self) == BS_OK ? unlock_communicator((self), (call)) : BS_DEVICE)

/* A communicator that has not joined its group yet has nothing in progress. */
static bs_status read_state(bs_cu_result *state, const nccl_communicator *self) {
    return self->communicator ? NCCL(self, ncclCommGetAsyncError, self->communicator, state)
                              : BS_OK;
}

/* Waits until NCCL's latest call has taken effect, and `event`, if there is one, is reached. */
static bs_status poll(nccl_communicator *self, bs_worker_group *worker_group, bs_cu_event event) {
    for (long tries = 0;; tries++) {
        bs_cu_result state = BS_ncclSuccess;
        const bs_cu_result reached = event ? bs_driver.cuEventQuery(event) : BS_CUDA_SUCCESS;
        BS_TRY(UNLESS_ABORTED(self, read_state(&state, self)));
        BS_TRY(check(self, "NCCL", state));
        if (state == BS_ncclSuccess && reached != BS_CUDA_ERROR_NOT_READY)
            return bs_cuda_check(self->gpu, "cuEventQuery", reached);
        BS_TRY(bs_request_queue_check(self->request_queue));
        if (worker_group) BS_TRY(bs_worker_group_check(worker_group));
        nanosleep(&(struct timespec){0, 1000 * bs_min(10 + tries, 500)}, NULL);
    }
}

static bs_status enqueue(const nccl_communicator *self, const bs_comm_op *p) {
    bs_nccl_communicator comm = self->communicator;
    bs_cu_stream stream = self->stream;
    const size_t bytes = (size_t)p->bytes, chunk = (size_t)p->chunk, float_bytes = sizeof(float);
    const size_t left = bytes - chunk * (size_t)self->endpoint.member_count;
    char *own = p->data + p->chunk * self->endpoint.member, *rest = p->data + (bytes - left);
    switch (p->kind) {
    case BS_COMM_SEND:
        return NCCL(self, ncclSend, p->data, bytes, BS_ncclUint8, p->peer, comm, stream);
    case BS_COMM_RECEIVE:
        return NCCL(self, ncclRecv, p->data, bytes, BS_ncclUint8, p->peer, comm, stream);
    case BS_COMM_ALL_REDUCE:
        return NCCL(self, ncclAllReduce, p->data, p->data, bytes / float_bytes, BS_ncclFloat32,
                    BS_ncclSum, comm, stream);
    case BS_COMM_REDUCE_SCATTER:
        if (chunk)
            BS_TRY(NCCL(self, ncclReduceScatter, p->data, own, chunk / float_bytes, BS_ncclFloat32,
                        BS_ncclSum, comm, stream));
        if (!left) return BS_OK;
        return NCCL(self, ncclReduce, rest, rest, left / float_bytes, BS_ncclFloat32, BS_ncclSum,
                    p->peer, comm, stream);
    default:
        if (chunk)
            BS_TRY(NCCL(self, ncclAllGather, own, p->data, chunk, BS_ncclUint8, comm, stream));
        if (!left) return BS_OK;
        return NCCL(self, ncclBroadcast, rest, rest, left, BS_ncclUint8, p->peer, comm, stream);
    }
}

/* An open NCCL group must be closed even after an error, or this thread could never call NCCL
 * again. */
static bs_status enqueue_group(const nccl_communicator *self, const bs_comm_op *comm_ops,
                               int count) {
    BS_TRY(check(self, "ncclGroupStart", nccl.ncclGroupStart()));
    bs_error error = {.status = BS_OK};
    for (int i = 0; i < count && error.status == BS_OK; i++)
        bs_error_keep_first(&error, enqueue(self, &comm_ops[i]));
    bs_error_keep_first(&error, check(self, "ncclGroupEnd", nccl.ncclGroupEnd()));
    return bs_error_raise(&error);
}

static bs_cu_stream compute_stream(const nccl_communicator *self) {
    return bs_cuda_context_of(self->endpoint.device->context)->streams[BS_QUEUE_COMPUTE];
}

/* Moves the oldest ticket's event to the end of the list if it has been reached, so that a long
 * step holds events only for the ops that the GPU has still to run. */
static bs_status reuse_oldest_event(nccl_communicator *self) {
    enum { FEW_EVENTS = 64 }; /* not worth a query */
    bs_cu_event *done = self->done.items;
    if (self->done.count < FEW_EVENTS) return BS_OK;
    bs_cu_event oldest = done[0];
    const bs_cu_result reached = bs_driver.cuEventQuery(oldest);
    if (reached == BS_CUDA_ERROR_NOT_READY) return BS_OK;
    BS_TRY(bs_cuda_check(self->gpu, "cuEventQuery", reached));
    memmove((void *)done, (void *)(done + 1), (size_t)(self->done.count - 1) * sizeof *done);
    done[self->done.count - 1] = oldest;
    self->first_ticket++;
    return BS_OK;
}

static bs_status start_on_gpu(nccl_communicator *self, bs_worker_group *worker_group,
                              const bs_comm_op *comm_ops, int count) {
    const int ticket = self->tickets++;
    bs_request_queue_note(self->request_queue, ticket == 0);
    if (ticket - self->first_ticket == self->done.count) BS_TRY(reuse_oldest_event(self));
    if (ticket - self->first_ticket == self->done.count) BS_TRY(BS_APPEND(self->done, NULL));
    bs_cu_event *done = &self->done.items[ticket - self->first_ticket];
    if (!*done) BS_TRY(BS_DRIVER(self->gpu, cuEventCreate, done, BS_CU_EVENT_DISABLE_TIMING));
    BS_TRY(BS_DRIVER(self->gpu, cuEventRecord, self->computed, compute_stream(self)));
    BS_TRY(BS_DRIVER(self->gpu, cuStreamWaitEvent, self->stream, self->computed, 0));
    BS_TRY(UNLESS_ABORTED(self, enqueue_group(self, comm_ops, count)));
    BS_TRY(poll(self, worker_group, NULL));
    return BS_DRIVER(self->gpu, cuEventRecord, *done, self->stream);
}

static bs_status start(int *ticket, bs_communicator *endpoint, bs_worker_group *worker_group,
                       const bs_comm_op *comm_ops, int count) {
    nccl_communicator *self = (nccl_communicator *)endpoint;
    BS_TRY(UNLESS_ABORTED(self, BS_OK));
    BS_TRY(bs_request_queue_check(self->request_queue));
    *ticket = self->tickets;
    return BS_ON_GPU(self->gpu, start_on_gpu(self, worker_group, comm_ops, count));
}

static bs_status await(bs_communicator *endpoint, bs_worker_group *worker_group, int ticket) {
    (void)worker_group;
    const nccl_communicator *self = (nccl_communicator *)endpoint;
    if (ticket < self->first_ticket) return BS_OK;
    return bs_cuda_wait(endpoint->device->context, BS_QUEUE_COMPUTE,
                        (bs_event *)self->done.items[ticket - self->first_ticket]);
}

/* This also polls the compute queue, which may be waiting for another GPU of this process, and that
 * GPU for its own communicators. */
static bs_status finish_on_gpu(nccl_communicator *self, bs_worker_group *worker_group) {
    for (int i = 0; i < self->tickets - self->first_ticket; i++) {
        BS_TRY(poll(self, worker_group, self->done.items[i]));
        bs_request_queue_note(self->request_queue, 0);
    }
    BS_TRY(BS_DRIVER(self->gpu, cuEventRecord, self->computed, compute_stream(self)));
    return poll(self, worker_group, self->computed);
}

static void forget_tickets(nccl_communicator *self) {
    if (self->tickets) bs_request_queue_note(self->request_queue, -1);
    self->tickets = self->first_ticket = 0;
}

static bs_status finish(bs_communicator *endpoint, bs_worker_group *worker_group) {
    nccl_communicator *self = (nccl_communicator *)endpoint;
    if (endpoint->is_cancelled) return BS_OK;
    BS_TRY(BS_ON_GPU(self->gpu, finish_on_gpu(self, worker_group)));
    forget_tickets(self);
    return BS_OK;
}

/* ncclCommAbort blocks even on a non-blocking communicator: it waits for the GPU, where another
 * communicator's work may be stuck. Inside an NCCL group, every communicator is told to stop before
 * the first wait. Idle communicators are closed this way too, because an abort, unlike a finalize,
 * needs nothing from the peers. */
static void abort_communicators(bs_communicator *const *communicators, int count) {
    /* NCCL may change the current GPU. Leaving the context restores it. */
    if (!bs_cuda_enter_quietly(((nccl_communicator *)communicators[0])->gpu)) return;
    bool is_grouped = false;
    for (int i = 0; i < count; i++) {
        nccl_communicator *self = (nccl_communicator *)communicators[i];
        pthread_mutex_lock(&self->lock);
        if (self->communicator && !is_grouped) is_grouped = nccl.ncclGroupStart() == BS_ncclSuccess;
        if (self->communicator) nccl.ncclCommAbort(self->communicator);
        self->communicator = NULL;
        self->is_aborted = true;
    }
    if (is_grouped) nccl.ncclGroupEnd();
    /* Unlock last, so that a thread that finds its communicator aborted may safely wait for the
     * GPU. */
    for (int i = 0; i < count; i++)
        pthread_mutex_unlock(&((nccl_communicator *)communicators[i])->lock);
    bs_cuda_leave_quietly();
}

static void cancel(bs_communicator *endpoint) {
    nccl_communicator *self = (nccl_communicator *)endpoint;
    if (endpoint->is_cancelled) return;
    endpoint->is_cancelled = true;
    abort_communicators(&endpoint, 1);
    if (!self->computed || !bs_cuda_enter_quietly(self->gpu)) return;
    /* This stream still has to drain, but the host must not wait for it until every communicator is
     * cancelled. So the compute stream waits for it instead. */
    if (bs_driver.cuEventRecord(self->computed, self->stream) == BS_CUDA_SUCCESS)
        bs_driver.cuStreamWaitEvent(compute_stream(self), self->computed, 0);
    bs_cuda_leave_quietly();
    forget_tickets(self);
}

static void close_communicator(bs_communicator *endpoint) {
    nccl_communicator *self = (nccl_communicator *)endpoint;
    cancel(endpoint);
    if (bs_cuda_enter_quietly(self->gpu)) {
        if (self->stream) bs_driver.cuStreamSynchronize(self->stream);
        if (self->stream) bs_driver.cuStreamDestroy_v2(self->stream);
        if (self->computed) bs_driver.cuEventDestroy_v2(self->computed);
        for (int i = 0; i < self->done.count; i++)
            if (self->done.items[i]) bs_driver.cuEventDestroy_v2(self->done.items[i]);
        bs_cuda_leave_quietly();
    }
    bs_buffer_release(self->handshake_buffer);
    free((void *)self->done.items);
    free(self);
}

static bs_status create_stream(nccl_communicator *self) {
    BS_TRY(BS_DRIVER(self->gpu, cuStreamCreate, &self->stream, BS_CU_STREAM_NON_BLOCKING));
    return BS_DRIVER(self->gpu, cuEventCreate, &self->computed, BS_CU_EVENT_DISABLE_TIMING);
}

bs_status bs_nccl_open(bs_communicator **endpoint, bs_communicator end,
                       bs_request_queue *request_queue) {
    static const bs_communicator_calls calls = {
        start, await, finish, abort_communicators, cancel, close_communicator};
    if (!loaded || end.device->backend->is_host)
        return bs_fail(BS_INTERNAL, "NCCL is not ready for %s", end.device->name);
    nccl_communicator *self;
    BS_TRY(BS_NEW(self, 1));
    *self = (nccl_communicator){.endpoint = end,
                                .request_queue = request_queue,
                                .gpu = bs_cuda_context_of(end.device->context)->gpu,
                                .lock = PTHREAD_MUTEX_INITIALIZER};
    self->endpoint.calls = &calls;
    *endpoint = &self->endpoint;
    BS_TRY(bs_buffer_create(&self->handshake_buffer, end.device->memory, BS_DEVICE_MEMORY,
                            2 * sizeof(float)));
    BS_TRY(bs_clear((bs_place){end.device, self->handshake_buffer->data},
                    self->handshake_buffer->bytes));
    return BS_ON_GPU(self->gpu, create_stream(self));
}

static bs_status join_on_gpu(nccl_communicator *self, bs_worker_group *worker_group,
                             const bs_nccl_id *id) {
    bs_nccl_config config = BS_NCCL_NONBLOCKING_CONFIG;
    BS_TRY(UNLESS_ABORTED(self,
                          NCCL(self, ncclCommInitRankConfig, &self->communicator,
                               self->endpoint.member_count, *id, self->endpoint.member, &config)));
    return poll(self, worker_group, NULL);
}

bs_status bs_nccl_join(bs_communicator *endpoint, bs_worker_group *worker_group,
                       const bs_nccl_id *id) {
    nccl_communicator *self = (nccl_communicator *)endpoint;
    bs_request_queue_note(self->request_queue, 1);
    const bs_status status = BS_ON_GPU(self->gpu, join_on_gpu(self, worker_group, id));
    bs_request_queue_note(self->request_queue, -1);
    return status;
}

static bs_comm_op handshake_op(const bs_communicator *endpoint, bs_comm_op_kind kind, int peer) {
    bs_buffer *buffer = ((const nccl_communicator *)endpoint)->handshake_buffer;
    float *number = (float *)buffer->data + (kind == BS_COMM_RECEIVE);
    return (bs_comm_op){kind, peer, buffer, (char *)number, sizeof *number, 0};
}

static bs_status shake_hands(bs_communicator *endpoint, bs_worker_group *worker_group,
                             const bs_comm_op *comm_ops, int count) {
    int ticket;
    BS_TRY(start(&ticket, endpoint, worker_group, comm_ops, count));
    return finish(endpoint, worker_group);
}

bs_status bs_nccl_connect_collectives(bs_communicator *endpoint, bs_worker_group *worker_group) {
    const bs_comm_op sum = handshake_op(endpoint, BS_COMM_ALL_REDUCE, 0);
    return shake_hands(endpoint, worker_group, &sum, 1);
}

bs_status bs_nccl_connect_peer(bs_communicator *endpoint, bs_worker_group *worker_group, int peer,
                               bool sends, bool receives) {
    const bs_comm_op both[] = {handshake_op(endpoint, BS_COMM_SEND, peer),
                               handshake_op(endpoint, BS_COMM_RECEIVE, peer)};
    return sends || receives ? shake_hands(endpoint, worker_group, both + !sends, sends + receives)
                             : BS_OK;
}

/* A connection has up to 32 channels, each of which takes 2 MiB at the sender and 10 MiB at the
 * receiver. The rings and trees, which NCCL connects as it starts, join a member to its two
 * neighbours in both directions. */
int64_t bs_nccl_estimate_bytes(int member_count, int sends, int receives) {
    enum { CHANNELS = 32, SENDER_BYTES = 2 << 20, RECEIVER_BYTES = 10 << 20 };
    const int64_t neighbours = bs_min(member_count - 1, 2);
    return CHANNELS *
           ((neighbours + sends) * SENDER_BYTES + (neighbours + receives) * RECEIVER_BYTES);
}
