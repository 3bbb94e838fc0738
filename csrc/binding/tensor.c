/* _core.Tensor: a view of memory on the host or on a GPU, and its exchange with NumPy. */
#include "binding/binding.h"

#include "backends/cpu/cpu.h"

/* A type that NumPy lacks is exposed as unsigned integers that hold its raw bits. */
static const int numpy_types[BS_PLAIN_DTYPE_COUNT] = {
    [BS_FLOAT32] = NPY_FLOAT32, [BS_FLOAT64] = NPY_FLOAT64,   [BS_FLOAT16] = NPY_FLOAT16,
    [BS_BFLOAT16] = NPY_UINT16, [BS_FLOAT8_E4M3] = NPY_UINT8, [BS_FLOAT8_E5M2] = NPY_UINT8,
    [BS_INT8] = NPY_INT8,       [BS_INT16] = NPY_INT16,       [BS_INT32] = NPY_INT32,
    [BS_INT64] = NPY_INT64,     [BS_UINT8] = NPY_UINT8,       [BS_UINT16] = NPY_UINT16,
    [BS_UINT32] = NPY_UINT32,   [BS_UINT64] = NPY_UINT64,     [BS_BOOL] = NPY_BOOL,
};

static const bs_view *view_of(PyObject *self) {
    return &((bs_py_tensor *)self)->view;
}

static void tensor_dealloc(PyObject *self) {
    bs_buffer_release(((bs_py_tensor *)self)->buffer);
    Py_XDECREF(((bs_py_tensor *)self)->owner);
    bs_py_free(self);
}

PyObject *bs_py_wrap(PyObject *module, PyObject *arguments) {
    PyArrayObject *array;
    bs_view view = {.memory = {&bs_cpu_backend, -1}};
    if (!PyArg_ParseTuple(arguments, "O!O&", &PyArray_Type, &array, bs_py_to_dtype, &view.dtype) ||
        !bs_py_plain_array((PyObject *)array, numpy_types[view.dtype]))
        return NULL;
    view.data = PyArray_DATA(array);
    view.rank = PyArray_NDIM(array);
    if (view.rank > BS_MAX_RANK)
        return PyErr_Format(PyExc_ValueError, "a tensor may have at most %d axes", BS_MAX_RANK);
    for (int axis = 0; axis < view.rank; axis++) view.shape[axis] = PyArray_DIM(array, axis);
    bs_view_make_compact(&view);
    return bs_py_tensor_new(PyModule_GetState(module), &view, NULL, (PyObject *)array);
}

static PyObject *tensor_array(PyObject *self, PyObject *unused) {
    (void)unused;
    const bs_view *view = view_of(self);
    if (!view->memory.backend->is_host)
        return PyErr_Format(PyExc_ValueError, "the tensor is not in host memory");
    npy_intp shape[BS_MAX_RANK], strides[BS_MAX_RANK];
    for (int axis = 0; axis < view->rank; axis++) {
        shape[axis] = view->shape[axis];
        strides[axis] = view->strides[axis] * bs_dtype_bytes(view->dtype);
    }
    const int type = numpy_types[view->dtype];
    if (bs_view_compact_bytes(view) == 0) return PyArray_SimpleNew(view->rank, shape, type);
    const int flags =
        ((bs_py_tensor *)self)->buffer ? NPY_ARRAY_WRITEABLE : 0; /* borrowed memory is read-only */
    PyObject *array =
        PyArray_New(&PyArray_Type, view->rank, shape, type, strides, view->data, 0, flags, NULL);
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(self)) < 0)
        Py_CLEAR(array);
    return array;
}

static PyObject *tensor_view(PyObject *self, PyObject *arguments) {
    long long offset;
    PyObject *shape, *strides;
    if (!PyArg_ParseTuple(arguments, "LOO", &offset, &shape, &strides)) return NULL;
    const bs_py_tensor *base = (bs_py_tensor *)self;
    bs_view view = base->view;
    view.rank = bs_py_read_integers(view.shape, shape, BS_MAX_RANK);
    if (view.rank < 0 || bs_py_read_integers(view.strides, strides, view.rank) < 0) return NULL;
    if (offset) view.data = (char *)view.data + offset * bs_dtype_bytes(view.dtype);
    return bs_py_tensor_new(bs_py_state_of(self), &view, base->buffer, base->owner);
}

const bs_view *bs_py_host_floats(int64_t *count, PyObject *module, PyObject *tensor) {
    const bs_py_state *state = PyModule_GetState(module);
    const bs_view *view = Py_IS_TYPE(tensor, state->tensor_type) ? view_of(tensor) : NULL;
    if (!view || !view->memory.backend->is_host || !bs_dtype_is_float(view->dtype) ||
        bs_view_compact_bytes(view) < 0) {
        PyErr_SetString(PyExc_TypeError, "expected a contiguous float tensor on the host");
        return NULL;
    }
    *count = bs_view_compact_bytes(view) / bs_dtype_bytes(view->dtype);
    return view;
}

