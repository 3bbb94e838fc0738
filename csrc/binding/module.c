/* The module blockspread._core: its types, and the calls that set the back ends up. */
#define BS_IMPORTS_NUMPY
#include "binding/binding.h"

#include "backends/cpu/cpu.h"
#include "backends/cpu/gemm.h"
#include "backends/cpu/isa_choice.h"
#include "backends/cuda/graphs/replays.h"
#include "backends/cuda/jit/jit.h"
#include "backends/cuda/loader/driver.h"
#include "backends/cuda/loader/libraries.h"

static PyObject *load_blas(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *path;
    int all_gemms;
    if (!PyArg_ParseTuple(arguments, "yp", &path, &all_gemms)) return NULL;
    return bs_py_none_or_raise(bs_cpu_load_blas(path, all_gemms));
}

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    PyObject *list = PyList_New(0);
    for (int i = 0; list && bs_cpu_instruction_set(i); i++)
        bs_py_append(&list, PyUnicode_FromString(bs_cpu_instruction_set(i)));
    return list;
}

static PyObject *bfloat16_is_faster(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyBool_FromLong(bs_cpu_bfloat16_is_faster());
}

static PyObject *choose_instruction_set(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *name;
    int bfloat16;
    if (!PyArg_ParseTuple(arguments, "sp", &name, &bfloat16)) return NULL;
    return bs_py_none_or_raise(bs_cpu_choose_instruction_set(name, bfloat16));
}

static PyObject *load_cuda_driver(PyObject *module, PyObject *argument) {
    (void)module;
    const char *path;
    if (!PyArg_Parse(argument, "y", &path)) return NULL;
    int count;
    bs_status status;
    BS_PY_WITHOUT_GIL(status, bs_cuda_load_driver(&count, path));
    return status == BS_OK ? Py_BuildValue("ii", count, bs_cuda_driver_version())
                           : bs_py_raise(status);
}

static PyObject *load_cuda_libraries(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *cublas, *nvrtc, *cache;
    if (!PyArg_ParseTuple(arguments, "yyy", &cublas, &nvrtc, &cache)) return NULL;
    bs_status status;
    BS_PY_WITHOUT_GIL(status, bs_cuda_load_libraries(cublas, nvrtc, *cache ? cache : NULL));
    return bs_py_none_or_raise(status);
}

static PyObject *gpu_uuid(PyObject *module, PyObject *argument) {
    (void)module;
    int ordinal;
    if (!PyArg_Parse(argument, "i", &ordinal)) return NULL;
    char uuid[BS_CUDA_UUID_BYTES];
    const bs_status status = bs_cuda_uuid(uuid, ordinal);
    return status == BS_OK ? PyBytes_FromStringAndSize(uuid, sizeof uuid) : bs_py_raise(status);
}

static PyObject *launched_graphs(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyLong_FromLongLong(bs_cuda_launched_graphs());
}

