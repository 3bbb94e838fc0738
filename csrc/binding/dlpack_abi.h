/* The layout of DLPack 1.x, in our own words. A test checks it against the real header. */
#ifndef BS_BINDING_DLPACK_ABI_H
#define BS_BINDING_DLPACK_ABI_H

#include <stdint.h>

enum { BS_DL_MAJOR = 1, BS_DL_IS_COPIED = 2 };

enum { BS_DL_CPU = 1, BS_DL_CUDA = 2, BS_DL_CUDA_HOST = 3, BS_DL_CUDA_MANAGED = 13 };

enum {
    BS_DL_INT = 0,
    BS_DL_UINT = 1,
    BS_DL_FLOAT = 2,
    BS_DL_BFLOAT = 4,
    BS_DL_BOOL = 6,
    BS_DL_FLOAT8_E4M3FN = 10,
    BS_DL_FLOAT8_E5M2 = 12,
};

typedef struct {
    void *data;
    int32_t device_type, device_id;
    int32_t rank;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape;
    int64_t *strides; /* in elements; NULL means row-major */
    uint64_t byte_offset;
} bs_dl_tensor;

/* In a capsule named "dltensor". */
typedef struct bs_dl_legacy {
    bs_dl_tensor tensor;
    void *context;
    void (*deleter)(struct bs_dl_legacy *self);
} bs_dl_legacy;

/* In a capsule named "dltensor_versioned". */
typedef struct bs_dl_versioned {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct bs_dl_versioned *self);
    uint64_t flags;
    bs_dl_tensor tensor;
} bs_dl_versioned;

#endif
