/* _core.Link: stream-ordered copies between two GPUs. An arrival is an opaque capsule. */
#include "binding/binding.h"

#include "backends/cuda/runtime/link.h"

typedef struct {
    PyObject ob_base;
    bs_cuda_link_options options;
    bs_cuda_link *link;
} link_object;

static const char ARRIVAL[] = "blockspread.arrival";

/* An "O&" converter from a stream's handle. */
static int to_stream(PyObject *handle, void *stream) {
    *(bs_cu_stream *)stream = PyLong_AsVoidPtr(handle);
    return !PyErr_Occurred();
}

static PyObject *link_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"source", "sending", "target", "receiving", "direct", NULL};
    bs_cuda_link_options options;
    int direct;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "iO&iO&p", names, &options.from,
                                     to_stream, &options.sending, &options.to, to_stream,
                                     &options.receiving, &direct))
        return NULL;
    options.direct = direct;
    link_object *self = (link_object *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->options = options;
    bs_status status;
    BS_PY_WITHOUT_GIL(status, bs_cuda_link_open(&self->link, &options));
    if (status == BS_OK) return (PyObject *)self;
    Py_DECREF(self);
    return bs_py_raise(status);
}

static void link_dealloc(PyObject *self) {
    bs_cuda_link_close(((link_object *)self)->link);
    bs_py_free(self);
}

static void delete_arrival(PyObject *capsule) {
    bs_cuda_arrival *arrival = PyCapsule_GetPointer(capsule, ARRIVAL);
    bs_cuda_arrival_destroy(*arrival);
    free(arrival);
}

static bool is_on_gpu(const bs_view *view, int ordinal) {
    return !view->memory.backend->is_host && view->memory.ordinal == ordinal;
}

static PyObject *link_send(PyObject *object, PyObject *arguments) {
    const link_object *self = (link_object *)object;
    PyTypeObject *type = bs_py_state_of(object)->tensor_type;
    bs_py_tensor *to, *from;
    bs_cu_stream producer;
    int holds_producer;
    if (!PyArg_ParseTuple(arguments, "O!O!O&p", type, &to, type, &from, to_stream, &producer,
                          &holds_producer))
        return NULL;
    const bs_cuda_link_copy copy = {.to = to->view.data,
                                    .from = from->view.data,
                                    .bytes = bs_view_compact_bytes(&to->view),
                                    .producer = producer,
                                    .holds_producer = holds_producer};
    if (copy.bytes <= 0 || copy.bytes != bs_view_compact_bytes(&from->view) ||
        !is_on_gpu(&to->view, self->options.to) || !is_on_gpu(&from->view, self->options.from))
        return PyErr_Format(PyExc_ValueError,
                            "expected contiguous tensors of one positive size, on the link's GPUs");

    bs_cuda_arrival *arrival;
    bs_status status = BS_NEW(arrival, 1);
    if (status != BS_OK) return bs_py_raise(status);
    PyObject *capsule = PyCapsule_New(arrival, ARRIVAL, delete_arrival);
    if (!capsule) {
        free(arrival);
        return NULL;
    }
    BS_PY_WITHOUT_GIL(status, bs_cuda_link_send(arrival, self->link, &copy));
    if (status == BS_OK) return capsule;
    Py_DECREF(capsule);
    return bs_py_raise(status);
}

static PyObject *link_wait(PyObject *unused, PyObject *arguments) {
    (void)unused;
    PyObject *capsule;
    bs_cu_stream consumer;
    if (!PyArg_ParseTuple(arguments, "OO&", &capsule, to_stream, &consumer)) return NULL;
    const bs_cuda_arrival *arrival = PyCapsule_GetPointer(capsule, ARRIVAL);
    if (!arrival) return NULL;
    bs_status status;
    BS_PY_WITHOUT_GIL(status, bs_cuda_arrival_wait(*arrival, consumer));
    return bs_py_none_or_raise(status);
}

static PyMethodDef methods[] = {
    {"send", link_send, METH_VARARGS, NULL},
    {"wait", link_wait, METH_VARARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, (void *)link_new},
    {Py_tp_dealloc, (void *)link_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec bs_py_link_spec = {
    .name = "blockspread._core.Link",
    .basicsize = sizeof(link_object),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = slots,
};
