/* Times a GEMM and a sum, each at doubling sizes until it runs long enough to be timed well. */
#include "pipeline/step/peak.h"

#include <math.h>

#include "base/sizes.h"
#include "pipeline/step/trace.h"

enum { FIRST_SIDE = 64, LAST_SIDE = 8192, RUNS = 6 };
static const double LONG_ENOUGH_SECONDS = 0.01;

typedef struct {
    const bs_placed_model *placed;
    bs_peak *peaks;
} measuring;

/* Gives a launch's operands and scratch one buffer of zeros, which the device's cap does not count.
 */
static bs_status allocate_operands(bs_buffer **buffer, bs_launch *launch, bs_device *device) {
    int64_t offsets[BS_MAX_OPERANDS], bytes = bs_aligned(bs_device_scratch_bytes(device, launch));
    for (int i = 0; i < BS_MAX_OPERANDS; i++) {
        offsets[i] = bytes;
        bytes += bs_aligned(bs_matrix_bytes(*bs_launch_operand(launch, i)));
    }
    BS_TRY(bs_buffer_create(buffer, device->memory, BS_DEVICE_MEMORY, bytes));
    launch->scratch = (*buffer)->data;
    for (int i = 0; i < BS_MAX_OPERANDS; i++) {
        bs_matrix *operand = bs_launch_operand(launch, i);
        if (operand->data) operand->data = (char *)(*buffer)->data + offsets[i];
    }
    return device->backend->clear(device->context, (*buffer)->data, bytes);
}

static bs_status run_repeatedly(bs_trace *trace, bs_device *device, bs_worker_group *worker_group,
                                const bs_launch *launch) {
    BS_TRY(bs_device_prepare_ops(device, launch, 1));
    for (int run = 0; run < RUNS; run++) {
        BS_TRY(bs_trace_begin(trace, device, (bs_trace_span){.queue = BS_QUEUE_COMPUTE}));
        BS_TRY(bs_device_issue(device, worker_group, launch));
        BS_TRY(bs_trace_end(trace));
    }
    return BS_OK;
}

static bs_status time_best(double *seconds, bs_device *device, bs_worker_group *worker_group,
                           bs_launch launch) {
    bs_buffer *buffer = NULL;
    bs_trace trace = {0};
    bs_status status = allocate_operands(&buffer, &launch, device);
    if (status == BS_OK) status = run_repeatedly(&trace, device, worker_group, &launch);
    const bs_status drained = device->backend->synchronize(device->context);
    if (status == BS_OK) status = drained;
    if (status == BS_OK) status = bs_trace_finish(&trace);
    *seconds = INFINITY;
    for (int run = 0; status == BS_OK && run < RUNS; run++)
        *seconds = fmin(*seconds, trace.spans.items[run].end - trace.spans.items[run].start);
    bs_trace_free(&trace);
    bs_buffer_release(buffer);
    return status;
}

static bs_matrix square(int64_t side, bs_dtype dtype) {
    static char somewhere;
    return bs_matrix_make(&somewhere, side, side, dtype);
}

static bs_launch gemm_like_the_models(const bs_graph *graph, const bs_device *device,
                                      int64_t side) {
    const bs_dtype weights = graph->options.dtype;
    const bs_dtype activations = device->backend->computes_in_16_bits ? weights : BS_FLOAT32;
    return (bs_launch){.kind = BS_OP_LINEAR,
                       .settings.scale = 1,
                       .out = {square(side, activations)},
                       .in = {square(side, activations), square(side, weights)}};
}

static bs_launch sum_of_squares(int64_t side) {
    return (bs_launch){.kind = BS_OP_SUM_SQUARES,
                       .out = {square(1, BS_FLOAT64)},
                       .in = {square(side, BS_FLOAT32)}};
}

/* A small GEMM may be the fastest, but a small sum reads only the cache. */
static bs_status measure_rate(double *rate, const bs_graph *graph, bs_device *device,
                              bs_worker_group *worker_group, bool of_gemm) {
    double seconds = 0;
    for (int64_t side = FIRST_SIDE; side <= LAST_SIDE && seconds < LONG_ENOUGH_SECONDS; side *= 2) {
        const bs_launch launch =
            of_gemm ? gemm_like_the_models(graph, device, side) : sum_of_squares(side);
        const bs_status status = time_best(&seconds, device, worker_group, launch);
        if (status == BS_OUT_OF_MEMORY && side > FIRST_SIDE) break;
        BS_TRY(status);
        seconds = fmax(seconds, 1e-9);
        *rate = of_gemm ? fmax(*rate, 2 * pow((double)side, 3) / seconds)
                        : (double)bs_matrix_bytes(launch.in[0]) / seconds;
    }
    return BS_OK;
}

static bs_status measure_device(bs_worker_group *worker_group, void *context, int index) {
    const measuring *m = context;
    const int number = m->placed->mesh.first_device + index;
    bs_device *device = m->placed->devices[number];
    bs_peak *peak = &m->peaks[number];
    *peak = (bs_peak){0};
    BS_TRY(measure_rate(&peak->flops, m->placed->graph, device, worker_group, true));
    return measure_rate(&peak->bytes_per_second, m->placed->graph, device, worker_group, false);
}

bs_status bs_measure_peaks(bs_peak *peaks, const bs_placed_model *placed,
                           const bs_interrupt *interrupt) {
    return bs_devices_run(placed->devices + placed->mesh.first_device, placed->mesh.device_count,
                          measure_device, &(measuring){placed, peaks}, interrupt);
}
