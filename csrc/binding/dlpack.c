/* DLPack capsules in and out, versioned and legacy.
 *
 * An imported tensor's deleter runs only when a Python object is freed, so never on a worker. An
 * exported tensor's deleter is plain C, and any thread may call it at any time. */
#include "binding/binding.h"

#include "backends/cpu/cpu.h"
#include "backends/cuda/cuda.h"
#include "backends/cuda/loader/driver.h"
#include "binding/dlpack_abi.h"

static const char LEGACY[] = "dltensor", VERSIONED[] = "dltensor_versioned";
static const int64_t ADDRESSES = INT64_C(1) << 56; /* the largest address space */

static const uint8_t type_codes[BS_PLAIN_DTYPE_COUNT] = {
    [BS_FLOAT32] = BS_DL_FLOAT,
    [BS_FLOAT64] = BS_DL_FLOAT,
    [BS_FLOAT16] = BS_DL_FLOAT,
    [BS_BFLOAT16] = BS_DL_BFLOAT,
    [BS_FLOAT8_E4M3] = BS_DL_FLOAT8_E4M3FN,
    [BS_FLOAT8_E5M2] = BS_DL_FLOAT8_E5M2,
    [BS_INT8] = BS_DL_INT,
    [BS_INT16] = BS_DL_INT,
    [BS_INT32] = BS_DL_INT,
    [BS_INT64] = BS_DL_INT,
    [BS_UINT8] = BS_DL_UINT,
    [BS_UINT16] = BS_DL_UINT,
    [BS_UINT32] = BS_DL_UINT,
    [BS_UINT64] = BS_DL_UINT,
    [BS_BOOL] = BS_DL_BOOL,
};

/* The destructor of any capsule that still owns its tensor. A consumer renames the capsule when it
 * takes the tensor. */
static void delete_unless_taken(PyObject *capsule) {
    PyObject *type, *value, *traceback; /* a deleter may run Python, with an exception pending */
    PyErr_Fetch(&type, &value, &traceback);
    if (PyCapsule_IsValid(capsule, VERSIONED)) {
        bs_dl_versioned *managed = PyCapsule_GetPointer(capsule, VERSIONED);
        if (managed->deleter) managed->deleter(managed);
    } else if (PyCapsule_IsValid(capsule, LEGACY)) {
        bs_dl_legacy *managed = PyCapsule_GetPointer(capsule, LEGACY);
        if (managed->deleter) managed->deleter(managed);
    }
    PyErr_Restore(type, value, traceback);
}

/* The bytes between the view's lowest and highest elements, up to BS_SIZE_LIMIT. */
static int64_t reach(const bs_view *view) {
    int64_t elements = 0;
    for (int axis = 0; axis < view->rank; axis++) {
        const int64_t stride = bs_max(view->strides[axis], -BS_SIZE_LIMIT);
        elements =
            bs_size_add(elements, bs_size_multiply(view->shape[axis] - 1, bs_max(stride, -stride)));
    }
    return bs_size_multiply(elements, bs_dtype_bytes(view->dtype));
}

static bs_status read_shape(bs_view *view, const bs_dl_tensor *tensor) {
    view->rank = tensor->rank;
    if (view->rank < 0 || view->rank > BS_MAX_RANK || (view->rank && !tensor->shape))
        return bs_fail(BS_INVALID, "a tensor may have from 0 to %d axes, not %d", BS_MAX_RANK,
                       view->rank);
    for (int axis = 0; axis < view->rank; axis++) {
        view->shape[axis] = tensor->shape[axis];
        if (view->shape[axis] < 0) return bs_fail(BS_INVALID, "the tensor has a negative size");
    }
    const int64_t bytes = bs_view_make_compact(view);
    if (bytes >= BS_SIZE_LIMIT || (bytes && !tensor->data))
        return bs_fail(BS_INVALID, "the tensor has a shape, but no memory to match it");
    if (bytes == 0) return BS_OK;
    for (int axis = 0; tensor->strides && axis < view->rank; axis++)
        if (view->shape[axis] > 1) view->strides[axis] = tensor->strides[axis];
    if (tensor->byte_offset >= (uint64_t)ADDRESSES || reach(view) >= ADDRESSES)
        return bs_fail(BS_INVALID, "the tensor's offset or strides reach beyond any memory");
    view->data = (char *)tensor->data + tensor->byte_offset;
    return BS_OK;
}

static bs_status read_memory(bs_view *view, const bs_dl_tensor *tensor) {
    switch (tensor->device_type) {
    case BS_DL_CPU:
    case BS_DL_CUDA_HOST: view->memory = (bs_memory){&bs_cpu_backend, -1}; return BS_OK;
    case BS_DL_CUDA: view->memory = (bs_memory){&bs_cuda_backend, tensor->device_id}; return BS_OK;
    case BS_DL_CUDA_MANAGED:
        view->memory = (bs_memory){&bs_cuda_backend, 0};
        return view->data ? bs_cuda_pointer_ordinal(&view->memory.ordinal, view->data) : BS_OK;
    default:
        return bs_fail(BS_INVALID,
                       "the tensor is on DLPack device type %d, not on a CPU or a CUDA GPU",
                       tensor->device_type);
    }
}

