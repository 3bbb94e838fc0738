/* Lazy streams. Nothing runs until the host waits, and then only what the wait depends on, in the
 * most lopsided order that the events allow. So a missing wait gives a wrong answer. */
#ifndef SIMULATED_CUDA_STREAMS_H
#define SIMULATED_CUDA_STREAMS_H

#include "world.h"

namespace simulated {

struct Stream;

/* The moment when a stream has finished its first `position` pieces of work. */
struct Mark {
    std::shared_ptr<Stream> stream; /* null: the beginning of time */
    uint64_t position = 0;

    bool reached() const;
};

struct Work {
    std::function<void()> run; /* may be empty */
    Mark after;
};

struct Stream {
    Device *device = nullptr;
    uint64_t serial = 0; /* the order of creation, which unlike an address repeats between runs */
    std::deque<Work> queue;
    uint64_t finished = 0;

    void add(std::function<void()> run, Mark after = {}) {
        queue.push_back({std::move(run), std::move(after)});
    }

    uint64_t issued() const {
        return finished + queue.size();
    }
};

/* Checks that the handle is a live stream of the current device. */
Result find_stream(std::shared_ptr<Stream> &stream, bs_cu_stream handle);

void finish_all_streams();

/* Streams and events that have not been destroyed. */
size_t live_streams_and_events();

} // namespace simulated

#endif
