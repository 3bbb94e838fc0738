/* _core.Graph: a model's description, and its placement. */
#include "binding/binding.h"

#include "models/models.h"
#include "placement/placement.h"

enum { MOST_ENTRIES = 64 }; /* settings, or ties */

static const bs_graph *graph_of(PyObject *self) {
    return ((bs_py_graph *)self)->graph;
}

/* `context` is a dict from a name to a tuple of bs_tuning's fields. A fault is left pending. */
static bs_tuning find_tuning(void *context, const char *name) {
    PyObject *entry = PyErr_Occurred() ? NULL : PyDict_GetItemString(context, name);
    bs_tuning tuning = {0};
    int frozen = 0, rank = 0;
    if (entry) PyArg_Parse(entry, "(pidd)", &frozen, &rank, &tuning.scale, &tuning.dropout);
    tuning.frozen = frozen;
    tuning.rank = rank;
    return tuning;
}

static PyObject *graph_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"family",     "settings",         "ties", "tunings", "dtype",
                            "recomputes", "narrows_residual", NULL};
    bs_setting settings[MOST_ENTRIES];
    bs_tie ties[MOST_ENTRIES];
    bs_model_description description = {
        .settings = settings, .ties = ties, .tunings.find = find_tuning};
    bs_graph_options *options = &description.options;
    int recomputes, narrows_residual;
    PyObject *setting_dict, *tie_dict, *tuning_dict, *key, *value;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "sO!O!O!O&pp", names, &description.family,
                                     &PyDict_Type, &setting_dict, &PyDict_Type, &tie_dict,
                                     &PyDict_Type, &tuning_dict, bs_py_to_dtype, &options->dtype,
                                     &recomputes, &narrows_residual))
        return NULL;
    description.tunings.context = tuning_dict;
    options->recomputes = recomputes;
    options->narrows_residual = narrows_residual;
    if (PyDict_Size(setting_dict) > MOST_ENTRIES || PyDict_Size(tie_dict) > MOST_ENTRIES)
        return PyErr_Format(PyExc_ValueError, "too many settings or ties");
    for (Py_ssize_t at = 0; PyDict_Next(setting_dict, &at, &key, &value);) {
        bs_setting *setting = &settings[description.setting_count++];
        if (!PyArg_Parse(key, "s", &setting->name) || !PyArg_Parse(value, "d", &setting->value))
            return NULL;
    }
    for (Py_ssize_t at = 0; PyDict_Next(tie_dict, &at, &key, &value);) {
        bs_tie *tie = &ties[description.tie_count++];
        if (!PyArg_Parse(key, "s", &tie->alias) || !PyArg_Parse(value, "s", &tie->target))
            return NULL;
    }

    bs_graph *graph;
    const bs_status status = bs_model_build(&graph, &description);
    if (status != BS_OK) return bs_py_raise(status);
    bs_py_graph *self = PyErr_Occurred() ? NULL : (bs_py_graph *)type->tp_alloc(type, 0);
    if (self)
        self->graph = graph;
    else
        bs_graph_free(graph);
    return (PyObject *)self;
}

static void graph_dealloc(PyObject *self) {
    bs_graph_free(((bs_py_graph *)self)->graph);
    bs_py_free(self);
}

static PyObject *graph_units(PyObject *self, PyObject *unused) {
    (void)unused;
    static const char *const kinds[] = {[BS_UNIT_BLOCK] = "block",
                                        [BS_UNIT_HEAD] = "head",
                                        [BS_UNIT_EMBEDDING] = "embedding",
                                        [BS_UNIT_LEAD] = "lead",
                                        [BS_UNIT_TAIL] = "tail"};
    const bs_graph *graph = graph_of(self);
    PyObject *list = PyList_New(0);
    for (int i = 0; list && i < graph->units.count; i++) {
        const bs_unit *unit = &graph->units.items[i];
        bs_py_append(&list, Py_BuildValue("ss", unit->name, kinds[unit->kind]));
    }
    return list;
}