static PyObject *import_tensor(const bs_py_state *state, const bs_dl_tensor *tensor,
                               PyObject *owner) {
    bs_view view = {0};
    while (view.dtype < BS_PLAIN_DTYPE_COUNT && (type_codes[view.dtype] != tensor->code ||
                                                 8 * bs_dtype_bytes(view.dtype) != tensor->bits))
        view.dtype++;
    if (view.dtype == BS_PLAIN_DTYPE_COUNT || tensor->lanes != 1)
        return PyErr_Format(PyExc_TypeError,
                            "the tensor's element type (DLPack code %d, %d bits) is not supported",
                            tensor->code, tensor->bits);
    bs_status status = read_shape(&view, tensor);
    if (status == BS_OK) status = read_memory(&view, tensor);
    return status == BS_OK ? bs_py_tensor_new(state, &view, NULL, owner) : bs_py_raise(status);
}

PyObject *bs_py_from_capsule(PyObject *module, PyObject *capsule) {
    const bool versioned = PyCapsule_IsValid(capsule, VERSIONED);
    const char *name = versioned ? VERSIONED : LEGACY;
    if (!PyCapsule_IsValid(capsule, name))
        return PyErr_Format(PyExc_TypeError,
                            "expected a DLPack capsule that has not been used, not %R", capsule);

    /* The duty to call the deleter passes to a private capsule, which the tensor keeps. */
    void *managed = PyCapsule_GetPointer(capsule, name);
    PyObject *owner = PyCapsule_New(managed, name, delete_unless_taken), *result = NULL;
    if (!owner) return NULL;
    PyCapsule_SetName(capsule, versioned ? "used_dltensor_versioned" : "used_dltensor");

    const bs_dl_versioned *modern = managed;
    if (versioned && modern->major != BS_DL_MAJOR)
        PyErr_Format(PyExc_ValueError, "the tensor uses DLPack %u.x; only %d.x is supported",
                     modern->major, BS_DL_MAJOR);
    else
        result =
            import_tensor(PyModule_GetState(module),
                          versioned ? &modern->tensor : &((bs_dl_legacy *)managed)->tensor, owner);
    Py_DECREF(owner);
    return result;
}

typedef struct {
    bs_dl_versioned versioned;
    bs_dl_legacy legacy;
    bs_view view;
    bs_buffer *buffer;
} exported;

static void release_export(exported *all) {
    bs_buffer_release(all->buffer);
    free(all);
}

static void delete_versioned(bs_dl_versioned *managed) {
    release_export(managed->context);
}

static void delete_legacy(bs_dl_legacy *managed) {
    release_export(managed->context);
}

PyObject *bs_py_to_capsule(PyObject *self, PyObject *arguments) {
    int versioned, copied;
    if (!PyArg_ParseTuple(arguments, "pp", &versioned, &copied)) return NULL;
    const bs_py_tensor *source = (bs_py_tensor *)self;
    if (!source->buffer)
        return PyErr_Format(PyExc_BufferError, "a borrowed tensor cannot be exported");
    exported *all;
    const bs_status status = BS_NEW(all, 1);
    if (status != BS_OK) return bs_py_raise(status);
    all->view = source->view;
    all->buffer = bs_buffer_retain(source->buffer);

    bs_view *view = &all->view;
    const bool on_host = view->memory.backend->is_host;
    bs_view compact = *view;
    const bs_dl_tensor tensor = {.data = bs_view_make_compact(&compact) ? view->data : NULL,
                                 .device_type = on_host ? BS_DL_CPU : BS_DL_CUDA,
                                 .device_id = on_host ? 0 : view->memory.ordinal,
                                 .rank = view->rank,
                                 .code = type_codes[view->dtype],
                                 .bits = (uint8_t)(8 * bs_dtype_bytes(view->dtype)),
                                 .lanes = 1,
                                 .shape = view->shape,
                                 .strides = view->strides};
    all->versioned = (bs_dl_versioned){.major = BS_DL_MAJOR,
                                       .context = all,
                                       .deleter = delete_versioned,
                                       .flags = copied ? BS_DL_IS_COPIED : 0,
                                       .tensor = tensor};
    all->legacy = (bs_dl_legacy){.tensor = tensor, .context = all, .deleter = delete_legacy};
    PyObject *capsule = versioned ? PyCapsule_New(&all->versioned, VERSIONED, delete_unless_taken)
                                  : PyCapsule_New(&all->legacy, LEGACY, delete_unless_taken);
    if (!capsule) release_export(all);
    return capsule;
}
