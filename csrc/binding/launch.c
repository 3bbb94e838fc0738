/* Device.run: one op on its own, for the stand-alone losses and the ops' conformance tests. The
 * caller answers for the shapes that graph/ops.h asks for. */
#include "binding/binding.h"

static bool read_operand(bs_matrix *matrix, PyObject *self, PyObject *object) {
    if (Py_IsNone(object)) return true;
    const bs_device *device = ((bs_py_device *)self)->device;
    if (Py_IS_TYPE(object, bs_py_state_of(self)->tensor_type)) {
        const bs_view *view = &((bs_py_tensor *)object)->view;
        const bool reachable = device->backend->is_host
                                   ? view->memory.backend->is_host
                                   : bs_memory_equal(view->memory, device->memory);
        *matrix =
            (bs_matrix){view->data, view->shape[0], view->shape[1], view->strides[0], view->dtype};
        if (reachable && view->rank == 2 && view->strides[1] == 1 && matrix->rows > 0 &&
            matrix->width > 0 && matrix->stride >= matrix->width)
            return true;
    }
    PyErr_SetString(PyExc_ValueError, "an operand is not a matrix in this device's memory");
    return false;
}

static bool read_operands(bs_matrix *matrices, int most, PyObject *self, PyObject *tuple) {
    for (int i = 0; i < most && i < PyTuple_GET_SIZE(tuple); i++)
        if (!read_operand(&matrices[i], self, PyTuple_GET_ITEM(tuple, i))) return false;
    return true;
}

static bool read_settings(bs_op_settings *s, PyObject *keywords) {
    static char *names[] = {"scale",
                            "epsilon",
                            "activation",
                            "heads",
                            "causal",
                            "dropout",
                            "site",
                            "seed",
                            "label_smoothing",
                            "z_loss",
                            "gradient_scale",
                            "beta1",
                            "beta2",
                            "decay",
                            "step_size",
                            "square_correction",
                            NULL};
    int activation = 0, causal = 0;
    unsigned long long seed = 0;
    PyObject *none = PyTuple_New(0);
    const bool read =
        none && PyArg_ParseTupleAndKeywords(none, keywords, "|ddiipdiKdddddddd", names, &s->scale,
                                            &s->epsilon, &activation, &s->heads, &causal,
                                            &s->dropout, &s->site, &seed, &s->label_smoothing,
                                            &s->z_loss, &s->gradient_scale, &s->beta1, &s->beta2,
                                            &s->decay, &s->step_size, &s->square_correction);
    Py_XDECREF(none);
    s->activation = (bs_activation)activation;
    s->causal = causal;
    s->seed = seed;
    return read;
}

static bool read_sequences(bs_sequences *sequences, PyObject *self, PyObject *tuple) {
    if (!tuple) return true;
    PyObject *objects[4];
    bs_matrix columns[4] = {0};
    if (!PyArg_ParseTuple(tuple, "iiOOOO", &sequences->longest, &sequences->first_sample,
                          &objects[0], &objects[1], &objects[2], &objects[3]))
        return false;
    for (int i = 0; i < 4; i++)
        if (!read_operand(&columns[i], self, objects[i])) return false;
    sequences->count = (int32_t)columns[1].rows;
    sequences->offsets = columns[0].data;
    sequences->first_visible = columns[1].data;
    sequences->owner = columns[2].data;
    sequences->visible = columns[3].data;
    return true;
}

PyObject *bs_py_device_run(PyObject *self, PyObject *arguments) {
    const char *name;
    PyObject *out, *in, *settings, *queries = NULL, *keys = NULL;
    if (!PyArg_ParseTuple(arguments, "sO!O!O!|O!O!", &name, &PyTuple_Type, &out, &PyTuple_Type, &in,
                          &PyDict_Type, &settings, &PyTuple_Type, &queries, &PyTuple_Type, &keys))
        return NULL;
    bs_launch launch = {0};
    while (launch.kind < BS_OP_COUNT && strcmp(bs_op_name(launch.kind), name) != 0) launch.kind++;
    if (launch.kind == BS_OP_COUNT)
        return PyErr_Format(PyExc_ValueError, "there is no op %s", name);
    if (!read_operands(launch.out, BS_MAX_OUTPUTS, self, out) ||
        !read_operands(launch.in, BS_MAX_INPUTS, self, in) ||
        !read_settings(&launch.settings, settings) ||
        !read_sequences(&launch.queries, self, queries) ||
        !read_sequences(&launch.keys, self, keys))
        return NULL;

    bs_py_unlocked unlocked;
    bs_py_unlock(&unlocked);
    const bs_status status =
        bs_device_run_once(((bs_py_device *)self)->device, &launch, unlocked.interrupt);
    bs_py_lock(&unlocked);
    return bs_py_none_or_raise(status);
}
