/* Meta devices, which stand for devices that need not exist. A meta device has a real back end's
 * sizes and counts its bytes as a real device does, but it holds no data and runs no op. */
#ifndef BS_DRY_RUN_META_DEVICES_H
#define BS_DRY_RUN_META_DEVICES_H

#include "backends/device.h"
#include "graph/cost.h"

/* All that planning knows of a device. */
typedef struct {
    double flops, bytes_per_second;
    int64_t capacity; /* the bytes that it may hold */
    bs_device_kind kind;
    int ordinal;  /* the GPU or the NUMA node */
    int cores;    /* a CPU device's threads */
    int64_t size; /* its share of the memory, free or not, within its limit; 0 if unknown */
    bs_slowdowns slowdowns;
} bs_device_spec;

/* The struct points into itself, so it must not move. It needs no closing. */
typedef struct {
    bs_backend cpu, cuda;
    bs_device_spec specs[BS_MAX_DEVICES + 1];
    bs_device devices[BS_MAX_DEVICES + 1];
} bs_meta_devices;

/* Makes a device for each of `count` specs. devices[count] stands for the host. */
void bs_meta_devices_init(bs_meta_devices *meta, const bs_device_spec *specs, int count);

#endif