PyObject *bs_py_to_float32(PyObject *module, PyObject *tensor) {
    int64_t count;
    const bs_view *view = bs_py_host_floats(&count, module, tensor);
    PyObject *result = view ? PyArray_SimpleNew(1, (npy_intp[]){count}, NPY_FLOAT32) : NULL;
    if (!result || count == 0) return result;
    BS_PY_COMPUTE(bs_convert_to_float32(PyArray_DATA((PyArrayObject *)result), view->data,
                                        view->dtype, count));
    return result;
}

PyObject *bs_py_to_half(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *object;
    bs_dtype dtype;
    if (!PyArg_ParseTuple(arguments, "OO&", &object, bs_py_to_dtype, &dtype)) return NULL;
    PyArrayObject *values = bs_py_plain_array(object, NPY_FLOAT32);
    if (!values) return NULL;
    PyObject *result = PyArray_SimpleNew(PyArray_NDIM(values), PyArray_DIMS(values),
                                         dtype == BS_FLOAT16 ? NPY_FLOAT16 : NPY_UINT16);
    if (!result) return NULL;
    const int64_t count = PyArray_SIZE(values);
    BS_PY_COMPUTE(bs_convert_to_16_bits(PyArray_DATA((PyArrayObject *)result), PyArray_DATA(values),
                                        dtype, count));
    return result;
}

/* Sets `place` to a tensor as reached through a device, which is ignored for a host tensor. */
static bool find_place(bs_place *place, PyObject *tensor, PyObject *device) {
    const bs_view *view = view_of(tensor);
    *place = (bs_place){.data = view->data};
    if (view->memory.backend->is_host) return true;
    if (!Py_IS_TYPE(device, bs_py_state_of(tensor)->device_type)) return false;
    place->device = ((bs_py_device *)device)->device;
    return bs_memory_equal(place->device->memory, view->memory);
}

PyObject *bs_py_copy(PyObject *module, PyObject *arguments) {
    PyTypeObject *type = ((const bs_py_state *)PyModule_GetState(module))->tensor_type;
    PyObject *to, *to_device, *from, *from_device;
    int direct;
    if (!PyArg_ParseTuple(arguments, "O!OO!Op", type, &to, &to_device, type, &from, &from_device,
                          &direct))
        return NULL;
    bs_place destination, source;
    const int64_t bytes = bs_view_compact_bytes(view_of(to));
    if (bytes < 0 || bytes != bs_view_compact_bytes(view_of(from)) ||
        !find_place(&destination, to, to_device) || !find_place(&source, from, from_device))
        return PyErr_Format(PyExc_ValueError,
                            "expected contiguous tensors of one size, with their devices");
    bs_status status;
    BS_PY_WITHOUT_GIL(status,
                      bs_transfer(destination, source, bytes, (bs_route){.direct = direct}));
    return bs_py_none_or_raise(status);
}

static PyObject *get_shape(PyObject *self, void *unused) {
    (void)unused;
    return bs_py_integer_tuple(view_of(self)->shape, view_of(self)->rank);
}

static PyObject *get_strides(PyObject *self, void *unused) {
    (void)unused;
    return bs_py_integer_tuple(view_of(self)->strides, view_of(self)->rank);
}

static PyObject *get_dtype(PyObject *self, void *unused) {
    (void)unused;
    return PyUnicode_FromString(bs_dtype_name(view_of(self)->dtype));
}

static PyObject *get_gpu(PyObject *self, void *unused) {
    (void)unused;
    const bs_memory memory = view_of(self)->memory;
    return memory.backend->is_host ? Py_NewRef(Py_None) : PyLong_FromLong(memory.ordinal);
}

static PyObject *get_compact(PyObject *self, void *unused) {
    (void)unused;
    return PyBool_FromLong(bs_view_compact_bytes(view_of(self)) >= 0);
}

static PyGetSetDef properties[] = {
    {.name = "shape", .get = get_shape},     {.name = "strides", .get = get_strides},
    {.name = "dtype", .get = get_dtype},     {.name = "gpu", .get = get_gpu},
    {.name = "compact", .get = get_compact}, {0},
};

static PyMethodDef methods[] = {
    {"array", tensor_array, METH_NOARGS, NULL},
    {"view", tensor_view, METH_VARARGS, NULL},
    {"to_capsule", bs_py_to_capsule, METH_VARARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, (void *)tensor_dealloc},
    {Py_tp_getset, properties},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec bs_py_tensor_spec = {
    .name = "blockspread._core.Tensor",
    .basicsize = sizeof(bs_py_tensor),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = slots,
};
