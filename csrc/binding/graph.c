/* _core.Graph: a model's ops, weights and units. */
#include "binding/binding.h"

#include "models/models.h"

enum { MOST_TIES = 64 };

static const bs_graph *graph_of(PyObject *self) {
    return ((bs_py_graph *)self)->graph;
}

/* `context` is a dict from a name to a tuple of bs_tuning's fields. On an error, the Python
 * exception is left pending. */
static bs_tuning find_tuning(void *context, const char *name) {
    PyObject *entry = PyErr_Occurred() ? NULL : PyDict_GetItemString(context, name);
    bs_tuning tuning = {0};
    int frozen = 0, rank = 0;
    PyObject *quantization = Py_None;
    if (entry)
        PyArg_Parse(entry, "(pOiddii)", &frozen, &quantization, &rank, &tuning.scale,
                    &tuning.dropout, &tuning.first_token, &tuning.token_count);
    if (!Py_IsNone(quantization)) bs_py_to_quantized_dtype(quantization, &tuning.quantization);
    tuning.frozen = frozen;
    tuning.rank = rank;
    return tuning;
}

static PyObject *graph_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"model",
                            "ties",
                            "tunings",
                            "dtype",
                            "recomputes",
                            "half_precision_residual",
                            "offloads_state",
                            "offloads_weights",
                            "data_count",
                            "zero",
                            "shards_whole",
                            "tensor_parallel",
                            NULL};
    const bs_model *model;
    bs_tie ties[MOST_TIES];
    bs_build_options build = {.ties = ties, .tunings.find = find_tuning};
    bs_graph_options *options = &build.options;
    int recomputes, half_precision_residual, offloads_state, offloads_weights, zero = 0,
                                                                               shards_whole = 0;
    PyObject *tie_dict, *tuning_dict, *key, *value;
    if (!PyArg_ParseTupleAndKeywords(
            arguments, keywords, "O&O!O!O&pppp|iipi", names, bs_py_to_model, (void *)&model,
            &PyDict_Type, &tie_dict, &PyDict_Type, &tuning_dict, bs_py_to_dtype, &options->dtype,
            &recomputes, &half_precision_residual, &offloads_state, &offloads_weights,
            &options->data_count, &zero, &shards_whole, &options->tensor_parallel))
        return NULL;
    build.tunings.context = tuning_dict;
    options->recomputes = recomputes;
    options->offloads_state = offloads_state;
    options->offloads_weights = offloads_weights;
    options->zero = options->data_count > 1 ? (bs_zero)zero : BS_SHARDS_NOTHING;
    options->shards_whole = shards_whole;
    options->half_precision_residual = half_precision_residual;
    if (PyDict_Size(tie_dict) > MOST_TIES) return PyErr_Format(PyExc_ValueError, "too many ties");
    for (Py_ssize_t at = 0; PyDict_Next(tie_dict, &at, &key, &value);) {
        bs_tie *tie = &ties[build.tie_count++];
        if (!PyArg_Parse(key, "s", &tie->alias) || !PyArg_Parse(value, "s", &tie->target))
            return NULL;
    }

    bs_graph *graph;
    const bs_status status = bs_model_build(&graph, model, &build);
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
    static const char *const kinds[] = {
        [BS_UNIT_BLOCK] = "block",         [BS_UNIT_MLP] = "mlp",
        [BS_UNIT_HEAD] = "head",           [BS_UNIT_EMBEDDING] = "embedding",
        [BS_UNIT_PRE_BLOCK] = "pre_block", [BS_UNIT_POST_BLOCK] = "post_block",
        [BS_UNIT_HEAD_PART] = "head_part"};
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
                                       [BS_USE_EMBEDDING] = "embedding",
                                       [BS_USE_PROJECTION] = "projection",
                                       [BS_USE_EXPERTS] = "experts",
                                       [BS_USE_HEAD] = "head"};
    const bs_graph *graph = graph_of(self);
    PyObject *list = PyList_New(0);
    for (int i = 0; list && i < graph->weights.count; i++) {
        const bs_weight *weight = &graph->weights.items[i];
        const bs_parameter *parameter = &graph->parameters.items[weight->parameter];
        const bool is_stack = weight->experts > 0;
        const int64_t shape[] = {weight->experts,
                                 is_stack ? weight->rows / weight->experts : weight->rows,
                                 parameter->width};
        const int rank = weight->is_vector ? 1 : 2 + is_stack;
        bs_py_append(&list, Py_BuildValue("sNs", weight->name,
                                          bs_py_integer_tuple(shape + !is_stack, rank),
                                          uses[parameter->use]));
    }
    return list;
}

static PyMethodDef methods[] = {
    {"units", graph_units, METH_NOARGS, NULL},
    {"weights", graph_weights, METH_NOARGS, NULL},
    {"find_faster", bs_py_graph_find_faster, METH_VARARGS, NULL},
    {"find_slowdowns", bs_py_graph_find_slowdowns, METH_VARARGS, NULL},
    {"find_placement", bs_py_graph_find_placement, METH_VARARGS, NULL},
    {"find_fitting", bs_py_graph_find_fitting, METH_VARARGS, NULL},
    {"place_weights", bs_py_graph_place_weights, METH_VARARGS, NULL},
    {"nccl_bytes", bs_py_graph_nccl_bytes, METH_VARARGS, NULL},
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
