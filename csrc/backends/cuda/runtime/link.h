/* A link copies from one GPU to another between the streams of another library, such as PyTorch.
 * Events order each copy, so the host never waits:
 *
 *   direct    producer -> sending (peer copy) -> receiving -> consumer
 *   staged    producer -> sending (to the host) -> receiving (from the host) -> consumer
 *
 * The caller owns all four streams, so its allocator can track them. A NULL stream is the GPU's
 * default stream. Any thread may call these functions. */
#ifndef BS_BACKENDS_CUDA_RUNTIME_LINK_H
#define BS_BACKENDS_CUDA_RUNTIME_LINK_H

#include "backends/cuda/loader/driver.h"

typedef struct bs_cuda_link bs_cuda_link;

/* The two GPUs may be the same one. The streams must outlive the link. */
typedef struct {
    int from, to;                    /* ordinals */
    bs_cu_stream sending, receiving; /* on `from` and on `to` */
    bool direct;                     /* as `connect` found; otherwise copies are staged */
} bs_cuda_link_options;

bs_status bs_cuda_link_open(bs_cuda_link **link, const bs_cuda_link_options *options);

/* NULL is allowed. It waits for any copies that still use the link's pinned memory. */
void bs_cuda_link_close(bs_cuda_link *link);

typedef struct {
    void *to;              /* it is written after the work now in the receiving stream */
    const void *from;      /* it is read after the work now in `producer` */
    int64_t bytes;         /* positive */
    bs_cu_stream producer; /* on the source GPU */
    bool holds_producer;   /* later work in `producer` waits until `from` has been read */
} bs_cuda_link_copy;

/* The end of a queued copy. It does not depend on the link's lifetime. */
typedef struct {
    const bs_gpu *gpu; /* the destination */
    bs_cu_event event;
} bs_cuda_arrival;

/* Queues a copy. Later work in the sending stream may reuse `from`, and later work in the receiving
 * stream may use `to`. After a failure, no queued work uses either, and `arrival` is not set. */
bs_status bs_cuda_link_send(bs_cuda_arrival *arrival, bs_cuda_link *link,
                            const bs_cuda_link_copy *copy);

/* Holds up later work in a stream of the destination GPU until the copy has arrived. */
bs_status bs_cuda_arrival_wait(bs_cuda_arrival arrival, bs_cu_stream consumer);

/* The copy may still be queued. A zeroed arrival is allowed. */
void bs_cuda_arrival_destroy(bs_cuda_arrival arrival);

#endif
