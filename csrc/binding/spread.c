/* _core.Spread: a model on its devices, and access to its weights, gradients and optimizer state.
 */
#include "binding/binding.h"

#include "pipeline/planes.h"
#include "train/gradients.h"

bs_spread *bs_py_spread_enter(PyObject *object) {
    bs_py_spread *self = (bs_py_spread *)object;
    if (!self->spread || self->busy) {
        PyErr_SetString(PyExc_ValueError, self->spread
                                              ? "the model is in the middle of another call"
                                              : "the model is closed");
        return NULL;
    }
    self->busy = true;
    return self->spread;
}

void bs_py_spread_leave(PyObject *self) {
    ((bs_py_spread *)self)->busy = false;
}

/* Ends a call that returns None. */
static PyObject *leave_with(PyObject *self, bs_status status) {
    bs_py_spread_leave(self);
    return bs_py_none_or_raise(status);
}

static PyObject *spread_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"graph", "devices", "unit_devices", "through_host", NULL};
    const bs_py_state *state = PyType_GetModuleState(type);
    PyObject *graph_object, *tuple, *unit_devices;
    int through_host;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O!O!Op", names, state->graph_type,
                                     &graph_object, &PyTuple_Type, &tuple, &unit_devices,
                                     &through_host))
        return NULL;
    bs_device *devices[BS_MAX_DEVICES];
    const int count = (int)bs_min(PyTuple_GET_SIZE(tuple), BS_MAX_DEVICES);
    for (int i = 0; i < count; i++) {
        PyObject *device = PyTuple_GET_ITEM(tuple, i);
        if (!Py_IS_TYPE(device, state->device_type))
            return PyErr_Format(PyExc_TypeError, "expected devices");
        devices[i] = ((bs_py_device *)device)->device;
    }
    const bs_graph *graph = ((bs_py_graph *)graph_object)->graph;
    int *placement = bs_py_read_indices(unit_devices, graph->units.count, count);
    bs_py_spread *self = placement ? (bs_py_spread *)type->tp_alloc(type, 0) : NULL;
    if (self) {
        self->graph = Py_NewRef(graph_object);
        self->devices = Py_NewRef(tuple);
        bs_status status;
        BS_PY_WITHOUT_GIL(status, bs_spread_create(&self->spread, graph, devices, count, placement,
                                                   through_host));
        if (status != BS_OK) {
            bs_py_raise(status);
            Py_CLEAR(self);
        }
    }
    free(placement);
    return (PyObject *)self;
}

static void release_all(bs_py_spread *self) {
    bs_spread_free(self->spread);
    self->spread = NULL;
    Py_CLEAR(self->devices);
    Py_CLEAR(self->graph);
}

static void spread_dealloc(PyObject *self) {
    release_all((bs_py_spread *)self);
    bs_py_free(self);
}

static PyObject *spread_close(PyObject *self, PyObject *unused) {
    (void)unused;
    if (((bs_py_spread *)self)->spread && !bs_py_spread_enter(self)) return NULL;
    release_all((bs_py_spread *)self);
    return leave_with(self, BS_OK);
}

static PyObject *spread_indirect_routes(PyObject *self, PyObject *unused) {
    (void)unused;
    const bs_spread *spread = bs_py_spread_enter(self);
    if (!spread) return NULL;
    PyObject *list = PyList_New(0);
    for (int from = 0; from < spread->device_count; from++) {
        for (int to = 0; list && to < spread->device_count; to++) {
            const bs_route route = bs_spread_route(spread, from, to);
            if (to != from && !route.direct)
                bs_py_append(&list, Py_BuildValue("iiN", from, to, PyBool_FromLong(route.broken)));
        }
    }
    bs_py_spread_leave(self);
    return list;
}

static bs_status move_planes(bs_spread *to, bs_spread *from) {
    if (to->graph != from->graph || bs_plane_exists(to, BS_PLANE_WEIGHTS))
        return bs_fail(BS_INVALID, "only a new spread of the same graph can take over");
    BS_TRY(bs_device_check_process(from->devices[0]));
    BS_TRY(bs_gradients_sum(from));
    bs_spread_release_arenas(from);
    return bs_planes_move(to, from);
}

static PyObject *spread_take_over(PyObject *self, PyObject *old) {
    if (!Py_IS_TYPE(old, Py_TYPE(self))) return PyErr_Format(PyExc_TypeError, "expected a spread");
    bs_spread *from = bs_py_spread_enter(old);
    if (!from) return NULL;
    bs_spread *to = bs_py_spread_enter(self);
    bs_status status = BS_INVALID;
    if (to) BS_PY_WITHOUT_GIL(status, move_planes(to, from));
    bs_py_spread_leave(old);
    return to ? leave_with(self, status) : NULL;
}

static bs_status find_weight(const bs_weight **weight, bs_spread *spread, int index) {
    if (index < 0 || index >= spread->graph->weights.count)
        return bs_fail(BS_INVALID, "there is no weight %d", index);
    *weight = &spread->graph->weights.items[index];
    return bs_plane_allocate(spread, BS_PLANE_WEIGHTS);
}

