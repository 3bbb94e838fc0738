/* The methods of _core.Graph that place it. Each is one call of placement/search.h. */
#include "binding/binding.h"

#include "placement/measured.h"
#include "placement/search.h"

/* An "O&" converter from a tuple that is empty, or has a float for each class of op. */
static int to_slowdowns(PyObject *tuple, void *result) {
    bs_slowdowns *slowdowns = result;
    *slowdowns = (bs_slowdowns){0};
    if (!PyTuple_Check(tuple) || PyTuple_GET_SIZE(tuple) > BS_OP_CLASS_COUNT) {
        PyErr_SetString(PyExc_TypeError, "expected a tuple of slowdowns");
        return 0;
    }
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple); i++)
        if (!PyArg_Parse(PyTuple_GET_ITEM(tuple, i), "f", &slowdowns->of_class[i])) return 0;
    return 1;
}

int bs_py_read_specs(bs_device_spec *specs, PyObject *tuple) {
    const Py_ssize_t count = PyTuple_GET_SIZE(tuple);
    if (count < 1 || count > BS_MAX_DEVICES) {
        PyErr_Format(PyExc_ValueError, "expected from 1 to %d devices", BS_MAX_DEVICES);
        return -1;
    }
    for (bs_device_spec *spec = specs; spec < specs + count; spec++) {
        long long capacity, size;
        if (!PyArg_Parse(PyTuple_GET_ITEM(tuple, spec - specs), "(ddLO&iiLO&)", &spec->flops,
                         &spec->bytes_per_second, &capacity, bs_py_to_device_kind, &spec->kind,
                         &spec->ordinal, &spec->cores, &size, to_slowdowns, &spec->slowdowns))
            return -1;
        spec->capacity = bs_min(capacity, BS_SIZE_LIMIT);
        spec->size = bs_min(size, BS_SIZE_LIMIT);
    }
    return (int)count;
}

int bs_py_to_balance(PyObject *number, void *balance) {
    int value;
    if (!bs_py_read_enum(&value, number, BS_BALANCE_COUNT)) return 0;
    *(bs_balance *)balance = (bs_balance)value;
    return 1;
}

static int to_workload(PyObject *tuple, void *result) {
    bs_workload *w = result;
    long long rows, source, target, micro_batches;
    int has_mean, schedule;
    PyObject *optimizer;
    if (!PyArg_Parse(tuple, "(LLLOpLiii)", &rows, &source, &target, &optimizer, &has_mean,
                     &micro_batches, &schedule, &w->new_tokens, &w->beams))
        return 0;
    w->optimizer = BS_OP_COUNT;
    if (!Py_IsNone(optimizer) && !bs_py_to_op_kind(optimizer, &w->optimizer)) return 0;
    w->pairing = BS_PAIRS_IF_NEEDED;
    w->rows = rows;
    w->length[BS_SOURCE] = source;
    w->length[BS_TARGET] = target;
    w->has_mean = has_mean;
    w->micro_batches = micro_batches;
    w->schedule = bs_py_schedule_kind(schedule);
    w->chooses_schedule = schedule == BS_PY_AUTO;
    return 1;
}

/* One call's arguments and result, with the arrays that they point to. */
typedef struct {
    bs_search search;
    bs_device_spec specs[BS_MAX_DEVICES];
    int *fixed, *before;
    bs_placement found;
} search_call;

/* Leaves `*devices` NULL if `sequence` is None. */
static bool read_placement(int **devices, PyObject *sequence, const bs_search *search) {
    if (Py_IsNone(sequence)) return true;
    *devices = bs_py_read_indices(sequence, search->graph->units.count, search->device_count);
    return *devices != NULL;
}

/* The caller closes `call`, even after a failure. */
static bs_status open_call(search_call *call, PyObject *self, PyObject *options, PyObject *before) {
    bs_search *search = &call->search;
    PyObject *specs, *fixed;
    *call = (search_call){.search = {.graph = ((bs_py_graph *)self)->graph, .specs = call->specs}};
    if (!PyArg_ParseTuple(options, "O!O&Oi", &PyTuple_Type, &specs, bs_py_to_balance,
                          &search->balance, &fixed, &search->output_device))
        return BS_INVALID;
    search->device_count = bs_py_read_specs(call->specs, specs);
    if (search->device_count < 0 || !read_placement(&call->fixed, fixed, search) ||
        !read_placement(&call->before, before, search))
        return BS_INVALID;
    if (search->device_count % search->graph->options.tensor_parallel)
        return bs_fail(BS_INVALID, "the devices are not whole tensor-parallel groups");
    search->fixed = call->fixed;
    search->before = call->before;
    if (search->output_device < BS_LAST_DEVICE || search->output_device >= search->device_count)
        return bs_fail(BS_INVALID, "there is no device %d", search->output_device);
    return BS_NEW(call->found.devices, search->graph->units.count);
}

