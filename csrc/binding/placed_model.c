/* _core.PlacedModel: a model on its devices. */
#include "binding/binding.h"

#include "pipeline/state/lifecycle.h"
#include "train/gradients.h"

/* All ranks must make the same estimates, so each uses the device speeds that they agreed on. */
static void take_agreed_rates(bs_placed_model *placed, const bs_meta_devices *meta) {
    for (int i = 0; meta && i < placed->device_count; i++) {
        placed->facts[i].flops = meta->specs[i].flops;
        placed->facts[i].bytes_per_second = meta->specs[i].bytes_per_second;
    }
}

static bool placed_model_open(bs_py_placed_model *self, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"graph",        "devices", "unit_devices",
                            "through_host", "host",    "always_communicates",
                            "mesh",         NULL};
    const bs_py_state *state = bs_py_state_of((PyObject *)self);
    PyObject *graph_object, *tuple, *unit_devices, *host, *mesh_tuple = Py_None;
    int through_host, always_communicates = 0;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O!O!OpO|pO", names, state->graph_type,
                                     &graph_object, &PyTuple_Type, &tuple, &unit_devices,
                                     &through_host, &host, &always_communicates, &mesh_tuple))
        return false;
    self->graph = Py_NewRef(graph_object);
    self->devices = Py_NewRef(tuple);
    self->host = Py_NewRef(host);
    bs_device *devices[BS_MAX_DEVICES];
    int count = (int)bs_min(PyTuple_GET_SIZE(tuple), BS_MAX_DEVICES);
    for (int i = 0; i < count; i++) {
        PyObject *device = PyTuple_GET_ITEM(tuple, i);
        if (!Py_IS_TYPE(device, state->device_type))
            return PyErr_Format(PyExc_TypeError, "expected devices");
        devices[i] = ((bs_py_device *)device)->device;
    }
    const bs_graph *graph = ((bs_py_graph *)graph_object)->graph;
    const bool has_host = Py_IS_TYPE(host, state->device_type);
    if ((graph->options.offloads_state && !has_host) ||
        (graph->options.data_count > 1 && Py_IsNone(mesh_tuple)))
        return PyErr_Format(PyExc_TypeError, "expected a host, or a mesh");
    bs_mesh mesh = {.device_count = count, .always_communicates = always_communicates};
    if (!Py_IsNone(mesh_tuple)) count = bs_py_read_mesh(&mesh, devices, self, mesh_tuple);
    if (count < 0) return false;
    int *placement = bs_py_read_indices(unit_devices, graph->units.count, count);
    if (!placement) return false;

    bs_status status;
    BS_PY_WITHOUT_GIL(status, bs_placed_model_create(&self->placed, graph, devices, count,
                                                     placement, through_host, &mesh));
    free(placement);
    if (status != BS_OK) return bs_py_raise(status);
    self->placed->host = has_host ? ((bs_py_device *)host)->device : NULL;
    take_agreed_rates(self->placed, self->meta);
    return true;
}

static PyObject *placed_model_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    PyObject *self = type->tp_alloc(type, 0);
    if (self && !placed_model_open((bs_py_placed_model *)self, arguments, keywords)) Py_CLEAR(self);
    return self;
}

static void release_all(bs_py_placed_model *self) {
    bs_placed_model_free(self->placed);
    self->placed = NULL;
    free(self->meta);
    self->meta = NULL;
    Py_CLEAR(self->mesh);
    Py_CLEAR(self->devices);
    Py_CLEAR(self->host);
    Py_CLEAR(self->graph);
}

static void placed_model_dealloc(PyObject *self) {
    release_all((bs_py_placed_model *)self);
    bs_py_free(self);
}

static PyObject *placed_model_close(PyObject *self, PyObject *unused) {
    (void)unused;
    if (((bs_py_placed_model *)self)->placed && !bs_py_placed_model_enter(self)) return NULL;
    release_all((bs_py_placed_model *)self);
    return bs_py_placed_model_leave_with(self, BS_OK);
}

static PyObject *placed_model_set_capacities(PyObject *self, PyObject *arguments) {
    bs_device_spec specs[BS_MAX_DEVICES];
    PyObject *tuple;
    if (!PyArg_ParseTuple(arguments, "O!", &PyTuple_Type, &tuple)) return NULL;
    const int count = bs_py_read_specs(specs, tuple);
    bs_placed_model *placed = count < 0 ? NULL : bs_py_placed_model_enter(self);
    if (!placed) return NULL;
    if (count != placed->device_count)
        return bs_py_placed_model_leave_with(
            self, bs_fail(BS_INVALID, "expected a spec for each device"));
    for (int i = 0; i < count; i++) {
        placed->capacities[i] = specs[i].capacity;
        placed->sizes[i] = specs[i].size;
        placed->slowdowns[i] = specs[i].slowdowns;
    }
    return bs_py_placed_model_leave_with(self, BS_OK);
}

