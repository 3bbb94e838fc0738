/* The core's placement, schedules and thread pinning, for blocks that PyTorch computes. */
#include "binding/binding.h"

#include "backends/cpu/cpu.h"
#include "placement/placement.h"

/* A unit's passes are not told apart, so all its time counts as the forward pass's. */
static bool read_unit(bs_cost_model *costs, bs_unit *units, int index, PyObject *entry,
                      const bs_device_spec *specs, int device_count) {
    const char *name;
    double flops;
    long long weight_bytes, training_bytes, kept_bytes, working_bytes;
    bs_totals *totals = &costs->unit_totals[index];
    int *item = &costs->item_of_unit[index];
    if (!PyArg_Parse(entry, "(sidLLLLp)", &name, item, &flops, &weight_bytes, &training_bytes,
                     &kept_bytes, &working_bytes, &totals->workers))
        return false;
    (void)snprintf(units[index].name, BS_NAME_BYTES, "%s", name);
    for (int device = 0; device < device_count; device++)
        costs->times[(int64_t)device * costs->unit_count + index].passes[BS_FORWARD] =
            flops / specs[device].flops;
    totals->weight_bytes = weight_bytes;
    totals->training_bytes = training_bytes;
    totals->kept_bytes = kept_bytes;
    totals->working_bytes = working_bytes;
    if (*item >= 0 && *item < costs->unit_count) return true;
    PyErr_SetString(PyExc_ValueError, "a unit's item is out of range");
    return false;
}

/* The caller frees `costs` and `*units`, even after a failure. */
static bs_status read_costs(bs_cost_model *costs, bs_unit **units, PyObject *tuple,
                            const bs_device_spec *specs, int device_count) {
    costs->unit_count = (int)bs_min(PyTuple_GET_SIZE(tuple), INT_MAX);
    BS_TRY(BS_NEW(*units, costs->unit_count));
    costs->units = *units;
    BS_TRY(BS_NEW(costs->unit_totals, costs->unit_count));
    BS_TRY(BS_NEW(costs->times, (int64_t)device_count * costs->unit_count));
    BS_TRY(BS_NEW(costs->item_of_unit, costs->unit_count));
    for (int i = 0; i < costs->unit_count; i++)
        if (!read_unit(costs, *units, i, PyTuple_GET_ITEM(tuple, i), specs, device_count))
            return BS_INVALID;
    return BS_OK;
}

/* An "O&" converter from a step's micro-batches and schedule to those fields of a bs_cost_model. */
static int to_step(PyObject *pair, void *result) {
    bs_cost_model *costs = result;
    int micro_batches, kind;
    if (!PyArg_Parse(pair, "(ii)", &micro_batches, &kind)) return 0;
    if (micro_batches < 0 || kind < 0 || kind >= BS_SCHEDULE_KIND_COUNT) {
        PyErr_SetString(PyExc_ValueError, "the schedule's options are out of range");
        return 0;
    }
    costs->is_typical = micro_batches == 0;
    costs->micro_batches = micro_batches;
    costs->schedule = (bs_schedule_kind)kind;
    return 1;
}

PyObject *bs_py_place_units(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *tuple, *spec_tuple;
    bs_balance balance;
    bs_cost_model costs = {0};
    if (!PyArg_ParseTuple(arguments, "O!O!O&O&p", &PyTuple_Type, &tuple, &PyTuple_Type, &spec_tuple,
                          bs_py_to_balance, &balance, to_step, &costs, &costs.later_stages))
        return NULL;
    bs_device_spec specs[BS_MAX_DEVICES];
    const int count = bs_py_read_specs(specs, spec_tuple);
    if (count < 0) return NULL;
    bs_unit *units = NULL;
    int *devices = NULL;
    bs_status status = read_costs(&costs, &units, tuple, specs, count);
    if (status == BS_OK) status = BS_NEW(devices, costs.unit_count);
    if (status == BS_OK)
        BS_PY_INTERRUPTIBLY(status, bs_place_units(devices, &costs, specs, count,
                                                   (bs_strategy){.balance = balance}));
    PyObject *list =
        status == BS_OK ? bs_py_index_list(devices, costs.unit_count) : bs_py_raise(status);
    free(devices);
    free(units);
    bs_cost_model_free(&costs);
    return list;
}