/* Returns `result`. */
static PyObject *close_call(search_call *call, PyObject *result) {
    free(call->fixed);
    free(call->before);
    free(call->found.devices);
    return result;
}

static PyObject *placement_tuple(const search_call *call) {
    const bs_placement *found = &call->found;
    PyObject *devices = bs_py_index_list(found->devices, call->search.graph->units.count);
    PyObject *loads = devices ? PyList_New(0) : NULL;
    for (int i = 0; loads && i < call->search.device_count; i++) {
        const bs_device_bytes *own = &found->report.devices[i];
        bs_py_append(&loads, Py_BuildValue("d(LLLL)", found->seconds[i], (long long)own->weights,
                                           (long long)own->gradients, (long long)own->optimizer,
                                           (long long)own->activations));
    }
    const bs_step_report *step = &found->report.step;
    PyObject *tuple =
        loads ? Py_BuildValue("OOLiiidd", devices, loads, (long long)found->report.host_bytes,
                              step->micro_batches, (int)step->schedule, (int)step->in_pairs,
                              step->seconds, step->busy_seconds)
              : NULL;
    Py_XDECREF(devices);
    Py_XDECREF(loads);
    return tuple;
}

PyObject *bs_py_graph_find_placement(PyObject *self, PyObject *arguments) {
    PyObject *options, *before;
    bs_workload workload;
    if (!PyArg_ParseTuple(arguments, "O!O&O", &PyTuple_Type, &options, to_workload, &workload,
                          &before))
        return NULL;
    search_call call;
    bs_status status = open_call(&call, self, options, before);
    if (status == BS_OK)
        BS_PY_INTERRUPTIBLY(status, bs_search_placement(&call.found, &call.search, &workload));
    return close_call(&call, status == BS_OK ? placement_tuple(&call) : bs_py_raise(status));
}

PyObject *bs_py_graph_find_fitting(PyObject *self, PyObject *arguments) {
    PyObject *options;
    bs_workload workload;
    if (!PyArg_ParseTuple(arguments, "O!O&", &PyTuple_Type, &options, to_workload, &workload))
        return NULL;
    search_call call;
    bool fits = false;
    bs_status status = open_call(&call, self, options, Py_None);
    if (status == BS_OK)
        BS_PY_INTERRUPTIBLY(status, bs_search_fitting(&call.found, &fits, &call.search, &workload));
    if (status != BS_OK) return close_call(&call, bs_py_raise(status));
    return close_call(&call, fits ? placement_tuple(&call) : Py_NewRef(Py_None));
}

PyObject *bs_py_graph_find_faster(PyObject *self, PyObject *arguments) {
    PyObject *options, *before;
    bs_workload typical, largest;
    double least_seconds;
    int interleaves;
    if (!PyArg_ParseTuple(arguments, "O!O&O&O!dp", &PyTuple_Type, &options, to_workload, &typical,
                          to_workload, &largest, &PyList_Type, &before, &least_seconds,
                          &interleaves))
        return NULL;
    search_call call;
    bs_status status = open_call(&call, self, options, before);
    call.search.never_interleaves = !interleaves;
    if (status == BS_OK)
        BS_PY_INTERRUPTIBLY(
            status, bs_search_faster(&call.found, &call.search, &typical, &largest, least_seconds));
    return close_call(&call, status == BS_OK ? placement_tuple(&call) : bs_py_raise(status));
}

/* Reads a workload, and a list with a dict for each device, from an op's name and whether it is on
 * the source to its seconds. */