static bs_status write_weight(bs_spread *spread, int index, int64_t first, PyArrayObject *values,
                              int64_t count) {
    const bs_weight *weight;
    BS_TRY(find_weight(&weight, spread, index));
    return bs_write_weight(spread, weight, first, PyArray_DATA(values), count);
}

static PyObject *spread_write(PyObject *self, PyObject *arguments) {
    int index;
    long long first;
    PyObject *object;
    if (!PyArg_ParseTuple(arguments, "iLO", &index, &first, &object)) return NULL;
    PyArrayObject *values = bs_py_plain_array(object, NPY_FLOAT32);
    bs_spread *spread = values ? bs_py_spread_enter(self) : NULL;
    if (!spread) return NULL;
    const int64_t count = PyArray_SIZE(values);
    bs_status status;
    BS_PY_WITHOUT_GIL(status, write_weight(spread, index, first, values, count));
    return leave_with(self, status);
}

static bs_status read_weight(float *values, int64_t count, bs_spread *spread, int index,
                             bool gradient) {
    const bs_weight *weight;
    BS_TRY(find_weight(&weight, spread, index));
    if (count != weight->rows * spread->graph->parameters.items[weight->parameter].width)
        return bs_fail(BS_INVALID, "the array is not the size of %s", weight->name);
    if (!gradient) return bs_read_weight(values, spread, BS_PLANE_WEIGHTS, weight);
    BS_TRY(bs_gradients_check_whole(spread));
    BS_TRY(bs_gradients_sum(spread));
    if (!bs_gradients_present(spread) ||
        spread->graph->parameters.items[weight->parameter].frozen) {
        memset(values, 0, (size_t)count * sizeof *values);
        return BS_OK;
    }
    return bs_read_weight(values, spread, BS_PLANE_GRADIENTS, weight);
}

static PyObject *spread_read(PyObject *self, PyObject *arguments) {
    int index, gradient;
    PyObject *object;
    if (!PyArg_ParseTuple(arguments, "Oip", &object, &index, &gradient)) return NULL;
    PyArrayObject *values = bs_py_plain_array(object, NPY_FLOAT32);
    bs_spread *spread = values ? bs_py_spread_enter(self) : NULL;
    if (!spread) return NULL;
    const int64_t count = PyArray_SIZE(values);
    bs_status status;
    BS_PY_WITHOUT_GIL(status, read_weight(PyArray_DATA(values), count, spread, index, gradient));
    return leave_with(self, status);
}

static PyObject *spread_zero_grad(PyObject *self, PyObject *unused) {
    (void)unused;
    bs_spread *spread = bs_py_spread_enter(self);
    if (!spread) return NULL;
    bs_status status;
    BS_PY_WITHOUT_GIL(status, bs_gradients_clear(spread));
    return leave_with(self, status);
}

static PyObject *spread_has_gradients(PyObject *self, PyObject *unused) {
    (void)unused;
    const bs_spread *spread = bs_py_spread_enter(self);
    if (!spread) return NULL;
    bs_py_spread_leave(self);
    return PyBool_FromLong(bs_gradients_present(spread));
}

static PyObject *spread_add_plane(PyObject *self, PyObject *unused) {
    (void)unused;
    bs_spread *spread = bs_py_spread_enter(self);
    if (!spread) return NULL;
    int plane;
    bs_status status;
    BS_PY_WITHOUT_GIL(status, bs_plane_add(&plane, spread));
    bs_py_spread_leave(self);
    return status == BS_OK ? PyLong_FromLong(plane) : bs_py_raise(status);
}

static PyObject *spread_free_plane(PyObject *self, PyObject *number) {
    int plane;
    bs_spread *spread = PyArg_Parse(number, "i", &plane) ? bs_py_spread_enter(self) : NULL;
    if (!spread) return NULL;
    if (plane >= BS_FIRST_STATE_PLANE) bs_plane_free(spread, plane);
    return leave_with(self, BS_OK);
}

static PyMethodDef methods[] = {
    {"close", spread_close, METH_NOARGS, NULL},
    {"indirect_routes", spread_indirect_routes, METH_NOARGS, NULL},
    {"take_over", spread_take_over, METH_O, NULL},
    {"write", spread_write, METH_VARARGS, NULL},
    {"read", spread_read, METH_VARARGS, NULL},
    {"zero_grad", spread_zero_grad, METH_NOARGS, NULL},
    {"has_gradients", spread_has_gradients, METH_NOARGS, NULL},
    {"add_plane", spread_add_plane, METH_NOARGS, NULL},
    {"free_plane", spread_free_plane, METH_O, NULL},
    {"step", BS_PY_METHOD(bs_py_spread_step), METH_VARARGS | METH_KEYWORDS, NULL},
    {"generate", BS_PY_METHOD(bs_py_spread_generate), METH_VARARGS | METH_KEYWORDS, NULL},
    {"adamw", BS_PY_METHOD(bs_py_spread_adamw), METH_VARARGS | METH_KEYWORDS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, (void *)spread_new},
    {Py_tp_dealloc, (void *)spread_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec bs_py_spread_spec = {
    .name = "blockspread._core.Spread",
    .basicsize = sizeof(bs_py_spread),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = slots,
};