static PyMethodDef functions[] = {
    {"load_blas", load_blas, METH_VARARGS, NULL},
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"bfloat16_is_faster", bfloat16_is_faster, METH_NOARGS, NULL},
    {"choose_instruction_set", choose_instruction_set, METH_VARARGS, NULL},
    {"load_cuda_driver", load_cuda_driver, METH_O, NULL},
    {"load_cuda_libraries", load_cuda_libraries, METH_VARARGS, NULL},
    {"gpu_uuid", gpu_uuid, METH_O, NULL},
    {"launched_graphs", launched_graphs, METH_NOARGS, NULL},
    {"load_nccl", bs_py_load_nccl, METH_O, NULL},
    {"new_nccl_id", bs_py_new_nccl_id, METH_NOARGS, NULL},
    {"families", bs_py_families, METH_NOARGS, NULL},
    {"fill_sinusoids", bs_py_fill_sinusoids, METH_VARARGS, NULL},
    {"read_model", bs_py_read_model, METH_VARARGS, NULL},
    {"place_units", bs_py_place_units, METH_VARARGS, NULL},
    {"count_held", bs_py_count_held, METH_VARARGS, NULL},
    {"schedule_actions", bs_py_schedule_actions, METH_VARARGS, NULL},
    {"pin_openmp_threads", bs_py_pin_openmp_threads, METH_VARARGS, NULL},
    {"wrap", bs_py_wrap, METH_VARARGS, NULL},
    {"to_half", bs_py_to_half, METH_VARARGS, NULL},
    {"to_float32", bs_py_to_float32, METH_O, NULL},
    {"row_bytes", bs_py_row_bytes, METH_VARARGS, NULL},
    {"phase_offset", bs_py_phase_offset, METH_VARARGS, NULL},
    {"levels", bs_py_levels, METH_O, NULL},
    {"quantize", bs_py_quantize, METH_VARARGS, NULL},
    {"round_scales", bs_py_round_scales, METH_O, NULL},
    {"pack", bs_py_pack, METH_O, NULL},
    {"unpack", bs_py_unpack, METH_VARARGS, NULL},
    {"dequantize", bs_py_dequantize, METH_VARARGS, NULL},
    {"pack_sequences", bs_py_pack_sequences, METH_VARARGS, NULL},
    {"copy", bs_py_copy, METH_VARARGS, NULL},
    {"from_capsule", bs_py_from_capsule, METH_O, NULL},
    {0},
};

static int add_type(PyTypeObject **type, PyObject *module, PyType_Spec *spec) {
    *type = (PyTypeObject *)PyType_FromModuleAndSpec(module, spec, NULL);
    return *type ? PyModule_AddType(module, *type) : -1;
}

/* Runs after all of Python's own exit handlers, which may use a model. */
static void stop_threads(void) {
    bs_worker_groups_end();
    bs_cuda_finish_compiling();
}

static int module_exec(PyObject *module) {
    bs_py_state *state = PyModule_GetState(module);
    (void)Py_AtExit(stop_threads);
    const bool failed =
        _import_array() < 0 || add_type(&state->tensor_type, module, &bs_py_tensor_spec) < 0 ||
        add_type(&state->device_type, module, &bs_py_device_spec) < 0 ||
        add_type(&state->graph_type, module, &bs_py_graph_spec) < 0 ||
        add_type(&state->placed_model_type, module, &bs_py_placed_model_spec) < 0 ||
        add_type(&state->request_queue_type, module, &bs_py_request_queue_spec) < 0 ||
        add_type(&state->scope_type, module, &bs_py_scope_spec) < 0 ||
        add_type(&state->link_type, module, &bs_py_link_spec) < 0 ||
        bs_py_add_constants(module) < 0;
    return failed ? -1 : 0;
}

static int module_traverse(PyObject *module, visitproc visit, void *arg) {
    const bs_py_state *state = PyModule_GetState(module);
    Py_VISIT(state->tensor_type);
    Py_VISIT(state->device_type);
    Py_VISIT(state->graph_type);
    Py_VISIT(state->placed_model_type);
    Py_VISIT(state->request_queue_type);
    Py_VISIT(state->scope_type);
    Py_VISIT(state->link_type);
    return 0;
}

static int module_clear(PyObject *module) {
    bs_py_state *state = PyModule_GetState(module);
    Py_CLEAR(state->tensor_type);
    Py_CLEAR(state->device_type);
    Py_CLEAR(state->graph_type);
    Py_CLEAR(state->placed_model_type);
    Py_CLEAR(state->request_queue_type);
    Py_CLEAR(state->scope_type);
    Py_CLEAR(state->link_type);
    return 0;
}

static void module_free(void *module) {
    module_clear(module);
}

static PyModuleDef_Slot slots[] = {{Py_mod_exec, (void *)module_exec}, {0}};

static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "blockspread._core",
    .m_doc = "The C core of blockspread. It is private; _core.pyi describes it.",
    .m_size = sizeof(bs_py_state),
    .m_methods = functions,
    .m_slots = slots,
    .m_traverse = module_traverse,
    .m_clear = module_clear,
    .m_free = module_free,
};

PyMODINIT_FUNC PyInit__core(void) {
    return PyModuleDef_Init(&definition);
}