static PyObject *graph_weights(PyObject *self, PyObject *unused) {
    (void)unused;
    static const char *const uses[] = {[BS_USE_OTHER] = "other",
                                       [BS_USE_TABLE] = "table",
                                       [BS_USE_PROJECTION] = "projection",
                                       [BS_USE_HEAD] = "head"};
    const bs_graph *graph = graph_of(self);
    PyObject *list = PyList_New(0);
    for (int i = 0; list && i < graph->weights.count; i++) {
        const bs_weight *weight = &graph->weights.items[i];
        const bs_parameter *parameter = &graph->parameters.items[weight->parameter];
        const int64_t shape[] = {weight->rows, parameter->width};
        bs_py_append(&list, Py_BuildValue("sNs", weight->name,
                                          bs_py_integer_tuple(shape, weight->is_vector ? 1 : 2),
                                          uses[parameter->use]));
    }
    return list;
}

int bs_py_read_budgets(bs_device_budget *budgets, PyObject *tuple) {
    const Py_ssize_t count = PyTuple_GET_SIZE(tuple);
    if (count < 1 || count > BS_MAX_DEVICES) {
        PyErr_Format(PyExc_ValueError, "expected from 1 to %d devices", BS_MAX_DEVICES);
        return -1;
    }
    for (int i = 0; i < count; i++) {
        long long capacity;
        if (!PyArg_Parse(PyTuple_GET_ITEM(tuple, i), "(ddL)", &budgets[i].flops,
                         &budgets[i].bytes_per_second, &capacity))
            return -1;
        budgets[i].capacity = bs_min(capacity, BS_SIZE_LIMIT);
    }
    return (int)count;
}

static PyObject *graph_place(PyObject *self, PyObject *arguments) {
    const bs_graph *graph = graph_of(self);
    bs_device_budget budgets[BS_MAX_DEVICES];
    PyObject *tuple;
    int by_weight, *devices;
    if (!PyArg_ParseTuple(arguments, "O!p", &PyTuple_Type, &tuple, &by_weight)) return NULL;
    const int count = bs_py_read_budgets(budgets, tuple);
    if (count < 0) return NULL;
    bs_status status = BS_NEW(devices, graph->units.count);
    if (status == BS_OK)
        BS_PY_WITHOUT_GIL(status, bs_place_units(devices, graph, budgets, count,
                                                 by_weight ? BS_BALANCE_WEIGHTS : BS_BALANCE_TIME));
    PyObject *list = status == BS_OK ? PyList_New(0) : bs_py_raise(status);
    for (int unit = 0; list && unit < graph->units.count; unit++)
        bs_py_append(&list, PyLong_FromLong(devices[unit]));
    free(devices);
    return list;
}

static PyObject *graph_measure(PyObject *self, PyObject *arguments) {
    const bs_graph *graph = graph_of(self);
    bs_device_budget budgets[BS_MAX_DEVICES];
    PyObject *tuple, *unit_devices;
    if (!PyArg_ParseTuple(arguments, "O!O", &PyTuple_Type, &tuple, &unit_devices)) return NULL;
    const int count = bs_py_read_budgets(budgets, tuple);
    int *devices = count < 0 ? NULL : bs_py_read_indices(unit_devices, graph->units.count, count);
    if (!devices) return NULL;
    bs_device_load loads[BS_MAX_DEVICES];
    const bs_status status = bs_measure_placement(loads, graph, devices, budgets, count);
    free(devices);
    PyObject *list = status == BS_OK ? PyList_New(0) : bs_py_raise(status);
    for (int i = 0; list && i < count; i++)
        bs_py_append(&list, Py_BuildValue("dLL", loads[i].seconds, (long long)loads[i].weight_bytes,
                                          (long long)loads[i].training_bytes));
    return list;
}

static PyMethodDef methods[] = {
    {"units", graph_units, METH_NOARGS, NULL},
    {"weights", graph_weights, METH_NOARGS, NULL},
    {"place", graph_place, METH_VARARGS, NULL},
    {"measure", graph_measure, METH_VARARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, (void *)graph_new},
    {Py_tp_dealloc, (void *)graph_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec bs_py_graph_spec = {
    .name = "blockspread._core.Graph",
    .basicsize = sizeof(bs_py_graph),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = slots,
};