static PyObject *placed_model_indirect_routes(PyObject *self, PyObject *unused) {
    (void)unused;
    const bs_placed_model *placed = bs_py_placed_model_enter(self);
    if (!placed) return NULL;
    PyObject *list = PyList_New(0);
    for (int from = 0; from < placed->device_count; from++) {
        for (int to = 0; list && to < placed->device_count; to++) {
            const bs_route route = bs_placed_model_route(placed, from, to);
            if (to != from && !route.direct)
                bs_py_append(&list, Py_BuildValue("iiN", from, to, PyBool_FromLong(route.broken)));
        }
    }
    bs_py_placed_model_leave(self);
    return list;
}

static PyObject *placed_model_zero_grad(PyObject *self, PyObject *unused) {
    (void)unused;
    bs_placed_model *placed = bs_py_placed_model_enter(self);
    if (!placed) return NULL;
    bs_gradients_clear(placed);
    return bs_py_placed_model_leave_with(self, BS_OK);
}

static PyObject *placed_model_sum_gradients(PyObject *self, PyObject *unused) {
    (void)unused;
    bs_placed_model *placed = bs_py_placed_model_enter(self);
    if (!placed) return NULL;
    bs_status status = bs_gradients_check_complete(placed);
    if (status == BS_OK) BS_PY_WITHOUT_GIL(status, bs_gradients_sum(placed));
    return bs_py_placed_model_leave_with(self, status);
}

static PyObject *placed_model_has_incomplete_gradients(PyObject *self, PyObject *unused) {
    (void)unused;
    const bs_placed_model *placed = bs_py_placed_model_enter(self);
    if (!placed) return NULL;
    bs_py_placed_model_leave(self);
    return PyBool_FromLong(placed->gradients_incomplete);
}

static PyObject *placed_model_has_gradients(PyObject *self, PyObject *unused) {
    (void)unused;
    const bs_placed_model *placed = bs_py_placed_model_enter(self);
    if (!placed) return NULL;
    bs_py_placed_model_leave(self);
    return PyBool_FromLong(bs_gradients_present(placed));
}

static PyMethodDef methods[] = {
    {"close", placed_model_close, METH_NOARGS, NULL},
    {"set_capacities", placed_model_set_capacities, METH_VARARGS, NULL},
    {"indirect_routes", placed_model_indirect_routes, METH_NOARGS, NULL},
    {"connect", bs_py_placed_model_connect, METH_VARARGS, NULL},
    {"is_disconnected", bs_py_placed_model_is_disconnected, METH_NOARGS, NULL},
    {"vacate", bs_py_placed_model_vacate, METH_NOARGS, NULL},
    {"take_over", bs_py_placed_model_take_over, METH_VARARGS, NULL},
    {"read", bs_py_placed_model_read, METH_VARARGS, NULL},
    {"write", bs_py_placed_model_write, METH_VARARGS, NULL},
    {"refine", bs_py_placed_model_refine, METH_VARARGS, NULL},
    {"zero_grad", placed_model_zero_grad, METH_NOARGS, NULL},
    {"has_incomplete_gradients", placed_model_has_incomplete_gradients, METH_NOARGS, NULL},
    {"has_gradients", placed_model_has_gradients, METH_NOARGS, NULL},
    {"sum_gradients", placed_model_sum_gradients, METH_NOARGS, NULL},
    {"shard_ranges", bs_py_placed_model_shard_ranges, METH_VARARGS, NULL},
    {"allocate", bs_py_placed_model_allocate, METH_O, NULL},
    {"add_param_buffer", bs_py_placed_model_add_param_buffer, METH_VARARGS, NULL},
    {"mark_incomplete", bs_py_placed_model_mark_incomplete, METH_VARARGS, NULL},
    {"additions", bs_py_placed_model_additions, METH_NOARGS, NULL},
    {"free_param_buffer", bs_py_placed_model_free_param_buffer, METH_O, NULL},
    {"updates", bs_py_placed_model_updates, METH_VARARGS, NULL},
    {"measure_peaks", bs_py_placed_model_measure_peaks, METH_NOARGS, NULL},
    {"step", BS_PY_METHOD(bs_py_placed_model_step), METH_VARARGS | METH_KEYWORDS, NULL},
    {"generate", BS_PY_METHOD(bs_py_placed_model_generate), METH_VARARGS | METH_KEYWORDS, NULL},
    {"generate_batch", BS_PY_METHOD(bs_py_placed_model_generate_batch),
     METH_VARARGS | METH_KEYWORDS, NULL},
    {"update", BS_PY_METHOD(bs_py_placed_model_update), METH_VARARGS | METH_KEYWORDS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, (void *)placed_model_new},
    {Py_tp_dealloc, (void *)placed_model_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec bs_py_placed_model_spec = {
    .name = "blockspread._core.PlacedModel",
    .basicsize = sizeof(bs_py_placed_model),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = slots,
};