PyObject *bs_py_count_held(PyObject *module, PyObject *arguments) {
    (void)module;
    int stage_count, *held;
    bs_cost_model costs = {0};
    if (!PyArg_ParseTuple(arguments, "iO&", &stage_count, to_step, &costs)) return NULL;
    const bs_status status = BS_NEW(held, stage_count);
    if (status != BS_OK) return bs_py_raise(status);
    bs_cost_model_count_held(held, &costs, stage_count);
    PyObject *list = bs_py_index_list(held, stage_count);
    free(held);
    return list;
}

static bs_status make_schedule(bs_schedule *schedule, bs_stage *stages, PyObject *tuple, int kind) {
    for (int i = 0; i < schedule->stage_count; i++) {
        bs_stage *stage = &stages[i];
        if (!PyArg_Parse(PyTuple_GET_ITEM(tuple, i), "(iddd)", &stage->device,
                         &stage->seconds[BS_FORWARD], &stage->seconds[BS_BACKWARD],
                         &stage->seconds[BS_WEIGHTS]))
            return BS_INVALID;
        if (stage->device < 0 || stage->device >= BS_MAX_DEVICES)
            return bs_fail(BS_INVALID, "there is no device %d", stage->device);
        schedule->device_count = (int)bs_max(schedule->device_count, stage->device + 1);
    }
    if (kind < BS_PY_AUTO || kind >= BS_SCHEDULE_KIND_COUNT || schedule->micro_batches < 1)
        return bs_fail(BS_INVALID, "the schedule's options are out of range");
    schedule->stages = stages;
    BS_TRY(bs_schedule_order(schedule, bs_py_schedule_kind(kind)));
    int *kept;
    double seconds;
    BS_TRY(BS_NEW(kept, schedule->stage_count));
    const bs_status status = bs_schedule_simulate(&seconds, kept, schedule, NULL);
    free(kept);
    return status;
}

PyObject *bs_py_schedule_actions(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *tuple;
    int kind;
    bs_schedule schedule = {.backward = true};
    if (!PyArg_ParseTuple(arguments, "O!ii", &PyTuple_Type, &tuple, &schedule.micro_batches, &kind))
        return NULL;
    schedule.stage_count = (int)bs_min(PyTuple_GET_SIZE(tuple), INT_MAX);
    bs_stage *stages;
    bs_status status = BS_NEW(stages, schedule.stage_count);
    if (status == BS_OK) status = make_schedule(&schedule, stages, tuple, kind);
    PyObject *list = status == BS_OK ? PyList_New(0) : bs_py_raise(status);
    for (int device = 0; device < schedule.device_count; device++) {
        const bs_action_list *actions = &schedule.actions[device];
        for (int i = 0; list && i < actions->count; i++) {
            const bs_action action = actions->items[i];
            bs_py_append(&list, Py_BuildValue("iiii", device, action.index, (int)action.kind,
                                              action.micro_batch));
        }
    }
    bs_schedule_free(&schedule);
    free(stages);
    return list;
}

PyObject *bs_py_pin_openmp_threads(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *address, *tuple;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyLong_Type, &address, &PyTuple_Type, &tuple))
        return NULL;
    const bs_openmp_parallel parallel = (bs_openmp_parallel)PyLong_AsVoidPtr(address);
    const int count = (int)bs_min(PyTuple_GET_SIZE(tuple), BS_LARGEST_CORE_NUMBER);
    int *cores = PyErr_Occurred() ? NULL : bs_py_read_indices(tuple, count, BS_LARGEST_CORE_NUMBER);
    if (!cores) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bs_cpu_pin_openmp_team(parallel, cores, count);
    PyEval_RestoreThread(thread);
    free(cores);
    Py_RETURN_NONE;
}