static bool read_timed_step(bs_timed_step *step, PyObject *pair, int device_count) {
    PyObject *list, *key, *seconds;
    if (!PyArg_Parse(pair, "(O&O!)", to_workload, &step->size, &PyList_Type, &list)) return false;
    bool is_valid = step->size.micro_batches > 0 && PyList_GET_SIZE(list) == device_count;
    for (int device = 0; is_valid && device < device_count; device++) {
        PyObject *dict = PyList_GET_ITEM(list, device);
        is_valid = PyDict_Check(dict);
        for (Py_ssize_t place = 0; is_valid && PyDict_Next(dict, &place, &key, &seconds);) {
            bs_op_kind kind;
            int is_source;
            if (!PyArg_Parse(key, "(O&p)", bs_py_to_op_kind, &kind, &is_source)) return false;
            is_valid = PyFloat_Check(seconds) && isfinite(PyFloat_AS_DOUBLE(seconds));
            const int op_class = bs_op_class(kind, is_source ? BS_SOURCE : BS_TARGET);
            if (is_valid) step->seconds[device][op_class] = PyFloat_AS_DOUBLE(seconds);
        }
    }
    if (!is_valid) PyErr_SetString(PyExc_ValueError, "expected each device's seconds in a step");
    return is_valid;
}

static PyObject *slowdown_list(const search_call *call) {
    PyObject *list = PyList_New(0);
    for (int device = 0; list && device < call->search.device_count; device++) {
        PyObject *own = PyList_New(0);
        for (int i = 0; own && i < BS_OP_CLASS_COUNT; i++)
            bs_py_append(&own, PyFloat_FromDouble(call->specs[device].slowdowns.of_class[i]));
        bs_py_append(&list, own);
    }
    return list;
}

PyObject *bs_py_graph_find_slowdowns(PyObject *self, PyObject *arguments) {
    PyObject *options, *placement, *tuple;
    if (!PyArg_ParseTuple(arguments, "O!O!O!", &PyTuple_Type, &options, &PyList_Type, &placement,
                          &PyTuple_Type, &tuple))
        return NULL;
    search_call call;
    bs_timed_step *steps = NULL;
    const int count = (int)bs_min(PyTuple_GET_SIZE(tuple), INT_MAX);
    bs_status status = open_call(&call, self, options, placement);
    if (status == BS_OK) status = BS_NEW(steps, count);
    for (int i = 0; status == BS_OK && i < count; i++)
        if (!read_timed_step(&steps[i], PyTuple_GET_ITEM(tuple, i), call.search.device_count))
            status = BS_INVALID;
    if (status == BS_OK)
        BS_PY_INTERRUPTIBLY(status,
                            bs_find_slowdowns(call.specs, call.search.device_count,
                                              call.search.graph, call.before, steps, count));
    free(steps);
    return close_call(&call, status == BS_OK ? slowdown_list(&call) : bs_py_raise(status));
}

PyObject *bs_py_graph_place_weights(PyObject *self, PyObject *arguments) {
    PyObject *options, *before;
    int trains;
    if (!PyArg_ParseTuple(arguments, "O!pO", &PyTuple_Type, &options, &trains, &before))
        return NULL;
    search_call call;
    bs_status status = open_call(&call, self, options, before);
    if (status == BS_OK)
        BS_PY_INTERRUPTIBLY(status, bs_search_without_workload(&call.found, &call.search, trains));
    return close_call(&call, status == BS_OK ? placement_tuple(&call) : bs_py_raise(status));
}

PyObject *bs_py_graph_nccl_bytes(PyObject *self, PyObject *arguments) {
    PyObject *options, *process_list;
    bs_workload workload;
    int always_communicates;
    int64_t processes[BS_MAX_DEVICES] = {0}, bytes[BS_MAX_DEVICES];
    if (!PyArg_ParseTuple(arguments, "O!O&Op", &PyTuple_Type, &options, to_workload, &workload,
                          &process_list, &always_communicates) ||
        bs_py_read_integers(processes, process_list, BS_MAX_DEVICES) < 0)
        return NULL;
    bs_mesh mesh = {.always_communicates = always_communicates};
    for (int i = 0; i < BS_MAX_DEVICES; i++) mesh.processes[i] = (int)processes[i];
    search_call call;
    bs_status status = open_call(&call, self, options, Py_None);
    if (status == BS_OK)
        BS_PY_INTERRUPTIBLY(status, bs_search_nccl_bytes(bytes, &call.search, &workload, &mesh));
    return close_call(&call, status == BS_OK ? bs_py_integer_tuple(bytes, call.search.device_count)
                                             : bs_py_raise(status));
}
