/* Stream-ordered copies between GPUs. A staged copy goes in pieces through two pinned buffers, so
 * that one piece leaves the source while the piece before it enters the destination. */
#include "backends/cuda/runtime/link.h"

#include "backends/cuda/runtime/memory.h"
#include "base/heap.h"
#include "base/sizes.h"

enum { PIECE_BYTES = 4 << 20, STAGING_BYTES = 2 * PIECE_BYTES };

/* A stream, and an event of the same GPU with which other streams can wait for it. */
typedef struct {
    const bs_gpu *gpu;
    bs_cu_stream stream;
    bs_cu_event fence;
} lane;

struct bs_cuda_link {
    pthread_mutex_t lock; /* held while a copy is being queued */
    lane sending, receiving;
    char *staging;          /* NULL if copies are direct */
    bs_cu_event emptied[2]; /* the receiving stream has read that buffer */
};

#define ON_GPU(gpu, ...) BS_ON_GPU(gpu, BS_DRIVER(gpu, __VA_ARGS__))

static bs_status create_event(bs_cu_event *event, const bs_gpu *gpu) {
    return ON_GPU(gpu, cuEventCreate, event, BS_CU_EVENT_DISABLE_TIMING);
}

static void destroy_event(const bs_gpu *gpu, bs_cu_event event) {
    if (!event || !bs_cuda_enter_quietly(gpu)) return;
    bs_driver.cuEventDestroy_v2(event);
    bs_cuda_leave_quietly();
}

static bs_status record(lane in, bs_cu_event event) {
    return ON_GPU(in.gpu, cuEventRecord, event, in.stream);
}

static bs_status wait_for(lane in, bs_cu_event event) {
    return ON_GPU(in.gpu, cuStreamWaitEvent, in.stream, event, 0);
}

/* Holds up later work in `then` until the work now in `first` is done. */
static bs_status order(lane first, lane then) {
    BS_TRY(record(first, first.fence));
    return wait_for(then, first.fence);
}

static void drain(lane in) {
    if (!bs_cuda_enter_quietly(in.gpu)) return;
    bs_driver.cuStreamSynchronize(in.stream);
    bs_cuda_leave_quietly();
}

static bs_status open_lane(lane *opened, int ordinal, bs_cu_stream stream) {
    opened->stream = stream;
    BS_TRY(bs_cuda_gpu(&opened->gpu, ordinal));
    return create_event(&opened->fence, opened->gpu);
}

static bs_status complete_link(bs_cuda_link *link, const bs_cuda_link_options *options) {
    BS_TRY(open_lane(&link->sending, options->from, options->sending));
    BS_TRY(open_lane(&link->receiving, options->to, options->receiving));
    if (options->direct) return BS_OK;
    for (int i = 0; i < 2; i++) BS_TRY(create_event(&link->emptied[i], link->receiving.gpu));
    return bs_cuda_allocate((void **)&link->staging, options->to, BS_STAGING_MEMORY, STAGING_BYTES);
}

bs_status bs_cuda_link_open(bs_cuda_link **link, const bs_cuda_link_options *options) {
    bs_cuda_link *made;
    BS_TRY(BS_NEW(made, 1));
    made->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    const bs_status status = complete_link(made, options);
    if (status == BS_OK)
        *link = made;
    else
        bs_cuda_link_close(made);
    return status;
}

void bs_cuda_link_close(bs_cuda_link *link) {
    if (!link) return;
    const bs_gpu *to = link->receiving.gpu;
    if (link->staging) {
        drain(link->receiving);
        bs_cuda_release(link->staging, to->ordinal, BS_STAGING_MEMORY, STAGING_BYTES);
    }
    for (int i = 0; i < 2; i++) destroy_event(to, link->emptied[i]);
    destroy_event(to, link->receiving.fence);
    destroy_event(link->sending.gpu, link->sending.fence);
    pthread_mutex_destroy(&link->lock);
    free(link);
}

static bs_status send_direct(const bs_cuda_link *link, const bs_cuda_link_copy *copy) {
    const lane out = link->sending, in = link->receiving;
    BS_TRY(order(in, out));
    BS_TRY(ON_GPU(out.gpu, cuMemcpyPeerAsync, bs_cuda_address(copy->to), in.gpu->context,
                  bs_cuda_address(copy->from), out.gpu->context, (size_t)copy->bytes, out.stream));
    return order(out, in);
}

static bs_status send_staged(const bs_cuda_link *link, const bs_cuda_link_copy *copy) {
    const lane out = link->sending, in = link->receiving;
    for (int64_t done = 0, i = 0; done < copy->bytes; done += PIECE_BYTES, i = 1 - i) {
        const size_t bytes = (size_t)bs_min(PIECE_BYTES, copy->bytes - done);
        char *buffer = link->staging + i * PIECE_BYTES;
        BS_TRY(wait_for(out, link->emptied[i]));
        BS_TRY(ON_GPU(out.gpu, cuMemcpyDtoHAsync_v2, buffer, bs_cuda_address(copy->from) + done,
                      bytes, out.stream));
        BS_TRY(order(out, in));
        BS_TRY(ON_GPU(in.gpu, cuMemcpyHtoDAsync_v2, bs_cuda_address(copy->to) + done, buffer, bytes,
                      in.stream));
        BS_TRY(record(in, link->emptied[i]));
    }
    return BS_OK;
}

static bs_status queue(const bs_cuda_link *link, const bs_cuda_link_copy *copy,
                       bs_cu_event arrived) {
    const lane producer = {link->sending.gpu, copy->producer, link->sending.fence};
    BS_TRY(order(producer, link->sending));
    BS_TRY(link->staging ? send_staged(link, copy) : send_direct(link, copy));
    if (copy->holds_producer) BS_TRY(order(link->sending, producer));
    return record(link->receiving, arrived);
}

bs_status bs_cuda_link_send(bs_cuda_arrival *arrival, bs_cuda_link *link,
                            const bs_cuda_link_copy *copy) {
    bs_cuda_arrival made = {.gpu = link->receiving.gpu};
    bs_status status = create_event(&made.event, made.gpu);
    if (status == BS_OK) {
        pthread_mutex_lock(&link->lock);
        status = queue(link, copy, made.event);
        /* Part of the copy may be queued without the events that guard its memory. */
        if (status != BS_OK) {
            drain(link->sending);
            drain(link->receiving);
        }
        pthread_mutex_unlock(&link->lock);
    }
    if (status == BS_OK)
        *arrival = made;
    else
        bs_cuda_arrival_destroy(made);
    return status;
}

bs_status bs_cuda_arrival_wait(bs_cuda_arrival arrival, bs_cu_stream consumer) {
    return wait_for((lane){.gpu = arrival.gpu, .stream = consumer}, arrival.event);
}

void bs_cuda_arrival_destroy(bs_cuda_arrival arrival) {
    destroy_event(arrival.gpu, arrival.event);
}
